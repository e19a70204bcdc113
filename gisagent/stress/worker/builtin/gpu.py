"""What the builtin engine asks of a card. The driver answers, or the simulator."""

from __future__ import annotations

from typing import Protocol

from ..sampling import Timer
from .layout import Launch, MemoryFaults, Pass
from .modules import Capability

# Launches that may be in flight. They keep the card busy while the host is not running.
QUEUE_DEPTH = 16


class OutOfMemoryError(RuntimeError):
    pass


class Gpu(Timer, Protocol):
    """All work is queued, and runs in order. An address may be the card's or the host's."""

    name: str
    capability: Capability
    cuda_version: int
    sms: int
    shares_host_memory: bool

    def launch(self, launch: Launch) -> None:
        """Queue the unit test, with one block for each SM."""

    def collect(self) -> tuple[bytes, float]:
        """Wait for the oldest launch. Returns its records, and how long it ran."""

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> int: ...

    def allocate_on_host(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def test_memory(self, address: int, size: int, how: Pass) -> None: ...

    def take_memory_faults(self) -> MemoryFaults:
        """Wait, and return those that were found since the last call."""

    def flip_bit(self, address: int, bit: int) -> None:
        """Of the 64-bit word there."""

    def copy(self, target: int, source: int, size: int) -> None: ...

    def reach(self, other_index: int) -> None:
        """Let copies to that card go directly, if the two can reach each other."""

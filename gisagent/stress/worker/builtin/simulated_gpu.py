"""The simulated engine: a card that answers the builtin engine's calls, and computes nothing.

Its checksums are hashes, and its memory remembers only a pattern and the bits that were flipped.
The schedule, the vote and the memory test above it are the real ones.
"""

from __future__ import annotations

import itertools
import struct
import time
import zlib
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Sequence

from ..protocol import SimulatedCard
from ..sampling import Work
from .answers import Question
from .gpu import OutOfMemoryError
from .layout import (
    EVERY_SM,
    GROUP_THREADS,
    KEPT_FAULTS,
    LANES,
    Group,
    GroupReport,
    Launch,
    MemoryFault,
    MemoryFaults,
    Pass,
    Pattern,
)
from .units import ROUTINES, UNITS

STEP_SECONDS = 1e-6
BYTES_PER_SECOND = 3e12
TERMS = 16
ADDRESS_BITS = 40
_CHECKSUMS = struct.Struct("5I")


@dataclass
class _Allocation:
    size: int
    pattern: Pattern = field(default_factory=Pattern)
    # By a word's offset, the bits in which it differs from the pattern.
    flipped: dict[int, int] = field(default_factory=dict)


class SimulatedGpu:
    cuda_version = 13_000
    shares_host_memory = False
    # All cards and the host share one space of addresses, as under CUDA.
    _memory: dict[int, _Allocation] = {}  # noqa: RUF012
    _numbers = itertools.count(1)

    def __init__(self, card: SimulatedCard) -> None:
        self.name, self.sms, self._free_bytes = card.name, card.sms, card.free_bytes
        self.capability = card.capability[0], card.capability[1]  # JSON made a list of it.
        self._launches: deque[Launch] = deque()
        self._faults: list[MemoryFault] = []
        self._moved_bytes = 0

    def launch(self, launch: Launch) -> None:
        self._launches.append(launch)

    def collect(self) -> tuple[bytes, float]:
        launch = self._launches.popleft()
        sound = b"".join(_checksums(launch.seed, group) for group in launch.groups)
        injection, wrong = launch.injection, bytearray(sound)
        if injection.set or injection.flip:
            wrong[injection.thread * _CHECKSUMS.size + 3] ^= 0x80
        parts = []
        for sm in [*range(self.sms), 0][: max(self.sms, 2)]:
            for group in launch.groups:
                parts.append(bytes(GroupReport(launch.seed, sm, sm, group.steps, TERMS, 4, 1)))
            parts.append(bytes(wrong) if injection.sm in (sm, EVERY_SM) else sound)
        seconds = STEP_SECONDS * max(group.steps for group in launch.groups)
        time.sleep(seconds)
        return b"".join(parts), seconds

    def free_bytes(self) -> int:
        return self._free_bytes

    def allocate(self, size: int) -> int:
        if size > self._free_bytes:
            raise OutOfMemoryError("CUDA error 2 in cuMemAlloc_v2: out of memory")
        self._free_bytes -= size
        return self.allocate_on_host(size)

    def allocate_on_host(self, size: int) -> int:
        address = next(self._numbers) << ADDRESS_BITS
        self._memory[address] = _Allocation(size)
        return address

    def free(self, address: int) -> None:
        self._free_bytes += self._memory.pop(address).size

    def test_memory(self, address: int, size: int, how: Pass) -> None:
        held = self._memory[address]
        if how.checks:
            for place in sorted({0, *held.flipped}):
                offset = how.offset + place
                got = _word(held.pattern, offset) ^ held.flipped.get(place, 0)
                if got != _word(how.checked, offset):
                    self._faults.append(MemoryFault(offset, _word(how.checked, offset), got))
        if how.writes:
            self._memory[address] = _Allocation(size, how.written)
        self._moved_bytes += 2 * size

    def take_memory_faults(self) -> MemoryFaults:
        faults, self._faults = self._faults, []
        return MemoryFaults(len(faults), tuple(faults[:KEPT_FAULTS]))

    def flip_bit(self, address: int, bit: int) -> None:
        place = address % (1 << ADDRESS_BITS)
        flipped = self._memory[address - place].flipped
        flipped[place] = flipped.get(place, 0) ^ 1 << bit

    def copy(self, target: int, source: int, size: int) -> None:
        """It tracks only copies of a whole buffer."""
        to, of = self._memory[target], self._memory[source]
        if size == min(to.size, of.size):
            self._memory[target] = replace(to, pattern=of.pattern, flipped=dict(of.flipped))
        self._moved_bytes += size

    def reach(self, other_index: int) -> None:
        pass

    def timed(self, work: Work) -> float:
        before = self._moved_bytes
        work()
        seconds = (self._moved_bytes - before) / BYTES_PER_SECOND
        time.sleep(min(seconds, 0.001))
        return seconds

    def timed_each(self, works: Sequence[Work]) -> list[float]:
        return [self.timed(work) for work in works]


def _checksums(seed: int, group: Group) -> bytes:
    operands = group.a, group.b, group.c
    if any(any(operand.drawn) for operand in operands):
        return _CHECKSUMS.pack(*[zlib.crc32(bytes(group), seed)] * 5) * GROUP_THREADS
    question = Question(*(operand.fixed[0] | operand.fixed[1] << 32 for operand in operands))
    answer = UNITS[[*ROUTINES.values()][group.unit]].examiner.answer(question, TERMS)
    warp = b"".join(_CHECKSUMS.pack(*[*words, 0, 0, 0][:4], 0) for words in answer)
    return warp * (GROUP_THREADS // LANES)


def _word(pattern: Pattern, offset: int) -> int:
    spread: int = offset * pattern.multiplier % (1 << 64)
    return spread ^ spread >> 32 ^ int(pattern.key)

"""How a benchmark samples a speed, for every engine."""

from __future__ import annotations

import time
from typing import Callable, Protocol, Sequence

from .protocol import Measured

MIB = 1 << 20
MARGIN_BYTES = 128 * MIB  # Left free, for the driver.
SAMPLES = 8
WARM_UP_SHARE = 0.4  # Of a measurement's time: clocks take that long to settle at the power cap.
COPY_BYTES = 2048 * MIB  # Far beyond any cache.
LINK_BYTES = 256 * MIB
PIECE_BYTES, TRIPS = 4 * MIB, 32
HOST_COPIES = ("host_to_device", "device_to_host")

Work = Callable[[], object]


class Timer(Protocol):
    def timed(self, work: Work) -> float:
        """Seconds that the device spends on `work`, which has finished on return."""

    def timed_each(self, works: Sequence[Work]) -> list[float]:
        """Like `timed` for each item, but all are queued at once, so the device never idles."""


def copy_size(name: str, free_bytes: int) -> int:
    wanted = min(COPY_BYTES if name == "memory" else LINK_BYTES, free_bytes // 8)
    return wanted // MIB * MIB


def sample_rates(timer: Timer, once: Work, amount: int, seconds: float) -> Measured:
    """Sample the rate of `once` after a warm-up. Each call does `amount` of work."""

    def sample(count: int) -> float:
        def repeat() -> None:
            for _ in range(count):
                once()

        return max(timer.timed(repeat) / count, 1e-9)

    sample(1)
    began, each = time.monotonic(), sample(1)
    span = seconds * (1 - WARM_UP_SHARE) / SAMPLES
    while time.monotonic() - began < seconds * WARM_UP_SHARE:
        each = sample(max(1, round(span / 2 / each)))
    # A slow format (fp64 on a gaming card) gets fewer samples rather than more time.
    samples = max(3, min(SAMPLES, int(span * SAMPLES / each)))
    rates = tuple(amount / sample(max(1, round(span / each))) for _ in range(samples))
    return Measured(rates, began, time.monotonic())


def peak_rates(
    timer: Timer, copy: Callable[[int, bool], object], size: int, seconds: float
) -> Measured:
    """Host link rates: the fastest small copy of each batch, then one copy of the whole buffer.

    ``copy(count, back)`` copies the first bytes of the source to the target, or back.
    Other processes' memory traffic slows a long copy by up to 40%. A small piece copied back and
    forth can stay in the CPU's cache, and is hardly slowed. On a very fast link the whole buffer is
    faster.
    """
    piece = min(PIECE_BYTES, size)
    trip: list[Work] = [lambda: copy(piece, False), lambda: copy(piece, True)]
    began, rates = time.monotonic(), []
    while time.monotonic() - began < seconds:
        rates.append(piece / max(min(timer.timed_each(trip * TRIPS)[::2]), 1e-9))
    rates.append(size / max(timer.timed(lambda: copy(size, False)), 1e-9))
    return Measured(tuple(rates), began, time.monotonic())

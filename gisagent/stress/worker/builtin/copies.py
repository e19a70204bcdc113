"""Measures copies within a card, between cards and over the host link, and checks their data."""

from __future__ import annotations

import contextlib
import random
from typing import Iterator

from ..errors import WrongResultError
from ..protocol import Measured
from ..sampling import peak_rates, sample_rates
from .gpu import Gpu
from .layout import Pass, Pattern

_ZEROS = Pattern()


class Buffer:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu, self.size = gpu, size
        self.address = gpu.allocate(size)

    def fill(self, pattern: Pattern) -> None:
        """It waits, because another card's copy would not."""
        how = Pass(stride=1, written=pattern, writes=True)
        self._gpu.timed(lambda: self._gpu.test_memory(self.address, self.size, how))

    def check(self, pattern: Pattern) -> None:
        self._gpu.test_memory(self.address, self.size, Pass(stride=1, checked=pattern, checks=True))
        if self._gpu.take_memory_faults().count:
            raise WrongResultError("a copy differs from its source")


@contextlib.contextmanager
def _holding(gpu: Gpu, size: int, pattern: Pattern) -> Iterator[Buffer]:
    buffer = Buffer(gpu, size)
    try:
        buffer.fill(pattern)
        yield buffer
    finally:
        gpu.free(buffer.address)


def _random_data() -> Pattern:
    """New each time, so that what an earlier copy left behind cannot pass."""
    return Pattern(random.getrandbits(64) | 1, random.getrandbits(64))


def between_cards(gpu: Gpu, other: Gpu, size: int, seconds: float) -> Measured:
    data = _random_data()
    # Within a card, each byte is read and written.
    moved = 2 * size if other is gpu else size
    with _holding(gpu, size, data) as source, _holding(other, size, _ZEROS) as target:
        rates = sample_rates(
            gpu, lambda: gpu.copy(target.address, source.address, size), moved, seconds
        )
        target.check(data)
    return rates


def over_host_link(gpu: Gpu, host: int, size: int, to_device: bool, seconds: float) -> Measured:
    data = _random_data()
    with _holding(gpu, size, data) as card:
        source, target = (host, card.address) if to_device else (card.address, host)

        def copy(count: int, back: bool) -> None:
            gpu.copy(*((source, target) if back else (target, source)), count)

        def return_trip() -> None:
            copy(size, True)

        if to_device:
            return_trip()
            card.fill(_ZEROS)
        rates = peak_rates(gpu, copy, size, seconds)
        if not to_device:
            card.fill(_ZEROS)
            return_trip()
        card.check(data)
    return rates

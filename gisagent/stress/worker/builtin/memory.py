"""The memory test. Each pass checks the last pattern and writes the next.

A pattern stays in place while the other tests heat the card, until its block is checked again.
"""

from __future__ import annotations

import math
import random
from typing import NamedTuple

from ..blocks import plan_blocks
from ..protocol import MemoryTotals, WrongWord
from .arithmetic import ALL_BITS
from .gpu import Gpu, OutOfMemoryError
from .layout import CHUNK_BYTES, KEPT_FAULTS, Pass, Pattern

# (the data, whether it is inverted, the order of the pass that writes it)
PATTERNS = (
    ("address", False, "up"),
    ("address", True, "down"),
    # Moving inversions: a write that disturbs another word is found, whichever side that is on.
    ("one bit of each byte", False, "up"),
    ("one bit of each byte", True, "up"),
    ("one bit of each byte", False, "down"),
    ("random", False, "scattered"),
    ("random", True, "scattered"),
)


class Block(NamedTuple):
    address: int
    offset: int
    size: int


class MemoryTest:
    def __init__(self, gpu: Gpu, wanted_bytes: int, seed: int) -> None:
        self._gpu, self._seed = gpu, seed
        self._blocks = _allocate(gpu, wanted_bytes)
        self.size = sum(block.size for block in self._blocks)
        self._visits = self._wrong_words = self._moved_bytes = 0
        self._seconds = 0.0
        self._faults: list[WrongWord] = []
        # Waited for, or it would count against the speed of the work that comes next.
        gpu.timed(self._write_first_pattern)

    @property
    def passes(self) -> int:
        """Patterns that were written to all of the memory and read back."""
        return self._visits // len(self._blocks) if self._blocks else 0

    def step(self) -> float:
        number, place = self.passes + 1, self._visits % len(self._blocks)
        block = self._blocks[~place if _order(number) == "down" else place]
        how = self._pass(block, number)
        seconds = self._gpu.timed(lambda: self._gpu.test_memory(block.address, block.size, how))
        found = self._gpu.take_memory_faults()
        self._wrong_words += found.count
        for fault in found.first[: min(found.count, KEPT_FAULTS - len(self._faults))]:
            self._faults.append(WrongWord.of(fault.offset, fault.expected, fault.got))
        self._visits += 1
        self._moved_bytes += 2 * block.size
        self._seconds += seconds
        return seconds

    def finish(self) -> None:
        begun = -(-self._visits // len(self._blocks))
        while self.passes < max(begun + 1, len(PATTERNS)):
            self.step()

    def corrupt(self, draw: random.Random) -> None:
        block = draw.choice(self._blocks)
        self._gpu.flip_bit(block.address + draw.randrange(0, block.size, 8), draw.randrange(64))

    def totals(self) -> MemoryTotals:
        work = self.size, self.passes, self._moved_bytes, self._seconds
        return MemoryTotals(*work, self._wrong_words, tuple(self._faults))

    def _write_first_pattern(self) -> None:
        for block in self._blocks:
            self._gpu.test_memory(block.address, block.size, self._pass(block, 0))

    def _pass(self, block: Block, number: int) -> Pass:
        chunks, order = block.size // CHUNK_BYTES, _order(number)
        stride, start = (chunks - 1, chunks - 1) if order == "down" else (1, 0)
        if order == "scattered":
            # A stride with no factor in common with the count reaches every chunk once.
            start = random.Random(self._seed + number).randrange(chunks)
            stride = next(
                n for n in range(chunks * 5 // 13, chunks + 1) if math.gcd(n, chunks) == 1
            )
        checked, written = self._pattern(number - 1), self._pattern(number)
        return Pass(block.offset, stride, start, checked, written, number > 0, True)

    def _pattern(self, number: int) -> Pattern:
        lap, place = divmod(number, len(PATTERNS))
        data, inverted, _ = PATTERNS[place]
        draw = random.Random(self._seed + lap)
        multiplier, key = {
            "address": (1, 0),
            "one bit of each byte": (0, 0x0101010101010101 << lap % 8),
            "random": (draw.getrandbits(64) | 1, draw.getrandbits(64)),
        }[data]
        return Pattern(multiplier, key ^ ALL_BITS * inverted)


def _order(number: int) -> str:
    return PATTERNS[number % len(PATTERNS)][2]


def _allocate(gpu: Gpu, wanted_bytes: int) -> list[Block]:
    """Blocks up to `wanted_bytes`; fewer if the card runs out first."""
    blocks: list[Block] = []
    for offset, size in plan_blocks(wanted_bytes, CHUNK_BYTES):
        try:
            blocks.append(Block(gpu.allocate(size), offset, size))
        except OutOfMemoryError:
            if blocks:  # Another process took the free memory: release a block to work in.
                gpu.free(blocks.pop().address)
            break
    return blocks

"""The memory test: a pattern made from each word's address, then its inverse.

A word holds `key[row] ^ key[column]`, so all words differ and an addressing fault is detected. The
pattern stays in place while the products heat the card, until its block is checked again.
"""

from __future__ import annotations

import random

import torch

from ..blocks import plan_blocks
from ..protocol import MemoryTotals, WrongWord
from .device import Device
from .faults import flip_bit

WORD = 8
ROW_WORDS = 1 << 11
ROW_BYTES = ROW_WORDS * WORD
# A visit reads the pattern, writes and reads it with the column's part removed, and writes
# the next one.
TRANSFERS_PER_VISIT = 4
LEAST_PASSES = 3


class Block:
    def __init__(self, words: torch.Tensor, first_row: int) -> None:
        self.words = words
        self.rows = torch.arange(len(words), device=words.device) + first_row
        self.offset = first_row * ROW_BYTES
        self.size = len(words) * ROW_BYTES
        self.visits = 0
        self.row_keys = self.column_keys = self.rows  # Until the first write.


class MemoryTest:
    def __init__(self, device: Device, wanted_bytes: int, seed: int) -> None:
        self.blocks = _allocate(device, wanted_bytes)
        self.size = sum(block.size for block in self.blocks)
        self.visits = self.wrong_words = self.moved_bytes = 0
        self.seconds = 0.0
        self.faults: list[WrongWord] = []
        self._device, self._seed = device, seed
        self._columns = torch.arange(ROW_WORDS, device=device.where)
        # Waited for, or it would count against the speed of the work that comes next.
        device.timed(self._write_first_pattern)

    @property
    def passes(self) -> int:
        """Patterns that were written to all of the memory and read back."""
        return self.visits // len(self.blocks) if self.blocks else 0

    def sweep(self) -> None:
        for _ in self.blocks:
            self.step()

    def finish(self) -> None:
        for _ in range(max(1, LEAST_PASSES - self.passes)):
            self.sweep()

    def corrupt(self, draw: random.Random) -> None:
        flip_bit(draw.choice(self.blocks).words, draw)

    def totals(self) -> MemoryTotals:
        work = self.size, self.passes, self.moved_bytes, self.seconds
        return MemoryTotals(*work, self.wrong_words, tuple(self.faults))

    def step(self) -> float:
        """Checks the next block and gives it its next pattern. Returns the seconds it took."""
        block = self.blocks[self.visits % len(self.blocks)]
        seconds = self._device.timed(lambda: self._visit(block))
        if self.passes:  # The first pass also loads the kernels, which says nothing of the memory.
            self.seconds += seconds
            self.moved_bytes += TRANSFERS_PER_VISIT * block.size
        self.visits += 1
        return seconds

    def _visit(self, block: Block) -> None:
        # torch cannot compare with a pattern without storing it. XORing out the column keys in
        # place leaves one value per row, which must equal both the row's minimum and its maximum.
        block.words.bitwise_xor_(block.column_keys)
        low, high = _row_range(block.words)
        bad_rows = (low != block.row_keys) | (high != block.row_keys)
        if bad_rows.any():
            self._note_fault(block, bad_rows)
        block.visits += 1
        self._write(block)

    def _write_first_pattern(self) -> None:
        for block in self.blocks:
            self._write(block)

    def _write(self, block: Block) -> None:
        pattern, inverted = divmod(block.visits, 2)
        if inverted:
            block.row_keys = ~block.row_keys
        else:
            # Multiplying by an odd number spreads an address over all 64 bits, and keeps
            # different addresses different.
            draw = random.Random(self._seed + pattern)
            block.row_keys = (block.rows + 1) * (draw.getrandbits(63) | 1)
            block.column_keys = self._columns * (draw.getrandbits(63) | 1)
        torch.bitwise_xor(block.row_keys[:, None], block.column_keys, out=block.words)

    def _note_fault(self, block: Block, bad_rows: torch.Tensor) -> None:
        rows = bad_rows.nonzero().view(-1)
        count = 0
        for some in rows.split(64):  # Little memory is free for temporaries.
            count += int((block.words[some] != block.row_keys[some, None]).sum())
        # A word that read wrong once and right the next time is a fault all the same.
        self.wrong_words += max(count, 1)
        if not self.faults:
            row = int(rows[0])
            flipped = block.words[row] ^ block.row_keys[row]
            column = int((flipped != 0).int().argmax())
            offset = block.offset + row * ROW_BYTES + column * WORD
            expected = int(block.row_keys[row] ^ block.column_keys[column])
            self.faults.append(WrongWord.of(offset, expected, expected ^ int(flipped[column])))


def _row_range(words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # torch 1.8 has this under its private name only.
    aminmax = getattr(torch, "aminmax", None) or torch._aminmax
    low, high = aminmax(words, dim=1)
    return low, high


def _allocate(device: Device, wanted_bytes: int) -> list[Block]:
    """Blocks up to `wanted_bytes`; fewer if the card runs out first."""
    blocks: list[Block] = []
    for offset, size in plan_blocks(wanted_bytes, ROW_BYTES):
        rows = size // ROW_BYTES
        try:
            words = torch.empty((rows, ROW_WORDS), dtype=torch.int64, device=device.where)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            del blocks[-1:]  # Another process took the free memory: release a block to work in.
            break
        blocks.append(Block(words, offset // ROW_BYTES))
    return blocks

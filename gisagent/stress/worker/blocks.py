"""Divides the memory to test into blocks, for every engine."""

from __future__ import annotations

from typing import Iterator

from .sampling import MIB

# The card idles while the host launches a block and looks at its result, so blocks are large.
LARGEST_BLOCK_BYTES = 8192 * MIB
ALLOCATION_UNIT = 2 * MIB


def plan_blocks(wanted_bytes: int, multiple: int) -> Iterator[tuple[int, int]]:
    """Each block's offset and size, in bytes. Together they are a whole `multiple`."""
    wanted = -(-wanted_bytes // multiple) * multiple
    step = max(1, min(wanted // 16, LARGEST_BLOCK_BYTES) // ALLOCATION_UNIT) * ALLOCATION_UNIT
    return ((offset, min(step, wanted - offset)) for offset in range(0, wanted, step))

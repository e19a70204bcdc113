"""Checks of a product that do not rely on the multiplier under test.

Comparing a product with an earlier one misses a fault that repeats. Two checks close that
gap: a product whose answer is known to the last bit, and checksums of the real one.
"""

from __future__ import annotations

import math
from typing import Iterator

import torch

TERMS = 27  # Odd, and few enough that 27 * 3 * 3 fits the 8 bits of bf16.
GROUP = 64  # Columns in one checksum.
SLAB_ELEMENTS = 1 << 24


def slabs(matrix: torch.Tensor) -> Iterator[slice]:
    """Ranges of rows small enough that their wider copies need little memory."""
    rows, width = matrix.shape
    step = max(1, SLAB_ELEMENTS // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def _odd_integers(bits: int, like: torch.Tensor) -> torch.Tensor:
    half = 1 << (bits - 1)
    return torch.randint(-half, half, like.shape, device=like.device, dtype=torch.int32) * 2 + 1


def pose_known_answer(
    left: torch.Tensor, right: torch.Tensor, answer: torch.Tensor, bits: int
) -> None:
    """Fills the operands, and `answer` with `left @ right.T` worked out in integers.

    Each result is a sum of a few small odd products. So it is exact in any order and at any
    accumulator width, and it is never zero, whose sign could flip unseen.
    """
    columns, depth = right.shape
    terms = min(TERMS, depth - 1 + depth % 2)
    stride = depth // terms
    places = torch.randint(stride, (columns, terms), device=right.device)
    places += torch.arange(terms, device=right.device) * stride
    weights = _odd_integers(bits, places).long()
    for rows in slabs(right):
        sparse = torch.zeros(right[rows].shape, device=right.device)
        right[rows] = sparse.scatter_(1, places[rows], weights[rows].float()).to(right.dtype)
    for rows in slabs(left):
        values = _odd_integers(bits, left[rows])
        left[rows] = values.float().to(left.dtype)
        total = torch.zeros(answer[rows].shape, dtype=torch.int64, device=left.device)
        for term in range(terms):
            total += values.index_select(1, places[:, term]) * weights[:, term]
        answer[rows] = total.double().to(answer.dtype)


def _group_sums(matrix: torch.Tensor) -> torch.Tensor:
    """Sums each GROUP rows, in fp64."""
    rows = matrix.shape[0]
    if rows % GROUP:
        matrix = torch.cat(
            [matrix.double(), matrix.new_zeros(-rows % GROUP, matrix.shape[1]).double()]
        )
    return matrix.double().reshape(-1, GROUP, matrix.shape[1]).sum(1)


def checksum_error(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor) -> float:
    """The worst gap between sums of `product` and the same sums made from the operands.

    The unit is the standard deviation of such a sum for standard normal operands. NaN in
    the product gives NaN.
    """
    step = GROUP * max(1, SLAB_ELEMENTS // (GROUP * right.shape[1]))
    summed = torch.cat([_group_sums(part) for part in right.split(step)])
    gaps = [
        (summed @ left[rows].double().t() - _group_sums(product[rows].t())).abs().max()
        for rows in slabs(left)
    ]
    return float(torch.stack(gaps).max()) / math.sqrt(GROUP * left.shape[1])

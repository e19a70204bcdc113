"""Matrix products, each compared bit for bit on the device with a verified reference."""

from __future__ import annotations

import contextlib
from typing import Callable, Sequence

import torch

from . import reference
from .device import Device, as_bits, as_words
from .formats import Format, Shape

# Products alternate between two views of the left operand, this many rows apart. Their results
# differ everywhere, so a tile left over from the previous product fails the check.
SHIFT = 64


def random_operand(row: Format, size: Sequence[int], device: Device) -> torch.Tensor:
    """Standard normal values that the format holds exactly."""
    drawn = torch.float64 if row.name == "fp64" else torch.float32
    values = torch.randn(tuple(size), dtype=drawn, device=device.where)
    if row.name == "tf32":
        # The multiplier drops these 13 bits, and the checksums would not.
        as_bits(values).bitwise_and_(-(1 << 13))
    return values.to(getattr(torch, row.operand))


class Products:
    def __init__(
        self,
        device: Device,
        row: Format,
        shape: Shape,
        tamper: Callable[[torch.Tensor], None],
    ) -> None:
        self.shape = shape
        self.done = 0
        self._device, self._format, self._tamper = device, row, tamper
        operand, result = getattr(torch, row.operand), getattr(torch, row.result)

        def empty(dtype: torch.dtype, *size: int) -> torch.Tensor:
            return torch.empty(size, dtype=dtype, device=device.where)

        def deep(length: int, depth_first: bool) -> torch.Tensor:
            if depth_first:
                return empty(operand, shape.depth, length).t()
            return empty(operand, length, shape.depth)

        self._left = deep(shape.rows + SHIFT, row.layout[0] == "T")
        self._lefts = (self._left[:-SHIFT], self._left[SHIFT:])
        self._right = deep(shape.columns, row.layout[1] == "N")
        self._result = empty(result, shape.rows, shape.columns)
        self._references = [empty(result, shape.rows, shape.columns) for _ in self._lefts]
        self._result_words = as_words(self._result)
        self._reference_words = [as_words(each) for each in self._references]
        # Padded, so that the flags can be read eight at a time.
        words = self._result_words.numel()
        flags = empty(torch.bool, words + -words % 8).zero_()
        self._differs = flags[:words]
        self._packed_flags = flags.view(torch.int64) if _views_resize() else flags
        self._wrong = empty(torch.int64, 1).zero_()
        self._scale = torch.ones((), device=device.where)

        settings = torch.backends.cuda.matmul
        settings.allow_tf32 = row.name == "tf32"
        for flag in ("fp16", "bf16"):
            with contextlib.suppress(AssertionError, AttributeError):  # Old torch lacks these.
                setattr(settings, f"allow_{flag}_reduced_precision_reduction", False)

    def prove(self) -> str | None:
        """Generate new operands and verify their references. Returns the error, if any."""
        answer = self._references[0]
        reference.pose_known_answer(self._lefts[0], self._right, answer, self._format.exact_bits)
        self.multiply(0)
        wrong = int(torch.ne(self._result_words, self._reference_words[0]).sum())

        for operand in (self._left, self._right):
            for rows in reference.slabs(operand):
                operand[rows] = random_operand(self._format, operand[rows].shape, self._device)
        errors = []
        for turn, left in enumerate(self._lefts):
            self.multiply(turn)
            self._references[turn].copy_(self._result)
            errors.append(reference.checksum_error(left, self._right, self._references[turn]))
        if wrong:
            return "a product with a known answer came out wrong"
        if not all(error <= self._format.tolerance for error in errors):  # NaN fails too.
            return "a product does not match the checksums of its operands"
        return None

    def multiply(self, turn: int) -> None:
        left, right = self._lefts[turn], self._right.t()
        if self._device.simulated and left.element_size() < 4:
            # A CPU lacks these types; a GPU, too, sums them in fp32.
            self._result.copy_(torch.mm(left.float(), right.float()))
        elif self._format.name == "fp8":
            torch._scaled_mm(
                left,
                right,
                scale_a=self._scale,
                scale_b=self._scale,
                out_dtype=self._result.dtype,
                out=self._result,
            )
        else:
            torch.mm(left, right, out=self._result)
        self._tamper(self._result)

    def run(self, count: int) -> None:
        """Queues `count` products with their checks, and waits for none."""
        for _ in range(count):
            turn = self.done % 2
            self.multiply(turn)
            torch.ne(self._result_words, self._reference_words[turn], out=self._differs)
            self._wrong += self._packed_flags.max() != 0
            self.done += 1

    def wrong(self) -> int:
        """How many products so far differed from their reference."""
        return int(self._wrong)


def _views_resize() -> bool:
    return len(as_words(torch.zeros(4, dtype=torch.int16))) == 1

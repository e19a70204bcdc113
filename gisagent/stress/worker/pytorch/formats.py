"""The number formats, and the matrix shape that loads a card most in each."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

from ..errors import UnsupportedError
from .device import Device


class Format(NamedTuple):
    name: str
    operand: str  # torch's names for the types
    result: str
    capability: tuple[int, int]  # the first GPU generation that has it
    depth: int  # inner dimension: a large one makes the check cheap relative to the product
    layout: str  # which operands are transposed, as in BLAS: the fastest for this format
    exact_bits: int  # integers of this width give known answers with no rounding at all
    tolerance: float  # checksum error allowed, in standard deviations of a checksum
    paced: tuple[int, int] = (8192, 4096)  # the depth and the columns in a paced load


FORMATS = {
    row.name: row
    for row in (
        Format("fp64", "float64", "float64", (0, 0), 16384, "NN", 23, 1e-11, (2048, 1024)),
        Format("fp32", "float32", "float32", (0, 0), 32768, "TN", 8, 1e-3, (1024, 1024)),
        Format("tf32", "float32", "float32", (8, 0), 65536, "NT", 8, 0.02),
        Format("fp16", "float16", "float16", (5, 3), 65536, "TN", 3, 0.05),
        Format("bf16", "bfloat16", "bfloat16", (8, 0), 65536, "NN", 2, 0.1),
        Format("fp8", "float8_e4m3fn", "bfloat16", (8, 9), 65536, "NT", 2, 0.1),
    )
}


# torch has the type from 2.1, but until 2.5 its product takes other arguments.
FP8_TORCH = (2, 5)


class Shape(NamedTuple):
    rows: int
    depth: int
    columns: int

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.depth * self.columns


def hardest(device: Device) -> str:
    """The format that draws the most power: one that uses tensor cores, if the card has them.

    Cards before Volta, and the GTX 16 series, have none.
    """
    if device.simulated or device.capability < (7, 0) or "GTX" in device.name:
        return "fp32"
    # The H100 and H200 reach their power limit in fp64, and stay 1 to 7% below it in narrower
    # formats. This is not true of all Hopper cards: the H20 and H800 have almost no fp64.
    return "fp64" if re.search("H[12]00", device.name) else "fp16"


def supported(name: str, device: Device) -> Format:
    row = FORMATS[name]
    if device.capability < row.capability:
        raise UnsupportedError(
            "{} needs compute capability {}.{}, and this card has {}.{}".format(
                name, *row.capability, *device.capability
            )
        )
    version = tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))
    if name == "fp8" and version < FP8_TORCH:
        raise UnsupportedError(
            "fp8 needs torch {}.{} or later, and this is {}".format(*FP8_TORCH, torch.__version__)
        )
    return row


def operand_bytes(row: Format, shape: Shape) -> int:
    """Both operands, the result and its two references."""
    operand, result = (
        torch.empty(0, dtype=getattr(torch, name)).element_size()
        for name in (row.operand, row.result)
    )
    rows, depth, columns = shape
    return int((rows + columns) * depth * operand + 3 * rows * columns * result)


def choose_shape(row: Format, device: Device, size: int | None, paced: bool = False) -> Shape:
    if size:
        if row.name == "fp8" and size % 16:
            raise UnsupportedError("fp8 needs a size that is a multiple of 16")
        return Shape(size, size, size)
    if device.simulated:
        return Shape(64, 128, 64)
    # Rows in proportion to the multiprocessors leave none idle in the last wave of tiles.
    # cuBLAS's fastest tf32 kernel is the exception: it is chosen for a square result.
    shape = Shape(4096 if row.name == "tf32" else 64 * device.processors, row.depth, 4096)
    if paced:  # Products of about a millisecond allow many pauses within one reading.
        shape = Shape(shape.rows, *row.paced)
    budget = device.free_bytes() // device.sharers // 12
    while operand_bytes(row, shape) > budget and shape.columns > 256:
        if shape.depth > shape.columns:
            shape = shape._replace(depth=shape.depth // 2)
        else:
            shape = shape._replace(columns=shape.columns // 2)
    return shape

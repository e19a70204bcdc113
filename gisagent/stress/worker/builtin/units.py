"""The units of an SM that the builtin engine tests, a row each."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from . import answers
from .arithmetic import BF16, FP8, FP16, FP32, FP64, INT8, INT32, Float, Integer, Masks, masks
from .modules import MODULES, Capability, Module, choose

# Turing chips that have no tensor cores, and run their instructions on the other units.
_NO_TENSOR_CORES = re.compile(r"GTX|MX[45]50|\bT(400|500|550|600|1000|1200|2000)\b|CMP 30HX")


class Unit(NamedTuple):
    name: str
    work: str
    examiner: answers.Examiner
    # The first module that has it.
    module: str = "sm_50"
    operand: Float | Integer = INT32
    addend: Float | Integer = INT32

    @property
    def is_tensor(self) -> bool:
        return self.name.startswith("tensor_")


def _fma(name: str, kind: Float, module: str = "sm_50") -> Unit:
    return Unit(name, "Multiply, and fused multiply-add", answers.Fma(kind), module, kind, kind)


def _matrix(
    name: str, module: str, operand: Float | Integer, addend: Float | Integer, exact_bits: int
) -> Unit:
    examiner = answers.Matrix(operand, addend, exact_bits)
    return Unit(f"tensor_{name}", "Matrix multiply-add", examiner, module, operand, addend)


_STORAGE = answers.Words(answers.storage)

# In the order of the enum in kernels/units.cu.
# fmt: off
ROWS = (
    _fma("fp64", FP64),
    _fma("fp32", FP32),
    _fma("fp16", FP16, "sm_53"),
    Unit("int32", "Multiply, add, shift, compare and logic", answers.Words(answers.integers)),
    Unit("sfu", "Reciprocal, root, power of two, logarithm, sine and cosine",
         answers.SpecialFunctions(), operand=FP32, addend=FP32),
    _matrix("fp64", "sm_80", FP64, FP64, 23),
    _matrix("tf32", "sm_80", FP32, FP32, 8),
    _matrix("fp16", "sm_70", FP16, FP32, 8),
    _matrix("bf16", "sm_80", BF16, FP32, 8),
    _matrix("int8", "sm_75", INT8, INT32, 7),
    # Ada and Hopper keep only 14 bits of an fp8 sum.
    _matrix("fp8", "sm_89", FP8, FP32, 3),
    Unit("shared_memory", "Writes all that a block may have, and reads it back", _STORAGE),
    Unit("shuffle", "Sends values to each other lane, and back", answers.Words(answers.shuffle)),
    Unit("atomics", "Add, XOR and compare-and-swap, in shared and global memory",
         answers.Words(answers.atomics)),
    Unit("l2_cache", "Writes 64 KiB for each SM, and reads it back past L1", _STORAGE),
)
# fmt: on
UNITS = {row.name: row for row in ROWS}
# Two more ways to run a unit. The second has a kernel of its own, so nothing can run beside it.
HEATER, BOTH_PIPES = "heater", "fp16_in_both_pipes"
# By the kernel's name for some work: the unit that does it.
ROUTINES = {**{name: name for name in UNITS}, HEATER: "tensor_fp16", BOTH_PIPES: "fp16"}
NUMBERS = {name: number for number, name in enumerate(ROUTINES)}


@lru_cache(maxsize=None)
def operand_masks(name: str, values: str) -> list[Masks]:
    a, b, c = masks(UNITS[name].operand, UNITS[name].addend, values)
    if name == "sfu":  # Its operand is a ^ b ^ c, so b may only stir the mantissa.
        return [a, (0x007FFFFF_007FFFFF & a[0], 0), (0, 0)]
    return [a, b, c]


def why_not(unit: Unit, card_name: str, capability: Capability, cuda_version: int) -> str | None:
    """Why a card with this driver cannot run the unit, if it cannot."""

    def has_it(module: Module | None) -> bool:
        targets = [each.target for each in MODULES]
        return module is not None and targets.index(module.target) >= targets.index(unit.module)

    best = choose(capability, max(module.cuda_version for module in MODULES))
    if unit.name == "tensor_fp8" and capability[0] in (10, 11):
        return "this card's fp8 needs instructions that the engine does not have"
    if not best or not has_it(best) or (unit.is_tensor and _NO_TENSOR_CORES.search(card_name)):
        return "this card does not have it"
    if not has_it(choose(capability, cuda_version)):
        major, minor = divmod(best.cuda_version // 10, 100)
        return f"it needs a driver for CUDA {major}.{minor}"
    return None

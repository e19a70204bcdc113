"""Puts an injected fault into torch's tensors."""

from __future__ import annotations

import random

import torch

from ..faults import Fault
from .device import as_bits


def flip_bit(tensor: torch.Tensor, draw: random.Random) -> None:
    bits = as_bits(tensor).view(-1)
    width = 8 * bits.element_size()
    place, bit = draw.randrange(bits.numel()), draw.randrange(width)
    bits[place : place + 1].bitwise_xor_(-(1 << bit) if bit == width - 1 else 1 << bit)


def tamper(fault: Fault, result: torch.Tensor) -> None:
    """Corrupt a product before it is checked, if a fault is due."""
    if fault.kind == "repeat" or fault.take("flip"):
        flip_bit(result, fault.draw())
    elif fault.take("nan"):
        result.view(-1)[fault.draw().randrange(result.numel())] = float("nan")

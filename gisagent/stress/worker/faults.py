"""Injects faults, to show that the checks catch them. None affects the hardware."""

from __future__ import annotations

import os
import random
import signal
import time
from typing import Iterable

import torch

from .device import as_bits

# Real error messages from torch, for use with the simulator.
START_ERRORS = {
    "no-cuda": "CUDA driver initialization failed, you might not have a CUDA gpu.",
    "no-kernel": "CUDA error: no kernel image is available for execution on the device",
    "no-fabric": "cudaGetDeviceCount() failed. Error 802: system not yet initialized",
}


def flip_bit(tensor: torch.Tensor, draw: random.Random) -> None:
    bits = as_bits(tensor).view(-1)
    width = 8 * bits.element_size()
    place, bit = draw.randrange(bits.numel()), draw.randrange(width)
    bits[place : place + 1].bitwise_xor_(-(1 << bit) if bit == width - 1 else 1 << bit)


class Fault:
    """An injected fault. It fires once, in the next burst; `repeat` affects every product."""

    def __init__(self, kind: str | None, seed: int) -> None:
        self._seed = seed
        self.arm(kind)

    def arm(self, kind: str | None) -> None:
        self.kind = kind
        self._due = self._spent = False
        if kind in START_ERRORS:
            raise RuntimeError(START_ERRORS[kind])

    def tamper(self, result: torch.Tensor) -> None:
        """Corrupt a product before it is checked."""
        if self.kind is None:
            return
        draw = random.Random(self._seed)
        if self.kind == "repeat" or (self.kind == "flip" and self._due):
            flip_bit(result, draw)
        elif self.kind == "nan" and self._due:
            result.view(-1)[draw.randrange(result.numel())] = float("nan")
        self._due = False

    def strike(self, memory: Iterable[torch.Tensor] = ()) -> None:
        if self._spent:
            return
        self._due = self._spent = True
        if self.kind == "memory" and (blocks := list(memory)):
            draw = random.Random(self._seed)
            flip_bit(draw.choice(blocks), draw)
        elif self.kind == "cuda-error":
            raise RuntimeError("CUDA error: unspecified launch failure")
        elif self.kind == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        while self.kind == "hang":
            time.sleep(60)

"""Injects faults, to show that the checks catch them. None affects the hardware."""

from __future__ import annotations

import os
import random
import signal
import time

# Real error messages, for use with the simulator.
START_ERRORS = {
    "no-cuda": "CUDA driver initialization failed, you might not have a CUDA gpu.",
    "no-kernel": "CUDA error: no kernel image is available for execution on the device",
    "no-fabric": "cudaGetDeviceCount() failed. Error 802: system not yet initialized",
    "no-jit": "CUDA error 221 in cuModuleLoadDataEx: PTX JIT compiler library not found",
}


class Fault:
    """An injected fault. It fires once, after `strike`; `repeat` affects every result."""

    def __init__(self, kind: str | None, seed: int) -> None:
        self._seed = seed
        self.arm(kind)

    def arm(self, kind: str | None) -> None:
        self.kind = kind
        self._due = self._struck = False
        if kind in START_ERRORS:
            raise RuntimeError(START_ERRORS[kind])

    def draw(self) -> random.Random:
        """Chooses where the fault goes, the same each time."""
        return random.Random(self._seed)

    def take(self, *kinds: str) -> bool:
        """True once, for the first test that can inject a fault of this kind."""
        taken = self._due and (self.kind or "").partition(":")[0] in kinds
        self._due = self._due and not taken
        return taken

    def strike(self) -> None:
        """Call it once the work is under way."""
        if self._struck:
            return
        self._due = self._struck = True
        if self.kind == "cuda-error":
            raise RuntimeError("CUDA error: unspecified launch failure")
        if self.kind == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        while self.kind == "hang":
            time.sleep(60)

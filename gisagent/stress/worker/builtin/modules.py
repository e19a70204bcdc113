"""The PTX modules that ship with gisagent, and which of them suits a card and its driver."""

from __future__ import annotations

import os
from typing import Callable, NamedTuple, Tuple

Capability = Tuple[int, int]

FOLDER = os.path.join(os.path.dirname(__file__), "kernels")


class Module(NamedTuple):
    target: str
    # The lowest PTX version that has the module's instructions, and the first CUDA that reads it.
    ptx_version: str
    cuda_version: int
    suits: Callable[[Capability], bool]

    @property
    def path(self) -> str:
        return os.path.join(FOLDER, self.target + ".ptx")


def _since(major: int, minor: int) -> Callable[[Capability], bool]:
    return lambda capability: capability >= (major, minor)


def has_fp8_mma(capability: Capability) -> bool:
    """On Hopper and on Blackwell's data centre cards, the driver turns an fp8 `mma` into fp16."""
    return capability == (8, 9) or capability >= (12, 0)


# Each has all the instructions of those before it. Driver 460 is CUDA 11.2.
MODULES = (
    Module("sm_50", "6.0", 9000, _since(5, 0)),
    Module("sm_53", "6.0", 9000, _since(5, 3)),
    Module("sm_70", "6.4", 10010, _since(7, 0)),
    Module("sm_75", "6.5", 10020, _since(7, 5)),
    Module("sm_80", "7.0", 11000, _since(8, 0)),
    Module("sm_89", "8.4", 12040, has_fp8_mma),
    Module("sm_90a", "8.0", 12000, lambda capability: capability == (9, 0)),
)


def choose(capability: Capability, cuda_version: int) -> Module | None:
    fitting = [m for m in MODULES if m.suits(capability) and m.cuda_version <= cuda_version]
    return fitting[-1] if fitting else None

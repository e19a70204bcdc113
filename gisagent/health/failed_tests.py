"""A failed stress run as a problem, which stands until a pass that is as long and as wide."""

from collections.abc import Collection
from dataclasses import dataclass

from gisagent.health.rules import REPLACE
from gisagent.model.health import Problem

CODE = "stress_failed"
# A run's other reasons to fail are problems of their own, or limits that its caller chose.
_WRONG = {"wrong_result", "wrong_reference", "memory_error"}
_BROKE_DOWN = {"hang", "cuda_error"}
# Two runs with the same flags differ a little in their time and in the memory that they find free.
_NEARLY = 0.9


@dataclass(frozen=True)
class StressRun:
    # Of the card or slice that was loaded.
    uuid: str
    # Of torch's products, or without them, the builtin engine's name for its speed.
    dtype: str | None
    seconds: float
    memory_bytes: float = 0
    # Whether --util or --power held the load down.
    held: bool = False
    units: tuple[str, ...] = ()
    pulsed: bool = False

    def covers(self, failed: "StressRun") -> bool:
        no_products = failed.dtype is None or failed.dtype.startswith("builtin_")
        same_work = (no_products or failed.dtype == self.dtype) and {*failed.units} <= {*self.units}
        alike = (self.uuid, self.pulsed) == (failed.uuid, failed.pulsed) and same_work
        as_long = self.seconds >= failed.seconds * _NEARLY
        as_wide = self.memory_bytes >= failed.memory_bytes * _NEARLY and self.held <= failed.held
        return alike and as_long and as_wide


def problem_of(reasons: Collection[str]) -> Problem | None:
    if not _WRONG.isdisjoint(reasons):
        return Problem(CODE, "failure", "it gave wrong results under stress", REPLACE, "replace")
    if not _BROKE_DOWN.isdisjoint(reasons):
        step = "Look for XIDs in dmesg, reset the GPU, and repeat the stress run."
        return Problem(CODE, "failure", "it hung or raised an error under stress", step, "inspect")
    return None

"""A failed stress run as a problem, which stands until a pass that is as long and as wide."""

from collections.abc import Collection
from dataclasses import dataclass

from gisagent.model.health import Problem

CODE = "stress_failed"
# A run's other reasons to fail are problems of their own, or limits that its caller chose.
_WRONG = {"wrong_result", "wrong_reference", "memory_error"}
_BROKE_DOWN = {"hang", "cuda_error"}
# Two runs of one --duration differ a little in the time that they measure.
_AS_LONG = 0.9


@dataclass(frozen=True)
class StressRun:
    # Of the card or slice that was loaded.
    uuid: str
    dtype: str | None
    seconds: float

    def covers(self, failed: "StressRun") -> bool:
        alike = self.uuid == failed.uuid and failed.dtype in (None, self.dtype)
        return alike and self.seconds >= failed.seconds * _AS_LONG


def problem_of(reasons: Collection[str]) -> Problem | None:
    if not _WRONG.isdisjoint(reasons):
        step = "Replace the card. `gisagent history --bundle FILE` gathers the evidence."
        return Problem(CODE, "failure", "it gave wrong results under stress", step, "replace")
    if not _BROKE_DOWN.isdisjoint(reasons):
        step = "Look for XIDs in dmesg, reset the GPU, and repeat the stress run."
        return Problem(CODE, "failure", "it hung or raised an error under stress", step, "inspect")
    return None

"""A failed stress run as a problem, which stands until a pass that is as long and as wide."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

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
    # For each unit, and for the type of the products.
    seconds_by_test: Mapping[str, float] = field(default_factory=dict)
    pulsed: bool = False

    def covers(self, failed: "StressRun") -> bool:
        same_work = all(
            (self.seconds_by_test.get(test) or 0) >= (seconds or 0) * _NEARLY
            for test, seconds in failed.seconds_by_test.items()
        )
        # A client of an earlier release names only its type.
        same_work &= bool(failed.seconds_by_test) or failed.dtype in (None, self.dtype)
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

"""What each level of `diag` runs."""

from dataclasses import dataclass, replace

from gisagent.stress.plan import LoadPlan
from gisagent.util.errors import UsageError

PULSE_SECONDS = 64.0
# Roughly, for the progress bar.
_SPEEDS_SECONDS, _START_SECONDS, _ALL_REDUCE_SECONDS = 4.5, 2.0, 10.0


@dataclass(frozen=True)
class Level:
    number: int
    # None if it makes no CUDA context.
    load: LoadPlan | None = None
    # Whether it measures the speeds again after the load, and uses torch where there is one.
    thorough: bool = False
    pulse: LoadPlan | None = None

    @property
    def seconds(self) -> float:
        loads = [plan.duration + _START_SECONDS for plan in (self.load, self.pulse) if plan]
        again = (_SPEEDS_SECONDS + _ALL_REDUCE_SECONDS) * self.thorough
        return sum(loads) + _SPEEDS_SECONDS * bool(loads) + again


# Seven passes are each pattern once, and 56 also walk a bit through each place of a byte.
LEVELS = {
    1: Level(1),
    2: Level(2, LoadPlan(5, all_memory=True)),
    3: Level(3, LoadPlan(80, all_memory=True, memory_passes=28), thorough=True),
    4: Level(4, LoadPlan(1800, all_memory=True, memory_passes=56, memory_time=0), thorough=True),
}
_NAMES = {"short": 1, "quick": 1, "medium": 2, "long": 3, "xlong": 4}


def parse_level(text: str, duration: float | None, pulse: bool) -> Level:
    word = text.strip().lower()
    number = _NAMES.get(word) or (int(word) if word in ("1", "2", "3", "4") else None)
    if number is None:
        raise UsageError("--level: write 1, 2, 3 or 4.")
    level = LEVELS[number]
    if pulse and number != 4:
        raise UsageError("--pulse is part of level 4. Add --level 4.")
    if duration is None and not pulse:
        return level
    if level.load is None:
        raise UsageError("level 1 makes no load. Leave out --duration, or choose a higher level.")
    if duration == 0:
        raise UsageError("--duration: a diagnosis must end. Give a time, such as 30m.")
    load = replace(level.load, duration=duration or level.load.duration)
    swings = LoadPlan(min(PULSE_SECONDS, load.duration), pulse=True) if pulse else None
    return replace(level, load=load, pulse=swings)

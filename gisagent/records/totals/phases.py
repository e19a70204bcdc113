"""A job's totals by phase, in memory that does not grow with the number of entries.

Entering or leaving a phase only reads the clock. What a GPU counted between two readings is then
divided by the time that each phase was open between them.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from gisagent.model.report import Phase
from gisagent.records.counts import ENERGY
from gisagent.records.figures import known_max, known_sum
from gisagent.records.totals.running import LATE_SECONDS, tidy

MAX_PHASES = 500
MAX_NAME_CHARACTERS = 100
# Stands for the names that come after the first MAX_PHASES.
OTHER_PHASES = "(other phases)"
UTILIZATION, MEMORY = "utilization_ratio", "max_memory_used_bytes"
# The energy counter moves this often.
_COUNTER_STEP_SECONDS = 0.1
# Figures are estimates where more than this share of a phase's time cannot be told from the rest.
_MAX_DOUBT_RATIO = 0.05


@dataclass(frozen=True)
class Progress:
    """One GPU's totals at a reading. None is a figure that the reading lacks."""

    sampled_seconds: float
    busy_seconds: float | None
    joules: float | None
    # The peak since the reading before.
    memory_bytes: float | None


@dataclass
class _OnGpu:
    joules: float = 0.0
    energy_seconds: float = 0.0
    busy_seconds: float = 0.0
    utilization_seconds: float = 0.0
    memory_bytes: float | None = None

    def add(self, before: Progress, after: Progress, share: float) -> None:
        # Over a gap in the readings nobody knows in which phase the energy was used.
        if (seconds := share * (after.sampled_seconds - before.sampled_seconds)) <= 0:
            return
        if after.joules is not None:
            self.joules += share * (after.joules - (before.joules or 0))
            self.energy_seconds += seconds
        if after.busy_seconds is not None and before.busy_seconds is not None:
            self.busy_seconds += share * (after.busy_seconds - before.busy_seconds)
            self.utilization_seconds += seconds
        if share >= 0.5:
            self.memory_bytes = known_max((self.memory_bytes, after.memory_bytes))


@dataclass
class _Tally:
    began: float
    count: int = 0
    # How many blocks are in it now, and since when any has been. Their time counts once.
    depth: int = 0
    since: float = 0.0
    closed_seconds: float = 0.0
    # Its time up to the last reading.
    read_seconds: float = 0.0
    doubtful_seconds: float = _COUNTER_STEP_SECONDS
    gpus: defaultdict[str, _OnGpu] = field(default_factory=lambda: defaultdict(_OnGpu))

    def seconds(self, now: float) -> float:
        return self.closed_seconds + (max(now - self.since, 0) if self.depth else 0)


class PhaseTotals:
    """`enter`, `leave` and `close` are for any thread; the rest is the recording's."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Reentrant, because a signal handler may enter a phase to save a checkpoint.
        self._lock = threading.RLock()
        self._tallies: dict[str, _Tally] = {}
        # Those that were open at some time since the last reading.
        self._unread: dict[str, _Tally] = {}
        self._last: tuple[float, Mapping[str, Progress]] = clock(), {}
        self._closed = False

    @property
    def awaits_reading(self) -> bool:
        """True if a phase has ended since the last reading."""
        with self._lock:
            return any(not tally.depth for tally in list(self._unread.values()))

    def enter(self, name: str) -> str:
        """Returns the name that it is counted under, for `leave`."""
        with self._lock:
            name = name[:MAX_NAME_CHARACTERS]
            if name not in self._tallies and len(self._tallies) >= MAX_PHASES:
                name = OTHER_PHASES
            if not self._closed:
                now = self._clock()
                tally = self._tallies.get(name) or self._tallies.setdefault(name, _Tally(now))
                tally.since = tally.since if tally.depth else now
                tally.depth, tally.count = tally.depth + 1, tally.count + 1
                self._unread[name] = tally
        return name

    def leave(self, name: str) -> None:
        with self._lock:
            if (tally := self._tallies.get(name)) and tally.depth:
                if tally.depth == 1:
                    tally.closed_seconds = tally.seconds(self._clock())
                tally.depth -= 1

    def close(self) -> None:
        """The job has ended, and with it each phase that is still open."""
        with self._lock:
            self._closed, now = True, self._clock()
            for tally in list(self._unread.values()):
                tally.closed_seconds, tally.depth = tally.seconds(now), 0

    def add(self, progress: Mapping[str, Progress]) -> None:
        """After each reading, by UUID."""
        with self._lock:
            now = self._clock()
            timed = [(tally, tally.seconds(now)) for tally in self._unread.values()]
            self._unread = {name: tally for name, tally in self._unread.items() if tally.depth}
        (then, before), self._last = self._last, (now, progress)
        for tally, seconds in timed:
            inside, tally.read_seconds = seconds - tally.read_seconds, seconds
            tally.doubtful_seconds += max(min(inside, now - then - inside), 0)
            share = min(inside / (now - then), 1) if now > then else 0
            for uuid in progress.keys() & before.keys():
                tally.gpus[uuid].add(before[uuid], progress[uuid], share)

    def report(
        self, uuids: Collection[str], run_id: str, task: int | None, clock: float
    ) -> Iterator[Phase]:
        """Over these GPUs. ``clock``: the wall clock less the monotonic one."""
        with self._lock:
            now = self._clock()
            # A copy, because a signal handler may enter a new phase meanwhile.
            timed = [(name, each, each.seconds(now)) for name, each in self._tallies.copy().items()]
        for name, tally, seconds in timed:
            gpus = [tally.gpus.get(uuid) or _OnGpu() for uuid in uuids]
            joules = known_sum(max(gpu.joules, 0) for gpu in gpus if gpu.energy_seconds)
            timed_busy = sum(gpu.utilization_seconds for gpu in gpus)
            busy = sum(gpu.busy_seconds for gpu in gpus) / timed_busy if timed_busy else None
            memory = known_max(gpu.memory_bytes for gpu in gpus)
            missed = seconds - min((gpu.energy_seconds for gpu in gpus), default=0)
            doubtful = tally.doubtful_seconds > _MAX_DOUBT_RATIO * seconds
            figures = {ENERGY: joules, UTILIZATION: busy, MEMORY: memory}
            yield Phase(
                name=name,
                run_id=run_id,
                task=task,
                count=tally.count,
                start_timestamp_seconds=round(tally.began + clock, 3),
                seconds=round(seconds, 6),
                energy_joules=None if joules is None else round(joules, 3),
                utilization_ratio=None if busy is None else tidy(min(max(busy, 0), 1), 6),
                max_memory_used_bytes=None if memory is None else int(memory),
                estimated=tuple(
                    n for n, value in figures.items() if doubtful and value is not None
                ),
                unseen_seconds={ENERGY: round(missed, 3)} if missed > LATE_SECONDS else {},
            )

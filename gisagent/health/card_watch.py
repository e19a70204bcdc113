"""One card's health over time: it gathers the evidence, and keeps each problem until it ends."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from gisagent.health import failed_tests
from gisagent.health.dcgm_incidents import judge_with_dcgm
from gisagent.health.evidence import Evidence, Expectations
from gisagent.health.failed_tests import StressRun
from gisagent.health.rules import BY_CODE, FOUND_BY_DCGM, SENSORS
from gisagent.model.gpu_map import Gpu
from gisagent.model.health import HARDWARE_SLOWDOWN, SLOWDOWN_BITS, Action, Problem
from gisagent.model.snapshot import Sample

# A slowdown bit also shows for a moment at a change of clocks.
LASTING_SECONDS = 2.0
# A sensor that has answered before must stay away this long to count as silent.
SILENT_SECONDS = 3.0
_MINUTE = 60.0
# So that a storm does not rewrite the daemon's file in every round.
_STORM_STEP_SECONDS = 300
_MAX_FAILED_RUNS = 32
_BAD_SLOWDOWNS = HARDWARE_SLOWDOWN | SLOWDOWN_BITS["software_thermal"]
_ERROR_COUNTERS = ("correctable_ecc_errors", "pcie_replays", "slowed_thermal_seconds")


@dataclass(frozen=True)
class CardMemory:
    """What must outlive the daemon."""

    bus_id: str | None = None
    mig: bool = False
    most_nvlinks: float = 0
    most_lanes: float = 0
    problems: tuple[Problem, ...] = ()
    # Those that no pass has covered yet.
    failed_runs: tuple[StressRun, ...] = ()
    # When each storm was last seen, roughly, on the wall clock.
    storms: Mapping[str, float] = field(default_factory=dict)


class CardWatch:
    def __init__(self, memory: CardMemory) -> None:
        self.memory = memory
        # The problems that the card showed in its latest sample.
        self.shown: tuple[Problem, ...] = ()
        self.evidence = Evidence("ok")
        self._counts: dict[str, deque[tuple[float, float, str | None]]] = {}
        self._bits_since: dict[int, float] = {}
        self._answered: set[str] = set()
        self._away_since: dict[str, float] = {}
        # Until then the links may still be settling, and set no baseline.
        self.settles_at = -math.inf

    @property
    def unsettled(self) -> bool:
        """Whether a slowdown bit is set, and has not yet lasted long enough to count."""
        bits = int(self.evidence.values.get("clock_event_reasons", 0))
        return bool(bits & _BAD_SLOWDOWNS & ~self.evidence.lasting_slowdowns)

    def observe(
        self, card: Gpu, sample: Sample | None, node: Evidence, now: float, time: float
    ) -> None:
        """``node``: the evidence that does not come from the card. ``time``: the wall clock."""
        memory, values = self.memory, sample.values if sample else {}
        if now < self.settles_at:
            memory = replace(memory, most_nvlinks=0, most_lanes=0)
        silent = self._silent(sample, now) if sample else frozenset()
        self.evidence = replace(
            node,
            values=values,
            growth=self._growth(sample, now) if sample else {},
            silent=silent,
            failing=silent & sample.failed if sample else silent,
            lasting_slowdowns=self._lasting(values, now),
            most_nvlinks=max(memory.most_nvlinks, values.get("nvlink_links_up", 0)),
            most_lanes=max(memory.most_lanes, values.get("pcie_link_width", 0)),
            mig=card.mig_enabled if sample else memory.mig,
        )
        found, untold = judge_with_dcgm(self.evidence)
        found = _no_better(found, memory.problems, self.evidence)
        if self.unsettled:
            untold |= {"hardware_slowdown", "thermal_slowdown"}
        if node.incidents is not None:
            # DCGM can tell of what it alone found, though we may lack the reading.
            untold -= {p.code for p in memory.problems if p.message.startswith(FOUND_BY_DCGM)}
        storms = {
            code: seen
            for code, seen in memory.storms.items()
            if code in BY_CODE and time - seen < BY_CODE[code].lingers_seconds
        }
        roughly = time - time % _STORM_STEP_SECONDS
        storms |= {p.code: roughly for p in found if BY_CODE[p.code].lingers_seconds}
        self.shown = dated(found, memory.problems, time)
        codes = {problem.code for problem in found}
        kept = [
            problem
            for problem in memory.problems
            if problem.code not in codes and _stands(problem, untold, storms)
        ]
        self.memory = CardMemory(
            card.bus_id and str(card.bus_id),
            self.evidence.mig,
            self.evidence.most_nvlinks,
            self.evidence.most_lanes,
            (*self.shown, *kept),
            memory.failed_runs,
            storms,
        )

    def problems(self, expected: Expectations, time: float) -> tuple[Problem, ...]:
        """The open problems, for a caller whose expectations take the place of ours."""
        own = self.memory.problems
        if (expected := expected.over(self.evidence.expected)) == self.evidence.expected:
            return own
        found, untold = judge_with_dcgm(replace(self.evidence, expected=expected))
        found = _no_better(found, own, self.evidence)
        told = {code for code in BY_CODE.keys() - untold if not BY_CODE[code].lingers_seconds}
        told |= {problem.code for problem in found}
        return (*dated(found, own, time), *(p for p in own if p.code not in told))

    def add_events(self, events: Iterable[Problem], time: float) -> None:
        """An event that repeats stays one problem, at its worst."""
        problems = {(p.code, p.xid): p for p in self.memory.problems}
        for event in dated(events, self.memory.problems, time):
            earlier = problems.get((event.code, event.xid))
            if earlier is None or _weight(event) > _weight(earlier):
                problems[event.code, event.xid] = event
        self.memory = replace(self.memory, problems=tuple(problems.values()))

    def withdraw(self, ended: Callable[[Problem], bool]) -> None:
        kept = tuple(problem for problem in self.memory.problems if not ended(problem))
        self.memory = replace(self.memory, problems=kept)

    def add_verdict(
        self, run: StressRun, result: str, reasons: Collection[str], time: float
    ) -> None:
        failed = self.memory.failed_runs
        if result == "fail" and (problem := failed_tests.problem_of(reasons)):
            self.add_events([problem], time)
            failed = (*failed, run)[-_MAX_FAILED_RUNS:]
        elif result == "pass":
            failed = tuple(earlier for earlier in failed if not run.covers(earlier))
        self.memory = replace(self.memory, failed_runs=failed)
        if not failed:
            self.withdraw(lambda problem: problem.code == failed_tests.CODE)

    def start_afresh(self, done: Collection[Action]) -> None:
        """After a reset or the like: forget the baselines, and the events that asked for it."""
        self.withdraw(lambda problem: problem.code not in BY_CODE and problem.action in done)
        self.memory = replace(self.memory, most_nvlinks=0, most_lanes=0)
        self._counts.clear()
        self._answered.clear()

    def _growth(self, sample: Sample, now: float) -> dict[str, float]:
        for name in sample.fresh & sample.values.keys():
            if name in _ERROR_COUNTERS or name.endswith("_nvlink_errors"):
                count, source = sample.values[name], sample.sources.get(name)
                seen = self._counts.setdefault(name, deque())
                # Two sources need not agree on a counter's value.
                if seen and (count < seen[-1][1] or source != seen[-1][2]):
                    seen.clear()
                seen.append((now, count, source))
                while len(seen) > 2 and seen[1][0] <= now - _MINUTE:
                    seen.popleft()
        return {
            name: (seen[-1][1] - seen[0][1]) * _MINUTE / max(seen[-1][0] - seen[0][0], _MINUTE)
            for name, seen in self._counts.items()
            if name in sample.values
        }

    def _silent(self, sample: Sample, now: float) -> frozenset[str]:
        self._answered.update(sample.values.keys() & set(SENSORS))
        away = self._answered - sample.values.keys()
        self._away_since = {name: self._away_since.get(name, now) for name in away}
        gone = [name for name, since in self._away_since.items() if now - since >= SILENT_SECONDS]
        # One that never answered is silent at once, if the driver gives an error for it.
        return (sample.failed - self._answered).union(gone)

    def _lasting(self, values: Mapping[str, float], now: float) -> int:
        bits = int(values.get("clock_event_reasons", 0))
        self._bits_since = {
            bit: self._bits_since.get(bit, now) for bit in SLOWDOWN_BITS.values() if bits & bit
        }
        return sum(b for b, since in self._bits_since.items() if now - since >= LASTING_SECONDS)


def _stands(problem: Problem, untold: Collection[str], storms: Collection[str]) -> bool:
    """Whether an open problem stays open, though the card does not show it now."""
    rule = BY_CODE.get(problem.code)
    return rule is None or rule.code in (storms if rule.lingers_seconds else untold)


def _no_better(
    found: Iterable[Problem], earlier: Iterable[Problem], card: Evidence
) -> list[Problem]:
    """What DCGM made a failure stays one while DCGM does not answer, and a storm to its end."""
    failed = {problem.code for problem in earlier if problem.severity == "failure"}
    if card.incidents is not None:
        failed = {code for code in failed & BY_CODE.keys() if BY_CODE[code].lingers_seconds}
    return [problem.worse(problem.code in failed) for problem in found]


def _weight(problem: Problem) -> tuple[bool, bool, bool]:
    return problem.severity == "failure", problem.action == "replace", problem.action == "reboot"


def dated(
    problems: Iterable[Problem], earlier: Iterable[Problem], time: float
) -> tuple[Problem, ...]:
    """Each with the time at which it began: that of the same problem in ``earlier``, or now."""
    began = {(p.code, p.xid): p.since_timestamp_seconds for p in earlier}
    return tuple(
        replace(p, since_timestamp_seconds=began.get((p.code, p.xid)) or math.floor(time))
        for p in problems
    )

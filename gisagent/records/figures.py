"""Sums, means and counts over records' figures, any of which may be unknown."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from gisagent.model.health import Health, Problem
from gisagent.model.report import Figures, GpuReport, Range
from gisagent.records.totals.processes import MAX_PROCESSES
from gisagent.records.totals.running import weighted_mean

Number = TypeVar("Number", int, float)


def sampled_seconds(part: Figures) -> float:
    """The time for which its means hold."""
    return (part.seconds or 0.0) * (1 if part.coverage_ratio is None else part.coverage_ratio)


def energy_seconds(gpu: GpuReport) -> float:
    if gpu.energy_joules is None:
        return 0.0
    return (gpu.seconds or 0.0) if gpu.energy_seconds is None else gpu.energy_seconds


def count_processes(gpus: Sequence[GpuReport]) -> int | None:
    """A process that is in several of them is one process. Unknown if their lists cannot tell."""
    counted = known_sum(gpu.process_count for gpu in gpus)
    if not counted:
        return None if any(gpu.process_count is None for gpu in gpus) else counted
    used = Counter(gpu.host for gpu in gpus if gpu.process_count)
    if any((gpu.process_count or 0) > MAX_PROCESSES and used[gpu.host] > 1 for gpu in gpus):
        return None
    listed = [(gpu.host, p.pid) for gpu in gpus for p in gpu.processes if p.attributed]
    return counted - len(listed) + len(set(listed))


def mean_range(pairs: Iterable[tuple[Range | None, float | None]]) -> Range | None:
    known = [(each, weight) for each, weight in pairs if each]
    if len(known) < 2:
        return known[0][0] if known else None
    return Range(
        weighted_mean((each.avg, weight) for each, weight in known),
        known_max(each.max for each, _ in known),
        min((each.min for each, _ in known if each.min is not None), default=None),
    )


def worst_health(healths: Sequence[Health]) -> Health:
    states = {health.state for health in healths}
    earliest: dict[Problem, Problem] = {}
    for problem in (problem for health in healths for problem in health.problems):
        undated = replace(problem, since_timestamp_seconds=None)
        both = (earliest.get(undated, problem), problem)
        earliest[undated] = min(both, key=lambda p: p.since_timestamp_seconds or math.inf)
    problems = tuple(earliest.values())
    for state in ("failure", "warning"):
        if state in states:
            return Health(state, problems)
    return Health("healthy" if states == {"healthy"} else "unknown", problems)


def known_sum(values: Iterable[Number | None]) -> Number | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def known_max(values: Iterable[Number | None]) -> Number | None:
    return max((value for value in values if value is not None), default=None)

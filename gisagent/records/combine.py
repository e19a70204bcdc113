"""One card's recordings as one: what follows adds up, and what overlaps counts once."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

from gisagent.model.gpu_map import Indices
from gisagent.model.health import Health
from gisagent.model.report import (
    ERROR_COUNTS,
    RANGES,
    SLOWDOWNS,
    DcgmFigures,
    Figures,
    GpuReport,
    ProcessReport,
    Range,
    Series,
)
from gisagent.model.report_results import Verdict
from gisagent.records.spans import ROUNDING_SECONDS, held, length, stretches
from gisagent.records.totals.processes import MAX_PROCESSES, longest_lived
from gisagent.records.totals.running import Timeline, mean_power, weighted_mean

Number = TypeVar("Number", int, float)
# Until the job's own tasks have been taken out.
_MOST_OTHER_PIDS = 8 * MAX_PROCESSES


def combine(recordings: Sequence[GpuReport]) -> GpuReport:
    if len(recordings) == 1:
        return recordings[0]
    groups = stretches(recordings)
    ordered = [gpu for group in groups for gpu in group]
    gpu = reduce(_join, (reduce(_join_overlapping, group) for group in groups))
    own = {process.pid for each in ordered for process in each.processes if process.attributed}
    others = tuple(pid for pid in gpu.other_pids if pid not in own)
    if gpu.other_pids and not others and not gpu.parent_uuid:
        # Each task took the job's other tasks for strangers. A full list may hide a real one.
        if any(len(each.other_pids) >= MAX_PROCESSES for each in ordered):
            gpu = replace(gpu, shared=None)
        else:
            gpu = replace(gpu, shared=False, energy_share_joules=gpu.energy_joules)
    spans = held(ordered)
    return replace(
        gpu,
        spans=tuple(spans) if len(spans) > 1 else (),
        process_count=count_processes(ordered),
        other_pids=others[:MAX_PROCESSES],
        series=_series(ordered),
    )


def _join_overlapping(a: GpuReport, b: GpuReport) -> GpuReport:
    """Either may have gaps from an earlier merge, and the other may lie in one."""
    both, seconds = held([a, b]), b.seconds or 0.0
    beyond = length(both) - length(held([a]))
    new = min(beyond / seconds, 1) if beyond < seconds - ROUNDING_SECONDS else 1.0
    tail = (b.end_timestamp_seconds or 0) - (a.end_timestamp_seconds or 0)
    joined = _join(a, b, new, runs_on=0 < new < 1 and abs(tail - beyond) <= ROUNDING_SECONDS)
    counters = joined.last_counters
    # The one that ends last may have been blind since before the other's end. If it was not, a
    # lower counter of its own means that the driver was restarted.
    if _blind_seconds(b if tail > 0 else a) > ROUNDING_SECONDS:
        counters = {name: max(g.last_counters.get(name, 0) for g in (a, b)) for name in counters}
    return replace(joined, spans=tuple(both), last_counters=counters)


def _join(a: GpuReport, b: GpuReport, new: float = 1.0, *, runs_on: bool = False) -> GpuReport:
    """``new``: the share of ``b`` that lies outside ``a``. ``runs_on``: from the end of ``a``."""
    joined = _figures(a, b, new)
    exact = _by_counters(a, b) if runs_on else {}
    joined |= exact
    joules, timed, source = _energy(a, b, new, joined["energy_joules"], "energy_joules" in exact)
    if joules is not None:
        joined["energy_joules"], joined["energy_seconds"] = joules, round(timed, 3)
        joined["power_watts"] = mean_power(joined["power_watts"], joules, timed)
    processes = _processes(a.processes, b.processes, new)
    pids = [{p.pid for p in gpu.processes if p.attributed} for gpu in (a, b)]
    shared = (a.shared, b.shared)
    xids = None
    if a.xids is not None or b.xids is not None:
        first, second = a.xids or {}, b.xids or {}
        xids = {
            code: _events(first.get(code), second.get(code), new) or 0 for code in {*first, *second}
        }
    last = b if (b.end_timestamp_seconds or 0) > (a.end_timestamp_seconds or 0) else a
    # With no process, each recording of one GPU has counted the same idle time as its own.
    apart = not pids[0] & pids[1] and (any(pids) or a.uuid != b.uuid)
    verdicts = [gpu.verdict for gpu in (a, b) if gpu.verdict]
    joined |= {
        "index": _agreed(a.index, b.index),
        "state": last.state,
        "recorders": tuple(sorted({*a.recorders, *b.recorders})),
        "start_timestamp_seconds": a.start_timestamp_seconds or b.start_timestamp_seconds,
        "end_timestamp_seconds": last.end_timestamp_seconds,
        "energy_source": source,
        "energy_share_joules": _share(a, b, joined["energy_joules"], apart),
        "shared": True if True in shared else None if None in shared else False,
        "xids": xids,
        "xid_errors": None if xids is None else sum(xids.values()),
        "processes": processes,
        "other_pids": tuple(sorted({*a.other_pids, *b.other_pids}))[:_MOST_OTHER_PIDS],
        "last_counters": last.last_counters,
        "dcgm": _dcgm(a.dcgm, b.dcgm, new),
        "verdict": Verdict.worst(verdicts) if verdicts else None,
        "stress": b.stress or a.stress,
        "bench": b.bench or a.bench,
    }
    return replace(a, **joined)


def _energy(
    a: GpuReport, b: GpuReport, new: float, joules: float | None, counted: bool
) -> tuple[float | None, float, str | None]:
    """Joules, the seconds that they account for, and their source.

    ``joules`` is the sum of both: by the counters if ``counted``, else in proportion to time.
    """
    source = a.energy_source or b.energy_source
    if new and b.energy_source not in (None, source):
        source = "mixed"
    first, second = energy_seconds(a), energy_seconds(b)
    if (b.energy_joules or 0) > (joules or 0) or a.energy_joules is None:
        # The first was blind for a part of the time that both cover.
        return b.energy_joules, second, b.energy_source
    if counted:
        # The counter ran from one's last reading to the other's. Each may precede its end.
        beyond = (b.seconds or 0) * new
        least, most = beyond - _blind_seconds(b), min(beyond + _blind_seconds(a), second)
        by_energy = second * ((joules or 0) - a.energy_joules) / (b.energy_joules or 1)
        return joules, max(first + min(max(by_energy, least), most), second), source
    return joules, first + second * new, "mixed" if source == "counter" and 0 < new < 1 else source


def _blind_seconds(gpu: GpuReport) -> float:
    return max((gpu.seconds or 0) - energy_seconds(gpu), 0)


def _figures(a: Figures, b: Figures, new: float) -> dict[str, Any]:
    """``new`` is the share of ``b`` that lies beyond ``a``."""
    seconds = (a.seconds or 0.0) + (b.seconds or 0.0) * new
    # Within ``a`` too, ``b`` adds what it sampled beyond all that ``a`` did.
    seen, also = sampled_seconds(a), sampled_seconds(b)
    weights = seen, also * new + max(also * (1 - new) - seen, 0)
    coverage = known_max([a.coverage_ratio, b.coverage_ratio])
    if coverage is not None and seconds:
        coverage = round(min(sum(weights) / seconds, 1), 4)

    def mean(first: float | None, second: float | None) -> float | None:
        return weighted_mean(zip((first, second), weights, strict=True))

    def added(first: float | None, second: float | None) -> float | None:
        if first is None or second is None:
            return second if first is None else first
        return round(first + second * new, 3)

    samples = added(a.samples, b.samples)
    return {
        "seconds": round(seconds, 3),
        "energy_joules": added(a.energy_joules, b.energy_joules),
        "max_memory_used_bytes": known_max([a.max_memory_used_bytes, b.max_memory_used_bytes]),
        **{
            n: mean_range(zip((getattr(a, n), getattr(b, n)), weights, strict=True)) for n in RANGES
        },
        **{n: _events(getattr(a, n), getattr(b, n), new) for n in (*ERROR_COUNTS, "xid_errors")},
        "slowed_ratio": {r: mean(a.slowed_ratio.get(r), b.slowed_ratio.get(r)) for r in SLOWDOWNS},
        "idle_ratio": mean(a.idle_ratio, b.idle_ratio),
        "samples": None if samples is None else round(samples),
        "coverage_ratio": coverage,
        "health": worst_health([a.health, b.health]),
    }


def _by_counters(a: GpuReport, b: GpuReport) -> dict[str, Any]:
    """Both read the same hardware counters, whose growth from one end to the next is exact."""
    exact = {}
    for name in ("energy_joules", *ERROR_COUNTS):
        first, second = getattr(a, name), getattr(b, name)
        if name in a.last_counters and name in b.last_counters and None not in (first, second):
            step = min(max(b.last_counters[name] - a.last_counters[name], 0), second)
            exact[name] = round(first + step, 3) if name == "energy_joules" else int(first + step)
    return exact


def _events(first: int | None, second: int | None, new: float) -> int | None:
    # Recordings that mostly overlap saw the same events.
    return known_sum([first, second]) if new > 0.5 else known_max([first, second])


def _share(a: GpuReport, b: GpuReport, joules: float | None, apart: bool) -> float | None:
    """``apart``: each counted processes that the other did not."""
    first, second = a.energy_share_joules, b.energy_share_joules
    if first is None or second is None or joules is None:
        return None
    if not apart and b.energy_joules:
        second *= (joules - (a.energy_joules or 0)) / b.energy_joules
    return round(min(first + second, joules), 3)


def _processes(
    first: Iterable[ProcessReport], second: Iterable[ProcessReport], new: float
) -> tuple[ProcessReport, ...]:
    by_pid = {process.pid: process for process in first}
    for b in second:
        a = by_pid.setdefault(b.pid, b)
        if a is not b:
            weights = a.seconds or 0.0, (b.seconds or 0.0) * new
            means: dict[str, Any] = {
                name: weighted_mean(zip((getattr(a, name), getattr(b, name)), weights, strict=True))
                for name in ("sm_utilization_ratio", "memory_utilization_ratio")
            }
            by_pid[b.pid] = replace(
                a if a.attributed else b,
                seconds=round(sum(weights), 3),
                max_memory_used_bytes=known_max([a.max_memory_used_bytes, b.max_memory_used_bytes]),
                **means,
            )
    return longest_lived(by_pid.values())


def _dcgm(a: DcgmFigures | None, b: DcgmFigures | None, new: float) -> DcgmFigures | None:
    if a is None or b is None:
        one = a or b
        return replace(one, partial=True) if one and (new if a else new > 0.05) else one
    processes = _processes(a.processes, b.processes, new)
    return DcgmFigures(
        **_figures(a, b, new),
        process_count=len(processes) or None,
        processes=processes,
        partial=a.partial or b.partial,
        dropped=tuple(dict.fromkeys(a.dropped + b.dropped)),
        disagreements=tuple(dict.fromkeys(a.disagreements + b.disagreements))[:8],
    )


def _agreed(a: Indices, b: Indices) -> Indices:
    """Tasks may number one card differently; then the job as a whole has no such number."""
    known = {name: {value, vars(b)[name]} - {None} for name, value in vars(a).items()}
    return Indices(**{name: values.pop() for name, values in known.items() if len(values) == 1})


def _series(ordered: Sequence[GpuReport]) -> Series | None:
    steps = [gpu.series.step_seconds for gpu in ordered if gpu.series]
    if not steps or min(steps) < 1e-3:
        return None
    timeline = Timeline(max(steps))
    origin = next((g.start_timestamp_seconds for g in ordered if g.start_timestamp_seconds), 0.0)
    for gpu in ordered:
        start = (gpu.start_timestamp_seconds or origin) - origin
        lasted = max((gpu.end_timestamp_seconds or origin) - origin - start, 0)
        step = gpu.series.step_seconds if gpu.series else 0.0
        for name, values in gpu.series.values.items() if gpu.series else ():
            for point, value in enumerate(values):
                if not math.isnan(value):
                    end = min((point + 1) * step, lasted)
                    timeline.add(start + min(point * step, end), start + end, {name: value})
    return timeline.series()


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
    if not known:
        return None
    return Range(
        weighted_mean((each.avg, weight) for each, weight in known),
        known_max(each.max for each, _ in known),
        min((each.min for each, _ in known if each.min is not None), default=None),
    )


def worst_health(healths: Sequence[Health]) -> Health:
    states = {health.state for health in healths}
    problems = tuple(dict.fromkeys(p for health in healths for p in health.problems))
    for state in ("failure", "warning"):
        if state in states:
            return Health(state, problems)
    return Health("healthy" if states == {"healthy"} else "unknown", problems)


def known_sum(values: Iterable[Number | None]) -> Number | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def known_max(values: Iterable[Number | None]) -> Number | None:
    return max((value for value in values if value is not None), default=None)

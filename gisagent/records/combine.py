"""Merges one card's recordings: what follows adds up, and what overlaps counts once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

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
    Stretch,
)
from gisagent.model.report_results import WORST_FIRST, Verdict
from gisagent.records import counts
from gisagent.records.counts import ENERGY, SAMPLES, SHARE, XIDS
from gisagent.records.figures import (
    count_processes,
    known_max,
    mean_range,
    worst_health,
)
from gisagent.records.overlaps import Part, first_seconds, join_stretches, join_xids
from gisagent.records.series import join_series
from gisagent.records.spans import ROUNDING_SECONDS, Span, held, length, spans_of, union
from gisagent.records.totals.processes import MAX_PROCESSES, longest_lived
from gisagent.records.totals.running import (
    SLACK_SECONDS,
    join_touching,
    most_watts,
    weighted_mean,
)
from gisagent.records.work import flops_of, join_work


def combine(recordings: Sequence[GpuReport], *, in_full: bool = True) -> GpuReport:
    """Unless ``in_full``, it is much faster, and merges no work, process or counter but energy."""
    if len(recordings) == 1:
        return counts.with_marks(recordings[0])
    # Of two that start together the longer comes first, and so holds the other.
    gpus = sorted(
        recordings, key=lambda g: (g.start_timestamp_seconds or math.inf, -(g.seconds or 0))
    )
    host = gpus[0].host
    gpus = [g if g.host == host else replace(g, host=host) for g in map(counts.with_marks, gpus)]
    spans = held(gpus)
    last = max(gpus, key=lambda gpu: gpu.end_timestamp_seconds or 0)
    # The part of each recording that no earlier one covers.
    beyond = zip(first_seconds([spans_of(gpu) for gpu in gpus]), gpus, strict=True)
    new = [
        t / g.seconds if g.seconds and t < g.seconds - ROUNDING_SECONDS else 1 for t, g in beyond
    ]
    verdicts = [gpu.verdict for gpu in gpus if gpu.verdict]
    run = min(reversed(gpus), key=_decisiveness)
    health = worst_health([gpu.health for gpu in gpus])
    if health.state == "unknown" and any(gpu.samples for gpu in gpus):
        # One recording may have seen what another missed. The counts decide.
        health = Health("healthy")
    first = gpus[0]
    gpu = GpuReport(
        *(first.host, first.uuid, first.bus_id, first.name),
        index=_agreed([gpu.index for gpu in gpus]),
        parent_uuid=first.parent_uuid,
        state=last.state,
        recorders=tuple(sorted({name for gpu in gpus for name in gpu.recorders})),
        start_timestamp_seconds=first.start_timestamp_seconds,
        end_timestamp_seconds=last.end_timestamp_seconds,
        last_sample_timestamp_seconds=_last_sample(gpus),
        seconds=length(spans),
        spans=tuple(spans) if len(spans) > 1 else (),
        health=health,
        memory_total_bytes=known_max(gpu.memory_total_bytes for gpu in gpus),
        power_limit_watts=known_max(gpu.power_limit_watts for gpu in gpus),
        process_count=count_processes(gpus) if in_full else None,
        processes=_processes(zip(gpus, new, strict=True)) if in_full else (),
        dcgm=_dcgm(gpus, new),
        verdict=Verdict.worst(verdicts) if verdicts else None,
        stress=run.stress,
        bench=run.bench,
        level=run.level,
        checks=run.checks,
        action=run.action,
        serial=run.serial,
        vbios=run.vbios,
        driver_version=run.driver_version,
        work=join_work(gpus, first.start_timestamp_seconds or 0) if in_full else None,
        series=join_series(gpus),
    )
    gpu = _with_share(_with_figures(gpu, gpus, in_full), gpus, new)
    return replace(gpu, estimated_flops_per_second=flops_of(gpu)) if gpu.work else gpu


def _decisiveness(gpu: GpuReport) -> tuple[int, int]:
    """The results are those of the worst run; of equals, the highest level; then the latest."""
    return WORST_FIRST.index(gpu.verdict.result) if gpu.verdict else 3, -(gpu.level or 0)


def _with_figures(gpu: GpuReport, gpus: Sequence[GpuReport], in_full: bool) -> GpuReport:
    """Add the means and the counts. Times here are seconds from the merged start."""
    origin = gpu.start_timestamp_seconds or 0
    shifts = [(each.start_timestamp_seconds or origin) - origin for each in gpus]
    parts: defaultdict[str, list[Part]] = defaultdict(lambda: [Part((), ())] * len(gpus))
    events = []
    for number, (each, by) in enumerate(zip(gpus, shifts, strict=True)):
        spans = [(round(a + by, 3), round(b + by, 3)) for a, b in counts.own_spans(each)]
        for name, own in counts.stretches_of(each, in_full=in_full).items():
            parts[name][number] = Part([stretch.later(by) for stretch in own], spans)
        events.append([event.later(by) for event in counts.xids_of(each)] if in_full else [])

    heard = [_times(part) for part in parts.get(XIDS) or [Part((), ())] * len(gpus)]
    xids, exact = join_xids(heard, events)
    estimated = set() if exact else {XIDS}
    overlapped = sum(each.seconds or 0 for each in gpus) > (gpu.seconds or 0) + SLACK_SECONDS
    untimed = any(map(counts.has_untimed_gaps, gpus))
    joined: dict[str, list[Stretch]] = {}
    whole = counts.own_spans(gpu)
    for name, each_part in parts.items():
        if name == XIDS:
            joined[name] = [Stretch(*span) for span in union(s for own in heard for s in own)]
            continue
        rate = most_watts(gpu.power_limit_watts) if name == ENERGY else math.inf
        joined[name], exact = join_stretches(each_part, whole, rate)
        if name == SAMPLES:
            joined[name] = join_touching(joined[name])
            continue
        lost = max(_growth(part.stretches) for part in each_part) - _growth(joined[name])
        if lost > 1e-3 and name != ENERGY:
            # No fewer happened than one recording counted.
            joined[name].append(Stretch(0, 0, lost))
            exact = False
        bridged = counts.duration(joined[name]) > sum(
            counts.duration(p.stretches) for p in each_part
        )
        if not exact or (untimed and (overlapped or bridged)):
            estimated.add(name)
    sources = {each.energy_source for each in gpus} - {None}
    # Another recording's counter may have replaced all that was integrated from power.
    replaced = all(stretch.last is not None for stretch in joined.get(ENERGY, ()))
    for each, part in zip(gpus, parts[ENERGY], strict=True):
        superseded = replaced and any(stretch.last is None for stretch in part.stretches)
        # A job can end before the counter has moved at all.
        lacked_counter = each.energy_source == "integrated" and (each.seconds or 0) > 1
        marks = (
            {*each.estimated, ENERGY} if lacked_counter and len(sources) > 1 else {*each.estimated}
        )
        estimated |= marks - ({SHARE, ENERGY} if superseded else {SHARE})

    source = "mixed" if ENERGY in estimated else "counter" if sources else None
    weights = first_seconds([_times(part) for part in parts[SAMPLES]])
    figures = _means(gpus, weights)
    figures["energy_source"] = "integrated" if sources == {"integrated"} else source
    gpu = replace(
        gpu,
        **figures,
        readings=_readings(gpus, weights),
        estimated=tuple(sorted(estimated)),
        unseen_seconds=_unseen_gauges(gpu.seconds or 0, gpus, weights, {*joined, SHARE, "health"}),
    )
    return counts.with_counts(gpu, joined, xids)


def _times(part: Part) -> list[Span]:
    return [(stretch.start_seconds, stretch.end_seconds) for stretch in part.stretches]


def _growth(stretches: Iterable[Stretch]) -> float:
    return sum(stretch.growth for stretch in stretches)


def _last_sample(gpus: Sequence[GpuReport]) -> float | None:
    """Older records do not say, and are taken to have been sampled to their end."""
    sampled = (gpu for gpu in gpus if gpu.samples)
    return known_max(g.last_sample_timestamp_seconds or g.end_timestamp_seconds for g in sampled)


def _means(parts: Sequence[Figures], weights: Sequence[float]) -> dict[str, Any]:
    pairs = list(zip(parts, weights, strict=True))
    return {
        **{name: mean_range((getattr(p, name), w) for p, w in pairs) for name in RANGES},
        "max_memory_used_bytes": known_max(part.max_memory_used_bytes for part in parts),
        "slowed_ratio": {
            reason: weighted_mean((p.slowed_ratio.get(reason), w) for p, w in pairs)
            for reason in SLOWDOWNS
        },
        "idle_ratio": weighted_mean((part.idle_ratio, w) for part, w in pairs),
    }


def _readings(gpus: Sequence[GpuReport], weights: Sequence[float]) -> dict[str, dict[str, float]]:
    """Each key says how it is merged, so a reading that this release lacks is merged too."""
    found: defaultdict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for gpu, weight in zip(gpus, weights, strict=True):
        for name, total in gpu.readings.items():
            for key in total:
                found[name, key].append((total[key], weight))
    merged: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for (name, key), pairs in found.items():
        values = [value for value, _ in pairs]
        if key == "avg":
            merged[name][key] = weighted_mean(pairs) or 0.0
        elif key == "bits":
            merged[name][key] = reduce(or_, map(int, values))
        elif key in ("max", "min"):
            merged[name][key] = max(values) if key == "max" else min(values)
    return merged


def _unseen_gauges(
    seconds: float, gpus: Sequence[GpuReport], weights: Sequence[float], counted: Iterable[str]
) -> Mapping[str, float]:
    """The time that each sampled reading leaves out. Records do not say when that was."""
    had = [{*gpu.readings, *(name for name in RANGES if getattr(gpu, name))} for gpu in gpus]
    anywhere = set().union(*had)
    marked = {name for gpu in gpus for name in gpu.unseen_seconds} & anywhere
    unseen = {}
    for name in (marked | (anywhere - anywhere.intersection(*had))).difference(counted):
        seen = [
            (gpu.seconds or 0) - gpu.unseen_seconds.get(name, 0) if name in names else 0
            for gpu, names in zip(gpus, had, strict=True)
        ]
        missed = seconds - max(*seen, sum(map(min, seen, weights)))
        if missed > SLACK_SECONDS:
            unseen[name] = round(missed, 3)
    return unseen


def _with_share(gpu: GpuReport, gpus: Sequence[GpuReport], new: Sequence[float]) -> GpuReport:
    """Add who else used the card, and the job's share of its energy."""
    own = {process.pid for each in gpus for process in each.processes if process.attributed}
    strangers = {pid for each in gpus for pid in each.other_pids}
    answers = [each.shared for each in gpus]
    shared = True if True in answers else None if None in answers else False
    share, exact = _share(gpu.energy_joules, gpus, new)
    if strangers and strangers <= own and not gpu.parent_uuid:
        # Each task took the job's other tasks for strangers. A full list may hide a real one.
        if any(len(each.other_pids) >= MAX_PROCESSES for each in gpus):
            shared = None
        else:
            shared, share, exact = False, gpu.energy_joules, True
    if share is not None:
        if not exact or ENERGY in gpu.estimated or any(SHARE in g.estimated for g in gpus):
            gpu = replace(gpu, estimated=tuple(sorted({*gpu.estimated, SHARE})))
        if missed := gpu.unseen_seconds.get(ENERGY):
            gpu = replace(gpu, unseen_seconds={**gpu.unseen_seconds, SHARE: missed})
    others = tuple(sorted(strangers - own))[:MAX_PROCESSES]
    return replace(gpu, shared=shared, energy_share_joules=share, other_pids=others)


def _share(
    joules: float | None, gpus: Sequence[GpuReport], new: Sequence[float]
) -> tuple[float | None, bool]:
    """The job's part of ``joules``, and whether it is exact."""
    known = [(gpu, part) for gpu, part in zip(gpus, new, strict=True) if gpu.energy_joules]
    if not joules or not known or any(gpu.energy_share_joules is None for gpu, _ in known):
        return (0.0 if joules == 0 else None), True
    share = divided = 0.0
    pids: set[int] = set()
    uuids: set[str | None] = set()
    repeats = []
    for gpu, part in known:
        own = {process.pid for process in gpu.processes if process.attributed}
        # With no process, each recording of one GPU has counted the same idle time as its own.
        if part == 1 or (pids.isdisjoint(own) and (pids or own or gpu.uuid not in uuids)):
            share += gpu.energy_share_joules or 0
            divided += (gpu.energy_joules or 0) * part
        else:
            repeats.append(gpu)
        pids |= own
        uuids.add(gpu.uuid)
    # What is left was counted twice, or by nobody: it is divided as the rest was.
    blind = [gpu for gpu in gpus if ENERGY in gpu.unseen_seconds]
    rest = max(joules - divided, 0) if repeats or blind else 0
    like = repeats or [gpu for gpu, _ in known]
    ratios = [(gpu.energy_share_joules or 0) / (gpu.energy_joules or 1) for gpu in like]
    share += rest * sum(ratios) / len(ratios)
    return round(min(share, joules), 3), rest < joules / 100 or (min(ratios) > 0.999 and not blind)


def _processes(parts: Iterable[tuple[GpuReport | DcgmFigures, float]]) -> tuple[ProcessReport, ...]:
    """Each recording comes with the part of it that no earlier one covers."""
    by_pid: defaultdict[int, list[tuple[ProcessReport, float]]] = defaultdict(list)
    for recording, new in parts:
        for process in recording.processes:
            earlier = by_pid[process.pid]
            earlier.append((process, (process.seconds or 0.0) * (new if earlier else 1)))
    return longest_lived(
        replace(
            max(pairs, key=lambda pair: pair[0].attributed)[0],
            seconds=round(sum(seconds for _, seconds in pairs), 3),
            max_memory_used_bytes=known_max(p.max_memory_used_bytes for p, _ in pairs),
            sm_utilization_ratio=weighted_mean((p.sm_utilization_ratio, w) for p, w in pairs),
            memory_utilization_ratio=weighted_mean(
                (p.memory_utilization_ratio, w) for p, w in pairs
            ),
        )
        if len(pairs) > 1
        else pairs[0][0]
        for pairs in by_pid.values()
    )


def _dcgm(gpus: Sequence[GpuReport], new: Sequence[float]) -> DcgmFigures | None:
    """DCGM's statistics have no counters to merge by, so overlaps count in proportion to time."""
    pairs = [(gpu.dcgm, part) for gpu, part in zip(gpus, new, strict=True) if gpu.dcgm]
    if not pairs:
        return None
    parts = [dcgm for dcgm, _ in pairs]
    figures = _means(parts, [(dcgm.seconds or 0) * part for dcgm, part in pairs])
    for name in ("seconds", ENERGY, *ERROR_COUNTS, XIDS):
        known = [(value, part) for d, part in pairs if (value := getattr(d, name)) is not None]
        if known:
            total = max(sum(value * part for value, part in known), max(known)[0])
            figures[name] = round(total, 3) if name in ("seconds", ENERGY) else round(total)
    uneven = any(0.05 < part < 1 for _, part in pairs)
    lacking = any(not gpu.dcgm and part > 0.05 for gpu, part in zip(gpus, new, strict=True))
    processes = _processes(pairs)
    return DcgmFigures(
        **figures,
        health=worst_health([dcgm.health for dcgm in parts]),
        estimated=tuple(name for name in (ENERGY, XIDS) if uneven and figures.get(name)),
        process_count=len(processes) or None,
        processes=processes,
        partial=lacking or any(dcgm.partial for dcgm in parts),
        dropped=tuple(dict.fromkeys(name for dcgm in parts for name in dcgm.dropped)),
        disagreements=tuple(dict.fromkeys(t for dcgm in parts for t in dcgm.disagreements))[:8],
    )


def _agreed(indices: Sequence[Indices]) -> Indices:
    """Tasks may number one card differently; then the job as a whole has no such number."""
    known = {name: {getattr(i, name) for i in indices} - {None} for name in vars(indices[0])}
    return Indices(**{name: values.pop() for name, values in known.items() if len(values) == 1})

"""Many records as one report for each job, across its tasks, nodes and restarts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any

from gisagent.model.explanation import HostUsage
from gisagent.model.job_info import OWN_LABELS, TORCHRUN, JobInfo, is_whole_job
from gisagent.model.report import MAX_NOTES, GpuReport, Report, Run
from gisagent.model.report_results import Reason, Verdict
from gisagent.records.combine import combine
from gisagent.records.figures import known_max
from gisagent.records.files import UNREADABLE_NOTE
from gisagent.records.hosts import join_host_usage
from gisagent.records.parts import mark_parts
from gisagent.records.runs import split_into_runs
from gisagent.records.spans import Span, held, length, union
from gisagent.records.summary import summarise
from gisagent.util.errors import UsageError
from gisagent.util.hostlist import MAX_NODES, expand_hostlist
from gisagent.util.text import quoted
from gisagent.util.words import natural, some

_LEFT_OUT = (
    "Some recordings are left out: they are only in a merged record that repeats others. "
    "Report that file alone to see them."
)
_TASKS_LEFT_OUT = "The totals leave out any GPU that only the others saw."
_CLOCK_STEPPED = (
    "The clock of {} was changed during the job. Later times are shown by its earlier setting."
)
# Two readings of the clocks are never quite as far apart.
_CLOCK_STEP_SECONDS = 1.0
_STALE = (
    "A merged record stands in for a later state of one of its recordings. "
    "Report the records again without the merged one."
)


@dataclass(frozen=True)
class MergedJob:
    report: Report
    # A report for each of its runs.
    runs: Sequence[Report]


def merge(records: Iterable[Report], since: float = -math.inf) -> list[MergedJob]:
    """Oldest job first, without the runs that ended before ``since``.

    Simulated and real records are never shown together.
    """
    distinct = _distinct(records)
    kinds = {record.simulated: record for record in distinct}
    if len(kinds) > 1:
        raise UsageError(
            f"job {quoted(kinds[True].job.id)} has a simulated record and job "
            f"{quoted(kinds[False].job.id)} a real one. Keep the two kinds in separate folders."
        )
    jobs = defaultdict(list)
    for record in mark_parts(sorted(distinct, key=_started)):
        jobs[_identity(record.job)].append(record)
    merged = []
    for parts in jobs.values():
        runs = split_into_runs(_on_one_clock(parts))
        if recent := [run for run in runs if max(map(_end, run)) >= since]:
            merged.append(_merged_job(recent))
    return merged


def is_about_lost_records(note: str) -> bool:
    return note.endswith((UNREADABLE_NOTE, _LEFT_OUT, _TASKS_LEFT_OUT))


def _merged_job(runs: Sequence[Sequence[Report]]) -> MergedJob:
    # A report that was merged before still lists its runs, which its figures no longer show.
    reports = [_merged(run, run[0].runs if run[0].runs[1:] else ()) for run in runs]
    if len(reports) == 1:
        return MergedJob(reports[0], reports)
    records = sorted((record for run in runs for record in run), key=_started)
    listed = (run for report in reports for run in report.runs)
    in_order = sorted(listed, key=lambda run: run.job.start_timestamp_seconds or 0)
    return MergedJob(_merged(records, tuple(in_order)), reports)


def _distinct(records: Iterable[Report]) -> list[Report]:
    """A recording may be named twice, copied at an earlier checkpoint, or merged already."""

    def fullness(record: Report) -> tuple[int, bool, float]:
        return len(record.run_ids), record.job.complete, _end(record)

    kept: list[Report] = []
    places: dict[str, int] = {}
    passed_over = []
    for record in sorted(records, key=fullness, reverse=True):
        if places.keys().isdisjoint(record.run_ids):
            places |= dict.fromkeys(record.run_ids, len(kept))
            kept.append(record)
        else:
            passed_over.append(record)
    # A merged record cannot be taken apart, so what only it holds goes with it.
    for record in passed_over:
        holders = (places[run_id] for run_id in record.run_ids if run_id in places)
        place = max(holders, key=lambda holder: _end(kept[holder]))
        if any(run_id not in places for run_id in record.run_ids):
            kept[place] = replace(kept[place], notes=(_LEFT_OUT, *kept[place].notes))
        elif _end(record) > _end(kept[place]):
            kept[place] = replace(kept[place], notes=(_STALE, *kept[place].notes))
    return kept


def _end(record: Report) -> float:
    return record.job.end_timestamp_seconds or 0


def _identity(job: JobInfo) -> tuple[object, ...]:
    """On a daemon, an ID that a user chose must not bring their records into another's job."""
    namer = (job.uid, job.labels.get("within")) if job.labels.get("owner") == "named" else None
    return job.cluster, job.id, job.kind, namer


def _on_one_clock(records: Sequence[Report]) -> list[Report]:
    """Undo a step of a node's wall clock that hides an overlap of recordings, or makes one up."""
    if len(records) == 1:
        return list(records)
    aligned = []
    # For each boot of a node: the wall clock less the monotonic one, and the latest end.
    boots: dict[object, tuple[float, float]] = {}
    for record in sorted(records, key=lambda record: record.start_monotonic_seconds or 0):
        start, began = record.job.start_timestamp_seconds, record.start_monotonic_seconds
        if record.boot_id and start is not None and began is not None:
            clock, reached = boots.get((record.boot_id, record.hosts), (0, -math.inf))
            step = start - began - clock
            # A step between recordings that are apart by both clocks may be a suspend.
            if abs(step) > _CLOCK_STEP_SECONDS and min(start, began + clock) < reached:
                record = _earlier(record, step)
            else:
                clock += step
            boots[record.boot_id, record.hosts] = clock, max(reached, _end(record))
        aligned.append(record)
    return sorted(aligned, key=_started)


def _earlier(record: Report, seconds: float) -> Report:
    def moved(value: JobInfo | GpuReport | HostUsage) -> dict[str, Any]:
        names = (row.name for row in fields(value) if row.name.endswith("_timestamp_seconds"))
        return {n: round(t - seconds, 3) for n in names if (t := getattr(value, n)) is not None}

    gpus = tuple(
        replace(gpu, **moved(gpu), spans=tuple((a - seconds, b - seconds) for a, b in gpu.spans))
        for gpu in record.gpus
    )
    notes = (_CLOCK_STEPPED.format(some(record.hosts)), *record.notes)
    job, usage = replace(record.job, **moved(record.job)), record.host_usage
    usage = usage and replace(usage, **moved(usage))
    return replace(record, job=job, gpus=gpus, notes=notes, host_usage=usage)


def _started(record: Report) -> tuple[float, tuple[str, ...]]:
    return record.job.start_timestamp_seconds or 0, record.run_ids


def _merged(records: Sequence[Report], runs: tuple[Run, ...]) -> Report:
    """``runs``: none if the records are of one run."""
    by_gpu: defaultdict[object, list[GpuReport]] = defaultdict(list)
    named = {host for record in records for host in record.hosts}
    for record in records:
        for gpu in record.gpus:
            # A UUID is one card, also where containers give its node several names.
            by_gpu[gpu.uuid or (gpu.host, gpu.bus_id)].append(gpu)
            named.add(gpu.host)
    hosts = sorted(named, key=natural)
    place = {host: number for number, host in enumerate(hosts)}
    gpus = sorted(map(combine, by_gpu.values()), key=lambda g: (place[g.host], g.bus_id or ""))
    verdicts = [record.verdict for record in records if record.verdict]
    missing = _missing_nodes(records)
    notes = dict.fromkeys(() if missing else _missing_tasks(records))
    if notes and records[0].job.kind != "job":
        reason = Reason("missing_tasks", "some of the tasks gave no record", "Run it again.")
        verdicts.append(Verdict("inconclusive", (reason,)))
    one_boot = len({(record.boot_id, record.hosts) for record in records}) == 1
    notes |= dict.fromkeys(note for record in records for note in record.notes)
    alone = records[0] if len(records) == 1 else None
    job = alone.job if alone else replace(_job([r.job for r in records]), seconds=_seconds(records))
    return summarise(
        Report(
            job=replace(job, name=name_of_runs([run.job for run in runs])) if runs else job,
            simulated=records[0].simulated,
            run_ids=tuple(run_id for record in records for run_id in record.run_ids),
            hosts=tuple(hosts),
            missing_nodes=missing,
            gpus=tuple(gpus),
            verdict=Verdict.worst(verdicts) if verdicts else None,
            notes=tuple(notes)[:MAX_NOTES],
            boot_id=records[0].boot_id if one_boot else None,
            start_monotonic_seconds=records[0].start_monotonic_seconds if one_boot else None,
            runs=runs,
            phases=tuple(phase for record in records for phase in record.phases),
            lineage_pids=alone.lineage_pids if alone else (),
            host_usage=join_host_usage(records),
        )
    )


def name_of_runs(runs: Sequence[JobInfo]) -> str | None:
    """No one run's name stands for the others. Slurm's name for the whole job does."""
    whole = [run for run in runs if is_whole_job(run)]
    outer = [run for run in runs if not run.part_of]
    for some_runs in (whole, outer, runs):
        if names := list(dict.fromkeys(run.name for run in some_runs if run.name)):
            return some(names, 3)
    return None


def _seconds(records: Sequence[Report]) -> float | None:
    """The time in any of the records. Only its GPUs show the gaps of one that was merged before."""
    spans: list[Span] = []
    for record in records:
        start, end = record.job.start_timestamp_seconds, record.job.end_timestamp_seconds
        if start is not None and end is not None:
            within = held(record.gpus) if len(record.run_ids) > 1 else []
            spans += [(max(a, start), min(b, end)) for a, b in within] or [(start, end)]
    return length(union(spans)) if spans else None


def _job(parts: Sequence[JobInfo]) -> JobInfo:
    restart = max(part.restart for part in parts)
    # The last attempt's first failure is how the job ended.
    attempt = [p for p in parts if p.restart == restart]
    known = [p for p in attempt if p.exit_code is not None or p.signal is not None] or attempt
    ending = next((part for part in known if part.exit_code or part.signal), known[-1])
    starts = (part.start_timestamp_seconds for part in parts)
    first = parts[0]
    outer = [part for part in parts if not part.part_of]
    chosen = {part.gpus_chosen for part in outer or parts}
    commands = {part.command for part in outer or parts}
    # The ranks of a torchrun launch are its parts; together they are no part of anything.
    in_part = not outer and not (first.part_of == TORCHRUN and len({p.task for p in parts}) > 1)
    return replace(
        first,
        name=next((part.name for part in parts if part.name), None),
        user=next((part.user for part in parts if part.user), None),
        restart=restart,
        step=first.step if all(part.step == first.step for part in parts) else None,
        task=first.task if all(part.task == first.task for part in parts) else None,
        nodes=tuple(dict.fromkeys(listed for part in parts for listed in part.nodes)),
        labels=agreed_labels(parts),
        start_timestamp_seconds=min(filter(None, starts), default=None),
        end_timestamp_seconds=known_max(part.end_timestamp_seconds for part in parts),
        exit_code=ending.exit_code,
        signal=ending.signal,
        complete=all(part.complete for part in parts),
        running=any(part.running for part in parts),
        command=commands.pop() if len(commands) == 1 else None,
        part_of=first.part_of if in_part else None,
        gpus_chosen=None if None in chosen else all(chosen),
    )


def agreed_labels(parts: Sequence[JobInfo]) -> dict[str, str]:
    """The first value of each label, without the user's labels that have several values."""
    labels = {key: value for part in reversed(parts) for key, value in part.labels.items()}
    disputed = {key for part in parts for key, value in part.labels.items() if value != labels[key]}
    return {key: value for key, value in labels.items() if key in OWN_LABELS or key not in disputed}


def _missing_nodes(records: Sequence[Report]) -> tuple[str, ...]:
    """Each attempt of a requeued job has its own nodes."""
    lists = dict.fromkeys((r.job.restart, listed) for r in records for listed in r.job.nodes)
    found = {
        (record.job.restart, name)
        for record in records
        for host in record.hosts
        # Slurm knows a node by its short name, and the kernel may give the full one.
        for name in (host.lower(), host.lower().partition(".")[0])
    }
    expected = ((restart, n) for restart, listed in lists for n in expand_hostlist(listed) or ())
    # A few bytes can name any number of nodes.
    most = MAX_NODES + 10 * len(records)
    missing = {n for restart, n in islice(expected, most) if (restart, n.lower()) not in found}
    return tuple(sorted(missing, key=natural))


def _missing_tasks(records: Sequence[Report]) -> Iterator[str]:
    """A note for each step that lacks records: a card can be missing though its node is not."""
    steps: defaultdict[tuple[int, str, str], set[object]] = defaultdict(set)
    several = len({record.job.task for record in records}) > 1
    for record in records:
        part = record.job
        # A record that was merged before no longer says which tasks it holds.
        given = record.run_ids if part.task is None and len(record.run_ids) > 1 else [part.task]
        # Tasks that name themselves, or a block of their own, expect no peers. Stress runs that
        # share an ID do: it was given to the whole step.
        peers = part.id == part.labels.get("slurm_job_id") or (part.kind != "job" and several)
        if part.step and part.nodes and peers:
            steps[part.restart, part.step, part.labels.get("step_tasks", "")].update(given)
    for (_, step, count), tasks in steps.items():
        if re.fullmatch(r"[0-9]{1,9}", count) and len(tasks) < int(count):
            yield (
                f"Only {len(tasks):,} of the {int(count):,} tasks of step {step} gave a record. "
                f"{_TASKS_LEFT_OUT}"
            )

"""Many runs as one table: a row for each job, user, label value and so on, and a total."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, TypeVar

from gisagent.insight.explain import judged_runs
from gisagent.model.job_info import JobInfo, array_task, shown_id, user_labels
from gisagent.model.report import GpuReport, Report, Run, Usage
from gisagent.records.figures import known_max
from gisagent.records.merge import MergedJob, name_of_runs
from gisagent.records.ownership import own_gpus
from gisagent.records.usage import usage_of
from gisagent.util.errors import UsageError
from gisagent.util.text import quoted, storable, suggestion
from gisagent.util.words import natural, signal_name

T = TypeVar("T")
K = TypeVar("K")

LABEL = "label:"
GROUPINGS = ("run", "job", "name", "user", "account", "partition", "namespace", "host")
# The key of each column that can be sorted by, and its other names.
SORT_COLUMNS = {
    "key": (),
    "name": (),
    "labels": (),
    "start_timestamp_seconds": ("start", "started", "time", "date"),
    "jobs": (),
    "runs": (),
    "exit_codes": ("exit", "exit_code"),
    "bottleneck": (),
    "gpu_count": ("gpus",),
    "gpu_seconds": ("gpu_hours", "hours"),
    "idle_gpu_seconds": ("idle", "idle_gpu_hours", "idle_hours"),
    "utilization_ratio": ("utilization", "utilization", "util", "busy"),
    "sm_activity_ratio": ("sm_activity",),
    "max_memory_used_bytes": ("peak_memory", "memory"),
    "energy_joules": ("kwh", "energy"),
}
_NO_FAILURES = ("0", "none", "running")


@dataclass(frozen=True, kw_only=True)
class Group(Usage):
    # None for the runs that have no such label, user and so on; and in the total.
    key: str | None
    # Each of these three only as far as the runs agree, but that one job has its runs' names.
    name: str | None
    labels: Mapping[str, str]
    part_of: str | None
    jobs: int
    runs: int
    start_timestamp_seconds: float | None
    end_timestamp_seconds: float | None
    # The number of runs by `outcome`.
    exit_codes: Mapping[str, int]
    # The code of the most GPU time, and the number of runs by code in that order.
    bottleneck: str | None
    bottlenecks: Mapping[str, int]


@dataclass(frozen=True)
class GroupTable:
    by: str
    groups: Sequence[Group]
    total: Group
    simulated: bool


@dataclass(frozen=True)
class _Member:
    """A run, or with ``--by host`` its part on one host."""

    job_number: int
    run: Report
    gpus: Sequence[GpuReport]
    # More than one only if its record was merged from several.
    judged: Sequence[Run]


def parse_grouping(text: str) -> str:
    typed = storable(text.strip())
    name = typed.lower()
    for start in ("label", "labels"):
        if name.startswith((f"{start}:", f"{start}=")) and (key := typed[len(start) + 1 :].strip()):
            return LABEL + key
    name = name.removesuffix("s")
    name = {"node": "host", "hostname": "host"}.get(name, name)
    if name not in GROUPINGS:
        raise UsageError(
            f"--by {quoted(text)} is not known. Write one of {', '.join(GROUPINGS)}, "
            "or label:KEY for a label, as in label:lr."
        )
    return name


def parse_sort(text: str, by: str) -> str:
    """A column goes by its heading, its JSON key or a short name."""
    if text.strip().lower() in (by.lower(), by.removeprefix(LABEL).lower()):
        return "key"
    if text.strip().lower().startswith(LABEL):
        return parse_grouping(text)
    name = "_".join(text.lower().replace("-", " ").split())
    for key, others in SORT_COLUMNS.items():
        if name in (key, *others):
            return key
    known = (others[0] if others else key for key, others in SORT_COLUMNS.items())
    raise UsageError(f"--sort: there is no column {quoted(text)}. {suggestion(name, known)}")


def outcome(job: JobInfo) -> str:
    """The exit code, the signal's name, or why there is neither."""
    if job.signal is not None:
        return signal_name(job.signal)
    if job.exit_code or (job.complete and job.exit_code is not None):
        return str(job.exit_code)
    return "none" if job.complete else "running" if job.running else "incomplete"


def group_table(jobs: Sequence[MergedJob], by: str, sort: str | None = None) -> GroupTable:
    members = [
        _Member(number, run, own_gpus(run), judged_runs(run))
        for number, job in enumerate(jobs)
        for run in job.runs
    ]
    if by.startswith(LABEL):
        by = LABEL + _known_label(by.removeprefix(LABEL), members)
    if sort and sort.startswith(LABEL):
        sort = LABEL + _known_label(sort.removeprefix(LABEL), members)
    groups = [_group(key, some) for key, some in _grouped(jobs, members, by)]
    default = "start_timestamp_seconds" if by in ("run", "job") else "gpu_seconds"
    _sort(groups, sort or ("key" if by.startswith(LABEL) else default))
    return GroupTable(by, groups, _group(None, members), any(j.report.simulated for j in jobs))


def run_keys(jobs: Sequence[JobInfo]) -> Iterator[str]:
    """A name for each run that no other has, such as 4242/bs32."""
    uses: Counter[str] = Counter()
    for job in jobs:
        slurm_job = array_task(job.labels) or job.labels.get("slurm_job_id")
        key = "/".join(dict.fromkeys(filter(None, (slurm_job, shown_id(job), job.name))))
        uses[key] += 1
        yield key if uses[key] == 1 else f"{key} #{uses[key]}"


def _known_label(typed: str, members: Sequence[_Member]) -> str:
    known = {key for member in members for key in member.run.job.labels}
    alike = [key for key in known if key.casefold() == typed.casefold()]
    if typed not in known and len(alike) != 1:
        step = suggestion(typed, sorted(known)[:50]) if known else "Give one with job run --label."
        raise UsageError(f"no job here has the label {quoted(typed)}. {step}")
    return typed if typed in known else alike[0]


def _grouped(
    jobs: Sequence[MergedJob], members: Sequence[_Member], by: str
) -> Iterator[tuple[str | None, Sequence[_Member]]]:
    if by == "run":
        keys = run_keys([member.run.job for member in members])
        yield from zip(keys, ([member] for member in members), strict=True)
    elif by == "job":
        infos = [job.report.job for job in jobs]
        clusters = len({info.cluster for info in infos} - {None}) > 1
        for number, some in _by_key(members, attrgetter("job_number")).items():
            info = infos[number]
            yield f"{info.cluster}/" * bool(clusters and info.cluster) + shown_id(info), some
    elif by == "host":
        on_hosts = defaultdict(list)
        for member in members:
            for host, gpus in _by_key(member.gpus, attrgetter("host")).items():
                on_hosts[host].append(replace(member, gpus=gpus))
            if not member.gpus:
                on_hosts[next(iter(member.run.hosts), None)].append(member)
        yield from on_hosts.items()
    elif by in ("name", "user"):
        yield from _by_key(members, attrgetter(f"run.job.{by}")).items()
    else:
        label = by.removeprefix(LABEL)
        yield from _by_key(members, lambda member: member.run.job.labels.get(label)).items()


def _by_key(items: Sequence[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return found


def _group(key: str | None, members: Sequence[_Member]) -> Group:
    runs = [run.job for member in members for run in member.run.runs]
    outer = [run for run in runs if not run.part_of] or runs
    first = outer[0]
    starts = (run.start_timestamp_seconds for run in runs)
    outcomes = Counter(map(outcome, runs))
    jobs = len({member.job_number for member in members})
    name = first.name if all(run.name == first.name for run in outer) else None
    bottlenecks = _bottlenecks([run for member in members for run in member.judged])
    return Group(
        key=key,
        name=name_of_runs(runs) if jobs == 1 else name,
        labels={k: v for k, v in first.labels.items() if all(r.labels.get(k) == v for r in outer)},
        part_of=first.part_of if all(run.part_of == first.part_of for run in runs) else None,
        jobs=jobs,
        runs=len(runs),
        start_timestamp_seconds=min(filter(None, starts), default=None),
        end_timestamp_seconds=known_max(run.end_timestamp_seconds for run in runs),
        exit_codes={name: outcomes[name] for name in sorted(outcomes, key=natural)},
        bottleneck=next(iter(bottlenecks), None),
        bottlenecks=bottlenecks,
        **vars(usage_of([gpu for member in members for gpu in member.gpus])),
    )


def _bottlenecks(runs: Sequence[Run]) -> dict[str, int]:
    by_code = _by_key([run for run in runs if run.bottleneck], attrgetter("bottleneck.code"))
    codes = sorted(by_code, key=lambda code: -sum(run.gpu_seconds for run in by_code[code]))
    return {code: len(by_code[code]) for code in codes}


def _sort(groups: list[Group], column: str) -> None:
    """Names and times ascend, figures descend, and what is unknown comes last."""

    def order(group: Group) -> tuple[bool, float, str]:
        value: Any
        if column.startswith(LABEL):
            value = group.labels.get(column.removeprefix(LABEL))
        elif column == "labels":
            value = " ".join(map("=".join, user_labels(group.labels).items())) or None
        else:
            value = getattr(group, column)
        if isinstance(value, str):
            return False, _as_number(value), natural(value.casefold())
        if isinstance(value, Mapping):
            value = sum(count for name, count in value.items() if name not in _NO_FAILURES)
        sign = 1 if column == "start_timestamp_seconds" else -1
        return value is None, sign * (value or 0), ""

    groups.sort(key=order)


def _as_number(text: str) -> float:
    """So that a learning rate of 3e-4 stands before 0.01. Other text comes after all numbers."""
    try:
        number = math.nan if "_" in text else float(text)
    except ValueError:
        return math.inf
    return math.inf if math.isnan(number) else number

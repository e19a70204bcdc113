"""Merges the host's side of several recordings. A process's time counts once."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gisagent.model.explanation import HostProcess, HostUsage
from gisagent.model.report import Report
from gisagent.records.figures import known_max, known_sum
from gisagent.records.series import join_series
from gisagent.records.totals.host import foremost

_SUMS = (
    *("seconds", "cpu_seconds", "gpu_process_cpu_seconds", "worker_cpu_seconds"),
    *("cpu_wait_seconds", "io_wait_seconds", "throttled_seconds", "read_bytes", "write_bytes"),
)
_PEAKS = (
    *("cores", "max_memory_bytes", "max_process_memory_bytes", "memory_limit_bytes"),
    "max_process_count",
)


def join_host_usage(records: Sequence[Report]) -> HostUsage | None:
    usages = [record.host_usage for record in records if record.host_usage]
    if len(usages) < 2:
        return next(iter(usages), None)
    parts = [(usage, share) for usage, share in _shares(usages) if share > 0]
    figures: dict[str, Any] = {n: known_max(getattr(u, n) for u in usages) for n in _PEAKS}
    for name in _SUMS:
        known = [(getattr(usage, name), share) for usage, share in parts]
        total = known_sum(value * share for value, share in known if value is not None)
        figures[name] = total and round(total, None if name.endswith("bytes") else 3)
    processes: dict[Hashable, HostProcess] = {}
    for usage, share in parts:
        for row in usage.processes:
            old = processes.get(key := (row.host, row.pid, row.name))
            seconds = row.cpu_seconds * share + old.cpu_seconds if old else row.cpu_seconds
            processes[key] = replace(old or row, cpu_seconds=round(seconds, 3))
    sources = {usage.source for usage, _ in parts}
    return HostUsage(
        sources.pop() if len(sources) == 1 else "mixed",
        parts[0][0].start_timestamp_seconds,
        max(usage.end_timestamp_seconds for usage in usages),
        processes=tuple(foremost(processes.values())),
        series=join_series([usage for usage, _ in parts]),
        **figures,
    )


def _shares(usages: Sequence[HostUsage]) -> Iterator[tuple[HostUsage, float]]:
    """Each with the share of its time in which no earlier one recorded the same processes."""
    reached: dict[Hashable, float] = {}
    for usage in sorted(usages, key=lambda u: (u.start_timestamp_seconds, -u.cpu_seconds)):
        start, end = usage.start_timestamp_seconds, usage.end_timestamp_seconds
        keys: list[Hashable] = [(row.host, row.pid) for row in usage.processes]
        # A record lists only some processes, and one of the job's cgroup holds all on its host.
        hosts = {row.host for row in usage.processes}
        covered = max((reached.get(key, -math.inf) for key in (*keys, *hosts)), default=-math.inf)
        keys += hosts if usage.source != "processes" else ()
        yield usage, max(end - max(start, covered), 0) / (end - start) if end > start else 1
        reached |= {key: max(reached.get(key, end), end) for key in keys}

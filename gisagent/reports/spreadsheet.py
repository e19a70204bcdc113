"""Reports as CSV. Only the columns of users' labels, which come last, vary between files."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import chain
from operator import attrgetter

from gisagent.model.explanation import TIME_PARTS
from gisagent.model.gpu_map import Indices
from gisagent.model.job_info import user_labels
from gisagent.model.report import ERROR_COUNTS, RANGES, SLOWDOWNS, GpuReport, Report
from gisagent.reports.groups import GroupTable
from gisagent.reports.rows import SLURM_LABELS, Row, flat, label_cells, label_keys, sample_rows
from gisagent.util.errors import UsageError
from gisagent.util.text import printable

_JOB = ("id", "name", "kind", "user", "cluster", "restart", "exit_code", "signal", "complete")
_STRESS = ("dtype", "flops_per_second", "load_power_watts", "products_checked", "wrong_results")
_DTYPES = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8")
# Paths into a GPU's report. New columns go at the end of `COLUMNS`, so that none moves.
_GPU = (
    *("host", "uuid", "bus_id", "name", "parent_uuid", "state"),
    *(f"index.{row.name}" for row in fields(Indices)),
    *("start_timestamp_seconds", "end_timestamp_seconds", "seconds", "process_count"),
    *("energy_joules", "energy_source", "shared", "energy_share_joules"),
    *("max_memory_used_bytes", "memory_total_bytes", "power_limit_watts"),
    *(f"{name}.{part}" for name in RANGES for part in ("avg", "max", "min")),
    *ERROR_COUNTS,
    "xid_errors",
    *(f"slowed_ratio.{reason}" for reason in SLOWDOWNS),
    *("idle_ratio", "samples", "coverage_ratio", "recorders", "health.state"),
    *("dcgm.energy_joules", "dcgm.power_watts.avg", "dcgm.utilization_ratio.avg"),
    "verdict.result",
    *(f"stress.{name}" for name in (*_STRESS, "memory_tested_bytes", "memory_errors")),
    *(f"bench.flops_per_second.{dtype}.value" for dtype in _DTYPES),
    *(f"bench.{n}_bytes_per_second.value" for n in ("memory", "host_to_device", "device_to_host")),
    *("energy_seconds", "estimated", "unseen_seconds"),
    *("serial", "vbios", "driver_version"),
)
_LATER_GPU = {
    "stress_builtin_dtype": "stress.builtin_dtype",
    "stress_builtin_flops_per_second": "stress.builtin_flops_per_second",
    **{name: name for name in ("level", "action", "estimated_flops_per_second")},
    **{f"{part}_seconds": f"work.seconds.{part}" for part in TIME_PARTS},
}
# Where a cell would start like a formula, also for a spreadsheet that splits at ";" or a tab.
_FORMULA = re.compile(r'(^|[;\t])(?=[\s"]*[-=+@])')
COLUMNS = (
    *(f"job_{name}" for name in _JOB),
    "simulated",
    *(path.removesuffix(".value").replace(".", "_") for path in _GPU),
    *(f"job_{name}" for name in (*SLURM_LABELS, "labels", "command", "part_of", "running", "runs")),
    "unused",
    *_LATER_GPU,
    "job_bottleneck",
)
_GROUP = (
    *("key", "name", "part_of", "jobs", "runs", "exit_codes"),
    *("start_timestamp_seconds", "end_timestamp_seconds", "gpu_count", "gpu_seconds"),
    *("idle_gpu_seconds", "utilization_ratio", "sm_activity_ratio", "max_memory_used_bytes"),
    *("energy_joules", "estimated", "unseen_seconds"),
)
_LATER_GROUP = ("bottleneck", "bottlenecks")
GROUP_COLUMNS = (*_GROUP, "is_total", "simulated", *SLURM_LABELS, "labels", *_LATER_GROUP)


def as_csv(reports: Sequence[Report]) -> str:
    """A row for each GPU of each job."""
    keys = label_keys(report.job.labels for report in reports)
    return _written([*COLUMNS, *label_cells({}, keys)], _gpu_cells(reports, keys))


def gpu_rows(reports: Sequence[Report]) -> Iterator[Row]:
    """The rows of `as_csv`."""
    keys = label_keys(report.job.labels for report in reports)
    header = [*COLUMNS, *label_cells({}, keys)]
    return (dict(zip(header, map(flat, row), strict=True)) for row in _gpu_cells(reports, keys))


def groups_as_csv(table: GroupTable) -> str:
    """A row for each group, and the total's."""
    rows = list(group_rows(table, with_total=True))
    return _written(rows[0], (row.values() for row in rows))


def group_rows(table: GroupTable, *, with_total: bool = False) -> Iterator[Row]:
    keys = label_keys(group.labels for group in table.groups)
    total = replace(table.total, key="total")
    for group in (*table.groups, total) if with_total else table.groups:
        figures = map(flat, attrgetter(*_GROUP)(group))
        cells = (*figures, group is total, table.simulated, *_label_cells(group.labels))
        cells += tuple(map(flat, attrgetter(*_LATER_GROUP)(group)))
        yield dict(zip(GROUP_COLUMNS, cells, strict=True)) | label_cells(group.labels, keys)


def series_as_csv(reports: Sequence[Report]) -> str:
    rows = sample_rows(reports)
    if (first := next(rows, None)) is None:
        raise UsageError("these records hold no readings over time. Leave out --series.")
    return _written(first, (row.values() for row in chain([first], rows)))


def _written(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerows(map(_cell, row) for row in chain([header], rows))
    return out.getvalue()


def _gpu_cells(reports: Sequence[Report], keys: Sequence[str]) -> Iterator[list[object]]:
    paths = [path.split(".") for path in _GPU]
    for report in reports:
        job = report.job
        before = [*attrgetter(*_JOB)(job), report.simulated]
        after = [*_label_cells(job.labels), job.command, job.part_of, job.running, len(report.runs)]
        labels = label_cells(job.labels, keys).values()
        for gpu in report.gpus or [None]:
            unused = gpu and gpu.uuid in report.unused_gpus
            cells = [*before, *(_at(gpu, path) for path in paths), *after, unused]
            cells += (_at(gpu, path.split(".")) for path in _LATER_GPU.values())
            yield [*cells, report.bottleneck and report.bottleneck.code, *labels]


def _label_cells(labels: Mapping[str, str]) -> list[object]:
    own = user_labels(labels)
    return [*map(labels.get, SLURM_LABELS), json.dumps(own) if own else None]


def _at(gpu: GpuReport | None, path: Sequence[str]) -> object:
    value: object = gpu
    for name in path:
        if value is None:
            break
        value = value.get(name) if isinstance(value, Mapping) else getattr(value, name)
    return value


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value := flat(value), str):
        return _FORMULA.sub(r"\1'", printable(value))
    return value

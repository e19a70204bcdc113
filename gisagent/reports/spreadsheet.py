"""Reports as CSV: a row for each GPU of each job, with the same columns every time."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from operator import attrgetter

from gisagent.model.gpu_map import Indices
from gisagent.model.report import ERROR_COUNTS, RANGES, SLOWDOWNS, GpuReport, Report
from gisagent.util.text import printable

_JOB = ("id", "name", "kind", "user", "cluster", "restart", "exit_code", "signal", "complete")
_STRESS = ("dtype", "flops_per_second", "load_power_watts", "products_checked", "wrong_results")
_DTYPES = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8")
# Paths into a GPU's report. New columns go at the end.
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
# Where a cell would start like a formula, also for a spreadsheet that splits at ";" or a tab.
_FORMULA = re.compile(r'(^|[;\t])(?=[\s"]*[-=+@])')
COLUMNS = (
    *(f"job_{name}" for name in _JOB),
    "simulated",
    *(path.removesuffix(".value").replace(".", "_") for path in _GPU),
)


def as_csv(reports: Sequence[Report]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(COLUMNS)
    paths = [path.split(".") for path in _GPU]
    for report in reports:
        job = [*map(_cell, attrgetter(*_JOB)(report.job)), _cell(report.simulated)]
        writer.writerows([*job, *(_cell(_at(gpu, path)) for path in paths)] for gpu in report.gpus)
        if not report.gpus:
            writer.writerow([*job, *[""] * len(paths)])
    return out.getvalue()


def _at(gpu: GpuReport, path: Sequence[str]) -> object:
    value: object = gpu
    for name in path:
        if value is None:
            break
        value = value.get(name) if isinstance(value, Mapping) else getattr(value, name)
    return value


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Mapping):
        value = tuple(f"{name}:{item}" for name, item in value.items())
    if isinstance(value, tuple):
        value = " ".join(value)
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", printable(value))
    return value

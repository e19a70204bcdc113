"""Reports as flat rows of plain values, for CSV, pandas and experiment trackers."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields

from gisagent.model.job_info import JobInfo, user_labels
from gisagent.model.report import Report, Usage
from gisagent.util.typed_json import attributes

Row = dict[str, object]

# Beyond it, only the most common keys have a column of their own.
MAX_LABEL_COLUMNS = 64
SLURM_LABELS = ("account", "partition", "array_job_id", "array_task_id", "slurm_job_id")
_OF_A_RUN = (
    *("kind", "user", "cluster", "restart", "command", "part_of", "exit_code", "signal"),
    *("complete", "running", "start_timestamp_seconds", "end_timestamp_seconds", "seconds"),
)


def label_keys(labelled: Iterable[Mapping[str, str]]) -> list[str]:
    """The user's labels that get a column."""
    uses = Counter(key for labels in labelled for key in user_labels(labels))
    return sorted(key for key, _ in uses.most_common(MAX_LABEL_COLUMNS))


def label_cells(labels: Mapping[str, str], keys: Sequence[str]) -> Row:
    return {f"label_{key}": labels.get(key) for key in keys}


def flat(value: object) -> object:
    """A mapping or a tuple as one text."""
    if isinstance(value, Mapping):
        value = tuple(f"{name}:{item}" for name, item in value.items())
    return " ".join(value) if isinstance(value, tuple) else value


def run_rows(reports: Sequence[Report]) -> Iterator[Row]:
    keys = label_keys(run.job.labels for report in reports for run in report.runs)
    for report in reports:
        for run in report.runs:
            job = run.job
            yield {
                **_job_cells(job),
                **{name: getattr(job, name) for name in _OF_A_RUN},
                **{name: job.labels.get(name) for name in SLURM_LABELS},
                "simulated": report.simulated,
                **{row.name: flat(getattr(run, row.name)) for row in fields(Usage)},
                "bottleneck": run.bottleneck and run.bottleneck.code,
                **label_cells(job.labels, keys),
            }


def phase_rows(reports: Sequence[Report]) -> Iterator[Row]:
    keys = label_keys(run.job.labels for report in reports for run in report.runs)
    for report in reports:
        jobs = {run_id: run.job for run in report.runs for run_id in run.run_ids}
        for phase in report.phases:
            job = jobs.get(phase.run_id, report.job)
            figures = {name: flat(value) for name, value in attributes(phase).items()}
            yield {
                **_job_cells(job),
                "phase": figures.pop("name"),
                "simulated": report.simulated,
                **figures,
                **label_cells(job.labels, keys),
            }


def sample_rows(reports: Sequence[Report]) -> Iterator[Row]:
    """A row for each step of each GPU's series. All have the same keys."""
    plotted = [(r, gpu, gpu.series) for r in reports for gpu in r.gpus if gpu.series]
    readings = sorted({name for _, _, series in plotted for name in series.values})
    keys = label_keys(report.job.labels for report in reports)
    for report, gpu, series in plotted:
        job, labels = _job_cells(report.job), label_cells(report.job.labels, keys)
        place = {"simulated": report.simulated, "host": gpu.host, "uuid": gpu.uuid}
        start, end = gpu.start_timestamp_seconds or 0.0, gpu.end_timestamp_seconds or math.inf
        columns = [series.values.get(name, ()) for name in readings]
        for point in range(max(map(len, columns), default=0)):
            began = start + point * series.step_seconds
            values = (each[point] if point < len(each) else math.nan for each in columns)
            yield {
                **job,
                **place,
                "bus_id": gpu.bus_id,
                "unused": gpu.uuid in report.unused_gpus,
                "timestamp_seconds": round(began, 3),
                "elapsed_seconds": round(began - (report.job.start_timestamp_seconds or start), 3),
                "step_seconds": round(max(min(series.step_seconds, end - began), 0), 3),
                **{n: None if math.isnan(v) else v for n, v in zip(readings, values, strict=True)},
                **labels,
            }


def _job_cells(job: JobInfo) -> Row:
    return {"job_id": job.id, "job_name": job.name}

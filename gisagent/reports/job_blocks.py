"""The facts, findings and overview of a job in a report."""

import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from gisagent.insight.marks import marked
from gisagent.model.job_info import JobInfo
from gisagent.model.report import Figures, GpuReport, Range, Report
from gisagent.records.labels import gpu_labels
from gisagent.records.total import total_of
from gisagent.reports.blocks import Block, Remark, Remarks, Table, Tone, without_empty_columns
from gisagent.reports.gpu_blocks import celsius, joules, mark_facts, watts
from gisagent.util.words import (
    UNKNOWN,
    duration,
    percent,
    plural,
    scaled,
    size,
    some,
)

# With more GPUs than this, the overview has a row for each node; then only the first nodes.
MAX_GPU_ROWS = 32
MAX_NODE_ROWS = 64

_KINDS = {"job": "Job", "stress": "Stress run", "bench": "Benchmark"}
_TONES: dict[str, Tone] = {
    **dict.fromkeys(("health", "program_fault", "no_readings", "missing_nodes"), "bad"),
    **dict.fromkeys(("energy_integrated", "shared", "unattributed", "dcgm_disagrees"), "plain"),
}


def title(report: Report) -> str:
    job = report.job
    name = f" ({job.name})" if job.name and job.name != job.id else ""
    return f"{_KINDS[job.kind]} {job.id}{name}"


def ending(job: JobInfo) -> str:
    if job.signal is not None:
        names = {known.value: known.name for known in signal.Signals}
        return f"ended by {names.get(job.signal, f'signal {job.signal}')}"
    if not job.complete:
        return "incomplete"
    return "complete" if job.exit_code is None else f"exit code {job.exit_code}"


def local_time(timestamp: float | None, layout: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    try:
        return UNKNOWN if timestamp is None else time.strftime(layout, time.localtime(timestamp))
    except (OverflowError, OSError, ValueError):
        return UNKNOWN


def energy(value: float | None) -> str:
    return UNKNOWN if value is None else f"{scaled(value, 'J')} ({scaled(value / 3600, 'Wh')})"


def facts(report: Report) -> list[tuple[str, str]]:
    job, total = report.job, report.total
    where = {
        "cluster": job.cluster,
        "restart": job.restart or None,
        "step": job.step,
        "task": job.task,
    }
    models = sorted({gpu.name or "unknown model" for gpu in report.gpus})
    spent = marked(total, "energy_joules", energy(total.energy_joules))
    in_part = any(gpu.shared or gpu.parent_uuid for gpu in report.gpus)
    if in_part and total.energy_share_joules is not None:
        spent += f", of which this job's share is {joules(total, 'energy_share_joules')}"
    rows = {
        "Started": local_time(job.start_timestamp_seconds),
        "Ended" if job.complete else "Last seen": local_time(job.end_timestamp_seconds),
        "Ran": f"{duration(job.seconds)}, {ending(job)}",
        "User": job.user or "",
        "Slurm": ", ".join(f"{name} {part}" for name, part in where.items() if part is not None),
        "Nodes" if len(report.hosts) > 1 else "Node": some(report.hosts, 6),
        "Missing": some(report.missing_nodes, 6),
        "GPUs": f"{total.gpu_count:,}: {some(models, 3)}" if models else "none",
        "Energy": spent if models else "",
        "Health": total.health.state if models and not report.verdict else "",
        **mark_facts(total),
    }
    return [(name, value) for name, value in rows.items() if value]


def findings(report: Report) -> Iterator[Block]:
    if report.findings:
        remarks = [
            Remark(_TONES.get(finding.code, "warning"), finding.message, finding.next_step)
            for finding in report.findings
        ]
        yield Remarks("Findings", remarks)
    if report.notes:
        yield Remarks("Notes", [Remark("plain", note) for note in report.notes])


def _of(name: str, part: str, write: Callable[[float | None], str]) -> Callable[[Figures], str]:
    return lambda figures: write(getattr(getattr(figures, name) or Range(), part))


_OVERVIEW: dict[str, Callable[[Figures], str]] = {
    "Energy": joules,
    "Mean power": _of("power_watts", "avg", watts),
    "Busy time": _of("utilization_ratio", "avg", percent),
    "SM activity": _of("sm_activity_ratio", "avg", percent),
    "Peak memory": lambda figures: size(figures.max_memory_used_bytes),
    "Peak temp": _of("temperature_celsius", "max", celsius),
}


def overview(report: Report) -> Iterator[Block]:
    """One row for each GPU, or for each node of a large job."""
    if len(report.gpus) < 2:
        return
    caption = ""
    named: Sequence[tuple[str, Figures]]
    if len(report.gpus) <= MAX_GPU_ROWS:
        heading, named = "GPU", list(zip(gpu_labels(report.gpus), report.gpus, strict=True))
    else:
        by_host: defaultdict[str, list[GpuReport]] = defaultdict(list)
        for gpu in report.gpus:
            by_host[gpu.host].append(gpu)
        hosts = list(by_host)[:MAX_NODE_ROWS]
        heading, named = "Node", [(host, total_of(by_host[host])) for host in hosts]
        if rest := len(by_host) - len(hosts):
            caption = f"The total also holds {plural(rest, 'more node')}. "
        caption += "--format csv has a row for each GPU."
    *rows, footer = (
        [name, *(write(figures) for write in _OVERVIEW.values())]
        for name, figures in (*named, ("Total", report.total))
    )
    table = Table("Overview", [heading, *_OVERVIEW], rows, footer=footer, caption=caption)
    yield without_empty_columns(table, UNKNOWN)

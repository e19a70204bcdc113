"""The facts, findings and overview of a job in a report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from gisagent.insight.findings import several_slurm_jobs
from gisagent.insight.marks import marked
from gisagent.model.job_info import TORCHRUN, JobInfo, array_task, shown_id
from gisagent.model.report import Figures, GpuReport, Range, Report, Total
from gisagent.records.labels import gpu_labels
from gisagent.records.ownership import own_gpus, own_total, shares_a_card
from gisagent.records.total import total_of
from gisagent.reports.blocks import Block, Remark, Remarks, Table, Tone, without_empty_columns
from gisagent.reports.explanation_blocks import flops_text, host_facts
from gisagent.reports.gpu_blocks import celsius, joules, mark_facts, watts
from gisagent.reports.usage_blocks import labels_text
from gisagent.util.words import (
    UNKNOWN,
    duration,
    local_time,
    percent,
    plural,
    scaled,
    signal_name,
    size,
    some,
)

# With more GPUs than this, the overview has a row for each node; then only the first nodes.
MAX_GPU_ROWS = 32
MAX_NODE_ROWS = 64

_KINDS = {"job": "Job", "stress": "Stress run", "bench": "Benchmark", "diag": "Diagnosis"}
_TONES: dict[str, Tone] = {
    **dict.fromkeys(("health", "program_fault", "no_readings", "missing_nodes"), "bad"),
    **dict.fromkeys(("energy_integrated", "shared", "unattributed", "dcgm_disagrees"), "plain"),
    "oversized": "plain",
}


def title(report: Report) -> str:
    job = report.job
    name = f" ({job.name})" if job.name and job.name != job.id else ""
    return f"{_KINDS[job.kind]} {shown_id(job)}{name}"


def ending(job: JobInfo) -> str:
    if job.signal is not None:
        return f"ended by {signal_name(job.signal)}"
    if not job.complete:
        return "running" if job.running else "incomplete"
    return "complete" if job.exit_code is None else f"exit code {job.exit_code}"


def energy(value: float | None) -> str:
    return UNKNOWN if value is None else f"{scaled(value, 'J')} ({scaled(value / 3600, 'Wh')})"


def facts(report: Report) -> list[tuple[str, str]]:
    job, total, gpus = report.job, own_total(report), own_gpus(report)
    task = array_task(job.labels)
    where = {
        "cluster": job.cluster,
        "job": job.labels.get("slurm_job_id") if task and not several_slurm_jobs(report) else None,
        "array task": None if several_slurm_jobs(report) else task,
        "account": job.labels.get("account"),
        "partition": job.labels.get("partition"),
        "restart": job.restart or None,
        "step": job.step,
        "task": job.task if job.step or "scheduler" in job.labels else None,
    }
    counts = Counter(gpu.name or "unknown model" for gpu in gpus)
    models = [f"{number:,} x {model}" for model, number in sorted(counts.items())]
    spent = marked(total, "energy_joules", energy(total.energy_joules))
    if shares_a_card(gpus) and total.energy_share_joules is not None:
        spent += f", of which this job's share is {joules(total, 'energy_share_joules')}"
    rows = {
        "Started": local_time(job.start_timestamp_seconds),
        "Ended" if job.complete else "Last seen": local_time(job.end_timestamp_seconds),
        "Ran": f"{duration(job.seconds)}, {ending(job)}",
        "Part of": _whole(job),
        "Command": job.command or "",
        "Labels": labels_text(job.labels),
        "User": job.user or "",
        "Slurm": ", ".join(f"{name} {part}" for name, part in where.items() if part is not None),
        "Nodes" if len(report.hosts) > 1 else "Node": some(report.hosts, 6),
        "Missing": some(report.missing_nodes, 6),
        "GPUs": some(models, 3) if models else "none",
        "Not used": _unused(report),
        "Energy": spent if models else "",
        "Arithmetic": flops_text(total.estimated_flops_per_second),
        **host_facts(report.host_usage),
        "Health": report.total.health.state if models and not report.verdict else "",
        **mark_facts(total),
    }
    return [(name, value) for name, value in rows.items() if value]


def _whole(job: JobInfo) -> str:
    if job.part_of is None:
        return ""
    whole = f"torchrun, as rank {job.task}" if job.part_of == TORCHRUN else f"job {job.part_of}"
    return f"{whole}. Do not add these figures to the others': report --by counts them once."


def _unused(report: Report) -> str:
    named = zip(gpu_labels(report.gpus), report.gpus, strict=True)
    unused = [label for label, gpu in named if gpu.uuid in report.unused_gpus]
    return f"{some(unused, 8)}: left out of these figures" if unused else ""


def own_energy(report: Report, total: Total) -> str:
    """``total`` is that of the job's own GPUs."""
    is_less = total.energy_share_joules not in (None, total.energy_joules)
    if is_less and shares_a_card(own_gpus(report)):
        return f"{joules(total, 'energy_share_joules')} of {joules(total)}"
    return joules(total)


def findings(report: Report) -> Iterator[Block]:
    if report.findings:
        tones = dict(_TONES)
        tones["incomplete"] = "plain" if report.job.running else "warning"
        remarks = [
            Remark(tones.get(finding.code, "warning"), finding.message, finding.next_step)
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
    "Utilization": _of("utilization_ratio", "avg", percent),
    "SM activity": _of("sm_activity_ratio", "avg", percent),
    "Peak memory": lambda figures: size(figures.max_memory_used_bytes),
    "Peak temp": _of("temperature_celsius", "max", celsius),
}


def labelled_gpus(report: Report) -> list[tuple[str, GpuReport]]:
    """The job's own come first."""
    own, unused = [], []
    for label, gpu in zip(gpu_labels(report.gpus), report.gpus, strict=True):
        if gpu.uuid in report.unused_gpus:
            unused.append((f"{label} (not used)", gpu))
        else:
            own.append((label, gpu))
    return own + unused


def overview(report: Report) -> Iterator[Block]:
    """One row for each GPU, or for each node of a large job."""
    if len(report.gpus) < 2:
        return
    caption = ""
    named: Sequence[tuple[str, Figures]]
    if len(report.gpus) <= MAX_GPU_ROWS:
        heading, named = "GPU", labelled_gpus(report)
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
        for name, figures in (*named, ("All GPUs" if report.unused_gpus else "Total", report.total))
    )
    table = Table("Overview", [heading, *_OVERVIEW], rows, footer=footer, caption=caption)
    yield without_empty_columns(table, UNKNOWN)

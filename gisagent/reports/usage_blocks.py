"""The tables of groups, of a job's runs and of its phases."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from gisagent.insight.marks import marked
from gisagent.model.job_info import array_task, user_labels
from gisagent.model.report import Report, Usage
from gisagent.reports.blocks import Block, Table
from gisagent.reports.gpu_blocks import joules
from gisagent.reports.groups import LABEL, Group, GroupTable, outcome
from gisagent.util.words import UNKNOWN, duration, percent, plural, shortened, size

MAX_CELL_CHARACTERS = 48
# Of one job's runs, and of its phases.
MAX_ROWS = 64
_JOULES_IN_KWH = 3.6e6


def labels_text(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in user_labels(labels).items())


def group_title(table: GroupTable) -> str:
    return f"{plural(table.total.jobs, 'job')} by {table.by}"


def group_block(table: GroupTable, most: int | None = None) -> Table:
    by, total, shown = table.by, table.total, table.groups[:most]
    groups = [*shown, total]

    def labels(group: Group) -> str:
        """Those that every run has stand once, in the total's row."""
        common = {} if group is total else total.labels
        return labels_text({k: v for k, v in group.labels.items() if k not in common})

    heading = by.removeprefix(LABEL) if by.startswith(LABEL) else by.capitalize()
    keys = ["(none)" if group.key is None else group.key or "(empty)" for group in shown]
    words = [(heading, [*keys, "Total"])]
    if by == "job":
        words.append(("Name", [*(group.name or "" for group in shown), ""]))
    if by in ("run", "job"):
        words.append(("Labels", list(map(labels, groups))))
    words.append(("Part of", [*(group.part_of or "" for group in shown), ""]))
    words.append(("Exit codes", [_exit_codes(group.exit_codes) for group in groups]))
    words.append(("Bottleneck", [_bottlenecks(group.bottlenecks) for group in groups]))
    counts = [] if by in ("run", "job") else [("Jobs", [f"{g.jobs:,}" for g in groups])]
    if by != "run" and total.runs != total.jobs:
        counts.append(("Runs", [f"{group.runs:,}" for group in groups]))
    caption = "kWh is the GPUs' energy only. Peak memory is that of one GPU."
    if sum(group.gpu_seconds for group in table.groups) > total.gpu_seconds * 1.001:
        caption += " Some rows held a GPU at the same time: the total counts that time once."
    if any(len(group.bottlenecks) > 1 for group in groups):
        caption += " The bottleneck is that of the most GPU-hours; +N counts the others."
    if rest := len(table.groups) - len(shown):
        caption += f" The total also holds {plural(rest, 'more row')}."
    return _table("", words, [*counts, *_usage_columns(groups)], caption, footer=True)


def run_blocks(report: Report, most: int = MAX_ROWS) -> Iterator[Block]:
    if len(report.runs) < 2:
        return
    runs = report.runs[:most]
    jobs = [run.job for run in runs]
    slurm = [array_task(job.labels) or job.labels.get("slurm_job_id", "") for job in jobs]
    words = [
        ("Run", [job.name or "unnamed" for job in jobs]),
        ("Slurm job", slurm if len(set(slurm)) > 1 else [""] * len(jobs)),
        ("Restart", [str(job.restart) if report.job.restart else "" for job in jobs]),
        ("Labels", [labels_text(job.labels) for job in jobs]),
        ("Part of", [job.part_of or "" for job in jobs]),
        ("Exit code", list(map(outcome, jobs))),
        ("Bottleneck", [run.bottleneck.code if run.bottleneck else "" for run in runs]),
    ]
    figures = [
        ("Time", [duration(job.seconds) for job in jobs]),
        ("Utilization", [percent(run.utilization_ratio) for run in runs]),
        ("Peak memory", [size(run.max_memory_used_bytes) for run in runs]),
        ("Energy", list(map(joules, runs))),
    ]
    yield _table("Runs", words, figures, _rest(len(report.runs) - most))


def phase_blocks(report: Report, most: int = MAX_ROWS) -> Iterator[Block]:
    if not (phases := report.phases[:most]):
        return
    runs = {run_id: str(n) for n, run in enumerate(report.runs, 1) for run_id in run.run_ids}
    several = len({runs.get(phase.run_id) for phase in phases}) > 1
    words = [
        ("Phase", [phase.name or "unnamed" for phase in phases]),
        ("Run", [runs.get(phase.run_id, "") if several else "" for phase in phases]),
        ("Task", ["" if phase.task is None else str(phase.task) for phase in phases]),
    ]
    figures = [
        ("Count", [f"{phase.count:,}" for phase in phases]),
        ("Time", [duration(phase.seconds) for phase in phases]),
        (
            "Utilization",
            [marked(p, "utilization_ratio", percent(p.utilization_ratio)) for p in phases],
        ),
        (
            "Peak memory",
            [marked(p, "max_memory_used_bytes", size(p.max_memory_used_bytes)) for p in phases],
        ),
        ("Energy", list(map(joules, phases))),
    ]
    yield _table("Phases", words, figures, _rest(len(report.phases) - most))


Column = tuple[str, Sequence[str]]


def _table(
    title: str,
    words: Sequence[Column],
    figures: Sequence[Column],
    caption: str,
    *,
    footer: bool = False,
) -> Table:
    """A column of words that is empty is left out."""
    filled = [
        (heading, [shortened(cell, MAX_CELL_CHARACTERS) for cell in cells])
        for heading, cells in words
        if any(cells)
    ]
    header, columns = zip(*filled, *figures, strict=True)
    rows = list(zip(*columns, strict=True))
    last = rows.pop() if footer else ()
    return Table(title, header, rows, len(filled), last, caption)


def _rest(count: int) -> str:
    return f"And {count:,} more, which --json and rows() have." if count > 0 else ""


def _exit_codes(counts: Mapping[str, int]) -> str:
    return ", ".join(name if n == 1 else f"{name} ({n:,}x)" for name, n in counts.items())


def _bottlenecks(counts: Mapping[str, int]) -> str:
    """The one of the most GPU time."""
    first, *others = counts or [""]
    return f"{first} +{len(others)}" if others else first


def _usage_columns(rows: Sequence[Usage]) -> list[Column]:
    def column(key: str, write: Callable[[float | None], str]) -> list[str]:
        return [marked(row, key, write(getattr(row, key))) for row in rows]

    hours = in_units(3_600, [row.gpu_seconds for row in rows])
    kwh = in_units(_JOULES_IN_KWH, [row.energy_joules for row in rows])
    return [
        ("GPU-hours", column("gpu_seconds", hours)),
        ("Idle GPU-hours", column("idle_gpu_seconds", hours)),
        ("Utilization", column("utilization_ratio", percent)),
        ("Peak memory", column("max_memory_used_bytes", size)),
        ("kWh", column("energy_joules", kwh)),
    ]


def in_units(unit: float, column: Sequence[float | None]) -> Callable[[float | None], str]:
    """All with the same decimals: enough for two digits of the median."""
    known = sorted(abs(value) for value in column if value)
    median = max(known[(len(known) - 1) // 2] / unit, 1e-6) if known else 1
    places = max(1 - math.floor(math.log10(median)), 1)
    least = 10.0**-places

    def write(value: float | None) -> str:
        if value is None:
            return UNKNOWN
        return (
            f"<{least:.{places}f}"
            if 0 < value / unit < least / 2
            else f"{value / unit:,.{places}f}"
        )

    return write

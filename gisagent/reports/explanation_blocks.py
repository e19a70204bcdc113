"""Where a job's time went, its bottleneck, and its host's side."""

from collections.abc import Iterator

from gisagent.insight.budget import UNSEEN
from gisagent.model.explanation import TIME_PARTS, HostUsage, TimeBudget
from gisagent.model.report import Report
from gisagent.reports.blocks import Block, Remark, Remarks, Table, Tone
from gisagent.reports.usage_blocks import in_units
from gisagent.util.words import duration, percent, plural, scaled, size

MAX_PROCESS_ROWS = 8
_BUDGET = "Where the time went"
_TONES: dict[str, Tone] = {"compute": "good", "unknown": "plain", "hung": "bad"}
_ROLES = {"gpu_process": "uses a GPU", "worker": "worker", "other": "other"}
# The first reading of a job always comes a little late.
_NOT_WORTH_A_ROW = 0.005


def budget_parts(budget: TimeBudget) -> list[tuple[str, str, float]]:
    """The key, name and share of each part that is worth showing."""
    whole = sum(budget.gpu_seconds.values()) or 1
    named = {**TIME_PARTS, UNSEEN: "Not seen"}.items()
    parts = ((key, name, budget.gpu_seconds.get(key, 0) / whole) for key, name in named)
    return [part for part in parts if part[2] >= _NOT_WORTH_A_ROW]


def budget_block(report: Report) -> Iterator[Block]:
    if not (budget := report.time_budget) or not (parts := budget_parts(budget)):
        return
    hours = in_units(3_600, [budget.gpu_seconds.get(key) for key, _, _ in parts])
    rows = [
        [
            name,
            duration(budget.seconds.get(key)),
            hours(budget.gpu_seconds.get(key)),
            percent(share),
        ]
        for key, name, share in parts
    ]
    if rows[1:]:
        yield Table(_BUDGET, ["Part", "Time", "GPU-hours", "Share"], rows)
    else:
        yield Remarks(_BUDGET, [Remark("plain", "{}: all {} ({} GPU-hours).".format(*rows[0]))])


def bottleneck_block(report: Report) -> Iterator[Block]:
    if found := report.bottleneck:
        tone = _TONES.get(found.code, "warning")
        remark = Remark(tone, found.message, found.next_step, found.evidence)
        yield Remarks(f"Bottleneck: {found.code}", [remark])


def flops_text(value: float | None) -> str:
    if not value:
        return ""
    return f"about {scaled(value, 'FLOP/s')} at work, if its tensor types are 16-bit"


def host_facts(usage: HostUsage | None) -> dict[str, str]:
    if usage is None:
        return {}
    cpu = [f"{duration(usage.cpu_seconds)} of CPU time"]
    if usage.seconds:
        allowed = f" of {usage.cores:g}" if usage.cores else ""
        cpu.append(f"on average {usage.cpu_seconds / usage.seconds:.1f}{allowed} cores")
    for seconds, text in (
        (usage.throttled_seconds, "throttled for {}"),
        (usage.cpu_wait_seconds, "{} of waiting for a core"),
    ):
        if seconds and seconds >= 0.05 * usage.seconds:
            cpu.append(text.format(duration(seconds)))
    memory = f"peak {size(usage.max_memory_bytes)}"
    if usage.max_memory_bytes is None:
        memory = f"peak {size(usage.max_process_memory_bytes)} in its largest process"
    limit = f"; the limit is {size(usage.memory_limit_bytes)}" if usage.memory_limit_bytes else ""
    io = []
    if usage.read_bytes is not None:
        io.append(f"read {size(usage.read_bytes)}, wrote {size(usage.write_bytes)}")
    if usage.io_wait_seconds:
        io.append(f"about {duration(usage.io_wait_seconds)} of waiting")
    return {"CPU": ", ".join(cpu), "RAM": memory + limit, "I/O": ", ".join(io)}


def process_block(report: Report) -> Iterator[Block]:
    usage = report.host_usage
    if usage is None or len(usage.processes) < 2:
        return
    shown, several = usage.processes[:MAX_PROCESS_ROWS], len(report.hosts) > 1
    rows = [
        [
            *(f"{process.host} {process.name}" if several else process.name, _ROLES[process.role]),
            *(str(process.pid), duration(process.cpu_seconds), size(process.max_memory_bytes)),
        ]
        for process in shown
    ]
    most = usage.max_process_count or 0
    caption = f"Up to {plural(most, 'process')} ran at once." if most > len(shown) else ""
    header = ["Process", "Role", "PID", "CPU time", "Peak RAM"]
    yield Table("CPU time by process", header, rows, words=2, caption=caption)

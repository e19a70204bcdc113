"""A report as plain text, for a terminal, a log or a file beside the record."""

import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from gisagent.insight.bottleneck import UNKNOWN
from gisagent.model.explanation import Bottleneck
from gisagent.model.report import Range, Report
from gisagent.records.ownership import own_total
from gisagent.reports.blocks import Block, Remarks, Table
from gisagent.reports.check_blocks import check_summary
from gisagent.reports.explanation_blocks import bottleneck_block, budget_block, process_block
from gisagent.reports.gpu_blocks import gpu_facts, gpu_tables
from gisagent.reports.groups import GroupTable
from gisagent.reports.job_blocks import facts, findings, labelled_gpus, overview, own_energy, title
from gisagent.reports.ranking import Ranking
from gisagent.reports.result_blocks import (
    ranking_blocks,
    result_tables,
    verdict_blocks,
    verdict_line,
)
from gisagent.reports.usage_blocks import group_block, group_title, phase_blocks, run_blocks
from gisagent.util.text import printable
from gisagent.util.words import duration, percent, plural, size

WIDTH = 100
MAX_DETAILED_GPUS = 16
SHORT_ROWS = 8
SIMULATED = "SIMULATED: these figures come from the simulator, not from a GPU."
_MARKS = {"bad": "!", "warning": "*", "good": "-", "plain": "-"}


def as_text(
    reports: Sequence[Report], rankings: Sequence[Ranking], table: GroupTable | None = None
) -> str:
    parts = [
        job_text(report, details=report.job.kind == "job" or not rankings) for report in reports
    ]
    if rankings:
        head = ["Across the nodes", "=" * 16, *([SIMULATED] if reports[0].simulated else [])]
        ranked = _paragraphs([head, *map(_block, ranking_blocks(rankings))])
        parts.insert(place_of_rankings(reports), ranked)
    if table:
        parts.insert(0, table_text(table))
    return "\n".join(parts)


def place_of_rankings(reports: Sequence[Report]) -> int:
    """Before the jobs, unless there is a diagnosis: its bad cards come first."""
    return len(reports) if any(report.job.kind == "diag" for report in reports) else 0


def table_text(table: GroupTable, most: int | None = None) -> str:
    heading = printable(group_title(table))
    head = [heading, "=" * min(_width(heading), WIDTH), *[SIMULATED] * table.simulated]
    return _paragraphs([head, _block(group_block(table, most))])


def short_text(report: Report) -> str:
    """The summary, and the first few runs, phases, findings and notes."""
    tables = (*run_blocks(report, SHORT_ROWS), *phase_blocks(report, SHORT_ROWS))
    said = [f"{found.message} {found.next_step}"] if (found := _known_bottleneck(report)) else []
    said = [*said, *(finding.message for finding in report.findings), *report.notes][:SHORT_ROWS]
    lines = [line for message in said for line in _wrapped(message, "  - ")]
    head = [summary_line(report), *lines]
    return _paragraphs([head, *map(_block, tables)]).rstrip("\n")


def job_text(report: Report, *, details: bool = True) -> str:
    """``details`` adds a section for each GPU, unless there are many."""
    heading = printable(title(report))
    verdict = [("Verdict", line)] if (line := verdict_line(report)) else []
    head = [heading, "=" * min(_width(heading), WIDTH), *([SIMULATED] if report.simulated else [])]
    blocks = [*verdict_blocks(report), *result_tables(report), *run_blocks(report)]
    blocks += [*phase_blocks(report), *findings(report)]
    blocks += overview(report) if details or report.job.kind == "job" else ()
    if report.job.kind == "diag":  # Short, and with each card's action last.
        blocks, details = [*verdict_blocks(report), *check_summary(report, full=False)], False
    blocks += process_block(report) if details else ()
    listed = list(_facts(verdict + facts(report), ""))
    opening = list(map(_block, (*budget_block(report), *bottleneck_block(report))))
    parts = [head, *opening, listed] if opening else [[*head, *listed]]
    parts += map(_block, blocks)
    if details and len(report.gpus) <= MAX_DETAILED_GPUS:
        for label, gpu in labelled_gpus(report)[: len(report.gpus) - len(report.unused_gpus)]:
            heading = printable(f"{label}: {gpu.name}" if gpu.name else label)
            rule = "-" * min(_width(heading), WIDTH)
            parts += [[heading, rule, *_facts(gpu_facts(gpu), "  ")], *map(_block, gpu_tables(gpu))]
    return _paragraphs(parts)


def summary_line(report: Report) -> str:
    total = own_total(report)
    used = f"{total.gpu_count:,} of " if report.unused_gpus else ""
    parts = [
        verdict_line(report),
        f"{used}{plural(report.total.gpu_count, 'GPU')} for {duration(report.job.seconds)}",
        total.energy_joules is not None and own_energy(report, total),
        (busy := (total.utilization_ratio or Range()).avg) is not None and f"{percent(busy)} busy",
        total.max_memory_used_bytes is not None and f"peak {size(total.max_memory_used_bytes)}",
        (found := _known_bottleneck(report)) and f"bottleneck {found.code}",
        bool(report.findings) and plural(len(report.findings), "finding"),
        report.simulated and "simulated",
    ]
    return printable(f"{title(report)}: {', '.join(p for p in parts if p and isinstance(p, str))}")


def _known_bottleneck(report: Report) -> Bottleneck | None:
    return report.bottleneck if report.bottleneck and report.bottleneck.code != UNKNOWN else None


def _paragraphs(parts: Iterable[Iterable[str]]) -> str:
    return "\n".join("".join(f"{line.rstrip()}\n" for line in lines) for lines in parts)


def _facts(rows: Sequence[tuple[str, str]], indent: str) -> Iterator[str]:
    width = max(len(name) for name, _ in rows) + 2
    for name, value in rows:
        yield from _wrapped(value, indent + name.ljust(width))


def _wrapped(text: str, lead: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _block(block: Block) -> list[str]:
    lines = [printable(block.title)] if block.title else []
    if isinstance(block, Remarks):
        for remark in block.items:
            lines += _wrapped(remark.message, f"  {_MARKS[remark.tone]} ")
            lines += (line for said in remark.evidence for line in _wrapped(said, "    "))
            lead = "    Next step: " if remark.evidence else "    "
            lines += _wrapped(remark.next_step, lead)
        return lines
    return [*lines, *_table(block), *_wrapped(block.caption, "  ")]


def _table(table: Table) -> Iterator[str]:
    rows = [list(map(printable, row)) for row in (table.header, *table.rows, table.footer) if row]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    rows.insert(1, rule)
    if table.footer:
        rows.insert(-1, rule)
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = (c + gaps[n] if n < table.words else gaps[n] + c for n, c in enumerate(row))
        yield "  " + "  ".join(cells)


def _width(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + wide - sum(unicodedata.combining(letter) > 0 for letter in text)

"""A job's time budget and its phases as coloured strips, for the page."""

from html import escape

from gisagent.model.report import Report
from gisagent.reports.explanation_blocks import budget_parts
from gisagent.util.text import printable
from gisagent.util.words import duration

MAX_PHASES = 64


def budget_strip(report: Report) -> str:
    parts = budget_parts(report.time_budget) if report.time_budget else []
    pieces = (f'<i class="{key}" style="flex:{share:.4f}"></i>' for key, _, share in parts)
    keys = (f'<li class="{key}">{name}</li>' for key, name, _ in parts)
    return f'<div class="strip">{"".join(pieces)}</div><ul class="legend">{"".join(keys)}</ul>'


def phase_marks(report: Report, left: float, width: float, top: float, height: float) -> str:
    """Bands for a plot. A phase that was entered more than once has no one place in time."""
    start = report.job.start_timestamp_seconds or 0.0
    seconds = max((report.job.end_timestamp_seconds or 0.0) - start, 0.001)
    single = [p for p in report.phases if p.count == 1 and p.run_id == report.phases[0].run_id]
    marks = []
    for number, phase in enumerate(single[:MAX_PHASES]):
        began = min(max(((phase.start_timestamp_seconds or start) - start) / seconds, 0), 1)
        x, wide = left + width * began, width * max(min(phase.seconds / seconds, 1 - began), 0)
        name = printable(phase.name)
        marks.append(
            f'<rect class="phase p{number % 2}" x="{x:.1f}" y="{top}" width="{wide:.1f}" '
            f'height="{height}"><title>{escape(name)}: {duration(phase.seconds)}</title></rect>'
        )
        if wide >= 6.5 * len(name) + 6:
            marks.append(f'<text x="{x + 3:.1f}" y="{top + height - 4}">{escape(name)}</text>')
    return "".join(marks)

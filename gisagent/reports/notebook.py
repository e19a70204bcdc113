"""Reports as HTML for a notebook's cell: plain tables, which take the notebook's own style."""

import html

from gisagent.model.report import Report
from gisagent.reports.groups import GroupTable
from gisagent.reports.job_blocks import findings
from gisagent.reports.page import as_html, block_html, text_html
from gisagent.reports.text import SIMULATED, summary_line
from gisagent.reports.usage_blocks import group_block, group_title, phase_blocks, run_blocks

_FRAME = "width:100%;height:720px;border:0"


def job_html(report: Report) -> str:
    blocks = (*run_blocks(report), *phase_blocks(report), *findings(report))
    sections = "".join(f"<h4>{text_html(block.title)}</h4>{block_html(block)}" for block in blocks)
    # In a frame, so that the page's style does not reach the rest of the notebook.
    page = html.escape(as_html([report], []))
    return (
        f"<div><p><b>{text_html(summary_line(report))}</b></p>{sections}"
        "<details><summary>Plots and all figures</summary>"
        f'<iframe sandbox title="Full report" style="{_FRAME}" srcdoc="{page}"></iframe>'
        "</details></div>"
    )


def table_html(table: GroupTable, most: int) -> str:
    banner = f"<p>{SIMULATED}</p>" if table.simulated else ""
    heading = f"<p><b>{text_html(group_title(table))}</b></p>"
    return f"<div>{heading}{banner}{block_html(group_block(table, most))}</div>"

"""Reports as one HTML page that holds all it needs: no script, and nothing fetched."""

import html
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gisagent import __version__
from gisagent.model.report import Range, Report
from gisagent.records.ownership import own_total
from gisagent.reports.blocks import Block, Remarks, Table, Tone
from gisagent.reports.check_blocks import check_summary
from gisagent.reports.explanation_blocks import bottleneck_block, budget_block, process_block
from gisagent.reports.gpu_blocks import gpu_facts, gpu_tables, watts
from gisagent.reports.groups import GroupTable
from gisagent.reports.job_blocks import (
    MAX_GPU_ROWS,
    ending,
    facts,
    findings,
    labelled_gpus,
    overview,
    own_energy,
    title,
)
from gisagent.reports.plots import plots
from gisagent.reports.ranking import Ranking
from gisagent.reports.result_blocks import (
    ranking_blocks,
    result_tables,
    verdict_blocks,
    verdict_line,
)
from gisagent.reports.strips import budget_strip
from gisagent.reports.text import SIMULATED, place_of_rankings
from gisagent.reports.usage_blocks import group_block, group_title, phase_blocks, run_blocks
from gisagent.util.text import printable
from gisagent.util.words import duration, percent, plural, size

_TONES: dict[str, Tone] = {
    **dict.fromkeys(("pass", "healthy"), "good"),
    **dict.fromkeys(("inconclusive", "warning"), "warning"),
    **dict.fromkeys(("fail", "failure", "outlier"), "bad"),
}


def as_html(
    reports: Sequence[Report], rankings: Sequence[Ranking], table: GroupTable | None = None
) -> str:
    name = title(reports[0]) if len(reports) == 1 else plural(len(reports), "job")
    simulated = any(report.simulated for report in reports) or (table and table.simulated)
    body = [f'<p class="banner">{SIMULATED}</p>'] if simulated else []
    if table:
        name = name if reports else group_title(table)
        rows = f'<section class="groups">{block_html(group_block(table))}</section>'
        body.append(f"<article><h1>{text_html(group_title(table))}</h1>{rows}</article>")
    if len(reports) > 1:
        links = (f'<a href="#job{n}">{text_html(title(r))}</a>' for n, r in enumerate(reports))
        body.append(f"<nav>{''.join(links)}</nav>")
    jobs = [f'<article id="job{n}">{"".join(_job(r))}</article>' for n, r in enumerate(reports)]
    if rankings:
        ranked = f"<h1>Across the nodes</h1>{_sections(ranking_blocks(rankings))}"
        jobs.insert(place_of_rankings(reports), f"<article>{ranked}</article>")
    body += jobs
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
        f'<link rel="icon" href="data:,"><title>{text_html(name)} - gisagent</title>'
        f"<style>\n{Path(__file__).with_name('page.css').read_text(encoding='utf-8')}</style>"
        f"</head>\n<body><main>{''.join(body)}</main>"
        f"<footer>gisagent {__version__}</footer></body></html>\n"
    )
    # So that the page is the same whatever the encoding of the terminal that it passes through.
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _job(report: Report) -> Iterator[str]:
    job, total = report.job, own_total(report)
    failed, sound = job.exit_code or job.signal, job.complete or job.running
    state = _badge(ending(job), "bad" if failed else "plain" if sound else "warning")
    if report.verdict:
        state = _badge(verdict_line(report), _TONES[report.verdict.result])
    yield f"<header><h1>{text_html(title(report))}</h1>{state}</header>"
    tiles = {
        "Duration": duration(job.seconds),
        "GPUs": f"{total.gpu_count:,}" + f" of {len(report.gpus):,}" * bool(report.unused_gpus),
        "Energy": own_energy(report, total),
        "Mean power": watts((total.power_watts or Range()).avg),
        "Utilization": percent((total.utilization_ratio or Range()).avg),
        "Peak memory": size(total.max_memory_used_bytes),
    }
    yield _facts(tiles.items(), "tiles")
    for budget in budget_block(report):
        strip = budget_strip(report)
        yield f"<section><h2>{budget.title}</h2>{strip}{block_html(budget)}</section>"
    yield _sections(bottleneck_block(report))
    yield f"<section>{_facts(facts(report), 'facts wide')}</section>"
    checks = check_summary(report, full=True) if report.job.kind == "diag" else ()
    yield _sections([*verdict_blocks(report), *checks, *result_tables(report), *run_blocks(report)])
    yield _sections([*phase_blocks(report), *findings(report)])
    yield plots(report)
    yield _sections([*overview(report), *process_block(report)])
    if len(report.gpus) <= MAX_GPU_ROWS:
        for label, gpu in labelled_gpus(report):
            outcome = gpu.verdict.result if gpu.verdict else gpu.health.state
            badge = _badge(outcome, _TONES.get(outcome, "plain"))
            yield (
                f"<details{' open' if len(report.gpus) <= 2 else ''}><summary>"
                f"<b>{text_html(label)}</b>"
                f"<span>{text_html(gpu.name or '')}</span>{badge}</summary>"
            )
            yield _facts(gpu_facts(gpu), "facts")
            yield from map(block_html, gpu_tables(gpu))
            yield "</details>"


def text_html(text: str) -> str:
    return html.escape(printable(text))


def _badge(text: str, tone: Tone) -> str:
    return f'<span class="badge {tone}">{text_html(text)}</span>'


def _facts(rows: Iterable[tuple[str, str]], style: str) -> str:
    items = (f"<div><dt>{name}</dt><dd>{text_html(value)}</dd></div>" for name, value in rows)
    return f'<dl class="{style}">{"".join(items)}</dl>'


def _sections(blocks: Iterable[Block]) -> str:
    return "".join(
        f"<section><h2>{text_html(b.title)}</h2>{block_html(b)}</section>" for b in blocks
    )


def block_html(block: Block) -> str:
    if isinstance(block, Remarks):
        items = (
            f'<li class="{item.tone}">{text_html(item.message)}'
            + "".join(f"<p>{text_html(said)}</p>" for said in item.evidence)
            + f"<p>{'<b>Next step:</b> ' * bool(item.evidence)}{text_html(item.next_step)}</p></li>"
            for item in block.items
        )
        return f'<ul class="remarks">{"".join(items)}</ul>'
    rows = "".join(_row(block, row, "td") for row in block.rows)
    footer = f"<tfoot>{_row(block, block.footer, 'td')}</tfoot>" if block.footer else ""
    caption = f'<p class="caption">{text_html(block.caption)}</p>' if block.caption else ""
    return (
        f'<div class="scroll"><table><thead>{_row(block, block.header, "th")}</thead>'
        f"<tbody>{rows}</tbody>{footer}</table></div>{caption}"
    )


def _row(table: Table, cells: Sequence[str], tag: str) -> str:
    parts = []
    for column, cell in enumerate(cells):
        inner = _badge(cell, _TONES[cell]) if column and cell in _TONES else text_html(cell)
        parts.append(f"<{tag}{'' if column < table.words else ' class=n'}>{inner}</{tag}>")
    return f"<tr>{''.join(parts)}</tr>"

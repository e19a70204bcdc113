"""gisagent report"""

import gc
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from gisagent.cli.options import Json, options
from gisagent.cli.output import warn, writable_file, write_file
from gisagent.jobs.identity import parse_job_id
from gisagent.model.job_info import shown_id
from gisagent.model.report import Report
from gisagent.records.files import is_record
from gisagent.records.merge import MergedJob
from gisagent.records.selection import select_jobs
from gisagent.reports import render
from gisagent.reports.groups import GROUPINGS, group_table, parse_grouping, parse_sort
from gisagent.reports.spreadsheet import series_as_csv
from gisagent.settings import Settings
from gisagent.util import parsers
from gisagent.util.errors import UsageError
from gisagent.util.text import printable, quoted
from gisagent.util.times import parse_since

_BY = f"One table with a total, by {', '.join(GROUPINGS)} or label:KEY."
_FORMATS_BY_SUFFIX = {".html": "html", ".htm": "html", ".csv": "csv", ".json": "json"}


@options("outlier_percent", "config")
def command(
    settings: Settings,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH...", help="Records, or folders of them (default: this one)."),
    ] = None,
    job_ids: Annotated[
        list[str] | None,
        typer.Option("--job", metavar="ID", help="Only this job, array or array task. Repeatable."),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only the runs since then: 7d, or a date.")
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="WHAT", help=_BY)] = None,
    sort: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Sort that table, for example by idle or kwh."),
    ] = None,
    series: Annotated[
        bool, typer.Option("--series", help="Print the readings over time, as CSV.")
    ] = False,
    format: Annotated[
        str | None, typer.Option(metavar="|".join(render.FORMATS), help="Default: text.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write to this file, in its suffix's format."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show recorded jobs, each merged across its tasks and nodes."""
    file = None if output is None else _output_file(output)
    if file and format is None and not (as_json or series):
        format = _FORMATS_BY_SUFFIX.get(file.suffix.lower())
    grouping = parse_grouping(by) if by is not None else None if sort is None else "job"
    column = parse_sort(sort, grouping) if grouping and sort is not None else None
    chosen = _format(format, as_json, series=series, table=grouping is not None)
    # Records hold no cycles, and looking for some would take a third of a large merge's time.
    gc.disable()
    jobs = select_jobs(
        [parsers.path(path) for path in paths or ["."]],
        warn,
        job_ids=[parse_job_id(text) for text in job_ids or ()],
        since=-math.inf if since is None else parse_since(since),
        series=series or (chosen == "html" and not grouping),
    )
    if grouping:
        table = group_table(jobs, grouping, column)
        _warn_of(jobs, lambda report: render.table_caveats(report, grouping))
        text = render.render_groups(jobs, table, chosen, settings.outlier_percent)
    elif series:
        _warn_of(jobs, lambda report: render.table_caveats(report, "run"))
        text = series_as_csv([run for job in jobs for run in job.runs])
    else:
        _warn_of(jobs, lambda report: render.caveats(report, chosen))
        text = render.render_jobs(jobs, chosen, settings.outlier_percent)
    if file:
        write_file(file, text)
    else:
        print(text, end="", flush=True)


def _output_file(typed: str) -> Path | None:
    """None for stdout."""
    if typed.strip() in ("-", "/dev/stdout"):
        return None
    file = writable_file(parsers.path(typed))
    if file.exists() and is_record(file):
        raise UsageError(f"{printable(str(file))} is a job's record. Write to another file.")
    return file


def _format(typed: str | None, as_json: bool, *, series: bool, table: bool) -> str:
    default = "json" if as_json else "csv" if series else "text"
    chosen = default if typed is None else render.parse_format(typed)
    if as_json and chosen != "json":
        raise UsageError(f"--json and --format {chosen} ask for two formats. Give one of them.")
    if series and (table or chosen != "csv"):
        raise UsageError("--series prints CSV of its own. Leave out --by, --sort and the format.")
    if table and chosen == "dcgmi":
        raise UsageError("dcgmi's format has no table of groups. Choose text, csv, json or html.")
    return chosen


def _warn_of(jobs: Sequence[MergedJob], caveats: Callable[[Report], Iterable[str]]) -> None:
    for job in jobs:
        for caveat in caveats(job.report):
            warn(f"job {quoted(shown_id(job.report.job))} {caveat}")

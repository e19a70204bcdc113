"""gisagent report"""

import gc
from pathlib import Path
from typing import Annotated

import typer

from gisagent.cli.options import Json, options
from gisagent.cli.output import warn
from gisagent.insight.explain import job_reports
from gisagent.jobs.identity import parse_job_id
from gisagent.records.files import read_records
from gisagent.reports.render import FORMATS, caveats, parse_format, render
from gisagent.settings import Settings
from gisagent.util import parsers
from gisagent.util.errors import UsageError
from gisagent.util.text import printable, quoted
from gisagent.util.words import some


@options("outlier_percent", "config")
def command(
    settings: Settings,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH...", help="Records, or folders of them (default: this one)."),
    ] = None,
    job: Annotated[str | None, typer.Option("--job", metavar="ID", help="Only this job.")] = None,
    format: Annotated[
        str | None, typer.Option("--format", metavar="|".join(FORMATS), help="Default: text.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show recorded jobs, each merged across its tasks and nodes."""
    chosen = parse_format("json" if as_json else "text") if format is None else parse_format(format)
    if as_json and chosen != "json":
        raise UsageError(f"--json and --format {chosen} ask for two formats. Give one of them.")
    places = [parsers.path(path) for path in paths or ["."]]
    job_id = None if job is None else parse_job_id(job)
    # Records hold no cycles, and looking for some would take a third of a large merge's time.
    gc.disable()
    records = read_records(places, warn, job_id=job_id, series=chosen == "html")
    if not records:
        raise UsageError(_nothing_found(places, job_id))
    reports = job_reports(records)
    for report in reports:
        for caveat in caveats(report, chosen):
            warn(f"job {quoted(report.job.id)} {caveat}")
    print(render(reports, chosen, outlier_percent=settings.outlier_percent), end="", flush=True)


def _nothing_found(places: list[Path], job_id: str | None) -> str:
    where = some([printable(str(place)) for place in places], 3)
    if job_id is not None and (others := read_records(places, lambda message: None)):
        known = some([quoted(name) for name in dict.fromkeys(r.job.id for r in others)])
        return f"there is no record of job {quoted(job_id)} in {where}. Jobs there: {known}."
    return (
        f"no record could be read in {where}. Give the gisagent-*.json files that a job wrote, "
        "or their folder."
    )

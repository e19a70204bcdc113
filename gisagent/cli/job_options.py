"""What the job commands share: their options, and the files that go with a record."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gisagent.cli.options import NODE
from gisagent.cli.output import print_json
from gisagent.jobs.identity import identify, in_slurm_hook, slurm_job_id
from gisagent.jobs.launch.hooks import require_own_folder
from gisagent.model.job_info import JobInfo
from gisagent.util import parsers
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.files import replace_file
from gisagent.util.text import printable

if TYPE_CHECKING:
    from gisagent.model.report import Report

RECORDING = (*NODE, "interval", "dcgm_group")
LOOKUP = ("simulate", "simulate_node", "state_dir", "socket", "config")

JobId = Annotated[
    str | None, typer.Argument(metavar="[ID]", help="Any text (default: the Slurm job's ID).")
]
Name = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The job's name (default: Slurm's).")
]
GroupName = Annotated[
    str | None,
    typer.Option("--dcgm-group-name", metavar="NAME", help="Name of the DCGM group to make."),
]


def output_option(text: str) -> object:
    return typer.Option("--output", "-o", metavar="DIR", help=text)


def named_job(job_id: str | None, name: str | None = None) -> JobInfo:
    if job_id is None and slurm_job_id() is None:
        raise UsageError("this is no Slurm job, so it has no ID. Give one: any text will do.")
    return identify(job_id, name)


def output_folder(typed: str | None) -> Path | None:
    if typed is None:
        return None
    folder = parsers.path(typed).absolute()
    if in_slurm_hook():
        require_own_folder(folder)
    return folder


def prepare_text_report() -> None:
    """Load its code while the job runs, rather than while the job's end waits."""
    importlib.import_module("gisagent.reports.text")


def write_text_report(report: "Report", record: Path | None) -> str:
    """Write it beside the record. Gives a line or two for a terminal."""
    from gisagent.reports.text import job_text, summary_line

    report = _with_missing_nodes(report)
    if record is None or not record.exists():
        return summary_line(report)
    path = record.with_suffix(".txt")
    try:
        replace_file(path, job_text(report))
    except OSError as error:
        raise UnavailableError(
            f"cannot write {printable(str(path))}: {error.strerror}. "
            "`gisagent report` shows the record beside it."
        ) from None
    return f"{summary_line(report)}\nThe report is {_short(path)}"


def print_report(report: "Report", as_json: bool) -> None:
    from gisagent.reports.text import job_text

    report = _with_missing_nodes(report)
    if as_json:
        print_json(report.to_json())
    else:
        print(job_text(report).rstrip("\n"))


def _with_missing_nodes(report: "Report") -> "Report":
    """A task or a hook has peers on the other nodes. A batch script's recording has none."""
    if len(report.run_ids) != 1 or report.job.task is not None or in_slurm_hook():
        return report
    if report.job.nodes in ((), report.hosts):
        return report
    from gisagent.insight.explain import job_reports

    return job_reports([report])[0]


def _short(path: Path) -> str:
    try:
        return min(str(path), os.path.relpath(path), key=len)
    except OSError:
        return str(path)

"""`gisagent job start`, `stop`, `show` and `list`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from gisagent.cli.job_options import (
    RECORDING,
    GroupName,
    Labels,
    Name,
    given_labels,
    output_folder,
    output_option,
)
from gisagent.cli.map_table import aligned
from gisagent.cli.options import Json, options
from gisagent.cli.output import print_json, say, warn
from gisagent.jobs.client import JobClient
from gisagent.jobs.identity import identify, in_slurm_hook, slurm_job_id, with_labels
from gisagent.jobs.plan import Plan
from gisagent.mapping.selector import Selector
from gisagent.model.job_info import JobInfo, shown_id
from gisagent.model.report import Report, Usage
from gisagent.model.report_results import Verdict
from gisagent.settings import Settings
from gisagent.util.errors import UsageError
from gisagent.util.text import printable, quoted
from gisagent.util.words import local_time

LOOKUP = ("simulate", "simulate_node", "state_dir", "socket", "config")

JobId = Annotated[
    str | None, typer.Argument(metavar="[ID]", help="Any text (default: the Slurm job's ID).")
]
Folder = Annotated[str | None, output_option("Also look for records in this folder (.).")]


@options(*RECORDING, "socket")
def start(
    settings: Settings,
    selector: Selector,
    job_id: JobId = None,
    name: Name = None,
    labels: Labels = None,
    output: Annotated[
        str | None, output_option("Keep the record and the report in this folder.")
    ] = None,
    pid: Annotated[
        int | None,
        typer.Option("--pid", metavar="PID", help="End with this process (the calling script)."),
    ] = None,
    group_name: GroupName = None,
    as_json: Json = False,
) -> None:
    """Start recording work that gisagent does not launch."""
    job = with_labels(_named_job(job_id, name), given_labels(labels))
    plan = Plan(settings, job, selector, output_folder(output), dcgm_group_name=group_name)
    started = JobClient(settings, warn).start(plan, pid)
    if started is False:
        say("note", f"job {quoted(job.id)} is already being recorded. That recording continues.")
    if as_json and started is not None:
        print_json({"format_version": 1, "id": job.id, "started": started})


@options(*LOOKUP)
def stop(
    settings: Settings,
    job_id: JobId = None,
    output: Annotated[
        str | None, output_option("Write the record and the report to this folder.")
    ] = None,
    exit_code: Annotated[
        int | None,
        typer.Option("--exit-code", metavar="N", min=0, max=255, help="The work's exit code."),
    ] = None,
    as_json: Json = False,
) -> None:
    """End a recording and show its report."""
    report = JobClient(settings, warn).stop(_named_job(job_id), exit_code, output_folder(output))
    if report:
        _print_report(report, as_json)
    elif as_json and not in_slurm_hook():
        print_json(None)


@options(*LOOKUP)
def show(
    settings: Settings, job_id: JobId = None, output: Folder = None, as_json: Json = False
) -> None:
    """Show a job's report, so far if it still runs."""
    job = _named_job(job_id)
    report = JobClient(settings, warn).find(job, output_folder(output))
    if report is None:
        raise UsageError(
            f"no job {quoted(job.id)} is known on {printable(settings.host)}. "
            "`gisagent job list` shows those that are; --output names a folder of records."
        )
    _print_report(report, as_json)


@options(*LOOKUP)
def list_jobs(settings: Settings, output: Folder = None, as_json: Json = False) -> None:
    """List the jobs that are or were recorded on this node."""
    jobs = JobClient(settings, warn).jobs(output_folder(output))
    if as_json:
        shown = [{**report.to_json(), "running": running} for report, running in jobs]
        print_json({"format_version": 1, "jobs": shown})
    else:
        titles = ("ID", "NAME", "STATE", "STARTED", "TIME", "GPUS", "ENERGY")
        print("\n".join(aligned([titles, *(row for job in jobs for row in _rows(*job))])))


def _named_job(job_id: str | None, name: str | None = None) -> JobInfo:
    if job_id is None and slurm_job_id() is None:
        raise UsageError("this is not a Slurm job, so it has no ID. Give one: it can be any text.")
    return identify(job_id, name)


def _print_report(report: Report, as_json: bool) -> None:
    from gisagent.jobs.text_report import with_missing_nodes
    from gisagent.reports.text import job_text

    report = with_missing_nodes(report)
    if as_json:
        print_json(report.to_json())
    else:
        print(job_text(report).rstrip("\n"))


def _rows(report: Report, running: bool) -> Iterator[tuple[str, ...]]:
    """The job's row; then, if it has several runs, a row for each."""
    from gisagent.records.ownership import own_gpus
    from gisagent.records.usage import usage_of

    usage = usage_of(own_gpus(report))
    yield shown_id(report.job), *_cells(report.job, usage, running, report.verdict)
    for number, run in enumerate(report.runs if report.runs[1:] else (), 1):
        yield f"  run {number}", *_cells(run.job, run, run.job.running)


def _cells(
    job: JobInfo, usage: Usage, running: bool, verdict: Verdict | None = None
) -> tuple[str, ...]:
    energy = usage.energy_joules
    if running or not job.complete:
        state = "running" if running else "incomplete"
    elif verdict:
        state = verdict.result
    elif job.signal is not None:
        state = f"signal {job.signal}"
    else:
        state = "ended" if job.exit_code is None else f"exit {job.exit_code}"
    return (
        job.name or "-",
        state,
        local_time(job.start_timestamp_seconds, "%Y-%m-%d %H:%M:%S"),
        "-" if job.seconds is None else f"{job.seconds:.0f} s",
        str(usage.gpu_count),
        "-" if energy is None else f"{energy:.0f} J",
    )

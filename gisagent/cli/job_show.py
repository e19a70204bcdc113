"""`gisagent job show` and `list`: the daemon's jobs, running recorders, and kept records."""

import glob
import time
from pathlib import Path
from typing import Annotated, Any

from gisagent.cli.job_options import (
    LOOKUP,
    JobId,
    named_job,
    output_folder,
    output_option,
    print_report,
)
from gisagent.cli.map_table import aligned
from gisagent.cli.options import Json, options
from gisagent.cli.output import print_json, warn
from gisagent.jobs.launch import standalone
from gisagent.model.job_info import JobInfo
from gisagent.model.report import Report
from gisagent.node.control import NoDaemonError, request
from gisagent.settings import Settings
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import printable, quoted
from gisagent.util.typed_json import decode

Folder = Annotated[str | None, output_option("Also look for records in this folder (.).")]


@options(*LOOKUP)
def show(
    settings: Settings, job_id: JobId = None, output: Folder = None, as_json: Json = False
) -> None:
    """Show a job's report, so far if it still runs."""
    job = named_job(job_id)
    report = find_job(settings, job, output_folder(output))
    if report is None:
        raise UsageError(
            f"no job {quoted(job.id)} is known on {printable(settings.host)}. "
            "`gisagent job list` shows those that are; --output names a folder of records."
        )
    print_report(report, as_json)


@options(*LOOKUP)
def list_jobs(settings: Settings, output: Folder = None, as_json: Json = False) -> None:
    """List the jobs that are or were recorded on this node."""
    from gisagent.insight.explain import job_reports

    live = list(standalone.running(settings, warn).values())
    listed = _ask_daemon(settings, "job_list") or ()
    served = [decode(Report, report) for report in listed]
    jobs = job_reports([*live, *served, *_kept(settings, output_folder(output))])
    running = {run for report in live for run in report.run_ids}
    running |= {run for report in listed if report.get("running") for run in report["run_ids"]}
    if as_json:
        shown = [{**job.to_json(), "running": bool(running & {*job.run_ids})} for job in jobs]
        print_json({"format_version": 1, "jobs": shown})
        return
    rows = [("ID", "NAME", "STATE", "STARTED", "TIME", "GPUS", "ENERGY")]
    rows += (_row(job, bool(running & {*job.run_ids})) for job in jobs)
    print("\n".join(aligned(rows)))


def find_job(settings: Settings, job: JobInfo, folder: Path | None) -> Report | None:
    """All its recordings, merged. Inside a Slurm job that has used the ID, only that job's."""
    from gisagent.insight.explain import job_reports

    served = _ask_daemon(settings, "job_show", id=job.id)
    records = [
        *standalone.running(settings, warn).values(),
        *([decode(Report, served)] if served else []),
        *_kept(settings, folder, job.id),
    ]
    records = [record for record in records if record.job.id == job.id]
    ours = job.labels.get("slurm_job_id")
    own = [record for record in records if record.job.labels.get("slurm_job_id") == ours]
    return next(reversed(job_reports(own if ours and own else records)), None)


def _ask_daemon(settings: Settings, op: str, **arguments: str) -> Any:
    try:
        return request(settings, op, timeout=30, **arguments)
    except UnavailableError as error:
        if not isinstance(error, NoDaemonError):
            warn(str(error))
        return None


def _kept(settings: Settings, folder: Path | None, job_id: str | None = None) -> list[Report]:
    from gisagent.records.files import read_records

    # Ours, the stress runs', and those of a daemon of ours that is not running now.
    state = glob.escape(str(settings.state_folder))
    places = (f"{state}/*", f"{state}/daemon-jobs/*", glob.escape(str(folder or ".")))
    paths = [Path(path) for place in places for path in glob.glob(f"{place}/gisagent-*.json")]
    records = read_records(paths, warn, job_id=job_id) if paths else []
    return [record for record in records if record.simulated == settings.simulated]


def _row(report: Report, running: bool) -> tuple[str, str, str, str, str, str, str]:
    job, energy = report.job, report.total.energy_joules
    if running or not job.complete:
        state = "running" if running else "incomplete"
    elif job.signal is not None:
        state = f"signal {job.signal}"
    else:
        state = "ended" if job.exit_code is None else f"exit {job.exit_code}"
    start = job.start_timestamp_seconds
    return (
        job.id,
        job.name or "-",
        state,
        "-" if start is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(start)),
        "-" if job.seconds is None else f"{job.seconds:.0f} s",
        str(report.total.gpu_count),
        "-" if energy is None else f"{energy:.0f} J",
    )

"""`gisagent job start` and `stop`: through the daemon if one runs, else a recorder of our own."""

import contextlib
import os
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gisagent.cli.job_options import (
    LOOKUP,
    RECORDING,
    GroupName,
    JobId,
    Name,
    named_job,
    output_folder,
    output_option,
    print_report,
    write_text_report,
)
from gisagent.cli.job_show import find_job
from gisagent.cli.options import Json, options
from gisagent.cli.output import print_json, say, warn
from gisagent.jobs.identity import in_slurm_hook, slurm_job_id
from gisagent.jobs.launch import owner_process as anchor
from gisagent.jobs.launch import standalone
from gisagent.jobs.launch.forks import reserve_standard_descriptors
from gisagent.jobs.launch.hooks import epilog_status, hook_arguments, require_own_folder
from gisagent.jobs.launch.recorder_process import RecorderProcess
from gisagent.jobs.plan import Plan
from gisagent.mapping.selector import Selector
from gisagent.mapping.slurm_env import job_gpu_indices
from gisagent.model.job_info import JobInfo
from gisagent.model.report import Report
from gisagent.node.control import NoDaemonError, request
from gisagent.settings import Settings
from gisagent.util.channel import Channel
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import printable, quoted
from gisagent.util.typed_json import decode, encode

FIRST_READING_SECONDS = 15


@options(*RECORDING, "socket")
def start(
    settings: Settings,
    selector: Selector,
    job_id: JobId = None,
    name: Name = None,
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
    plan = Plan(settings, named_job(job_id, name), selector, dcgm_group_name=group_name)
    plan = replace(plan, folder=output_folder(output), slurm_job_id=slurm_job_id())
    if in_slurm_hook():
        if not (job_gpu_indices(os.environ) or os.environ.get("CUDA_VISIBLE_DEVICES")):
            return
        alive = anchor.slurm_job_lives(plan.slurm_job_id or "")
    else:
        root = anchor.calling_script() if pid is None else pid
        plan, alive = replace(plan, root_pid=root), anchor.process_lives(root)
        if anchor.is_slurm_task(root):
            warn("this recording ends with its step, at once. Use job run --all-nodes instead.")

    started = _start_in_daemon(plan)
    if started is None:
        started = _start_alone(plan, alive)
    if not started:
        say("note", f"job {quoted(plan.job.id)} is being recorded already, and carries on.")
    if as_json:
        print_json({"format_version": 1, "id": plan.job.id, "started": started})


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
    job, folder = named_job(job_id), output_folder(output)
    code, number = epilog_status() if in_slurm_hook() and exit_code is None else (exit_code, None)
    report = _stop(settings, job, {"exit_code": code, "signal": number})
    if report is None:
        # No error: the epilog also runs on nodes where the prolog did not.
        if in_slurm_hook():
            return
        report = find_job(settings, job, folder)
        if report is None:
            state = "was never started here, or found no GPU, so nothing is recorded"
        elif report.job.complete:
            state = "had ended already"
        else:
            state = "cannot be stopped: its recorder was killed, or is not one of `job start`"
        warn(f"job {quoted(job.id)} {state}.")
    elif folder:
        _keep(report, folder)
    if report:
        print_report(report, as_json)
    elif as_json:
        print_json(None)


def _start_in_daemon(plan: Plan) -> bool | None:
    """None where the recording is ours to make: the daemon takes no path from anyone."""
    if plan.folder or standalone.ask(standalone.address(plan.settings, plan.job), "show", warn):
        return None
    try:
        request(plan.settings, "status", timeout=5)
    except UnavailableError as error:
        if not isinstance(error, NoDaemonError):
            warn(f"{error} The job is recorded without it.")
        return None
    gpus: dict[str, object]
    if in_slurm_hook() and not plan.selector:
        # The daemon has the map, so the prolog need not wake a driver.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = {"visible": visible, "indices": job_gpu_indices(os.environ)}
    else:
        from gisagent.jobs.session import job_gpus
        from gisagent.node.node import Node

        with Node(plan.settings) as node:
            gpus = {"uuids": [gpu.uuid for gpu in job_gpus(node, plan) if gpu.uuid]}
    arguments = {
        "id": plan.job.id,
        "job": encode(plan.job),
        **hook_arguments(),
        "uid": plan.job.uid if in_slurm_hook() else None,
        "sluid": plan.job.labels.get("sluid"),
        "anchor": plan.root_pid,
        "dcgm_group": plan.settings.dcgm_group,
        "dcgm_group_name": plan.dcgm_group_name,
    }
    return bool(request(plan.settings, "job_start", timeout=30, **arguments, **gpus)["started"])


def _start_alone(plan: Plan, alive: Callable[[], bool]) -> bool:
    own_folder = standalone.records_folder(plan.settings).absolute()
    if in_slurm_hook() and not plan.folder:
        require_own_folder(own_folder)
    reserve_standard_descriptors()
    listener = standalone.listen(standalone.address(plan.settings, plan.job))
    if listener is None:
        return False
    with listener:
        watcher = RecorderProcess(
            lambda starter: _record_alone(plan, own_folder, starter, listener, alive),
            f"gisagent-record {plan.job.id}",
            warn,
            keep=[listener.fileno()],
        )
    if not watcher.wait_for("recording", FIRST_READING_SECONDS):
        warn("the GPUs are slow to answer, so the recording starts late. Try `gisagent doctor`.")
    if failure := watcher.failure:
        raise (UsageError if failure["event"] == "refused" else UnavailableError)(failure["text"])
    return True


def _record_alone(
    plan: Plan,
    own_folder: Path,
    starter: Channel,
    listener: socket.socket,
    alive: Callable[[], bool],
) -> None:
    from gisagent.jobs.launch.background import Lifetime, record
    from gisagent.records.store import write_record

    def publish(report: Report, path: Path | None) -> str:
        with contextlib.suppress(OSError):
            if plan.folder:
                write_record(own_folder, report)
            standalone.prune(plan.settings)
        return write_text_report(report, path) if plan.folder else ""

    lifetime = Lifetime(alive, listener, ends_on_sigterm=True)
    record(replace(plan, folder=plan.folder or own_folder), starter, lifetime, publish)


def _stop(settings: Settings, job: JobInfo, ending: dict[str, int | None]) -> Report | None:
    # Slurm counts a requeue before it runs the epilog of the attempt that has ended.
    attempts = [job, replace(job, restart=job.restart - 1)] if in_slurm_hook() else [job]
    addresses = (standalone.address(settings, attempt) for attempt in attempts)
    stopped = [standalone.ask(name, "stop", warn, **ending) for name in addresses]
    if report := next(filter(None, stopped), None):
        return report
    if slurm_job_id() is None:
        # From a login shell, one may stop what a Slurm job started.
        found = standalone.running(settings, warn)
        jobs = (report.job for report in found.values() if report.job.id == job.id)
        names = list(found.keys() & {standalone.address(settings, each) for each in jobs})
        if len(names) > 1:
            raise UsageError(f"several Slurm jobs record {quoted(job.id)}. Stop it from its job.")
        if names:
            return standalone.ask(names[0], "stop", warn, **ending)
    try:
        reply = request(settings, "job_stop", timeout=30, id=job.id, **hook_arguments(), **ending)
    except NoDaemonError:
        return None
    return decode(Report, reply["report"]) if reply["report"] and reply["stopped"] else None


def _keep(report: Report, folder: Path) -> None:
    from gisagent.records.store import write_record

    try:
        write_text_report(report, write_record(folder, report))
    except OSError as error:
        shown = printable(str(folder))
        warn(f"cannot write to {shown}: {error.strerror}. `gisagent job show` has the report.")
    except UnavailableError as error:
        warn(str(error))

"""The job client: starts, stops and finds jobs, whether the daemon or a recorder has them."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gisagent.jobs.identity import in_slurm_hook, slurm_job_id
from gisagent.jobs.launch import messages, owner_process, recorder_sockets
from gisagent.jobs.launch.forks import reserve_standard_descriptors
from gisagent.jobs.launch.hooks import epilog_status, hook_launched, require_own_folder
from gisagent.jobs.launch.recorder_process import RecorderProcess
from gisagent.jobs.plan import Plan
from gisagent.jobs.replies import Done
from gisagent.jobs.requests import DAEMON_OPERATIONS, JobRequest, Show, Start, Stop
from gisagent.mapping.slurm_env import job_gpu_indices
from gisagent.model.job_info import JobInfo, array_task
from gisagent.model.report import Report
from gisagent.node import control, mailbox
from gisagent.records import store
from gisagent.settings import Settings
from gisagent.util.channel import Channel
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import printable, quoted
from gisagent.util.typed_json import decode, encode

FIRST_READING_SECONDS = 15


class JobClient:
    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self._settings, self._warn = settings, warn

    def start(self, plan: Plan, owner_pid: int | None = None) -> bool | None:
        """False if the job is being recorded already. None for a prolog of a job with no GPU.

        Unless it is stopped, it ends with ``owner_pid``, by default the calling script.
        """
        plan = replace(plan, kept=True, slurm_job_id=slurm_job_id())
        if in_slurm_hook():
            if not (job_gpu_indices(os.environ) or os.environ.get("CUDA_VISIBLE_DEVICES")):
                return None
            job_lives = owner_process.slurm_job_lives(plan.slurm_job_id or "")
        else:
            root = owner_process.calling_script() if owner_pid is None else owner_pid
            plan, job_lives = replace(plan, root_pid=root), owner_process.process_lives(root)
            if owner_process.is_slurm_task(root):
                self._warn(
                    "this recording ends with its step, at once. Use job run --all-nodes instead."
                )
        # The daemon takes no path from anyone.
        if plan.folder or self._ask_recorder(plan.job, Show()) or not self._daemon_runs():
            return self._start_recorder(plan, job_lives)
        return bool(self._ask_daemon(_start_request(plan))["started"])

    def stop(self, job: JobInfo, exit_code: int | None, folder: Path | None) -> Report | None:
        """End the recording, and write it to ``folder``. Returns the job's report, if any."""
        hook = in_slurm_hook()
        code, signal = epilog_status() if hook and exit_code is None else (exit_code, None)
        when, within = time.monotonic(), slurm_job_id()
        request = Stop(job.id, hook, hook_launched(), code, signal, bool(folder), when, within)
        done = self._stop_recorder(job, request) or self._stop_in_daemon(request)
        if done is None:
            self._warn(
                f"the daemon is not running. If it was recording job {quoted(job.id)}, it will end "
                "the record at this time when it starts again; `gisagent job show` then has it."
            )
            return None if hook else self.find(job, folder)
        if done.report:
            if folder:
                self._write(done.records or (done.report,), folder)
            return done.report
        # No error: the epilog also runs on nodes where the prolog did not.
        if hook:
            return None
        report = self.find(job, folder)
        if report is None:
            state = "was never started here, or found no GPU, so nothing is recorded"
        elif report.job.complete:
            state = "had ended already"
        elif report.job.running:
            state = "cannot be stopped here: it runs on another node, or not by `job start`"
        else:
            state = "cannot be stopped: its recorder was killed, or is not one of `job start`"
        self._warn(f"job {quoted(job.id)} {state}.")
        return report

    def find(self, job: JobInfo, folder: Path | None) -> Report | None:
        """All its recordings, merged. Inside a Slurm job that has used the ID, only that job's."""
        from gisagent.insight.explain import job_reports

        served = self._if_daemon_runs("job_show", id=job.id) or self._served_array_task(job.id)
        records = [
            *self._recorders().values(),
            *([decode(Report, served)] if served else []),
            *store.find_records(self._settings, folder, self._warn, job.id),
        ]
        records = [r for r in records if job.id in (r.job.id, array_task(r.job.labels))]
        ours = job.labels.get("slurm_job_id")
        own = [record for record in records if record.job.labels.get("slurm_job_id") == ours]
        return next(reversed(job_reports(own if ours and own else records)), None)

    def jobs(self, folder: Path | None) -> list[tuple[Report, bool]]:
        """Each job that is or was recorded on this node, and whether it runs."""
        from gisagent.insight.explain import job_reports

        live = list(self._recorders().values())
        listed = self._if_daemon_runs("job_list") or ()
        served = [decode(Report, report) for report in listed]
        running = {run for report in live for run in report.run_ids}
        running |= {run for report in listed if report.get("running") for run in report["run_ids"]}
        kept = store.find_records(self._settings, folder, self._warn)
        reports = job_reports([*live, *served, *kept])
        return [(r, r.job.running or not running.isdisjoint(r.run_ids)) for r in reports]

    def _served_array_task(self, name: str) -> Any:
        """The daemon knows a task of an array only by its own ID, which its list gives."""
        listed = self._if_daemon_runs("job_list") if re.fullmatch(r"[0-9]+_[0-9]+", name) else None
        ids = (
            each["job"]["id"] for each in listed or () if array_task(each["job"]["labels"]) == name
        )
        job_id = next(ids, None)
        return job_id and self._if_daemon_runs("job_show", id=job_id)

    def _start_recorder(self, plan: Plan, job_lives: Callable[[], bool]) -> bool:
        if in_slurm_hook() and not plan.folder:
            require_own_folder(self._settings.state_folder / store.RECORDER_FOLDER)
        reserve_standard_descriptors()
        listener = recorder_sockets.listen(recorder_sockets.address(self._settings, plan.job))
        if listener is None:
            return False

        def work(starter: Channel) -> None:
            from gisagent.jobs.launch.recorder_main import Role, record

            text = plan.folder is not None
            role = Role(job_lives, listener, ends_on_sigterm=True, writes_text_report=text)
            record(plan, starter, role)

        with listener:
            recorder = RecorderProcess(work, plan.job.id, self._warn, keep=[listener.fileno()])
        if not recorder.wait_for(messages.Recording, FIRST_READING_SECONDS):
            self._warn(
                "the GPUs are slow to answer, so the recording starts late. Try `gisagent doctor`."
            )
        if failure := recorder.failure:
            raise (UsageError if failure.bad_usage else UnavailableError)(failure.text)
        return True

    def _stop_recorder(self, job: JobInfo, request: Stop) -> Done | None:
        # Slurm counts a requeue before it runs the epilog of the attempt that has ended.
        attempts = [job, replace(job, restart=job.restart - 1)] if request.hook else [job]
        if done := next(filter(None, [self._ask_recorder(a, request) for a in attempts]), None):
            return done
        if slurm_job_id() is not None:
            return None
        # From a login shell, one may stop what a Slurm job started.
        named = [
            report.job
            for name, report in self._recorders().items()
            if report.job.id == job.id
            and name == recorder_sockets.address(self._settings, report.job)
        ]
        if len(named) > 1:
            raise UsageError(f"several Slurm jobs record {quoted(job.id)}. Stop it from its job.")
        return self._ask_recorder(named[0], request) if named else None

    def _stop_in_daemon(self, request: Stop) -> Done | None:
        """None if the daemon is down, and the request waits in its mailbox."""
        try:
            return decode(Done, self._ask_daemon(request))
        except control.NoDaemonError:
            if not mailbox.post(self._settings, encode(request)):
                return Done()
        except control.NoAnswerError as error:
            # It is stopping, was killed, or hangs until it is: the next one must know too.
            posted = mailbox.post(self._settings, encode(request))
            if not posted or isinstance(error.__cause__, TimeoutError):
                raise
        try:
            # A daemon that started just now may have emptied its mailbox already.
            return decode(Done, self._ask_daemon(request))
        except control.NoDaemonError:
            return None

    def _write(self, records: tuple[Report, ...], folder: Path) -> None:
        from gisagent.insight.explain import job_reports
        from gisagent.jobs.text_report import write_text_report

        try:
            if any(map(store.lacks_series, records)):
                raise OSError(0, "the daemon is of an earlier release, and must be restarted")
            paths = [store.write_record(folder, record) for record in records]
            write_text_report(job_reports(records)[0] if records[1:] else records[0], paths[-1])
        except OSError as error:
            cause = f"cannot write to {printable(str(folder))}: {error.strerror}"
            self._warn(f"{cause}. `gisagent job show` has the report.")
        except UnavailableError as error:
            self._warn(str(error))

    def _recorders(self) -> dict[str, Report]:
        return recorder_sockets.running(self._settings, self._warn)

    def _ask_recorder(self, job: JobInfo, request: JobRequest) -> Done | None:
        address = recorder_sockets.address(self._settings, job)
        return recorder_sockets.ask(address, request, self._warn)

    def _ask_daemon(self, request: JobRequest) -> Any:
        return control.request(self._settings, DAEMON_OPERATIONS[type(request)], **encode(request))

    def _daemon_runs(self) -> bool:
        try:
            return bool(control.request(self._settings, "status", timeout=5))
        except UnavailableError as error:
            if not isinstance(error, control.NoDaemonError):
                self._warn(f"{error} The job is recorded without it.")
            return False

    def _if_daemon_runs(self, op: str, **arguments: str) -> Any:
        try:
            return control.request(self._settings, op, timeout=30, **arguments)
        except UnavailableError as error:
            if not isinstance(error, control.NoDaemonError):
                self._warn(str(error))
            return None


def _start_request(plan: Plan) -> Start:
    hook = in_slurm_hook()
    request = Start(
        plan.job.id,
        hook,
        hook_launched(),
        plan.job_to_record(),
        uid=plan.job.uid if hook else None,
        sluid=plan.job.labels.get("sluid"),
        anchor=plan.root_pid,
        dcgm_group=plan.settings.dcgm_group,
        dcgm_group_name=plan.dcgm_group_name,
    )
    if hook and not plan.selector:
        # The daemon has the map, so the prolog need not wake a driver.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return replace(request, visible=visible, indices=job_gpu_indices(os.environ))
    from gisagent.jobs.selection import job_gpus
    from gisagent.node.node import Node

    with Node(plan.settings) as node:
        return replace(request, uuids=tuple(gpu.uuid for gpu in job_gpus(node, plan) if gpu.uuid))

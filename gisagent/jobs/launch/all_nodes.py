"""Records each node of a Slurm job through an overlapping step, whatever launches the work.

srun hands its stdin to every task and joins their stdouts, so a recorder on another node speaks
as a local one does, and ends when we do.
"""

import base64
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from gisagent.insight.explain import job_reports
from gisagent.jobs.identity import job_nodes, slurm_job_id
from gisagent.jobs.launch.allocation import Step, show_job, step_environment, steps_for
from gisagent.jobs.launch.forks import CATCHABLE
from gisagent.jobs.launch.messages import FROM_RECORDER, Ended, Failed, Finished, Notice, Recording
from gisagent.jobs.launch.recorder_main import Role, record
from gisagent.jobs.plan import Plan
from gisagent.jobs.text_report import write_text_report
from gisagent.records.files import read_records
from gisagent.util.channel import Channel, readable
from gisagent.util.errors import GisagentError

# The working folder leaves the import path: the job's own modules could shadow ours.
_TASK = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from gisagent.util.import_order import prefer_own_modules; prefer_own_modules(); "
    "from gisagent.util.limits import conserve_address_space; conserve_address_space(); "
    "from gisagent.jobs.launch.all_nodes import record_this_node; record_this_node()"
)
# srun keeps the tasks' lines apart only up to 1,024 bytes.
_MAX_TEXT = 600
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class _Order:
    """To the tasks of a step: the pickled `Plan`."""

    plan: str
    gpu_count: int | None


def record_all_nodes(plan: Plan, starter: Channel, role: Role) -> None:
    """Sends the same messages as `record`, and falls back to it if no step starts."""

    def warn(text: str) -> None:
        starter.send(Notice(text))

    job_id = slurm_job_id() or ""
    remote = replace(plan, root_pid=None, slurm_job_id=job_id)
    try:
        steps = [_RunningStep(step, remote) for step in steps_for(show_job(job_id), job_nodes())]
    except OSError as error:
        steps = []
        warn(f"cannot run srun: {error.strerror}. Check PATH.")
    files, stopped = _follow(steps, starter, role)
    for step in steps:
        if complaint := step.finish():
            warn(f"the step that records the nodes failed: {complaint}")
    if not stopped and not any(step.answers for step in steps):
        warn(f"only {plan.settings.host} is recorded.")
        record(plan, starter, role)
        return
    summary = None
    try:
        paths = [plan.folder / name for name in sorted(files)] if plan.folder else []
        found = [path for path in paths if path.exists()]
        for report in job_reports(read_records(found, warn)):
            summary = write_text_report(report, found[0])
            if report.missing_nodes and len(found) < len(paths):
                warn("some nodes' records are not here. Give an --output that all nodes share.")
    except GisagentError as error:
        warn(str(error))
    starter.send(Finished(summary))


def record_this_node() -> None:
    """The entry point of a task of the step."""
    signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
    launcher = _TaskChannel(0, 1)
    if order := launcher.receive([_Order]):
        plan = pickle.loads(base64.b64decode(order.plan))
        launcher.host = plan.settings.host
        # At scancel the job's end may kill the step before it can ask us to stop.
        role = Role(
            lambda: False, ends_on_sigterm=True, writes_text_report=False, gpu_count=order.gpu_count
        )
        record(plan, launcher, role)


class _TaskChannel(Channel):
    host = ""
    _started = False

    def send(self, message: object, skipped: Collection[str] = ()) -> None:
        if isinstance(message, Notice | Failed):
            # The launcher counts one `Recording` or `Failed` from each node.
            kind = Notice if self._started else type(message)
            message = kind(f"{self.host}: {message.text}"[:_MAX_TEXT])
        self._started |= isinstance(message, Recording)
        super().send(message, skipped)


class _RunningStep:
    def __init__(self, step: Step, plan: Plan) -> None:
        self.size = len(step.nodes)
        self.answers = 0
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        try:
            self._srun = subprocess.Popen(
                [*step.srun, sys.executable, "-c", _TASK, str(Path(__file__).parents[3])],
                env=step_environment(os.environ),
                stdin=their_in,
                stdout=their_out,
                stderr=self._errors,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
            )
        finally:
            os.close(their_in)
            os.close(their_out)
        self.channel = Channel(our_in, our_out)
        self.channel.send(_Order(base64.b64encode(pickle.dumps(plan)).decode(), step.gpu_count))

    def stop(self, ended: Ended) -> None:
        self.channel.send(replace(ended, monotonic=None))
        if not self.answers:
            # It may wait for resources without end.
            self._srun.terminate()

    def finish(self) -> str | None:
        """srun's last line of errors, if it failed."""
        self.channel.close()
        with self._errors:
            if self._srun.wait() == 0:
                return None
            self._errors.seek(0)
            said = self._errors.read(2**16).decode(errors="replace").strip()
        return said.rpartition("\n")[2] or f"srun ended with status {self._srun.returncode}"


def _follow(steps: list[_RunningStep], starter: Channel, role: Role) -> tuple[set[str], bool]:
    """Pass messages on until every step has ended. Returns the records, and whether the job has."""
    files: set[str] = set()
    stopped = False
    while open_steps := [step for step in steps if not step.channel.closed]:
        ours = [] if starter.closed or stopped else [starter]
        readable([*ours, *(step.channel for step in open_steps)], _POLL_SECONDS)
        ended = starter.receive([Ended], 0)
        if not stopped and (ended or (starter.closed and not role.job_lives())):
            stopped = True
            for step in steps:
                step.stop(ended or Ended())
        for step in open_steps:
            while message := step.channel.receive(FROM_RECORDER, 0):
                if isinstance(message, Notice | Failed):
                    starter.send(Notice(message.text))
                if isinstance(message, Recording) and message.file:
                    files.add(message.file)
                if isinstance(message, Recording | Failed):
                    step.answers += 1
                    if all(each.answers == each.size for each in steps):
                        starter.send(Recording())
    return files, stopped

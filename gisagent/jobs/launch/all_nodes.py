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
from dataclasses import replace
from pathlib import Path

from gisagent.insight.explain import job_reports
from gisagent.jobs.identity import job_nodes, slurm_job_id
from gisagent.jobs.launch.allocation import Step, show_job, step_environment, steps_for
from gisagent.jobs.launch.background import Lifetime, Publish, record
from gisagent.jobs.launch.forks import CATCHABLE
from gisagent.jobs.plan import Plan
from gisagent.records.files import read_records
from gisagent.util.channel import Channel, Message, readable
from gisagent.util.errors import GisagentError

# The working folder leaves the import path: the job's own modules could shadow ours.
_TASK = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from gisagent.jobs.launch.all_nodes import record_this_node; record_this_node()"
)
# srun keeps the tasks' lines apart only up to 1,024 bytes.
_MAX_TEXT = 600
_POLL_SECONDS = 0.25


def record_all_nodes(plan: Plan, starter: Channel, lifetime: Lifetime, publish: Publish) -> None:
    """Speaks to the starter as `record` does, and falls back to it if no step starts."""
    job_id = slurm_job_id() or ""
    remote = replace(plan, root_pid=None, slurm_job_id=job_id)
    try:
        steps = [_RunningStep(step, remote) for step in steps_for(show_job(job_id), job_nodes())]
    except OSError as error:
        steps = []
        starter.send("warning", text=f"cannot run srun: {error.strerror}. Check PATH.")
    files, stopped = _follow(steps, starter, lifetime)
    for step in steps:
        if complaint := step.finish():
            starter.send("warning", text=f"the step that records the nodes failed: {complaint}")
    if not stopped and not any(step.answered for step in steps):
        starter.send("warning", text=f"only {plan.settings.host} is recorded.")
        record(plan, starter, lifetime, publish)
        return
    summary = None
    try:
        paths = [plan.folder / name for name in sorted(files)] if plan.folder else []
        found = [path for path in paths if path.exists()]
        for report in job_reports(
            read_records(found, lambda text: starter.send("warning", text=text))
        ):
            summary = publish(report, found[0])
            if report.missing_nodes and len(found) < len(paths):
                text = "some nodes' records are not here. Give an --output that all nodes share."
                starter.send("warning", text=text)
    except GisagentError as error:
        starter.send("warning", text=str(error))
    starter.send("done", summary=summary)


def record_this_node() -> None:
    """A task of the step."""
    signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
    launcher = _TaskChannel(0, 1)
    if order := launcher.receive():
        plan, gpu_count = pickle.loads(base64.b64decode(order["plan"]))
        launcher.host = plan.settings.host
        # At scancel the job's end may kill the step before it can ask us to stop.
        record(plan, launcher, Lifetime(lambda: False, ends_on_sigterm=True, gpu_count=gpu_count))


class _TaskChannel(Channel):
    host = ""

    def send(self, event: str, **details: object) -> None:
        if "text" in details:
            details["text"] = f"{self.host}: {details['text']}"[:_MAX_TEXT]
        super().send(event, host=self.host, **details)


class _RunningStep:
    def __init__(self, step: Step, plan: Plan) -> None:
        self.size = len(step.nodes)
        self.answered: set[str] = set()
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
        self.link = Channel(our_in, our_out)
        order = base64.b64encode(pickle.dumps((plan, step.gpu_count))).decode()
        self.link.send("plan", plan=order)

    def stop(self, message: Message) -> None:
        self.link.send("stop", exit_code=message.get("exit_code"), signal=message.get("signal"))
        if not self.answered:
            # It may wait for resources without end.
            self._srun.terminate()

    def finish(self) -> str | None:
        """srun's last words, if it failed."""
        self.link.close()
        with self._errors:
            if self._srun.wait() == 0:
                return None
            self._errors.seek(0)
            said = self._errors.read(2**16).decode(errors="replace").strip()
        return said.rpartition("\n")[2] or f"srun ended with status {self._srun.returncode}"


def _follow(
    steps: list[_RunningStep], starter: Channel, lifetime: Lifetime
) -> tuple[set[str], bool]:
    """Pass messages on until every step has ended. Gives the records, and whether the job has."""
    files: set[str] = set()
    stopped = False
    while open_steps := [step for step in steps if not step.link.closed]:
        ours = [] if starter.closed or stopped else [starter]
        readable([*ours, *(step.link for step in open_steps)], _POLL_SECONDS)
        heard = iter(lambda: starter.receive(0), None)
        order = next((message for message in heard if message["event"] == "stop"), None)
        if not stopped and (order or (starter.closed and not lifetime.alive())):
            stopped = True
            for step in steps:
                step.stop(order or {})
        for step in open_steps:
            while message := step.link.receive(0):
                if "text" in message:
                    starter.send("warning", text=message["text"])
                if message.get("file"):
                    files.add(message["file"])
                if message["event"] in ("recording", "refused", "failed"):
                    step.answered.add(message["host"])
                    if all(len(each.answered) == each.size for each in steps):
                        starter.send("selected")
                        starter.send("recording")
    return files, stopped

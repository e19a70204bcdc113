"""The life of a recorder that runs in a process of its own, so that it can never harm the job.

It tells its starter: ``selected``, then ``recording``, then ``done``, with ``warning`` at any time;
or ``refused`` for bad usage, or ``failed``. It hears ``began``, ``stop`` and ``show``.
"""

import contextlib
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gisagent.jobs.launch.standalone import accept
from gisagent.jobs.plan import Plan
from gisagent.jobs.recorder import Recorder
from gisagent.jobs.session import job_gpus, make_recorder, open_node
from gisagent.model.report import Report
from gisagent.node.node import Node
from gisagent.util.channel import Channel, Message, readable
from gisagent.util.errors import GisagentError, UsageError
from gisagent.util.threads import in_background

_POLL_SECONDS = 0.25
# After this, a last write that hangs, as on a dead file server, ends the process.
_FINISH_SECONDS = 120

# Writes what goes with a finished record, and gives a line that sums it up.
Publish = Callable[[Report, Path | None], str]


@dataclass(frozen=True)
class Lifetime:
    # Whether the job goes on. It is asked once the starter has gone.
    alive: Callable[[], bool]
    # Where `job stop` and `job show` call.
    listener: socket.socket | None = None
    ends_on_sigterm: bool = False
    # How many GPUs Slurm says that the job has here.
    gpu_count: int | None = None


def record(
    plan: Plan,
    starter: Channel,
    lifetime: Lifetime,
    publish: Publish | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Call it with every signal blocked: the last reading comes after Slurm has signalled all."""
    try:
        with open_node(plan) as node:
            recorder = _start(node, plan, starter, lifetime)
            # On a thread, so that the end of a short job is read at once.
            in_background(meanwhile)
            _finish(recorder, starter, lifetime, publish)
    except UsageError as error:
        starter.send("refused", text=str(error))
    except GisagentError as error:
        starter.send("failed", text=str(error))
    except Exception as error:
        starter.send("failed", text=f"the recorder failed: {type(error).__name__}: {error}")


def _start(node: Node, plan: Plan, starter: Channel, lifetime: Lifetime) -> Recorder:
    def warn(text: str) -> None:
        starter.send("warning", text=text)

    gpus = job_gpus(node, plan)
    starter.send("selected")
    recorder = make_recorder(node, plan, gpus, warn)
    if lifetime.gpu_count not in (None, len(gpus)):
        text = f"Slurm gave the job {lifetime.gpu_count} GPUs here, and the recorder {len(gpus)}."
        recorder.note(text)
        warn(text)
    recorder.start()
    starter.send("recording", file=recorder.path and recorder.path.name)
    if not plan.settings.dcgm_group:  # A group says by itself why it cannot be made.
        try:
            node.require_named_engine()
        except GisagentError as error:
            warn(str(error))
    return recorder


def _finish(
    recorder: Recorder, starter: Channel, lifetime: Lifetime, publish: Publish | None
) -> None:
    asker, stop = _wait_for_stop(recorder, starter, lifetime)
    if lifetime.listener:
        lifetime.listener.close()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(_FINISH_SECONDS)
    report = recorder.stop(exit_code=stop.get("exit_code"), signal=stop.get("signal"))
    summary = None
    try:
        summary = publish(report, recorder.path) if publish else None
    except GisagentError as error:
        asker.send("warning", text=str(error))
    whole = report.to_json(series=True) if asker is not starter else None
    asker.send("done", summary=summary, report=whole)
    recorder.settle()


def _wait_for_stop(
    recorder: Recorder, starter: Channel, lifetime: Lifetime
) -> tuple[Channel, Message]:
    terminated, wake = os.pipe()
    if lifetime.ends_on_sigterm:
        signal.signal(signal.SIGTERM, lambda *_: os.write(wake, b"\0"))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    listening = [lifetime.listener] if lifetime.listener else []
    while True:
        while message := starter.receive(0):
            if message["event"] == "began":
                recorder.began(message["monotonic"])
                continue
            if "monotonic" in message:
                recorder.ended(message["monotonic"])
            return starter, message
        if readable([terminated], 0):
            recorder.note("The recording was ended by SIGTERM.")
            return starter, {}
        if starter.closed and not lifetime.alive():
            recorder.note("Nobody stopped the recording: it ended with the job.")
            return starter, {}
        if lifetime.listener and (caller := accept(lifetime.listener)):
            message = caller.receive(5) or {}
            if message.get("event") == "stop":
                return caller, message
            with contextlib.closing(caller):
                caller.send("done", report=recorder.report().to_json())
        if starter.closed:
            readable([terminated, *listening], _POLL_SECONDS)
        else:
            readable([terminated, starter, *listening], None)

"""A recorder in a process of its own, where it can never harm the job."""

import contextlib
import gc
import importlib
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gisagent.jobs.launch import messages
from gisagent.jobs.launch.recorder_sockets import accept
from gisagent.jobs.lifecycle import recording
from gisagent.jobs.plan import Plan
from gisagent.jobs.requests import Stop
from gisagent.jobs.selection import job_gpus, unpinned_warning
from gisagent.model.gpu_map import Gpu
from gisagent.node.node import Node
from gisagent.util.channel import Channel, readable
from gisagent.util.errors import GisagentError, UsageError
from gisagent.util.threads import in_background

if TYPE_CHECKING:
    from gisagent.jobs.recorder import Recorder
    from gisagent.model.report import Report

_POLL_SECONDS = 0.25
# After this, a last write that hangs, as on a dead file server, ends the process.
_FINISH_SECONDS = 120


@dataclass(frozen=True)
class Role:
    """How the recorder can end, besides by a message from its starter, and what it writes."""

    # Whether the job goes on. Once the starter has gone, that decides when we stop.
    job_lives: Callable[[], bool]
    # Where `job stop` and `job show` call.
    listener: socket.socket | None = None
    ends_on_sigterm: bool = False
    writes_text_report: bool = True
    # How many GPUs Slurm says that the job has here.
    gpu_count: int | None = None
    # True for `job run` without --pin, whose selector does not steer the command.
    could_pin: bool = False
    # How long `job run` waits for the record, once the command has ended.
    awaited_seconds: float = math.inf


def record(plan: Plan, starter: Channel, role: Role) -> None:
    """Call it with every signal blocked: the last reading comes after Slurm has signalled all."""

    def warn(text: str) -> None:
        starter.send(messages.Notice(text))

    if_unused: str | None = None

    def choose(node: Node, plan: Plan) -> tuple[Gpu, ...]:
        nonlocal if_unused
        if plan.selector:
            node.dcgm.survey().add_done_callback(lambda _: starter.send(messages.DcgmAnswered()))
        gpus = job_gpus(node, plan)
        if role.could_pin and plan.selector and (text := unpinned_warning(node.map(), gpus)):
            # Whoever selects by CUDA's numbers has likely given them to the program too.
            if {kind for kind, _ in plan.selector.items} & {"cuda", "torch"}:
                if_unused = f"the command was not seen on a recorded GPU:\n{text}"
            else:
                warn(text)
        starter.send(messages.Selected())
        return gpus

    try:
        with recording(plan, warn, choose=choose) as recorder:
            if role.gpu_count not in (None, count := len(recorder.gpus)):
                recorder.trouble(
                    f"Slurm gave the job {role.gpu_count} GPUs here, and the recorder {count}."
                )
            gc.freeze()
            gc.enable()
            starter.send(messages.Recording(recorder.path.name if recorder.path else None))
            if role.writes_text_report:
                # Load that code while the job runs, rather than while the job's end waits.
                in_background(importlib.import_module, "gisagent.jobs.text_report")
            _finish(plan, recorder, starter, role, if_unused)
    except GisagentError as error:
        starter.send(messages.Failed(str(error), bad_usage=isinstance(error, UsageError)))
    except Exception as error:
        starter.send(messages.Failed(f"the recorder failed: {type(error).__name__}: {error}"))


def _finish(
    plan: Plan, recorder: "Recorder", starter: Channel, role: Role, if_unused: str | None
) -> None:
    """``if_unused``: a warning, for the case that the job had no process on its GPUs."""
    caller, ending = _wait_for_stop(plan, recorder, starter, role)
    if ending.monotonic is not None:
        recorder.ended(ending.monotonic)
    if role.listener:
        role.listener.close()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(_FINISH_SECONDS)

    def publish(report: "Report") -> None:
        nonlocal if_unused
        if if_unused and not any(gpu.processes for gpu in report.gpus):
            starter.send(messages.Notice(if_unused))
        summary = if_unused = None
        if role.writes_text_report:
            from gisagent.jobs.text_report import write_text_report

            try:
                summary = write_text_report(report, recorder.path if plan.folder else None)
            except GisagentError as error:
                (caller or starter).send(messages.Notice(str(error)))
        starter.send(messages.Finished(summary))

    # A job does not wait for a slow DCGM engine. Its statistics are added to the files later.
    report = recorder.stop(
        exit_code=ending.exit_code,
        signal=ending.signal,
        without_dcgm=publish,
        awaited_until=time.monotonic() + role.awaited_seconds,
    )
    publish(report)
    if caller:
        _reply(caller, report, stopped=True)


def _reply(caller: Channel, report: "Report", *, stopped: bool) -> None:
    from gisagent.jobs.replies import Done

    caller.send(Done(report, stopped), skipped=() if stopped else ("series",))


def _wait_for_stop(
    plan: Plan, recorder: "Recorder", starter: Channel, role: Role
) -> tuple[Channel | None, messages.Ended | Stop]:
    """Returns the client that stopped the recording, if one did, and how the job ended."""
    terminated, wake = os.pipe()
    if role.ends_on_sigterm:
        signal.signal(signal.SIGTERM, lambda *_: os.write(wake, b"\0"))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    listening = [role.listener] if role.listener else []
    gone = None
    while True:
        while message := starter.receive(messages.TO_RECORDER, 0):
            if isinstance(message, messages.Began):
                recorder.began(message.monotonic)
            elif isinstance(message, messages.Ended):
                return None, message
        if readable([terminated], 0):
            recorder.note("The recording was ended by SIGTERM.")
            return None, messages.Ended()
        if starter.closed and not role.job_lives():
            recorder.note("Nobody stopped the recording: it ended with the job.")
            return None, messages.Ended()
        if role.listener and (call := accept(role.listener)):
            caller, request = call
            if isinstance(request, Stop):
                return caller, request
            with contextlib.closing(caller):
                _reply(caller, recorder.report(), stopped=False)
        # A starter that is stopped reports the job's end late.
        if plan.root_pid and not role.job_lives():
            recorder.ended(gone := gone or time.monotonic())
        readable([terminated, *listening, *([] if starter.closed else [starter])], _POLL_SECONDS)

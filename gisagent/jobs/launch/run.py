"""`job run`: runs a command beside a recorder, and keeps it waiting as little as possible."""

import contextlib
import gc
import math
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from gisagent.jobs.identity import identify, job_nodes, slurm_job_id
from gisagent.jobs.launch import messages
from gisagent.jobs.launch.owner_process import process_lives
from gisagent.jobs.launch.recorder_process import RecorderProcess
from gisagent.jobs.launch.wrapper import Command, exit_like
from gisagent.jobs.plan import Plan
from gisagent.mapping.selector import Selector
from gisagent.model.job_info import JobInfo
from gisagent.settings import Settings
from gisagent.util.channel import Channel
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.limits import low_limits

if TYPE_CHECKING:
    from gisagent.jobs.launch.free import Wanted

# The longest that the job is kept waiting, in seconds on an idle machine: see `_patience`.
FIRST_READING_SECONDS = 0.25
DCGM_SECONDS = 1
SELECTOR_CHECK_SECONDS = 3
LAST_READING_SECONDS = 3
LONGEST_SECONDS = 10
_MOST_PATIENCE = 4
_IDLE_START_SECONDS = 0.15

# Shows a message of a kind, such as "warning".
Say = Callable[[str, str], None]


def identify_run(
    words: list[str], job_id: str | None, name: str | None, all_nodes: bool
) -> tuple[JobInfo, str | None]:
    """The job, and the Slurm job whose processes all count as the command's."""
    environ: Mapping[str, str] = os.environ
    if all_nodes and environ.get("SLURM_PROCID") == "0":
        # As in the shell of `srun --pty`: the first task records for the job, not for its step.
        environ = {key: value for key, value in environ.items() if "SLURM_STEP" not in key}
    job = identify(job_id, name, default_name=_program_name(words), environ=environ)
    # A run with an ID of its own is one of several in its Slurm job, unless it launches steps.
    launches = all_nodes or os.path.basename(words[0]) == "srun"
    return job, slurm_job_id() if job_id is None or launches else None


def run_recorded(
    plan: Plan,
    words: list[str],
    say: Say,
    *,
    all_nodes: bool,
    summary: bool,
    pinned: "Selector | Wanted | None" = None,
) -> NoReturn:
    """Exits as the command does. Only bad usage or a failure to pin keeps it from running.

    ``summary``: sum up at the end also where stderr is no terminal.
    ``pinned``: the only GPUs that the command may use.
    """
    all_nodes = _has_other_nodes(plan, words, all_nodes, say) and all_nodes
    _check_simulation(plan.settings)
    say = _naming_low_limits(say)
    plan, prepare = _pin(plan, pinned, say) if pinned else (plan, None)
    command = Command(words, prepare)
    plan = replace(plan, root_pid=command.pid)
    try:
        recorder = _start_recorder(plan, process_lives(command.pid), all_nodes, bool(pinned), say)
    except (OSError, UsageError) as error:
        _briefly(say, "warning", f"cannot start a recorder: {error}. The command runs unrecorded.")
        command.start()
        exit_like(command.wait())

    last = LONGEST_SECONDS if all_nodes else _patience(LAST_READING_SECONDS)
    _wait_for_first_reading(recorder, plan, all_nodes)
    if failure := recorder.warn_of_failure():
        if failure.bad_usage and plan.selector:
            command.cancel()
            raise UsageError(failure.text)
        _briefly(say, "warning", recorder.as_warning(failure))

    began = time.monotonic()
    recorder.channel.send(messages.Began(began))
    command.start(keep=[recorder.channel.fileno()])
    status = command.wait()
    with contextlib.suppress(Exception):
        if plan.selector and not recorder.wait_for(messages.DcgmAnswered, 0):
            began = -math.inf  # The engine is frozen, and was waited for at the start.
        # On all nodes, one that never started must not cost the others their last reading.
        finished = _finish(recorder, status, None if all_nodes else began, last, say)
        if finished and recorder.summary and (summary or os.isatty(2)):
            _briefly(say, "gisagent", recorder.summary)
    exit_like(status)


def _pin(plan: Plan, asked: "Selector | Wanted", say: Say) -> tuple[Plan, Callable[[], None]]:
    """The plan for the chosen GPUs, and a call by which the command's process reserves them too."""
    from gisagent.jobs.launch.pin import pin
    from gisagent.jobs.launch.reservations import Reservations

    uuids = pin(plan.settings, asked, say)

    def reserve() -> None:
        # Our own reservation would end with a wrapper that is killed.
        with contextlib.suppress(UnavailableError):
            Reservations(plan.settings).share(uuids)

    return replace(plan, selector=Selector(tuple(("uuid", uuid) for uuid in uuids))), reserve


def _naming_low_limits(say: Say) -> Say:
    """Whichever step fails first under a low limit seldom knows the cause."""
    low = ", ".join(low_limits())
    hint = f"\nRaise what may be too low to record: {low}." if low else ""
    return lambda kind, text: say(kind, text + hint if kind == "warning" else text)


def _start_recorder(
    plan: Plan, job_lives: Callable[[], bool], all_nodes: bool, pinned: bool, say: Say
) -> RecorderProcess:
    awaited = _patience(LAST_READING_SECONDS)

    def work(starter: Channel) -> None:
        from gisagent.node import spawn

        if not all_nodes:
            spawn.start_early(spawn.COLLECTOR)
            # Until the first reading: imports make little garbage, and must not delay the driver.
            gc.disable()
            sys.setswitchinterval(0.0005)
        from gisagent.jobs.launch.recorder_main import Role, record
        from gisagent.jobs.launch.recorder_sockets import listen_for_show

        if all_nodes:
            from gisagent.jobs.launch.all_nodes import record_all_nodes

            record_all_nodes(plan, starter, Role(job_lives))
        else:
            listener = listen_for_show(plan.settings)
            role = Role(job_lives, listener, could_pin=not pinned, awaited_seconds=awaited)
            record(plan, starter, role)

    return RecorderProcess(work, plan.job.id, lambda text: say("warning", text))


def _wait_for_first_reading(recorder: RecorderProcess, plan: Plan, all_nodes: bool) -> None:
    if all_nodes:
        recorder.wait_for(messages.Recording, LONGEST_SECONDS)
        return
    if plan.selector:
        # Behind a frozen engine neither the selector's check nor a reading will come soon.
        if not recorder.wait_for(messages.DcgmAnswered, _patience(DCGM_SECONDS)):
            return
        recorder.wait_for(messages.Selected, _patience(SELECTOR_CHECK_SECONDS))
    first = DCGM_SECONDS if plan.settings.dcgm_group else FIRST_READING_SECONDS
    recorder.wait_for(messages.Recording, _patience(first))


def _finish(
    recorder: RecorderProcess, status: int, began: float | None, limit: float, say: Say
) -> bool:
    """True if the recorder finished in time."""
    now = time.monotonic()
    code, number = (status, None) if status >= 0 else (None, -status)
    recorder.channel.send(messages.Ended(now, code, number))
    # A recorder that could not start in all the time that the job ran is not waited for again.
    started = began is None or recorder.wait_for(messages.Recording, began + limit - now)
    if not (started and recorder.wait_for(messages.Finished, now + limit - time.monotonic())):
        state = "is left to finish alone" if started else "has recorded nothing so far"
        text = f"the recorder is slow or stuck, and {state}. Try `gisagent doctor`."
        _briefly(say, "warning", text)
        return False
    return True


def _has_other_nodes(plan: Plan, words: list[str], all_nodes: bool, say: Say) -> bool:
    """True if the job has nodes that nobody else records. Warns unless we are to record them."""
    others = [n for n in job_nodes() if n != plan.settings.host] if plan.job.task is None else []
    if others and not all_nodes:
        shown = ", ".join(others[:5]) + (f" and {len(others) - 5} more" if others[5:] else "")
        say(
            "warning",
            f"only {plan.settings.host} is recorded, not {shown}.\n"
            "Add --all-nodes, or put srun first: srun gisagent job run -- COMMAND",
        )
    elif os.path.basename(words[0]) == "srun" and slurm_job_id() is None:
        say(
            "warning",
            f"only {plan.settings.host} is recorded, not the nodes that srun picks.\n"
            "Put srun first: srun gisagent job run -- COMMAND",
        )
    return bool(others)


def _program_name(words: list[str]) -> str:
    """The script of ``python train.py``, else the program. Arguments may hold secrets."""
    scripts = (word for word in words[1:3] if word.endswith((".py", ".sh")) and " " not in word)
    return os.path.basename(next(scripts, words[0]))


def _check_simulation(settings: Settings) -> None:
    """A node that cannot be simulated is bad usage, not monitoring that failed."""
    if settings.simulated:
        from gisagent.simulator.simulation import Simulation

        with contextlib.suppress(OSError, UnavailableError):
            Simulation.open(settings)


def _patience(seconds: float) -> float:
    """A timeout, longer if our own start was slow: on a busy machine the recorder's is too."""
    try:
        running, queued = map(int, Path("/proc/self/schedstat").read_text().split()[:2])
    except (OSError, ValueError):
        return seconds
    slowness = (running + queued) / 1e9 / _IDLE_START_SECONDS
    return min(seconds * min(max(slowness, 1), _MOST_PATIENCE), LONGEST_SECONDS)


def _briefly(say: Say, kind: str, text: str) -> None:
    """A stderr that nobody reads must not keep the job from starting or ending."""
    try:
        thread = threading.Thread(target=say, args=(kind, text), daemon=True)
        thread.start()
        thread.join(1)
    except RuntimeError:  # At the limit of threads.
        with contextlib.suppress(OSError):
            if select.select([], [2], [], 1)[1]:
                say(kind, text)

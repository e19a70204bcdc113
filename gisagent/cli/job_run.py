"""`gisagent job run`: run a command and record it, as if we were not there."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gisagent.cli.job_options import (
    RECORDING,
    GroupName,
    Name,
    output_folder,
    output_option,
    prepare_text_report,
    write_text_report,
)
from gisagent.cli.options import options
from gisagent.cli.output import say, warn
from gisagent.jobs.identity import identify, job_nodes, slurm_job_id
from gisagent.jobs.launch.owner_process import process_lives
from gisagent.jobs.launch.recorder_process import RecorderProcess
from gisagent.jobs.launch.wrapper import Command, exit_like
from gisagent.jobs.plan import Plan
from gisagent.mapping.selector import Selector
from gisagent.settings import Settings
from gisagent.util.channel import Channel
from gisagent.util.errors import UnavailableError, UsageError

# The longest that the job is kept waiting, in seconds on an idle machine: see `_patience`.
FIRST_READING_SECONDS = 0.25
DCGM_GROUP_SECONDS = 1
SELECTOR_CHECK_SECONDS = 3
LAST_READING_SECONDS = 3
LONGEST_SECONDS = 10
_MOST_PATIENCE = 4
_IDLE_START_SECONDS = 0.15


@options(*RECORDING)
def run(
    settings: Settings,
    selector: Selector,
    words: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="The command, after --.")
    ],
    job_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="The job's ID (default: Slurm's).")
    ] = None,
    name: Name = None,
    output: Annotated[str, output_option("Folder for the record and the report.")] = ".",
    all_nodes: Annotated[
        bool, typer.Option("--all-nodes", help="Record every node of the Slurm job.")
    ] = False,
    group_name: GroupName = None,
) -> None:
    """Run a command and record its GPUs. Exits as the command does."""
    if not words[0]:
        raise UsageError("the command is empty. Write it after --, as in: -- python train.py")
    environ: Mapping[str, str] = os.environ
    if all_nodes and environ.get("SLURM_PROCID") == "0":
        # As in the shell of `srun --pty`: the first task records for the job, not for its step.
        environ = {key: value for key, value in environ.items() if "SLURM_STEP" not in key}
    job = identify(job_id, name, default_name=_program_name(words), environ=environ)
    plan = Plan(settings, job, selector, dcgm_group_name=group_name)
    # A run with an ID of its own is one of several in its Slurm job, unless it launches steps.
    launches = all_nodes or os.path.basename(words[0]) == "srun"
    plan = replace(plan, slurm_job_id=slurm_job_id() if job_id is None or launches else None)
    try:
        plan = replace(plan, folder=output_folder(output))
    except FileNotFoundError:
        warn("the working folder is gone, so no record is kept. Name a folder with --output.")
    all_nodes = _other_nodes(plan, words, all_nodes) and all_nodes
    _check_simulation(settings)

    command = Command(words)
    plan = replace(plan, root_pid=command.pid)
    try:
        watcher = _start_recorder(plan, process_lives(command.pid), all_nodes)
    except (OSError, RuntimeError, UsageError) as error:
        _briefly(warn, f"cannot start a recorder: {error}. The command runs unrecorded.")
        command.start()
        exit_like(command.wait())

    if selector and not all_nodes:
        watcher.wait_for("selected", _patience(SELECTOR_CHECK_SECONDS))
    first = DCGM_GROUP_SECONDS if settings.dcgm_group else FIRST_READING_SECONDS
    watcher.wait_for("recording", LONGEST_SECONDS if all_nodes else _patience(first))
    last = LONGEST_SECONDS if all_nodes else _patience(LAST_READING_SECONDS)
    if failure := watcher.warn_of_failure():
        if failure["event"] == "refused" and selector:
            command.cancel()
            raise UsageError(failure["text"])
        _briefly(warn, failure["text"])

    watcher.link.send("began", monotonic=time.monotonic())
    command.start(keep=[watcher.link.fileno()])
    status = command.wait()
    with contextlib.suppress(Exception):
        _finish(watcher, status, last)
    exit_like(status)


def _start_recorder(plan: Plan, alive: Callable[[], bool], all_nodes: bool) -> RecorderProcess:
    def work(starter: Channel) -> None:
        from gisagent.node import spawn

        if not all_nodes:
            spawn.start_early(spawn.COLLECTOR)
        from gisagent.jobs.launch.background import Lifetime, record
        from gisagent.jobs.launch.standalone import listen_for_show

        if all_nodes:
            from gisagent.jobs.launch.all_nodes import record_all_nodes

            record_all_nodes(plan, starter, Lifetime(alive), write_text_report)
        else:
            lifetime = Lifetime(alive, listen_for_show(plan.settings))
            record(plan, starter, lifetime, write_text_report, prepare_text_report)

    return RecorderProcess(work, f"gisagent-record {plan.job.id}", warn)


def _finish(watcher: RecorderProcess, status: int, seconds: float) -> None:
    ending = {"exit_code": status} if status >= 0 else {"signal": -status}
    watcher.link.send("stop", monotonic=time.monotonic(), **ending)
    if not watcher.wait_for("done", seconds):
        text = "the recorder is slow or stuck, and is left to finish alone. Try `gisagent doctor`."
        _briefly(warn, text)
        return
    if (summary := watcher.heard.get("done", {}).get("summary")) and os.isatty(2):
        _briefly(lambda text: say("gisagent", text), summary)


def _other_nodes(plan: Plan, words: list[str], all_nodes: bool) -> bool:
    """Whether the job has nodes that nobody else records. Says so unless we are to."""
    others = [n for n in job_nodes() if n != plan.settings.host] if plan.job.task is None else []
    if others and not all_nodes:
        shown = ", ".join(others[:5]) + (f" and {len(others) - 5} more" if others[5:] else "")
        warn(
            f"only {plan.settings.host} is recorded, not {shown}.\n"
            "Add --all-nodes, or put srun first: srun gisagent job run -- COMMAND"
        )
    elif os.path.basename(words[0]) == "srun" and slurm_job_id() is None:
        warn(
            f"only {plan.settings.host} is recorded, not the nodes that srun picks.\n"
            "Put srun first: srun gisagent job run -- COMMAND"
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
    """More where our own start was slow, as on a busy machine: the recorder's will be too."""
    try:
        running, queued = map(int, Path("/proc/self/schedstat").read_text().split()[:2])
    except (OSError, ValueError):
        return seconds
    slowness = (running + queued) / 1e9 / _IDLE_START_SECONDS
    return min(seconds * min(max(slowness, 1), _MOST_PATIENCE), LONGEST_SECONDS)


def _briefly(tell: Callable[[str], None], text: str) -> None:
    """A stderr that nobody reads must not keep the job from starting or ending."""
    with contextlib.suppress(RuntimeError):
        thread = threading.Thread(target=tell, args=(text,), daemon=True)
        thread.start()
        thread.join(1)

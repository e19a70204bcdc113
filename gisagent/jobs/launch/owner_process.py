"""Finds the process whose exit ends a recorder that nobody stops."""

import os
import sys
import time
from collections.abc import Callable

from gisagent.owners.process import Process, is_alive, read_process
from gisagent.sources.machine import Machine
from gisagent.util.errors import UsageError

# An allocation has no step while its owner thinks at salloc's prompt.
STEPLESS_SECONDS = 3_600
_SCAN_SECONDS = 30
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
# These are real processes, also where the GPUs are simulated.
_MACHINE = Machine()


def calling_script() -> int:
    """The process that our command is a line of: not a ``$(...)``, sudo or timeout around it."""
    process = read_process(_MACHINE, os.getppid())
    while process and process.parent > 1 and _only_launches_us(process):
        process = read_process(_MACHINE, process.parent)
    return process.pid if process else os.getppid()


def process_lives(pid: int) -> Callable[[], bool]:
    process = read_process(_MACHINE, pid)
    if process is None:
        raise UsageError(f"there is no process {pid} to record. Name a running one with --pid.")
    return lambda: is_alive(_MACHINE, process)


def is_slurm_task(pid: int) -> bool:
    """Whether srun launched us directly, so that all that we leave behind is killed at once."""
    process = read_process(_MACHINE, pid)
    return process is not None and process.name == "slurmstepd"


def slurm_job_lives(job_id: str) -> Callable[[], bool]:
    """For a prolog's recorder whose epilog never comes. A hook must not ask the controller."""
    seen = scanned = time.monotonic()

    def lives() -> bool:
        nonlocal seen, scanned
        if time.monotonic() - scanned > _SCAN_SECONDS:
            scanned = time.monotonic()
            pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
            if any("".join(_words(pid)).startswith(f"slurmstepd: [{job_id}.") for pid in pids):
                seen = scanned
        return scanned - seen < STEPLESS_SECONDS

    return lives


def _only_launches_us(process: Process) -> bool:
    words, ours = _words(process.pid), sys.argv[1:]
    subshell = os.path.basename("".join(words[:1])).lstrip("-") in _SHELLS
    return (subshell and words == _words(process.parent)) or words[-len(ours) :] == ours


def _words(pid: int) -> list[str]:
    try:
        return os.fsdecode(_MACHINE.read(f"/proc/{pid}/cmdline")).removesuffix("\0").split("\0")
    except OSError:
        return []

"""Reads process information from /proc, safely against PID reuse."""

import contextlib
import errno
import functools
import pwd
from collections.abc import Iterable
from dataclasses import dataclass, replace

from gisagent.owners.cgroup import NOWHERE, Cgroup, parse_cgroup
from gisagent.sources.machine import Machine

# The kernel's fixed number for the first PID namespace (PROC_PID_INIT_INO).
HOST_PID_NAMESPACE = "pid:[4026531836]"
OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass(frozen=True)
class Process:
    pid: int
    # Start time, in clock ticks since boot. With the PID, it identifies the process uniquely.
    started: int
    name: str
    parent: int
    session: int
    uid: int | None = None
    cgroup: Cgroup = NOWHERE

    @property
    def user(self) -> str | None:
        return None if self.uid is None else user_name(self.uid)


@functools.lru_cache(maxsize=4_096)
def user_name(uid: int) -> str:
    """The login name, or the UID if this machine or container has no such user."""
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)


def read_process(machine: Machine, pid: int) -> Process | None:
    """The live process with this PID in our own namespace. For the driver's PIDs, see `GpuPids`."""
    process = _read_stat(machine, pid)
    if process is None:
        return None
    status = dict(line.partition(":")[::2] for line in _text(machine, pid, "status").split("\n"))
    # /proc also accepts a thread ID, which is not a process.
    if status.get("Tgid", str(pid)).strip() != str(pid):
        return None
    real_uid = "".join(status.get("Uid", "").split()[:1])
    cgroup = parse_cgroup(_text(machine, pid, "cgroup"))
    if not is_alive(machine, process):
        return None
    return replace(process, uid=int(real_uid) if real_uid.isdecimal() else None, cgroup=cgroup)


def is_alive(machine: Machine, process: Process) -> bool:
    """True if the process still runs and its PID has not been reused, or if we cannot look."""
    try:
        now = _read_stat(machine, process.pid)
    except OSError:
        return True
    return now is not None and now.started == process.started


def read_environment(machine: Machine, process: Process) -> dict[str, str] | None:
    """The launch environment of a process. None if unreadable, as for another user's process."""
    try:
        data = machine.read(f"/proc/{process.pid}/environ")
    except OSError:
        return None
    pairs = (entry.decode(errors="replace").partition("=") for entry in data.split(b"\0"))
    # Reversed, because getenv returns the first of two variables with the same name.
    variables = {name: value for name, equals, value in reversed(list(pairs)) if equals}
    return variables if is_alive(machine, process) else None


def open_gpu_devices(machine: Machine, pid: int) -> set[str]:
    """The ``/dev/nvidia*`` files that a process has open. Empty if we lack permission."""
    targets = set()
    with contextlib.suppress(OSError):
        for descriptor in machine.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                targets.add(machine.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return {target for target in targets if target.startswith("/dev/nvidia")}


def in_host_pid_namespace(machine: Machine) -> bool:
    try:
        return machine.readlink("/proc/self/ns/pid") == HOST_PID_NAMESPACE
    except OSError:
        return False


def same_pid_namespace(machine: Machine, pid: int) -> bool:
    """True if the process is in our PID namespace."""
    lines = _text(machine, pid, "status").split("\n")
    # NSpid has its PID in each namespace from ours down to its own.
    return lines != [""] and all(len(row.split()) == 2 for row in lines if row.startswith("NSpid:"))


class GpuPids:
    """Resolves the driver's PIDs to processes. A known PID costs only one small read.

    In a container the driver reports the host's PIDs or the container's, depending on its version.
    There, we accept a PID only if the local process with that PID has a GPU open.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.on_host = in_host_pid_namespace(machine)
        # If /proc hides other users or belongs to a container, a missing PID may still be alive.
        self.sees_all = self.on_host and _read_stat(machine, 1) is not None
        self._known: dict[int, Process] = {}

    def look_up(self, pids: Iterable[int]) -> dict[int, Process]:
        """The processes that can be identified. Pass all current PIDs: others leave the cache."""
        self._known = {pid: process for pid in set(pids) if (process := self._look_up(pid))}
        return self._known

    def _look_up(self, pid: int) -> Process | None:
        if known := self._known.get(pid):
            now = _read_stat(self._machine, pid)
            if now is None:
                return None
            if now.started == known.started:
                return known if now.name == known.name else replace(known, name=now.name)
        process = read_process(self._machine, pid)
        if process and (self.on_host or open_gpu_devices(self._machine, pid)):
            return process
        return None


def stat_fields(machine: Machine, pid: int) -> tuple[str, list[str]]:
    """The name in ``/proc/PID/stat``, and the fields after it, from the state on."""
    # The name is in parentheses, and may itself contain parentheses, spaces and newlines.
    head, _, tail = _text(machine, pid, "stat").rpartition(")")
    return head.partition("(")[2], tail.split(maxsplit=22)


def _read_stat(machine: Machine, pid: int) -> Process | None:
    name, values = stat_fields(machine, pid)
    try:
        # A zombie with other threads is a live process whose main thread has exited.
        if values[0] in "ZX" and int(values[17]) <= 1:
            return None
        return Process(pid, int(values[19]), name, int(values[1]), int(values[3]))
    except (IndexError, ValueError):
        return None


def _text(machine: Machine, pid: int, name: str) -> str:
    return read_file(machine, f"/proc/{pid}/{name}")


def read_file(machine: Machine, path: str) -> str:
    """A file of /proc or /sys. Empty if it is gone, or not ours to read."""
    try:
        return machine.read(path).decode(errors="backslashreplace")
    except OSError as error:
        # That is no sign that the process has ended.
        if error.errno in OUT_OF_RESOURCES:
            raise
        return ""

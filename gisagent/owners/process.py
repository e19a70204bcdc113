"""What /proc says of a process, never mixed up with another that has the same number."""

import contextlib
import functools
import pwd
from collections.abc import Iterable
from dataclasses import dataclass, replace

from gisagent.owners.cgroup import NOWHERE, Cgroup, parse_cgroup
from gisagent.sources.machine import Machine

# The kernel's fixed number for the first PID namespace (PROC_PID_INIT_INO).
HOST_PID_NAMESPACE = "pid:[4026531836]"


@dataclass(frozen=True)
class Process:
    pid: int
    # Clock ticks from boot to its start. With the PID, this names one process for good.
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
    """The login name, or the number where this machine or container knows none."""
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
    # /proc also answers to the number of a thread, which is no process.
    if status.get("Tgid", str(pid)).strip() != str(pid):
        return None
    real_uid = "".join(status.get("Uid", "").split()[:1])
    cgroup = parse_cgroup(_text(machine, pid, "cgroup"))
    if not is_alive(machine, process):
        return None
    return replace(process, uid=int(real_uid) if real_uid.isdecimal() else None, cgroup=cgroup)


def is_alive(machine: Machine, process: Process) -> bool:
    """False also once its PID has gone to another process."""
    now = _read_stat(machine, process.pid)
    return now is not None and now.started == process.started


def read_environment(machine: Machine, process: Process) -> dict[str, str] | None:
    """Its variables at launch. None where they cannot be read, as for another user's process."""
    try:
        data = machine.read(f"/proc/{process.pid}/environ")
    except OSError:
        return None
    pairs = (entry.decode(errors="replace").partition("=") for entry in data.split(b"\0"))
    # Reversed, because getenv finds the first of two with one name.
    variables = {name: value for name, equals, value in reversed(list(pairs)) if equals}
    return variables if is_alive(machine, process) else None


def open_gpu_devices(machine: Machine, pid: int) -> set[str]:
    """The ``/dev/nvidia*`` files that it holds open; none where we may not look."""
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
    """Whether that process numbers processes as we do."""
    lines = _text(machine, pid, "status").split("\n")
    # NSpid has its PID in each namespace from ours down to its own.
    return lines != [""] and all(len(row.split()) == 2 for row in lines if row.startswith("NSpid:"))


class GpuPids:
    """Turns the driver's PIDs into processes, at one small read for each that is already known.

    In a container the driver gives the host's PIDs or the container's, depending on its version.
    There, a PID is believed only if our process of that number has a GPU open.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.on_host = in_host_pid_namespace(machine)
        # Where /proc hides other users, or is a container's, a PID that it lacks may be alive.
        self.sees_all = self.on_host and _read_stat(machine, 1) is not None
        self._known: dict[int, Process] = {}

    def look_up(self, pids: Iterable[int]) -> dict[int, Process]:
        """Those that can be told. Give all current PIDs at once: the rest are forgotten."""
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


def _read_stat(machine: Machine, pid: int) -> Process | None:
    # The name stands in brackets, and may hold brackets, spaces and line ends of its own.
    head, _, tail = _text(machine, pid, "stat").rpartition(")")
    values = tail.split(maxsplit=20)
    try:
        # A zombie with other threads is a live process whose main thread has left.
        if values[0] in "ZX" and int(values[17]) <= 1:
            return None
        return Process(pid, int(values[19]), head.partition("(")[2], int(values[1]), int(values[3]))
    except (IndexError, ValueError):
        return None


def _text(machine: Machine, pid: int, name: str) -> str:
    try:
        return machine.read(f"/proc/{pid}/{name}").decode(errors="backslashreplace")
    except OSError:
        return ""

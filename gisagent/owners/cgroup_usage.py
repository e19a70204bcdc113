"""A job's cgroup as the kernel accounts for it, under v1 or v2: its processes, use and limits."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gisagent.owners.cgroup import OwnerKind, cgroup_lines, owner_path
from gisagent.owners.process import read_file
from gisagent.sources.machine import Machine

_MOUNT = "/sys/fs/cgroup"
_V2 = ""
# A job may make cgroups of its own, without end.
_MAX_FOLDERS = 1_024
# Under v1, no limit is a number near 2**63.
_NO_MEMORY_LIMIT = 2**60


@dataclass(frozen=True)
class Limits:
    """The tightest of a process's cgroup and of those above it."""

    quota_cores: float | None = None
    quota_folder: str | None = None
    memory_bytes: int | None = None


class CgroupFiles:
    """The cgroups of one process. ``kind``: the owner whose whole cgroup is the job."""

    def __init__(self, machine: Machine, pid: int, kind: OwnerKind | None) -> None:
        self._machine = machine
        # By controller: the process's own folder, and the job's.
        self._own: dict[str, str] = {}
        self._job: dict[str, str] = {}
        for controllers, path in cgroup_lines(read_file(machine, f"/proc/{pid}/cgroup")):
            # From inside a cgroup namespace, others' cgroups cannot be reached.
            if path.startswith("/") and ".." not in path.split("/"):
                mount = f"{_MOUNT}/{controllers.removeprefix('name=')}".rstrip("/")
                whole = kind and owner_path(path, kind)
                for controller in controllers.split(","):
                    self._own[controller] = mount + path.rstrip("/")
                    if whole:
                        self._job[controller] = mount + whole

    def pids(self) -> set[int] | None:
        """None if the job has no cgroup that we can read."""
        for top in self._job.values():
            if found := {
                int(pid)
                for folder in self._below(top)
                for pid in self._text(folder, "cgroup.procs").split()
                if pid.isdecimal()
            }:
                return found
        return None

    def cpu_seconds(self) -> float | None:
        if "cpuacct" in self._job:
            nanoseconds = _number(self._text(self._job["cpuacct"], "cpuacct.usage"))
            return None if nanoseconds is None else nanoseconds / 1e9
        microseconds = self._table(self._job.get(_V2), "cpu.stat").get("usage_usec")
        return None if microseconds is None else microseconds / 1e6

    def memory_bytes(self) -> int | None:
        """Without the cache of files, which fills any limit and is given back when it is needed."""
        table = self._table(self._job.get("memory") or self._job.get(_V2), "memory.stat")
        for own, shared in (("anon", "shmem"), ("total_rss", "total_shmem")):
            if own in table:
                return table[own] + table.get(shared, 0)
        return None

    def limits(self) -> Limits:
        quotas = []
        for folder in self._above("cpu"):
            words = self._text(folder, "cpu.max").split() or [
                self._text(folder, f"cpu.cfs_{name}_us") for name in ("quota", "period")
            ]
            quota, period = _number(words[0]), _number(words[-1])
            if quota and period and len(words) == 2:
                quotas.append((quota / period, folder))
        sizes = (
            _number(self._text(folder, "memory.max") or self._text(folder, "memory.limit_in_bytes"))
            for folder in self._above("memory")
        )
        memory = min((size for size in sizes if size and size < _NO_MEMORY_LIMIT), default=None)
        return Limits(*min(quotas), memory) if quotas else Limits(memory_bytes=memory)

    def periods(self, limits: Limits) -> tuple[int, int] | None:
        """The quota's periods so far: all in which the job ran, and those in which it ran out."""
        table = self._table(limits.quota_folder, "cpu.stat")
        both = "nr_periods" in table and "nr_throttled" in table
        return (table["nr_periods"], table["nr_throttled"]) if both else None

    def _above(self, controller: str) -> Iterator[str]:
        folder = self._own.get(controller) or self._own.get(_V2, "")
        while folder.startswith(_MOUNT):
            yield folder
            folder = folder.rpartition("/")[0]

    def _below(self, top: str) -> list[str]:
        folders = [top]
        for folder in folders:
            with contextlib.suppress(OSError):
                names = self._machine.subfolders(folder)[: _MAX_FOLDERS - len(folders)]
                folders += (f"{folder}/{name}" for name in names)
        return folders

    def _text(self, folder: str, name: str) -> str:
        return read_file(self._machine, f"{folder}/{name}")

    def _table(self, folder: str | None, name: str) -> Mapping[str, int]:
        words = self._text(folder, name).split() if folder else []
        pairs = zip(words[::2], words[1::2], strict=False)
        return {key: int(value) for key, value in pairs if value.isdecimal()}


def _number(text: str) -> int | None:
    """None also for "max" and -1, which mean that there is no limit."""
    return int(text) if text.strip().isdecimal() else None

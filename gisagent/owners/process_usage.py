"""Follows one job's processes from reading to reading, and says what each has used meanwhile."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gisagent.model.host import ProcessUse
from gisagent.owners.process import open_gpu_devices, read_file, stat_fields
from gisagent.sources.machine import Machine

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PF_FORKNOEXEC = 0x40
# CUDA opens it, and NVML does not.
_CUDA_DEVICE = "/dev/nvidia-uvm"


@dataclass(slots=True)
class _Counts:
    """A process's counters. The kernel adds a child's CPU time and I/O to its parent at its end."""

    name: str
    parent: int
    started: int
    state: str
    ticks: int
    children_ticks: int
    memory_bytes: int
    forked: bool = False
    wait_seconds: float | None = None
    # Read and written. None for another user's process.
    io: tuple[int, int] | None = None
    uses_cuda: bool = False

    def has_slept_since(self, old: "_Counts") -> bool:
        still = (self.ticks, self.children_ticks) == (old.ticks, old.children_ticks)
        return still and self.state == old.state == "S"


def _read_counts(machine: Machine, pid: int) -> _Counts | None:
    name, values = stat_fields(machine, pid)
    try:
        user, system, children_user, children_system = map(int, values[11:15])
        return _Counts(
            *(name, int(values[1]), int(values[19]), values[0]),
            *(user + system, children_user + children_system, int(values[21]) * _PAGE_BYTES),
            forked=bool(int(values[6]) & _PF_FORKNOEXEC),
        )
    except (IndexError, ValueError):
        return None


class ProcessTable:
    """Every process's children. Each PID is read once, so a round costs little but the listing."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._parents: dict[int, int] = {}

    def children(self) -> Mapping[int, list[int]]:
        known, self._parents, children = self._parents, {}, defaultdict(list)
        for pid in self._machine.pids():
            if pid not in known and (counts := _read_counts(self._machine, pid)):
                known[pid] = counts.parent
            if pid in known:
                self._parents[pid] = known[pid]
                children[known[pid]].append(pid)
        return children


@dataclass(frozen=True)
class Used:
    processes: Mapping[int, ProcessUse]
    # Read and written, if any process's is known.
    io: tuple[int, int] | None


class JobProcesses:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._counts: dict[int, _Counts] = {}
        self._read_at = _now_in_ticks()

    @property
    def pids(self) -> Collection[int]:
        return self._counts.keys()

    def read(
        self, roots: Collection[int], children: Mapping[int, list[int]], *, find_cuda: bool
    ) -> Used:
        """Of the ``roots``, the processes of the last reading, and the descendants of both."""
        before, since = self._counts, self._read_at
        self._read_at = _now_in_ticks()
        self._counts = now = self._members(roots, children)
        same = {pid for pid in now if pid in before and now[pid].started == before[pid].started}
        inherited = _of_ended_children(before, same)
        processes, reads, writes = {}, [], []
        for pid, new in now.items():
            old = before[pid] if pid in same else None
            if old:
                new.wait_seconds, new.io = old.wait_seconds, old.io
            # Most processes of a large job sleep, and their other counters can wait.
            if pid in inherited or not (old and new.has_slept_since(old)):
                self._read_the_rest(pid, new)
            new.uses_cuda = bool(old and old.uses_cuda) or (find_cuda and self._uses_cuda(pid))
            if old is None:
                # What a process used before we knew of it may be from before the job.
                old = (
                    _Counts("", 0, 0, "", 0, 0, 0, False, 0.0, (0, 0))
                    if new.started >= since
                    else new
                )
            ticks, read, written = inherited.get(pid, (0, 0, 0))
            if new.io and old.io:
                reads.append(max(new.io[0] - old.io[0] - read, 0))
                writes.append(max(new.io[1] - old.io[1] - written, 0))
            waited, ended = None, new.children_ticks - old.children_ticks
            if new.wait_seconds is not None and old.wait_seconds is not None:
                waited = max(new.wait_seconds - old.wait_seconds, 0)
            processes[pid] = ProcessUse(
                *(new.name, new.parent, new.started),
                cpu_seconds=max(new.ticks - old.ticks, 0) / _TICKS,
                ended_children_cpu_seconds=max(ended - ticks, 0) / _TICKS,
                cpu_wait_seconds=waited,
                blocked=new.state == "D",
                memory_bytes=new.memory_bytes,
                uses_cuda=new.uses_cuda,
                forked=new.forked,
            )
        return Used(processes, (sum(reads), sum(writes)) if reads else None)

    def _members(
        self, roots: Collection[int], children: Mapping[int, list[int]]
    ) -> dict[int, _Counts]:
        found: dict[int, _Counts] = {}
        waiting = [*roots, *self._counts]
        while waiting:
            if (pid := waiting.pop()) in found or not (new := _read_counts(self._machine, pid)):
                continue
            old = self._counts.get(pid)
            # One that loses its parent stays the job's. A PID that is used again does not.
            if pid in roots or new.parent in found or (old and old.started == new.started):
                found[pid] = new
                waiting += children.get(pid, ())
        return found

    def _read_the_rest(self, pid: int, counts: _Counts) -> None:
        scheduled = read_file(self._machine, f"/proc/{pid}/schedstat").split()
        # A kernel that keeps no such statistics gives three zeros.
        if scheduled[2:] and scheduled[2] != "0" and scheduled[1].isdecimal():
            counts.wait_seconds = int(scheduled[1]) / 1e9
        # rchar and wchar: unlike the counts of the block layer, they hold for any file system.
        io = read_file(self._machine, f"/proc/{pid}/io").split(maxsplit=4)
        if io[3:] and io[1].isdecimal() and io[3].isdecimal():
            counts.io = int(io[1]), int(io[3])

    def _uses_cuda(self, pid: int) -> bool:
        return _CUDA_DEVICE in open_gpu_devices(self._machine, pid)


def _of_ended_children(
    before: Mapping[int, _Counts], alive: Collection[int]
) -> dict[int, tuple[int, int, int]]:
    """For each living ancestor, the ticks and bytes of ended ones that were counted already."""
    inherited: dict[int, tuple[int, int, int]] = {}
    for pid in before.keys() - alive:
        ended, heir = before[pid], pid
        for _ in before:
            if heir in alive or heir not in before:
                break
            heir = before[heir].parent
        ticks, read, written = inherited.get(heir, (0, 0, 0))
        more_read, more_written = ended.io or (0, 0)
        ticks += ended.ticks + ended.children_ticks
        inherited[heir] = ticks, read + more_read, written + more_written
    return inherited


def _now_in_ticks() -> int:
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * _TICKS)

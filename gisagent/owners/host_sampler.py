"""Reads what jobs take of their host, within a small share of a core."""

import math
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache

from gisagent.model.host import HostSample
from gisagent.owners.cgroup import OwnerKind
from gisagent.owners.cgroup_usage import CgroupFiles, Limits
from gisagent.owners.process_usage import JobProcesses, ProcessTable
from gisagent.sources.machine import Machine
from gisagent.util.threads import finishes, in_background

# Readings come less often where they would cost more than this.
MAX_CORE_SHARE = 0.015
# CPU time is counted in steps of 10 ms, so a shorter reading would be mostly noise.
MIN_SECONDS = 0.4
# A reading that takes longer is taken up in a later round.
WAIT_SECONDS = 0.05
_LIMITS_SECONDS = 10
_CUDA_SEARCH_SECONDS = 3

Samples = Mapping[Hashable, HostSample]


@dataclass(frozen=True)
class Scope:
    """A job's processes: these and their descendants, or all in its cgroup if it has one."""

    roots: frozenset[int]
    # The kind of owner whose cgroup is this job and no more.
    cgroup_of: OwnerKind | None = None
    # The driver's PIDs are not ours, so look for the processes that have started CUDA.
    find_cuda: bool = False


class HostSampler:
    """It reads on a thread: /proc can block, and inside a program each read waits for the GIL."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._table = machine, ProcessTable(machine)
        self._jobs: dict[Hashable, _Job] = {}
        self._reading: Future[Samples] | None = None
        self._latest: Samples = {}
        self._due = -math.inf

    def sample(self, scopes: Mapping[Hashable, Scope], *, at_once: bool = False) -> Samples:
        """The latest sample of each job, which an earlier call may have given too."""
        if self._reading is None and scopes and (at_once or time.monotonic() >= self._due):
            self._reading = in_background(self._read, scopes)
        if self._reading and finishes(self._reading, time.monotonic() + WAIT_SECONDS):
            reading, self._reading = self._reading, None
            # A failure here leaves the host's side unknown, and must not cost the GPUs' readings.
            self._latest = {} if reading.exception() else reading.result()
        return self._latest

    def _read(self, scopes: Mapping[Hashable, Scope]) -> Samples:
        began, cpu = time.monotonic(), time.thread_time()
        self._jobs = {key: self._jobs.get(key) or _Job(self._machine) for key in scopes}
        children = cache(self._table.children)
        samples = {key: job.read(scopes[key], children) for key, job in self._jobs.items()}
        self._due = began + max((time.thread_time() - cpu) / MAX_CORE_SHARE, MIN_SECONDS)
        return {key: sample for key, sample in samples.items() if sample}


class _Job:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._processes = machine, JobProcesses(machine)
        self._cgroup: CgroupFiles | None = None
        self._tried: frozenset[int] = frozenset()
        self._limits = Limits()
        self._cores: float | None = None
        self._read_at: float | None = None
        self._limits_due = self._search_due = -math.inf
        self._cpu_seconds: float | None = None
        self._periods: tuple[int, int] | None = None

    def read(
        self, scope: Scope, children: Callable[[], Mapping[int, list[int]]]
    ) -> HostSample | None:
        """None at the first reading, and while the job has no process."""
        now, earlier = time.monotonic(), self._read_at
        members = self._cgroup.pids() if self._cgroup else None
        if members is None and (untried := scope.roots - self._tried):
            # A process on a GPU may lead into the job's cgroup, where its launcher does not.
            self._cgroup = CgroupFiles(self._machine, min(untried), scope.cgroup_of)
            members, self._tried, self._limits_due = self._cgroup.pids(), scope.roots, now
            self._cpu_seconds = self._periods = None
        if search := scope.find_cuda and now >= self._search_due:
            self._search_due = now + _CUDA_SEARCH_SECONDS
        # A job waits for its first reading, so that one does not list all processes.
        tree = children() if earlier is not None and members is None and self._cgroup else {}
        used = self._processes.read(members or scope.roots, tree, find_cuda=search)
        self._read_at = now if used.processes else None
        if self._cgroup is None or not used.processes:
            return None
        if now >= self._limits_due:
            self._read_limits(self._cgroup)
            self._limits_due = now + _LIMITS_SECONDS
        cpu, self._cpu_seconds = self._cpu_seconds, self._cgroup.cpu_seconds()
        periods, self._periods = self._periods, self._cgroup.periods(self._limits)
        if earlier is None:
            return None
        spent = sum(p.cpu_seconds + p.ended_children_cpu_seconds for p in used.processes.values())
        if cpu is not None and self._cpu_seconds is not None and self._cpu_seconds >= cpu:
            spent = self._cpu_seconds - cpu
        throttled = None
        if periods and self._periods:
            run, exhausted = (new - old for new, old in zip(self._periods, periods, strict=True))
            throttled = min(max(exhausted / run, 0), 1) if run > 0 else 0.0
        return HostSample(
            *(now, now - earlier, used.processes, members is not None, spent, self._cores),
            *(throttled, self._cgroup.memory_bytes(), self._limits.memory_bytes),
            *(used.io or (None, None)),
        )

    def _read_limits(self, cgroup: CgroupFiles) -> None:
        self._limits = cgroup.limits()
        allowed = set[int]().union(*map(self._machine.cpu_affinity, self._processes.pids))
        self._cores = min(filter(None, (len(allowed), self._limits.quota_cores)), default=None)

"""A job's running totals of its host's side, and the host's readings as each GPU needs them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from gisagent.model.explanation import HostProcess, HostUsage
from gisagent.model.host import HostSample, ProcessUse
from gisagent.records.totals.running import Timeline, tidy

MAX_HOST_PROCESSES = 32
# A sample says nothing of the present once it is this much older than it is long.
_STALE_SECONDS = 3

Role = Literal["gpu_process", "worker", "other"]


@dataclass(slots=True)
class _Family:
    """A process that drives a GPU, and its descendants, in cores."""

    own: float = 0.0
    own_wait: float = 0.0
    workers: float = 0.0
    # Of one worker, with the time that it waited for a core.
    busiest_worker: float = 0.0
    blocked: int = 0


class HostTotals:
    def __init__(self, interval: float) -> None:
        self._first: HostSample | None = None
        self._latest: HostSample | None = None
        self._sums: defaultdict[str, float] = defaultdict(float)
        # Each only grows, so they can be counters.
        self.cpu_seconds_by_role: defaultdict[str, float] = defaultdict(float)
        self._peaks: dict[str, float] = {}
        self._sources: set[bool] = set()
        self._listed: dict[tuple[int, int], HostProcess] = {}
        self._drivers: set[int] = set()
        self._families: dict[int, _Family] = {}
        self._timeline = Timeline(interval)

    @property
    def cores(self) -> float | None:
        return self._latest.cores if self._latest else None

    def add(self, sample: HostSample, on_gpus: Collection[int]) -> None:
        """``on_gpus``: the job's PIDs that the driver lists. A sample counts once."""
        if self._latest and sample.monotonic <= self._latest.monotonic:
            return
        self._first, self._latest = self._first or sample, sample
        processes, seconds = sample.processes, sample.seconds
        self._drivers = processes.keys() & {*self._drivers, *on_gpus, *_cuda_parents(processes)}
        self._families = families = {pid: _Family() for pid in self._drivers}
        for pid, driver in _drivers_of(processes, self._drivers).items():
            process = processes[pid]
            role: Role = "other" if driver is None else "gpu_process" if driver == pid else "worker"
            self._list(pid, process, role)
            if driver is not None:
                family, ended = families[driver], process.ended_children_cpu_seconds / seconds
                cores = process.cpu_seconds / seconds
                wanted = cores + (process.cpu_wait_seconds or 0) / seconds
                family.own += cores * (role == "gpu_process")
                family.own_wait += (wanted - cores) * (role == "gpu_process")
                family.workers += ended + cores * (role == "worker")
                busiest = max(family.busiest_worker, ended, wanted * (role == "worker"))
                family.busiest_worker = min(busiest, 1)
                family.blocked += process.blocked
        own = sum(family.own for family in families.values())
        workers = sum(family.workers for family in families.values())
        other = max(sample.cpu_seconds / seconds - own - workers, 0)
        for name, cores in (("gpu_process", own), ("worker", workers), ("other", other)):
            self.cpu_seconds_by_role[name] += cores * seconds
        waits = [p.cpu_wait_seconds for p in processes.values() if p.cpu_wait_seconds is not None]
        throttled = sample.throttled_ratio
        for name, amount in _known(
            seconds=seconds,
            cpu_seconds=sample.cpu_seconds,
            gpu_process_cpu_seconds=own * seconds if families else None,
            worker_cpu_seconds=workers * seconds if families else None,
            cpu_wait_seconds=sum(waits) if waits else None,
            io_wait_seconds=seconds * sum(process.blocked for process in processes.values()),
            throttled_seconds=None if throttled is None else throttled * seconds,
            read_bytes=sample.read_bytes,
            write_bytes=sample.write_bytes,
        ).items():
            self._sums[name] += amount
        for name, level in _known(
            cores=sample.cores,
            max_memory_bytes=sample.memory_bytes,
            max_process_memory_bytes=max(process.memory_bytes for process in processes.values()),
            memory_limit_bytes=sample.memory_limit_bytes,
            max_process_count=len(processes),
        ).items():
            self._peaks[name] = max(self._peaks.get(name, level), level)
        self._sources.add(sample.from_cgroup)
        plotted = {"cpu_cores": sample.cpu_seconds / seconds}
        plotted |= {"gpu_process_cores": own, "worker_cores": workers} if families else {}
        end = sample.monotonic - (self._first.monotonic - self._first.seconds)
        self._timeline.add(end - seconds, end, plotted)
        if len(self._listed) > len(processes) + 2 * MAX_HOST_PROCESSES:
            alive = {(pid, process.started) for pid, process in processes.items()}
            kept = alive | set(sorted(self._listed, key=self._rank)[:MAX_HOST_PROCESSES])
            self._listed = {key: row for key, row in self._listed.items() if key in kept}

    def readings(self, now: float, on_gpu: Collection[int] | None) -> dict[str, float]:
        """``on_gpu``: the job's PIDs on one GPU; None if the driver's PIDs are not ours."""
        sample = self._latest
        if sample is None or now - sample.monotonic > sample.seconds + _STALE_SECONDS:
            return {}
        used = sample.cpu_seconds / sample.seconds
        driving = sum(family.own + family.workers for family in self._families.values())
        found = _known(
            cpu_cores=used,
            other_cores=max(used - driving, 0),
            cpu_used_ratio=sample.cores and min(used / sample.cores, 1),
            cpu_throttled_ratio=sample.throttled_ratio,
            read_bytes_per_second=sample.read_bytes and sample.read_bytes / sample.seconds,
            write_bytes_per_second=sample.write_bytes and sample.write_bytes / sample.seconds,
        )
        if mine := [f for pid, f in self._families.items() if on_gpu is None or pid in on_gpu]:
            found |= {
                # Each rank of a launch may also hold a context on the first GPU.
                "gpu_process_cores": max(family.own for family in mine),
                "worker_cores": sum(family.workers for family in mine),
                "busiest_worker_ratio": max(family.busiest_worker for family in mine),
                "gpu_process_wait_ratio": max(family.own_wait for family in mine),
                "io_waiting_processes": sum(family.blocked for family in mine),
            }
        return found

    def report(self, host: str, clock: float) -> HostUsage | None:
        """``clock``: the wall clock less the monotonic one."""
        if self._first is None or self._latest is None:
            return None
        figures: dict[str, Any] = {
            name: round(value) if name.endswith(("bytes", "count")) else round(value, 3)
            for name, value in {**self._sums, **self._peaks}.items()
        }
        both, from_cgroup = len(self._sources) > 1, True in self._sources
        return HostUsage(
            "mixed" if both else "cgroup" if from_cgroup else "processes",
            round(self._first.monotonic - self._first.seconds + clock, 3),
            round(self._latest.monotonic + clock, 3),
            processes=tuple(
                replace(row, host=host, cpu_seconds=tidy(row.cpu_seconds))
                for row in foremost(self._listed.values())
            ),
            series=self._timeline.series(),
            **figures,
        )

    def _list(self, pid: int, process: ProcessUse, role: Role) -> None:
        old = self._listed.get((pid, process.started))
        if old is None or process.cpu_seconds or old.role != role:
            seconds = process.cpu_seconds + (old.cpu_seconds if old else 0)
            memory = max(process.memory_bytes, old.max_memory_bytes if old else 0)
            # A worker that outlives its parent was a worker all the same.
            role = old.role if old and role == "other" else role
            row = HostProcess(pid, process.name, role, seconds, memory)
            self._listed[pid, process.started] = row

    def _rank(self, key: tuple[int, int]) -> tuple[bool, float]:
        return _order(self._listed[key])


def foremost(processes: Iterable[HostProcess]) -> list[HostProcess]:
    """Those that drive a GPU, then those that took the most CPU time."""
    return sorted(processes, key=_order)[:MAX_HOST_PROCESSES]


def _order(process: HostProcess) -> tuple[bool, float]:
    return process.role != "gpu_process", -process.cpu_seconds


def _known(**values: float | None) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None}


def _cuda_parents(processes: Mapping[int, ProcessUse]) -> list[int]:
    """A forked worker inherits its parent's open devices, and so only looks like a CUDA process."""
    using = {pid for pid, process in processes.items() if process.uses_cuda}
    return [pid for pid in using if not (processes[pid].forked and processes[pid].parent in using)]


def _drivers_of(
    processes: Mapping[int, ProcessUse], drivers: Collection[int]
) -> dict[int, int | None]:
    """For each process, the nearest of itself and its ancestors that drives a GPU."""
    found: dict[int, int | None] = {pid: pid for pid in drivers}
    for start in processes:
        line, pid = [], start
        while pid in processes and pid not in found:
            found[pid] = None
            line.append(pid)
            pid = processes[pid].parent
        found |= dict.fromkeys(line, found.get(pid))
    return found

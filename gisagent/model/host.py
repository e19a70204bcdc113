"""What a job took of its host between two readings."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ProcessUse:
    name: str
    parent: int
    # In clock ticks since boot. With the PID, it identifies the process.
    started: int
    cpu_seconds: float = 0.0
    # Of its children that ended meanwhile, as far as no earlier reading counted it.
    ended_children_cpu_seconds: float = 0.0
    # The time for which its main thread was ready to run, and had no core.
    cpu_wait_seconds: float | None = None
    # It was in an uninterruptible wait, as for a disk or NFS, at the moment of the reading.
    blocked: bool = False
    memory_bytes: int = 0
    # Only looked for where the driver's PIDs are not ours, as in a container.
    uses_cuda: bool = False
    # It has run no program of its own since its fork.
    forked: bool = False


@dataclass(frozen=True)
class HostSample:
    """What is unknown is None."""

    monotonic: float
    seconds: float
    processes: Mapping[int, ProcessUse] = field(default_factory=dict)
    # True if the processes are those of the job's cgroup, and not a tree of processes.
    from_cgroup: bool = False
    cpu_seconds: float = 0.0
    # Those that it may use: the fewer of its affinity and its quota.
    cores: float | None = None
    # The share of the quota's periods in which the quota ran out.
    throttled_ratio: float | None = None
    memory_bytes: int | None = None
    memory_limit_bytes: int | None = None
    read_bytes: int | None = None
    write_bytes: int | None = None

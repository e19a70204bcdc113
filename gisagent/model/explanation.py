"""The parts of a report that say where a job's time went, and why. These names are JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gisagent.model.series import Series

# A GPU that is busy for this long, and makes no progress, is hung.
HUNG_SECONDS = 60
# The parts of a GPU's time, with their names in text. A budget also has "unseen".
TIME_PARTS = {
    "startup": "Start-up",
    "working": "Working",
    "stalled": "Stalled",
    "idle_at_end": "Idle at the end",
    "never_used": "Never used",
}


@dataclass(frozen=True, slots=True)
class Pause:
    """A time in which a GPU made no progress, in seconds from its start."""

    start_seconds: float
    end_seconds: float
    # The part of it in which the GPU looked busy all the same.
    busy_seconds: float

    def later(self, seconds: float) -> "Pause":
        start, end = round(self.start_seconds + seconds, 3), round(self.end_seconds + seconds, 3)
        return Pause(start, end, round(self.busy_seconds, 3))


@dataclass(frozen=True)
class Work:
    """One GPU's time, and the evidence for a bottleneck."""

    # By each of TIME_PARTS.
    seconds: Mapping[str, float]
    # The unbroken stretches of work, and the gaps of a second or more between them.
    bursts: int = 0
    stalls: int = 0
    # The means of the card's and the host's readings in each of these two parts.
    working: Mapping[str, float] = field(default_factory=dict)
    stalled: Mapping[str, float] = field(default_factory=dict)
    # The longest few that lasted HUNG_SECONDS.
    pauses: tuple[Pause, ...] = ()

    @property
    def at_work_seconds(self) -> float:
        """From the end of its start-up to the end of its work."""
        return self.seconds.get("working", 0) + self.seconds.get("stalled", 0)


@dataclass(frozen=True)
class TimeBudget:
    """By each of TIME_PARTS, and "unseen". Each of the two sums to the job's own time."""

    seconds: Mapping[str, float]
    gpu_seconds: Mapping[str, float]


@dataclass(frozen=True)
class Bottleneck:
    code: str
    message: str
    evidence: tuple[str, ...] = ()
    next_step: str = ""
    # Where one node, or one card, is meant.
    host: str | None = None
    uuid: str | None = None


@dataclass(frozen=True, slots=True)
class HostProcess:
    pid: int
    name: str
    # A worker descends from a process that uses a GPU.
    role: Literal["gpu_process", "worker", "other"]
    cpu_seconds: float
    max_memory_bytes: int
    host: str = ""


@dataclass(frozen=True)
class HostUsage:
    """Times and bytes are sums over the recordings; limits and peaks are the highest of any one."""

    source: Literal["cgroup", "processes", "mixed"]
    start_timestamp_seconds: float
    end_timestamp_seconds: float
    # The time that was seen.
    seconds: float
    cpu_seconds: float
    gpu_process_cpu_seconds: float | None = None
    worker_cpu_seconds: float | None = None
    cpu_wait_seconds: float | None = None
    io_wait_seconds: float | None = None
    throttled_seconds: float | None = None
    read_bytes: int | None = None
    write_bytes: int | None = None
    cores: float | None = None
    max_memory_bytes: int | None = None
    max_process_memory_bytes: int | None = None
    memory_limit_bytes: int | None = None
    max_process_count: int | None = None
    processes: tuple[HostProcess, ...] = ()
    series: Series | None = field(default=None, compare=False, repr=False)

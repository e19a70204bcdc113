"""What the job tracker shows: frozen values that any thread may read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gisagent.model.sighting import SourceStatus


@dataclass(frozen=True)
class JobGpuRow:
    """A job on one card or slice. What is unknown is None, and has no series."""

    uuid: str
    held_seconds: float
    # The job's share: summed over jobs, it never exceeds the card's.
    energy_joules: float | None = None
    busy_seconds: float | None = None
    shared: bool = False
    processes: int | None = None
    memory_used_bytes: int | None = None
    peak_memory_used_bytes: int | None = None
    container: str | None = None
    no_progress_seconds: float | None = None
    # The part of the time held in which `busy_seconds` could grow.
    measured_seconds: float | None = None


@dataclass(frozen=True)
class JobRow:
    """No two rows have one ``job_id``. ``kind`` is slurm, pod, container or named."""

    job_id: str
    kind: str
    running: bool
    start: float
    gpus: tuple[JobGpuRow, ...]
    user: str | None = None
    name: str | None = None
    namespace: str | None = None
    pod: str | None = None
    account: str | None = None
    partition: str | None = None
    # Over its GPUs, by each of TIME_PARTS.
    gpu_seconds: Mapping[str, float] = field(default_factory=dict)
    # By role.
    cpu_seconds: Mapping[str, float] = field(default_factory=dict)
    cpu_cores: float | None = None
    hung: bool | None = None


@dataclass(frozen=True)
class ProcessRow:
    """A process on one card or slice. No two rows have one ``pid`` and ``uuid``."""

    pid: int
    uuid: str
    name: str | None = None
    user: str | None = None
    job_id: str | None = None
    cuda_index: int | None = None
    cuda_index_basis: str = "unknown"
    memory_bytes: int | None = None
    sm_utilization_ratio: float | None = None


@dataclass(frozen=True)
class JobsView:
    # Those that run, and those that ended within the setting job_series_expiry.
    jobs: tuple[JobRow, ...] = ()
    # Empty without the setting process_metrics. Past the cap, the largest in memory are kept.
    processes: tuple[ProcessRow, ...] = ()
    processes_omitted: int = 0
    # "kubelet", where the setting kubernetes is on.
    sources: Mapping[str, SourceStatus] = field(default_factory=dict)

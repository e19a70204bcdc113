"""A job's report. These names are the JSON keys, and are kept for good."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gisagent.model.explanation import Bottleneck, HostUsage, TimeBudget, Work
from gisagent.model.gpu_map import Indices
from gisagent.model.health import Action, Health
from gisagent.model.job_info import JobInfo
from gisagent.model.report_results import BenchResult, CheckResult, Reason, StressResult, Verdict
from gisagent.model.series import Series
from gisagent.model.sighting import GpuState
from gisagent.util.typed_json import encode

FORMAT_VERSION = 1
MAX_NOTES = 20


# Slots, because a large merge holds millions of these two.
@dataclass(frozen=True, slots=True)
class Range:
    """The mean is weighted by time."""

    avg: float | None = None
    max: float | None = None
    min: float | None = None


@dataclass(frozen=True, slots=True)
class ProcessReport:
    pid: int
    name: str | None = None
    # False where the driver's PID could not be tied to the job, as in a container.
    attributed: bool = True
    compute: bool = True
    seconds: float | None = None
    max_memory_used_bytes: int | None = None
    sm_utilization_ratio: float | None = None
    memory_utilization_ratio: float | None = None


@dataclass(frozen=True, slots=True)
class Stretch:
    """A time in which a figure was counted without a break, in seconds from the GPU's start."""

    start_seconds: float
    end_seconds: float
    growth: float = 0.0
    # The hardware counter's value at the end. None where the growth is not that counter's.
    last: float | None = None

    def later(self, seconds: float) -> "Stretch":
        start, end = round(self.start_seconds + seconds, 3), round(self.end_seconds + seconds, 3)
        return Stretch(start, end, self.growth, self.last)


@dataclass(frozen=True, slots=True)
class XidEvent:
    """XIDs of one code that came between two times, in seconds from the GPU's start."""

    code: int
    count: int
    start_seconds: float
    end_seconds: float

    def later(self, seconds: float) -> "XidEvent":
        start, end = round(self.start_seconds + seconds, 3), round(self.end_seconds + seconds, 3)
        return XidEvent(self.code, self.count, start, end)


@dataclass(frozen=True)
class Figures:
    """The figures that a GPU, a job's total and DCGM's job statistics have in common."""

    seconds: float | None = None
    process_count: int | None = None
    # The whole card's, whoever used it.
    energy_joules: float | None = None
    # The part of it that is this job's.
    energy_share_joules: float | None = None
    max_memory_used_bytes: int | None = None
    # Each Range is named after its reading.
    power_watts: Range | None = None
    sm_clock_hertz: Range | None = None
    memory_clock_hertz: Range | None = None
    utilization_ratio: Range | None = None
    memory_utilization_ratio: Range | None = None
    sm_activity_ratio: Range | None = None
    tensor_activity_ratio: Range | None = None
    dram_activity_ratio: Range | None = None
    temperature_celsius: Range | None = None
    memory_temperature_celsius: Range | None = None
    pcie_rx_bytes_per_second: Range | None = None
    pcie_tx_bytes_per_second: Range | None = None
    # Growth during the job.
    correctable_ecc_errors: int | None = None
    uncorrectable_ecc_errors: int | None = None
    pcie_replays: int | None = None
    xid_errors: int | None = None
    # By reason: each of SLOWDOWNS.
    slowed_ratio: Mapping[str, float | None] = field(default_factory=dict)
    idle_ratio: float | None = None
    samples: int | None = None
    coverage_ratio: float | None = None
    health: Health = field(default_factory=lambda: Health("unknown"))
    # The figures, by key or reading name, that are estimates.
    estimated: tuple[str, ...] = ()
    # For each figure that does not cover the whole time: the time that it leaves out.
    unseen_seconds: Mapping[str, float] = field(default_factory=dict)


RANGES = tuple(name for name, kind in Figures.__annotations__.items() if kind == Range | None)
ERROR_COUNTS = ("correctable_ecc_errors", "uncorrectable_ecc_errors", "pcie_replays")
SLOWDOWNS = ("power", "thermal", "reliability", "board_limit", "low_utilization", "sync_boost")


@dataclass(frozen=True)
class DcgmFigures(Figures):
    """DCGM's own job statistics for a card, without its blanks and impossible values."""

    processes: tuple[ProcessReport, ...] = ()
    # DCGM kept samples for only a part of the job.
    partial: bool = False
    dropped: tuple[str, ...] = ()
    disagreements: tuple[str, ...] = ()


@dataclass(frozen=True)
class Placement:
    """A GPU's identity. The indices are those that the recorded process saw."""

    host: str
    uuid: str | None
    bus_id: str | None = None
    name: str | None = None
    index: Indices = field(default_factory=Indices)
    # Of a MIG slice. Power, energy, clocks, temperatures and errors are then its card's.
    parent_uuid: str | None = None

    @property
    def card_uuid(self) -> str | None:
        """Its own UUID, or that of a slice's card."""
        return self.parent_uuid or self.uuid


@dataclass(frozen=True)
class GpuReport(Figures, Placement):
    state: GpuState = "ok"
    recorders: tuple[str, ...] = ()
    start_timestamp_seconds: float | None = None
    end_timestamp_seconds: float | None = None
    # Each stretch's start and end, where merged recordings leave gaps between them.
    spans: tuple[tuple[float, float], ...] = ()
    # The time that the energy accounts for: less than the whole where readings were missing.
    energy_seconds: float | None = None
    # "mixed": the counter, and integrated power across a reset or an overlap.
    energy_source: Literal["counter", "integrated", "mixed"] | None = None
    # Whether others computed on the card too.
    shared: bool | None = None
    memory_total_bytes: int | None = None
    power_limit_watts: float | None = None
    # Count by code.
    xids: Mapping[int, int] | None = None
    processes: tuple[ProcessReport, ...] = ()
    # Some of the card's compute processes that were not the job's.
    other_pids: tuple[int, ...] = ()
    # The hardware counters' last values: overlapping records merge by them.
    last_counters: Mapping[str, float] = field(default_factory=dict)
    # The readings that have no key of their own: "avg", "max" and "min", "growth", or "bits".
    readings: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    last_sample_timestamp_seconds: float | None = None
    # When each counted figure was observed. Left out if that was from start to end.
    stretches: Mapping[str, tuple[Stretch, ...]] = field(default_factory=dict)
    xid_events: tuple[XidEvent, ...] = ()
    dcgm: DcgmFigures | None = None
    verdict: Verdict | None = None
    stress: StressResult | None = None
    bench: BenchResult | None = None
    # Of `diag`.
    level: int | None = None
    checks: tuple[CheckResult, ...] = ()
    action: Action | None = None
    # Of a stress run or a benchmark: what was tested. A slice has its card's.
    serial: str | None = None
    vbios: str | None = None
    driver_version: str | None = None
    # Of a plain job.
    work: Work | None = None
    estimated_flops_per_second: float | None = None
    series: Series | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Total(Figures):
    """Energy, power, peak memory and counts are sums over the cards; the rest are means."""

    gpu_count: int = 0
    gpu_seconds: float = 0.0
    # Cards whose energy is unknown, and so is not in the sum.
    cards_without_energy: int = 0
    estimated_flops_per_second: float | None = None


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What some runs took of their own GPUs. A GPU's time counts once, however many recorded it."""

    gpu_count: int = 0
    gpu_seconds: float = 0.0
    idle_gpu_seconds: float | None = None
    utilization_ratio: float | None = None
    sm_activity_ratio: float | None = None
    # On any one GPU.
    max_memory_used_bytes: int | None = None
    # Of a card that others used too, only the runs' share.
    energy_joules: float | None = None
    estimated: tuple[str, ...] = ()
    unseen_seconds: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Run(Usage):
    """One `job run`, `job start` or `track()` of a job, over all its tasks and nodes."""

    job: JobInfo
    run_ids: tuple[str, ...] = ()
    bottleneck: Bottleneck | None = None


@dataclass(frozen=True, kw_only=True)
class Phase:
    """The time that one recording spent in `phase(name)`, however often it entered it."""

    name: str
    run_id: str
    task: int | None = None
    count: int = 0
    start_timestamp_seconds: float | None = None
    seconds: float = 0.0
    energy_joules: float | None = None
    utilization_ratio: float | None = None
    max_memory_used_bytes: int | None = None
    estimated: tuple[str, ...] = ()
    unseen_seconds: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """One recording, or several of one job merged."""

    job: JobInfo
    simulated: bool = False
    # One for each recording that it holds.
    run_ids: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    missing_nodes: tuple[str, ...] = ()
    gpus: tuple[GpuReport, ...] = ()
    total: Total = field(default_factory=Total)
    verdict: Verdict | None = None
    findings: tuple[Reason, ...] = ()
    # What got in the way of the recording.
    notes: tuple[str, ...] = ()
    # The job's start by a clock that never steps, which holds for one boot of one node.
    boot_id: str | None = None
    start_monotonic_seconds: float | None = None
    runs: tuple[Run, ...] = ()
    phases: tuple[Phase, ...] = ()
    # The UUIDs of the GPUs that the job could see, and neither was given nor used.
    unused_gpus: tuple[str, ...] = ()
    # Of one recording: the job's first process, then its ancestors.
    lineage_pids: tuple[int, ...] = ()
    # Of a checkpoint: the process that wrote it, as `util.process_mark` names it.
    recorder_process: str | None = None
    # These three are a plain job's.
    bottleneck: Bottleneck | None = None
    time_budget: TimeBudget | None = None
    host_usage: HostUsage | None = None

    def to_json(self, *, series: bool = False) -> dict[str, Any]:
        skipped = () if series else ("series",)
        return {"format_version": FORMAT_VERSION, **encode(self, skipped)}

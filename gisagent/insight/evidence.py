"""What the rules of a bottleneck may know of one GPU, and the words for it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from gisagent.model.explanation import Work
from gisagent.model.report import GpuReport
from gisagent.records.figures import sampled_seconds
from gisagent.records.work import at_work
from gisagent.util.words import duration, percent, plural, scaled

# A GPU that is busy for less of the time than this has gaps worth explaining.
FULL = 0.8
# A burst's first and last reading are partly gap, so even full work reads less than FULL.
_FULL_BURST, _FULL_BURST_SECONDS = 0.7, 2.5
_STALLED_SHARE, _LONG_STALL_SHARE = 0.1, 0.25
# With readings further apart, a stall of seconds looks like constant gaps.
_COARSE_SECONDS = 2.5
_NVLINK_BYTES_PER_SECOND, _PCIE_BYTES_PER_SECOND = 100e6, 500e6
PIPES = {"tensor": "tensor cores", "fp64": "fp64 units", "fp32": "fp32 units", "fp16": "fp16 units"}


class Readings(dict[str, float]):
    """An unknown reading is NaN, so that every comparison with it is false."""

    def __missing__(self, name: str) -> float:
        return math.nan


@dataclass
class Evidence:
    gpu: GpuReport
    work: Work
    label: str
    # The job worked on several GPUs.
    has_fellows: bool = False

    @cached_property
    def working(self) -> Readings:
        return Readings(self.work.working)

    @cached_property
    def in_full_bursts(self) -> bool:
        work = self.work
        burst = work.seconds.get("working", 0) / max(work.bursts, 1)
        if self.is_coarse or "sm_activity_ratio" not in self.working:
            # Utilization alone covers a fraction of a second, so constant gaps read as on and off.
            stall = work.seconds.get("stalled", 0) / work.stalls if work.stalls else math.inf
            if burst < 4 * self._step_seconds or stall < 2.5 * self._step_seconds:
                return False
        return self.working["busy_ratio"] >= _FULL_BURST and burst >= _FULL_BURST_SECONDS

    @property
    def stalled_share(self) -> float:
        return self.work.seconds.get("stalled", 0) / self.work.at_work_seconds

    @cached_property
    def stalls(self) -> bool:
        """Full work, broken by gaps that recur."""
        recur = self.work.stalls >= 2 and self.stalled_share >= _STALLED_SHARE
        return self.in_full_bursts and recur

    @property
    def has_one_long_stall(self) -> bool:
        return self.in_full_bursts and not self.stalls and self.stalled_share >= _LONG_STALL_SHARE

    @cached_property
    def usual(self) -> Readings:
        """Its readings at work. Rare stalls between full work are left out."""
        return self.working if self.in_full_bursts else Readings(at_work(self.work))

    @property
    def busy(self) -> float:
        return self.usual["busy_ratio"]

    @property
    def _step_seconds(self) -> float:
        return sampled_seconds(self.gpu) / (self.gpu.samples or 1)

    @property
    def is_coarse(self) -> bool:
        return self._step_seconds > _COARSE_SECONDS

    @property
    def has_constant_gaps(self) -> bool:
        return self.busy < FULL and not self.is_coarse

    @property
    def host_in_gaps(self) -> Readings:
        return Readings(self.work.stalled) if self.stalls else self.usual

    @property
    def kernel_size(self) -> float:
        """The share of the SMs that were at work while any kernel ran."""
        return self.usual["sm_activity_ratio"] / (self.busy or math.nan)

    @property
    def driver_in_gaps(self) -> float:
        """In cores, at the least: CUDA also spins on a core while it waits for the GPU."""
        return (self.usual["gpu_process_cores"] - self.busy) / (1 - self.busy or math.nan)

    @cached_property
    def pipe(self) -> tuple[str, float]:
        """The busiest of PIPES, and its activity."""
        known = {n: self.usual[key] for n in PIPES if (key := f"{n}_activity_ratio") in self.usual}
        return max(known.items(), key=lambda pair: pair[1], default=("tensor", math.nan))

    @property
    def pcie_bytes_per_second(self) -> float:
        return sum(self.usual[f"pcie_{way}_bytes_per_second"] for way in ("rx", "tx"))

    @property
    def exchanges_data(self) -> bool:
        """With other GPUs, as in a collective."""
        sent = self.gpu.readings.get("nvlink_tx_bytes", {}).get("growth", 0)
        # A collective sends as much as it receives, which a loader's copies do not.
        rx, tx = (self.usual[f"pcie_{way}_bytes_per_second"] for way in ("rx", "tx"))
        over_pcie = self.has_fellows and tx >= _PCIE_BYTES_PER_SECOND and rx / 2 <= tx <= 2 * rx
        return over_pcie or sent >= _NVLINK_BYTES_PER_SECOND * self.work.at_work_seconds

    def level(self, name: str) -> float:
        return self.gpu.readings.get(name, {}).get("max", math.nan)

    def sentences(self, *, host: bool) -> tuple[str, ...]:
        """The figures that the rules went by."""
        lines = [self.summary()]
        if self.work.stalls and (stalled := self.work.seconds.get("stalled", 0)):
            share = percent(self.stalled_share)
            lines.append(
                f"It had {plural(self.work.stalls, 'stall')}, of "
                f"{duration(stalled / self.work.stalls)} on average: {share} of its time at work."
            )
        if host and (said := "; ".join(_of_the_host(self.host_in_gaps))):
            lines.append(f"{'In the stalls' if self.stalls else 'Meanwhile'}, {said}.")
        return tuple(lines)

    def summary(self) -> str:
        seen, (pipe, activity) = self.usual, self.pipe
        copying = self.pcie_bytes_per_second >= 1e9
        # A copy is no activity of the graphics engine, and counts as busy time all the same.
        busy = max(self.busy, seen.get("utilization_ratio", 0) * copying)
        shares = {
            "SMs": seen["sm_activity_ratio"],
            PIPES[pipe]: activity,
            "memory bandwidth": seen["dram_activity_ratio"],
        }
        used = [f"{name} {percent(share)}" for name, share in shares.items() if share >= 0]
        used += [f"PCIe {scaled(self.pcie_bytes_per_second, 'B/s')}"] if copying else []
        part = "an unknown part" if math.isnan(busy) else percent(busy)
        said = f"At work, {self.label} was busy for {part} of the time."
        return f"{said} In use: {', '.join(used)}." if used else said


def _of_the_host(seen: Mapping[str, float]) -> Iterator[str]:
    if "gpu_process_cores" in seen:
        own, workers = seen["gpu_process_cores"], seen.get("worker_cores", 0)
        yield f"its process used {own:.1f} CPU cores, and that one's workers {workers:.1f}"
    if seen.get("other_cores", 0) >= 0.3:
        yield f"the job's other processes used {seen['other_cores']:.1f} cores"
    if seen.get("cpu_used_ratio", 0) >= 0.5:
        yield f"the job took {percent(seen['cpu_used_ratio'])} of the cores that it may use"
    if seen.get("cpu_throttled_ratio", 0) >= 0.05:
        yield f"its CPU quota ran out in {percent(seen['cpu_throttled_ratio'])} of the time"
    if seen.get("io_waiting_processes", 0) >= 0.1:
        yield f"on average {seen['io_waiting_processes']:.1f} processes waited for I/O"
    for way, verb in (("read", "read"), ("write", "wrote")):
        if (rate := seen.get(f"{way}_bytes_per_second", 0)) >= 1e6:
            yield f"the job {verb} {scaled(rate, 'B/s')}"

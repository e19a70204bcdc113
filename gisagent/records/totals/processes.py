"""The processes that used a GPU during a job."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gisagent.model.report import ProcessReport
from gisagent.model.snapshot import GpuProcess
from gisagent.records.totals.claims import Claim
from gisagent.records.totals.running import Gauge, tidy

# For each GPU, the longest-lived are listed; all are counted.
MAX_PROCESSES = 32


@dataclass
class _Tally:
    pid: int
    compute: bool
    name: str | None = None
    attributed: bool = False
    sightings: int = 0
    seconds: float = 0.0
    memory_bytes: int | None = None
    sm: Gauge = field(default_factory=Gauge)
    memory: Gauge = field(default_factory=Gauge)

    @property
    def real(self) -> bool:
        # An unknown PID that is seen once is most likely a process in the act of ending.
        return self.attributed or self.sightings > 1

    def add(self, process: GpuProcess, elapsed: float) -> None:
        self.sightings += 1
        self.seconds += elapsed
        if process.memory_bytes is not None:
            self.memory_bytes = max(self.memory_bytes or 0, process.memory_bytes)
        for gauge, value in (
            (self.sm, _ratio(process.sm_utilization_ratio)),
            (self.memory, _ratio(process.memory_utilization_ratio)),
        ):
            if value is not None:
                gauge.area += value * elapsed
                gauge.seconds += elapsed

    def report(self) -> ProcessReport:
        means = [tidy(gauge.mean) if gauge.seconds else None for gauge in (self.sm, self.memory)]
        seconds = round(self.seconds, 3)
        return ProcessReport(
            self.pid, self.name, self.attributed, self.compute, seconds, self.memory_bytes, *means
        )


class ProcessTotals:
    def __init__(self) -> None:
        self._tallies: dict[int, _Tally] = {}
        self._count = 0
        self._listed = self._unattributed = False
        self.other_pids: set[int] = set()

    def add(
        self,
        own: Sequence[GpuProcess],
        on_card: Sequence[GpuProcess],
        claims: Mapping[int, Claim],
        elapsed: float,
    ) -> None:
        """``own`` are the processes of the GPU, which may be one slice of the card."""
        self._listed = True
        for process in on_card:
            claim = claims.get(process.pid)
            stranger = process.compute and claim and not (claim.ours or claim.ended)
            if stranger and len(self.other_pids) < MAX_PROCESSES:
                self.other_pids.add(process.pid)
        live = {process.pid: process for process in reversed(own)}
        for pid, process in live.items():
            claim, tally = claims.get(pid), self._tallies.get(pid)
            if tally and tally.attributed and (claim is None or claim.ended):
                # It has just ended. Its last peak was real; its utilization may not be.
                tally.memory_bytes = max(tally.memory_bytes or 0, process.memory_bytes or 0) or None
                continue
            if claim and not claim.ours:
                continue
            tally = self._tallies[pid] = tally or _Tally(pid, process.compute)
            if claim:
                self._count += not tally.attributed
                tally.attributed, tally.name = True, claim.name or tally.name
            tally.add(process, elapsed)
            self._unattributed |= tally.compute and tally.real and not tally.attributed
        if len(self._tallies) > len(live) + 2 * MAX_PROCESSES:
            ended = [tally for pid, tally in self._tallies.items() if pid not in live]
            for tally in sorted(ended, key=lambda tally: -tally.seconds)[MAX_PROCESSES:]:
                del self._tallies[tally.pid]

    @property
    def count(self) -> int | None:
        return self._count or (None if self._unattributed or not self._listed else 0)

    @property
    def shared(self) -> bool | None:
        if self.other_pids:
            return True
        return None if self._unattributed or not self._listed else False

    @property
    def all_attributed(self) -> bool:
        """True if every compute process was attributed to an owner."""
        return self._listed and not self._unattributed

    def report(self) -> tuple[ProcessReport, ...]:
        return longest_lived(tally.report() for tally in self._tallies.values() if tally.real)


def longest_lived(processes: Iterable[ProcessReport]) -> tuple[ProcessReport, ...]:
    ordered = sorted(processes, key=lambda p: (not p.attributed, -(p.seconds or 0), p.pid))
    return tuple(ordered[:MAX_PROCESSES])


def _ratio(value: float | None) -> float | None:
    return value if value is not None and 0 <= value <= 1 else None

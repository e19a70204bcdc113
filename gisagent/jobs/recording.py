"""A job's totals over snapshots that its caller takes. It touches no driver, clock or file."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from gisagent.insight.explain import explain
from gisagent.jobs.dcgm.comparison import with_dcgm
from gisagent.model.field import Fields
from gisagent.model.gpu_map import Gpu
from gisagent.model.job_info import JobInfo
from gisagent.model.report import MAX_NOTES, DcgmFigures, Report
from gisagent.model.snapshot import Snapshot
from gisagent.records.shares import shares_of_one_job
from gisagent.records.summary import summarise
from gisagent.records.totals.claims import Identify
from gisagent.records.totals.gpu import GpuTotals
from gisagent.records.totals.running import MAX_POINTS
from gisagent.sources.fields import FIELDS

# Shared by all of a record's GPUs, so that a node of 56 slices also stays under 1 MB.
POINTS_PER_RECORD = 16 * MAX_POINTS

Judge = Callable[[Report], Report]


class Recording:
    """With no ``identify``, every process is unattributed.

    ``granted``: a scheduler gave the job its GPUs, so unattributed processes leave its share known.
    """

    def __init__(
        self,
        job: JobInfo,
        gpus: Iterable[Gpu],
        *,
        interval: float,
        fields: Fields = FIELDS,
        identify: Identify | None = None,
        granted: bool = False,
        host: str = "",
        simulated: bool = False,
    ) -> None:
        self.job = job
        self.run_id = os.urandom(6).hex()
        self._interval, self._identify = interval, identify
        self._fields, self._granted = fields, granted
        self._host, self._simulated = host, simulated
        self._start: tuple[float, float] | None = None
        self._seconds = 0.0
        # By the monotonic clock, where the job ended before its last snapshot.
        self.ended = math.inf
        self._notes: list[str] = []
        self._totals: dict[str, GpuTotals] = {}
        self.add_gpus(gpus)

    @property
    def uuids(self) -> tuple[str, ...]:
        return tuple(totals.gpu.uuid for totals in self._totals.values() if totals.gpu.uuid)

    @property
    def began(self) -> float:
        """By the monotonic clock."""
        return self._start[1] if self._start else -math.inf

    def backdate(self, seconds: float) -> None:
        """The job began so long before its first snapshot."""
        if self._start:
            self._start = self._start[0] - seconds, self._start[1] - seconds
            self._seconds += seconds
            for totals in self._totals.values():
                totals.backdate(seconds)

    def add_gpus(self, gpus: Iterable[Gpu]) -> None:
        """Those that are new are recorded from the next snapshot on."""
        named = {gpu.uuid or str(gpu.bus_id): gpu for gpu in gpus}
        count = len(named.keys() | self._totals.keys())
        points = min(MAX_POINTS, POINTS_PER_RECORD // max(count, 1))
        for key, gpu in named.items():
            if key not in self._totals:
                self._totals[key] = GpuTotals(
                    gpu, self._fields, self._interval, max(points, 2), granted=self._granted
                )

    def add(self, snapshot: Snapshot, shares: Mapping[str, float] | None = None) -> None:
        """``shares``: the job's part of each GPU's card, from a caller that records others too."""
        if self._start is None:
            # Later times are counted from here, so that a step of the clock does no harm.
            self._start = snapshot.time, snapshot.monotonic
            self._host = snapshot.map.host or self._host
            self._simulated |= snapshot.map.simulated
        self._seconds = max(self._seconds, snapshot.monotonic - self._start[1])
        snapshot = replace(snapshot, time=self._start[0] + self._seconds)
        pids = {
            process.pid
            for totals in self._totals.values()
            if (card := snapshot.samples.get(totals.gpu.parent_uuid or totals.gpu.uuid or ""))
            for process in card.processes or ()
        }
        claims = self._identify(sorted(pids)) if self._identify else {}
        if shares is None:
            shares = shares_of_one_job(snapshot, self.uuids, claims)
        for key, totals in self._totals.items():
            totals.add(snapshot, claims, shares.get(key, 0.0))

    def note(self, text: str) -> None:
        if text not in self._notes and len(self._notes) < MAX_NOTES:
            self._notes.append(text)

    def energy_share(self, uuid: str) -> float | None:
        return self._totals[uuid].energy_share

    def seconds(self, uuid: str) -> float:
        return self._totals[uuid].seconds

    def busy_seconds(self, uuid: str) -> float:
        return self._totals[uuid].busy_seconds

    def report(
        self,
        *,
        complete: bool = False,
        exit_code: int | None = None,
        signal: int | None = None,
        dcgm: Mapping[str, DcgmFigures] | None = None,
        judge: Judge | None = None,
    ) -> Report:
        job = replace(self.job, complete=complete, exit_code=exit_code, signal=signal)
        if self._start:
            seconds = max(min(self._seconds, self.ended - self._start[1]), 0)
            # Rounded first, so that the end less the start is the duration, as a merge takes it.
            start, seconds = round(self._start[0], 3), round(seconds, 3)
            job = replace(
                job,
                start_timestamp_seconds=start,
                end_timestamp_seconds=round(start + seconds, 3),
                seconds=seconds,
            )
        gpus = tuple(
            with_dcgm(totals.report(self._host), (dcgm or {}).get(key))
            for key, totals in self._totals.items()
        )
        hosts, notes = (self._host,), tuple(self._notes)
        report = Report(job, self._simulated, (self.run_id,), hosts, gpus=gpus, notes=notes)
        return explain(summarise(judge(report) if judge else report))

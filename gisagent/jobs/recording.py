"""A job's totals over its caller's snapshots. It touches no driver, clock or file."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from gisagent.insight.explain import explain
from gisagent.jobs.dcgm.comparison import with_dcgm
from gisagent.model.field import Fields
from gisagent.model.gpu_map import Gpu
from gisagent.model.host import HostSample
from gisagent.model.job_info import JobInfo
from gisagent.model.report import MAX_NOTES, DcgmFigures, Report
from gisagent.model.snapshot import Snapshot
from gisagent.owners.cgroup import OwnerKind
from gisagent.owners.host_sampler import Scope
from gisagent.records.ownership import unused_gpus
from gisagent.records.shares import shares_of_one_job
from gisagent.records.summary import summarise
from gisagent.records.totals.claims import Claim, Identify
from gisagent.records.totals.gpu import GpuTotals
from gisagent.records.totals.host import HostTotals
from gisagent.records.totals.phases import PhaseTotals, Progress
from gisagent.records.totals.running import LATE_SECONDS, MAX_POINTS
from gisagent.records.totals.work import WorkTotals
from gisagent.sources.fields import FIELDS

# Shared by all of a record's GPUs, so that a node of 56 slices also stays under 1 MB.
POINTS_PER_RECORD = 16 * MAX_POINTS

Judge = Callable[[Report], Report]


class Recording:
    """One recording of a job on this node. With no ``identify``, no process is attributed.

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
        self._boot_id: str | None = None
        self._earlier: Report | None = None
        # When the job ended, by the monotonic clock, if that was not at its last snapshot.
        self.ended = math.inf
        # The job's first process, then its ancestors.
        self.lineage_pids: tuple[int, ...] = ()
        self._phases: PhaseTotals | None = None
        self._notes: list[str] = []
        self._totals: dict[str, GpuTotals] = {}
        self.host_totals = HostTotals(interval)
        # By GPU: the job's PIDs on it when it last had any; None if the driver's are not ours.
        self._drivers: dict[str, frozenset[int] | None] = {}
        self._on_gpus: frozenset[int] = frozenset()
        self.add_gpus(gpus)

    @property
    def uuids(self) -> tuple[str, ...]:
        return tuple(totals.gpu.uuid for totals in self._totals.values() if totals.gpu.uuid)

    @property
    def began(self) -> float:
        """By the monotonic clock."""
        return self._start[1] if self._start else -math.inf

    def backdate(self, seconds: float) -> None:
        """The job began this long before its first snapshot."""
        if self._start:
            self._start = self._start[0] - seconds, self._start[1] - seconds
            self._seconds += seconds
            for totals in self._totals.values():
                totals.start -= seconds

    def continue_from(self, earlier: Report) -> None:
        """Begin where the job's previous recording on this node, in this boot, ended.

        Call it before the first snapshot. The time in between is a gap: the hardware counters
        span it, and the rest is unseen.
        """
        if self._start is None and earlier.job.end_timestamp_seconds is not None:
            self._earlier = earlier

    def add_gpus(self, gpus: Iterable[Gpu]) -> None:
        """Record these GPUs too, from the next snapshot on."""
        named = {gpu.uuid or str(gpu.bus_id): gpu for gpu in gpus}
        count = len(named.keys() | self._totals.keys())
        points = min(MAX_POINTS, POINTS_PER_RECORD // max(count, 1))
        for key, gpu in named.items():
            if key not in self._totals:
                self._totals[key] = GpuTotals(
                    gpu, self._fields, self._interval, max(points, 2), granted=self._granted
                )

    def host_scope(self, root_pid: int | None, cgroup_of: OwnerKind | None) -> Scope:
        """Where to look for the ``host`` sample of the next `add`."""
        roots = self._on_gpus | ({root_pid} if root_pid else set())
        return Scope(roots, cgroup_of, find_cuda=None in self._drivers.values())

    def add(
        self,
        snapshot: Snapshot,
        shares: Mapping[str, float] | None = None,
        host: HostSample | None = None,
    ) -> None:
        """``shares``: the job's part of each GPU's card, from a caller that records others too."""
        if self._start is None:
            # Later times are counted from here, so that a step of the clock does no harm.
            self._start, self._boot_id = self._beginning(snapshot), snapshot.boot_id
            self._host = snapshot.map.host or self._host
            self._simulated |= snapshot.map.simulated
        self._seconds = max(self._seconds, snapshot.monotonic - self._start[1])
        if self._earlier:
            self._continue_gpus(self._earlier, self._start[0] - self._start[1])
        pids = {
            process.pid
            for totals in self._totals.values()
            if (card := snapshot.samples.get(totals.gpu.card_uuid or ""))
            for process in card.processes or ()
        }
        claims = self._identify(sorted(pids)) if self._identify else {}
        if shares is None:
            shares = shares_of_one_job(snapshot, self.uuids, claims)
        self._note_drivers(snapshot, claims)
        if host and host.monotonic <= self.ended + LATE_SECONDS:
            self.host_totals.add(host, self._on_gpus)
        for key, totals in self._totals.items():
            readings = None
            if self.job.kind == "job":
                readings = self.host_totals.readings(snapshot.monotonic, self._drivers.get(key, ()))
            totals.add(snapshot, claims, shares.get(key, 0.0), readings, self.ended)
        if self._phases:
            self._phases.add(self._progress())

    def _note_drivers(self, snapshot: Snapshot, claims: Mapping[int, Claim]) -> None:
        self._on_gpus = frozenset(pid for pid, claim in claims.items() if claim.ours)
        for key in self._totals.keys() & snapshot.samples.keys():
            listed = {p.pid for p in snapshot.samples[key].processes or () if p.compute}
            if ours := self._on_gpus & listed:
                self._drivers[key] = ours
            elif listed - claims.keys():
                self._drivers.setdefault(key, None)

    def divide_into(self, phases: PhaseTotals) -> None:
        """From now on, also total each of these phases."""
        self._phases = phases
        phases.add(self._progress())

    def _progress(self) -> dict[str, Progress]:
        return {key: totals.progress() for key, totals in self._totals.items()}

    def _beginning(self, snapshot: Snapshot) -> tuple[float, float]:
        """The start, by the wall clock and by the monotonic one."""
        if self._earlier is None:
            return snapshot.time, snapshot.monotonic
        earlier, end = self._earlier, self._earlier.job.end_timestamp_seconds or 0.0
        gap = snapshot.time - end
        if earlier.boot_id == snapshot.boot_id and earlier.start_monotonic_seconds is not None:
            lasted = end - (earlier.job.start_timestamp_seconds or end)
            gap = snapshot.monotonic - earlier.start_monotonic_seconds - lasted
        return end, snapshot.monotonic - max(gap, 0)

    def _continue_gpus(self, earlier: Report, clock: float) -> None:
        """Start each GPU that has had no snapshot yet where the earlier recording left it."""
        left = []
        for gpu in earlier.gpus:
            totals = self._totals.get(gpu.uuid or str(gpu.bus_id))
            if totals is None:
                left.append(gpu)
            elif gpu.end_timestamp_seconds is not None:
                totals.continue_from(gpu, gpu.end_timestamp_seconds - clock)
        self._earlier = replace(earlier, gpus=tuple(left)) if left else None

    def note(self, text: str) -> None:
        if text not in self._notes and len(self._notes) < MAX_NOTES:
            self._notes.append(text)

    def energy_share(self, uuid: str) -> float | None:
        return self._totals[uuid].energy_share

    @property
    def needing_energy_counter(self) -> list[str]:
        """The GPUs whose counter the next round must read."""
        due = [uuid for uuid, totals in self._totals.items() if not totals.can_skip_energy]
        # They go in step, so that there are rounds which read them all.
        return list(self._totals) if due and self.awaits_energy_counter else due

    @property
    def awaits_energy_counter(self) -> bool:
        return any(totals.awaits_energy_counter for totals in self._totals.values())

    def seconds(self, uuid: str) -> float:
        return self._totals[uuid].seconds

    def busy_seconds(self, uuid: str) -> float:
        return self._totals[uuid].busy_seconds

    def measured_seconds(self, uuid: str) -> float:
        return self._totals[uuid].measured_seconds

    def work(self, uuid: str) -> WorkTotals:
        return self._totals[uuid].work

    def checkpoint(self, recorder_process: str | None) -> Report:
        """The report so far, of a job that goes on."""
        return replace(self.report(running=True), recorder_process=recorder_process)

    def report(
        self,
        *,
        running: bool = False,
        complete: bool = False,
        exit_code: int | None = None,
        signal: int | None = None,
        dcgm: Mapping[str, DcgmFigures] | None = None,
        judge: Judge | None = None,
    ) -> Report:
        job = replace(self.job, complete=complete, exit_code=exit_code, signal=signal)
        job = replace(job, running=running)
        clock = self._start[0] - self._start[1] if self._start else 0.0
        if self._start:
            seconds = self._seconds if self.ended == math.inf else max(self.ended - self.began, 0)
            # Rounded first, so that the end less the start is the duration, as a merge takes it.
            start, seconds = round(self._start[0], 3), round(seconds, 3)
            job = replace(
                job,
                start_timestamp_seconds=start,
                end_timestamp_seconds=round(start + seconds, 3),
                seconds=seconds,
            )
        gpus = tuple(
            with_dcgm(
                totals.report(self._host, clock, self.ended, running=running, complete=complete),
                (dcgm or {}).get(key),
            )
            for key, totals in self._totals.items()
        )
        hosts, notes = (self._host,), tuple(self._notes)
        report = Report(job, self._simulated, (self.run_id,), hosts, gpus=gpus, notes=notes)
        usage = self.host_totals.report(self._host, clock)
        report = replace(report, lineage_pids=self.lineage_pids, host_usage=usage)
        if self._phases:
            own = self._totals.keys() - set(unused_gpus(job, gpus))
            phases = self._phases.report(own, self.run_id, job.task, clock)
            report = replace(report, phases=tuple(phases))
        if self._start and self._boot_id:
            began = round(self.began, 3)
            report = replace(report, boot_id=self._boot_id, start_monotonic_seconds=began)
        return explain(summarise(judge(report) if judge else report))

"""One running job in the daemon: its recording, and the figures that its series show."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from gisagent.jobs.recording import Recording
from gisagent.model.gpu_map import Gpu
from gisagent.model.job_info import JobInfo
from gisagent.model.snapshot import GpuProcess, Snapshot
from gisagent.owners.cgroup import SlurmCgroup
from gisagent.owners.owner import Owner
from gisagent.owners.process import Process
from gisagent.records.shares import Portion
from gisagent.records.totals.claims import Claim
from gisagent.settings import Settings
from gisagent.tracking.view import JobGpuRow, JobRow

MAX_NAME_CHARACTERS = 256
MAX_LABELS = 32


class RunningJob:
    def __init__(self, owner: Owner, info: JobInfo, settings: Settings) -> None:
        self.owner = owner
        # Its series' job_id, which differs from its ID where another job has that.
        self.series_id = owner.id
        self.start = time.time()
        self.recording = Recording(
            info,
            (),
            interval=settings.interval,
            identify=lambda _: self._claims,
            granted=owner.kind != "named",
            host=settings.host,
            simulated=settings.simulated,
        )
        self.describe(info)
        # The GPUs that it was given, each with its container's name in a pod.
        self.allocated: dict[str, str | None] = {}
        # A prolog or a user started it, so it runs until it is stopped.
        self.started_by_request = False
        # When its prolog began, in the kernel's ticks since boot.
        self.prolog_launched: int | None = None
        # A named job ends with this process.
        self.anchor: Process | None = None
        # Another job counts the same processes, so this one adds nothing to any sum.
        self.nested = False
        self.cgroup: SlurmCgroup | None = None
        # It was taken over from an earlier daemon, and has shown no sign of life since.
        self.restored = False
        # Since when its epilog may have been missed.
        self.in_doubt_since: float | None = None
        self.processes: Sequence[Process] = ()
        self.wants_group = False
        self.group_name: str | None = None
        self.recorded = self.ended = False
        self.checkpoint_due: float | None = None
        self.checkpointed = 0.0
        self._claims: Mapping[int, Claim] = {}
        self._rows: dict[str, JobGpuRow] = {}
        self._earlier: dict[str, JobGpuRow] = {}
        self._counted: dict[str, tuple[float, float, float]] = {}

    def describe(self, info: JobInfo) -> None:
        """Its user chose most of this, and each of its records repeats it."""
        given = islice(info.labels.items(), MAX_LABELS)
        labels = {key[:MAX_NAME_CHARACTERS]: text[:MAX_NAME_CHARACTERS] for key, text in given}
        labels |= {"recorded_by": "daemon", "owner": self.owner.kind}
        labels.pop("within", None)
        labels |= {"within": self.owner.within} if self.owner.within else {}
        name = info.name and info.name[:MAX_NAME_CHARACTERS]
        self.recording.job = replace(info, id=self.owner.id, kind="job", name=name, labels=labels)

    def record(self, gpus: Iterable[Gpu]) -> None:
        # The map's CUDA and torch indices are the daemon's own, and say nothing of the job's.
        self.recording.add_gpus(
            replace(gpu, index=replace(gpu.index, cuda=None, torch=None)) for gpu in gpus
        )

    def hold(self, gpus: Iterable[Gpu]) -> None:
        """It was given these. A card in MIG mode stands for its slices."""
        parts = [part for gpu in gpus for part in gpu.mig or (gpu,) if part.uuid]
        self.record(parts)
        for part in parts:
            self.allocated.setdefault(str(part.uuid), None)

    def carry_on(self, row: JobRow) -> None:
        """Count on from an earlier run's series, on those of its GPUs that it has again."""
        self.series_id, self.start = row.job_id, row.start
        self._earlier = {gpu.uuid: gpu for gpu in row.gpus}

    def add(
        self, snapshot: Snapshot, portions: Mapping[str, Portion], known: Mapping[int, Process]
    ) -> None:
        own = _pids(portion.own or () for portion in portions.values())
        others = _pids(portion.others for portion in portions.values())
        self._claims = {
            pid: Claim(pid in own, known[pid].name) for pid in (own | others) & known.keys()
        }
        shares = {uuid: portion.of_card for uuid, portion in portions.items()}
        self.recording.add(_narrowed(snapshot, portions), shares)
        self.recorded = True
        for uuid, portion in portions.items():
            self._rows[uuid] = self._counted_on(uuid, portion, snapshot)

    def row(self) -> JobRow:
        info, gpus = self.recording.job, tuple(self._rows.values())
        if self.nested:
            gpus = tuple(JobGpuRow(gpu.uuid, gpu.held_seconds, shared=gpu.shared) for gpu in gpus)
        elif self.ended:
            gpus = tuple(replace(gpu, processes=0, memory_used_bytes=0) for gpu in gpus)
        # Another kind's labels are its user's to choose.
        labels = info.labels if self.owner.kind == "pod" else {}
        namespace, pod = labels.get("namespace"), labels.get("pod")
        running = not self.ended
        return JobRow(
            self.series_id,
            self.owner.kind,
            running,
            self.start,
            gpus,
            info.user,
            info.name,
            namespace,
            pod,
        )

    def _counted_on(self, uuid: str, portion: Portion, snapshot: Snapshot) -> JobGpuRow:
        recording = self.recording
        row = self._rows.get(uuid) or self._earlier.get(uuid) or JobGpuRow(uuid, 0.0)
        joules = recording.energy_share(uuid)
        now = (recording.seconds(uuid), joules or 0.0, recording.busy_seconds(uuid))
        held, energy, busy = (
            a - b for a, b in zip(now, self._counted.get(uuid, (0, 0, 0)), strict=True)
        )
        self._counted[uuid] = now
        values = sample.values if (sample := snapshot.samples.get(uuid)) else {}
        measured = "utilization_ratio" in values or "graphics_activity_ratio" in values
        own = portion.own if portion.own or portion.all_attributed else None
        sizes = {process.pid: process.memory_bytes for process in own or ()}
        memory = (
            None if own is None or None in sizes.values() else sum(filter(None, sizes.values()))
        )
        return JobGpuRow(
            uuid,
            row.held_seconds + held,
            row.energy_joules if joules is None else (row.energy_joules or 0) + energy,
            (row.busy_seconds or 0) + busy * portion.of_gpu if measured else row.busy_seconds,
            row.shared or portion.shared,
            None if own is None else len(sizes),
            memory,
            max((n for n in (memory, row.peak_memory_used_bytes) if n is not None), default=None),
            self.allocated.get(uuid),
        )


def _pids(groups: Iterable[Sequence[GpuProcess]]) -> set[int]:
    return {process.pid for group in groups for process in group}


def _narrowed(snapshot: Snapshot, portions: Mapping[str, Portion]) -> Snapshot:
    """The job's GPUs alone, with its own processes and a few of the others."""
    samples = {}
    on_cards: dict[str, tuple[GpuProcess, ...]] = {}
    for uuid, portion in portions.items():
        listed = None if portion.own is None else (*portion.own, *portion.others)
        if uuid in snapshot.samples:
            samples[uuid] = replace(snapshot.samples[uuid], processes=listed)
        if portion.card != uuid:
            on_cards[portion.card] = (*on_cards.get(portion.card, ()), *(listed or ()))
    for card, listed in on_cards.items():
        if card in snapshot.samples and card not in samples:
            samples[card] = replace(snapshot.samples[card], processes=listed)
    return replace(snapshot, samples=samples)

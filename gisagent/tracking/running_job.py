"""One running job in the daemon: its recording, its series and its lifetime."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from gisagent.jobs.labels import MAX_LABELS
from gisagent.jobs.recording import Recording
from gisagent.model.gpu_map import Gpu
from gisagent.model.host import HostSample
from gisagent.model.job_info import OWN_LABELS, JobInfo, user_labels
from gisagent.model.snapshot import GpuProcess, Snapshot
from gisagent.node.node import Node
from gisagent.owners.host_sampler import Scope
from gisagent.owners.owner import Owner
from gisagent.owners.process import Process
from gisagent.records.shares import MAX_OTHERS, Portion
from gisagent.records.totals.claims import Claim
from gisagent.records.totals.running import LATE_SECONDS
from gisagent.tracking.lifetimes import Lifetime, UntilStopped
from gisagent.tracking.series import JobSeries
from gisagent.tracking.view import JobGpuRow, JobRow

MAX_NAME_CHARACTERS = 256
# The label that holds the run ID of the record which this one continues, after a restart.
CONTINUES = "continues"


class RunningJob:
    def __init__(self, owner: Owner, info: JobInfo, lifetime: Lifetime, node: Node) -> None:
        self.owner, self.lifetime = owner, lifetime
        self.series = JobSeries(owner.id)
        # Not through self: in a cycle, an ended job would stay until the next full collection.
        claims: dict[int, Claim] = {}
        self._claims = claims
        self.recording = Recording(
            JobInfo(owner.id),
            (),
            interval=node.settings.interval,
            fields=node.fields,
            identify=lambda _: claims,
            granted=owner.kind != "named",
            host=node.settings.host,
            simulated=node.settings.simulated,
        )
        self.describe(info)
        # The GPUs that it was given, each with its container's name in a pod.
        self.allocated: dict[str, str | None] = {}
        # Another job counts the same processes, so this one adds nothing to any sum.
        self.nested = False
        self.wants_group = node.settings.dcgm_group
        self.group_name: str | None = None
        # Its processes when it last had any on a GPU.
        self.processes: Sequence[Process] = ()
        self.ended = False

    def describe(self, info: JobInfo, continues: str | None = None) -> None:
        """Limited in size: its user chose most of this, and each of its records repeats it."""
        given = [(key, text) for key, text in info.labels.items() if key in OWN_LABELS]
        given += islice(user_labels(info.labels).items(), MAX_LABELS)
        labels = {key[:MAX_NAME_CHARACTERS]: text[:MAX_NAME_CHARACTERS] for key, text in given}
        ours = {
            "recorded_by": "daemon",
            "owner": self.owner.kind,
            "within": self.owner.within,
            CONTINUES: continues or self.recording.job.labels.get(CONTINUES),
        }
        labels = {key: text for key, text in (labels | ours).items() if text is not None}
        name = info.name and info.name[:MAX_NAME_CHARACTERS]
        info = replace(info, command=None, part_of=None)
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

    def host_scope(self) -> Scope:
        script = self.lifetime.owner_process if isinstance(self.lifetime, UntilStopped) else None
        # Its user named that process, and may have named somebody else's.
        root = script.pid if script and script.uid == self.owner.uid else None
        return self.recording.host_scope(root, self.owner.kind)

    def add(
        self,
        snapshot: Snapshot,
        portions: Mapping[str, Portion],
        known: Mapping[int, Process],
        host: HostSample | None,
    ) -> None:
        own = _pids(portion.own or () for portion in portions.values())
        snapshot = _narrowed(snapshot, portions)
        listed = _pids(sample.processes or () for sample in snapshot.samples.values())
        self._claims.clear()
        self._claims |= {pid: Claim(pid in own, known[pid].name) for pid in listed & known.keys()}
        shares = {uuid: portion.of_card for uuid, portion in portions.items()}
        self.recording.add(snapshot, shares, host)
        self.series.add(self.recording, snapshot, portions, self.allocated)

    def add_unread(self, latest: Snapshot, monotonic: float) -> None:
        """The job began or ended at a time when no card could be read."""
        monotonic = min(monotonic, time.monotonic())
        wall = latest.time + monotonic - latest.monotonic
        self.recording.add(replace(latest, time=wall, monotonic=monotonic, samples={}), {})

    def stopped_at(self, monotonic: float) -> None:
        """A request may wait for a daemon that is stalled. That time is not the job's."""
        if self.recording.began < monotonic < time.monotonic() - LATE_SECONDS:
            self.recording.ended = monotonic
            self.recording.note("The daemon found out late that the job was stopped.")

    def row(self) -> JobRow:
        info, gpus = self.recording.job, tuple(self.series.gpus.values())
        if self.nested:
            gpus = tuple(JobGpuRow(gpu.uuid, gpu.held_seconds, shared=gpu.shared) for gpu in gpus)
        elif self.ended:
            gpus = tuple(replace(gpu, processes=0, memory_used_bytes=0) for gpu in gpus)
        # Another kind's labels are its user's to choose.
        pod, slurm = (info.labels if self.owner.kind == kind else {} for kind in ("pod", "slurm"))
        names = info.user, info.name, pod.get("namespace"), pod.get("pod")
        billing = slurm.get("account"), slurm.get("partition")
        series = self.series
        row = JobRow(
            series.id, self.owner.kind, not self.ended, series.start, gpus, *names, *billing
        )
        if self.nested:
            return row
        budget = Counter[str]()
        for gpu in gpus:
            budget.update(self.recording.work(gpu.uuid).seconds())
        host = self.recording.host_totals
        return replace(
            row,
            gpu_seconds=budget if any(budget.values()) else {},
            cpu_seconds=dict(host.cpu_seconds_by_role),
            cpu_cores=host.cores,
            hung=series.hung,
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
            ours = _pids([listed])
            # Those on its other slices share the card too.
            beside = (p for p in snapshot.samples[card].processes or () if p.pid not in ours)
            listed += tuple(islice(beside, MAX_OTHERS))
            samples[card] = replace(snapshot.samples[card], processes=listed)
    return replace(snapshot, samples=samples)

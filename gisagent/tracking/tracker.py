"""The daemon's job tracking: it takes each round's snapshot, and the control socket's requests."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gisagent.jobs.requests import Show, Start, Stop
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.job_info import JobInfo
from gisagent.model.report import Report
from gisagent.model.snapshot import Snapshot
from gisagent.node.control import Peer
from gisagent.node.node import Node
from gisagent.owners.owner import Owner
from gisagent.owners.process import Process, read_process, same_pid_namespace
from gisagent.settings import Settings
from gisagent.tracking import control
from gisagent.tracking.attribution import Attributor
from gisagent.tracking.finder import Finder
from gisagent.tracking.lifetimes import Lifetime, UntilStopped, UntilTheEpilog
from gisagent.tracking.registry import MAX_LISTED, JobRegistry
from gisagent.tracking.running_job import RunningJob
from gisagent.tracking.view import JobsView
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import quoted
from gisagent.util.threads import finishes, in_background
from gisagent.util.typed_json import encode

if TYPE_CHECKING:
    from gisagent.tracking.processes import ProcessRows

# A hook has 2 s in all, also beside a GPU that hangs.
HOOK_READING_SECONDS = 0.7
DCGM_SECONDS = 15


class JobTracker:
    """`view`, `reports` and `report` are for any thread; the rest is the loop's.

    ``share`` gets the snapshots taken at a job's ends, whose peaks no later one repeats.
    """

    def __init__(
        self,
        settings: Settings,
        node: Node,
        warn: Callable[[str], None],
        share: Callable[[Snapshot], None] = lambda _: None,
    ) -> None:
        self.view = JobsView()
        self.paused = False
        self._settings, self._node, self._warn, self._share = settings, node, warn, share
        self._warned_of_hooks = False
        self._registry = JobRegistry(node, warn)
        self._finder = Finder(settings, node.machine, warn)
        self._attributor = Attributor(node.machine, self._registry, self._finder)
        self._epilogs = control.Epilogs()
        self._map = GpuMap()
        self._latest: Snapshot | None = None
        self._busy: set[str] = set()
        self._swept = not settings.dcgm_group
        self._processes: ProcessRows | None = None
        if settings.process_metrics:
            from gisagent.tracking import processes

            self._processes = processes.ProcessRows(node, self._finder.user, lambda: self.paused)

    @property
    def detail(self) -> set[str]:
        """The GPUs that need detailed snapshots."""
        return self._busy.union(*(job.recording.uuids for job in self._registry.running.values()))

    def plan_round(self) -> set[str]:
        """The cards whose energy counter, which costs 3 ms, the next round can do without.

        Their power stands in for it. Where processes divide the energy, it is always read.
        """
        if not self._registry.running:
            return self._busy
        due = self._registry.needing_energy_counter()
        needed = {gpu.card_uuid for gpu in filter(None, map(self._map.find, due))}
        samples = self._latest.samples if self._latest else {}
        return {
            uuid
            for uuid, sample in samples.items()
            if "power_watts" in sample.values and len(sample.processes or ()) <= 1
        } - needed

    def observe(self, snapshot: Snapshot, *, full: bool = False) -> None:
        """``full``: every counter was asked for, whatever its cadence."""
        self._map, self._latest = snapshot.map, snapshot
        with self._registry.lock:
            self._registry.restore(snapshot)
            result = self._attributor.apply(snapshot, full=full)
        if result.needs_full_reading:
            self._read_now(brief=False)
            return
        if not self._swept and self._node.dcgm.connected:
            self._swept = True
            self._registry.groups.sweep()
        for job in self._registry.running.values():
            if job.wants_group:
                self._registry.groups.cover(job, snapshot.map)
        view = self.view
        if self._processes:
            self._busy = {uuid for uuid, use in result.uses.items() if use.processes}
            rows, omitted = self._processes.rows(self._map, result.uses, result.known, result.jobs)
            view = replace(view, processes=rows, processes_omitted=omitted)
        self._publish(view)

    def handle(self, op: str, arguments: dict[str, Any], peer: Peer) -> object:
        """The reply, or a future of it where it needs the disk or DCGM."""
        uid = None if peer.privileged else peer.uid
        if op == "job_start":
            return self._start(control.parse_request(Start, arguments, peer), peer)
        if op == "job_stop":
            return self._stop(control.parse_request(Stop, arguments, peer), peer)
        if op == "job_show":
            job_id = control.parse_request(Show, arguments, peer).id
            return in_background(lambda: _json(self._report(job_id, uid, peer.uid)))
        if op == "job_list":
            return in_background(
                self._listing,
                uid,
                {job.recording.run_id for job in self._registry.running.values()},
            )
        raise UsageError(f"the daemon has no operation {quoted(op)}. Upgrade it.")

    def reports(self) -> list[Report]:
        return self._registry.reports()[:MAX_LISTED]

    def report(self, job_id: str) -> Report | None:
        return self._report(job_id, None, None)

    def close(self) -> None:
        """Running jobs are left incomplete, for the next daemon to carry on with."""
        if self._registry.running:
            # Whatever goes wrong with this reading, the records must still be written.
            with contextlib.suppress(Exception):
                self._read_now(brief=True)
        self._finder.close()
        with self._registry.lock:
            self._registry.close()

    def _listing(self, uid: int | None, running: set[str]) -> list[dict[str, Any]]:
        # A job that a crash cut into is incomplete for good, so that does not say if it runs.
        return [
            {**report.to_json(), "running": not running.isdisjoint(report.run_ids)}
            for report in self._registry.reports(uid=uid)
        ]

    def _report(self, job_id: str, uid: int | None, namer: int | None) -> Report | None:
        """Of jobs with one ID: the newest that ``namer`` named, else a scheduler's, else any."""

        def rank(report: Report) -> int:
            return 1 if report.job.labels.get("owner") != "named" else 2 * (report.job.uid != namer)

        return min(self._registry.reports(job_id, uid), key=rank, default=None)

    def _start(self, request: Start, peer: Peer) -> object:
        if request.hook:
            self._epilogs.refuse_overtaken(request)
        gpus = self._gpus(request)
        uid = request.uid if request.hook else peer.uid
        info = replace(request.job or JobInfo(request.id), uid=uid, user=self._finder.user(uid))
        owner = Owner("slurm", request.id) if request.hook else self._named(request.id, peer)
        with self._registry.lock:
            job = self._registry.running.get(owner)
            if job and request.hook and job.recording.job.restart != info.restart:
                # It was requeued, and we missed its epilog.
                self._registry.end(job, complete=False)
                job = None
            elif job and job.lifetime.requested:
                return {"started": False}
            lifetime: Lifetime
            if request.hook:
                lifetime = UntilTheEpilog(job.lifetime.cgroup if job else None, request.launched)
            else:
                control.require_room(self._registry.running, peer.uid)
                lifetime = UntilStopped(self._owner_process(request, peer))
            job = job or self._registry.begin(owner, info, lifetime)
            job.lifetime = lifetime
            job.describe(replace(info, name=info.name or job.recording.job.name))
            job.hold(gpus)
            job.wants_group |= request.dcgm_group
            job.group_name = request.dcgm_group_name
            self._place(job, request, peer)
            self._registry.save_soon()
        # Before the reading, which would start the group and keep the future to itself.
        wanted = job.wants_group and not self.paused
        grouped = self._registry.groups.cover(job, self._map) if wanted else None
        self._read_now(job, brief=request.hook)
        return _after(None if request.hook else grouped, lambda: {"started": True})

    def _gpus(self, request: Start) -> tuple[Gpu, ...]:
        try:
            gpus = control.requested_gpus(request, self._map, self._settings.slurm_numbering)
        except UsageError as error:
            if not request.hook:
                raise
            # Nobody reads a hook's output, and the job's processes will still show their cards.
            if not self._warned_of_hooks:
                self._warn(f"GPUs that job {quoted(request.id)} leaves idle go unrecorded: {error}")
            self._warned_of_hooks = True
            return ()
        if not gpus:
            raise UnavailableError("the job has no GPU to record. `gisagent list` shows them.")
        return gpus

    def _place(self, job: RunningJob, request: Start, peer: Peer) -> None:
        """Fit a new job in among the others on its GPUs."""
        others = [
            other
            for other in self._registry.running.values()
            if other is not job and other.allocated.keys() & job.allocated.keys()
        ]
        if request.hook:
            if request.sluid:
                self._finder.sluids[request.sluid] = request.id
            for other in others:
                if other.owner.kind == "slurm" and other.lifetime.in_doubt:
                    self._registry.end(other, complete=False)
            return
        twin = any(other.owner.uid == peer.uid and not other.nested for other in others)
        job.nested = twin or job.owner.within is not None

    def _owner_process(self, request: Start, peer: Peer) -> Process | None:
        # From another PID namespace, the number means some other process.
        if request.anchor and same_pid_namespace(self._node.machine, peer.pid):
            return read_process(self._node.machine, request.anchor)
        return None

    def _stop(self, request: Stop, peer: Peer) -> object:
        running = self._registry.running
        if request.hook:
            self._epilogs.note(request)
            job = control.job_of_epilog(running.get(Owner("slurm", request.id)), request)
        else:
            owner = control.owner_to_stop(running, self._named(request.id, peer), peer)
            job = running[owner] if owner else None
        if job is None:
            self._registry.stop_unrestored(request, peer)
            return {"stopped": False, "report": None}
        if request.monotonic is not None:
            job.stopped_at(request.monotonic)
        self._read_now(job, brief=request.hook)
        finished = None
        with self._registry.lock:
            if not job.ended:
                finished = self._registry.end(
                    job, exit_code=request.exit_code, signal=request.signal
                )
            if request.hook:
                self._attributor.disown(job)
        self._publish(self.view)

        def reply() -> object:
            records = self._registry.records_of(job)
            reports = self._registry.reports(request.id)
            report = next((r for r in reports if job.recording.run_id in r.run_ids), records[-1])
            sent = encode(records) if request.with_records else []
            return {"stopped": True, "report": report.to_json(), "records": sent}

        return _after(None if request.hook else finished, reply)

    def _named(self, job_id: str, peer: Peer) -> Owner:
        caller = read_process(self._node.machine, peer.pid)
        within = self._finder.owner(caller) if caller else None
        return Owner("named", job_id, peer.uid, within.id if within else None)

    def _read_now(self, job: RunningJob | None = None, *, brief: bool) -> None:
        """Read every counter, as each end of a job needs."""
        if self.paused:
            if job and self._latest:
                with self._registry.lock:
                    job.add_unread(self._latest, time.monotonic())
            self._publish(self.view)
        else:
            wait = HOOK_READING_SECONDS if brief else None
            snapshot = self._node.snapshot(detail=self.detail, everything=True, wait=wait)
            self._share(snapshot)
            self.observe(snapshot, full=True)

    def _publish(self, view: JobsView) -> None:
        with self._registry.lock:
            self._registry.settle()
            rows = self._registry.rows()
        kubelet = self._finder.kubelet
        sources = {"kubelet": kubelet.status} if kubelet else {}
        view = replace(view, jobs=rows, sources=sources)
        if view != self.view:
            self.view = view


def _after(dcgm: Future[Any] | None, reply: Callable[[], object]) -> Future[object]:
    """Reply once DCGM has done its part, or has had its time."""

    def wait_and_reply() -> object:
        if dcgm is not None:
            finishes(dcgm, time.monotonic() + DCGM_SECONDS)
        return reply()

    return in_background(wait_and_reply)


def _json(report: Report | None) -> object:
    return report and report.to_json()

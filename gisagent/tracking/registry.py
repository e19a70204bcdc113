"""The daemon's jobs from their beginning to their end: checkpoints, expiry and reports."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace

from gisagent.insight.explain import job_reports
from gisagent.jobs.requests import Stop
from gisagent.model.job_info import JobInfo
from gisagent.model.report import DcgmFigures, Report
from gisagent.model.snapshot import Snapshot
from gisagent.node import mailbox
from gisagent.node.control import Peer
from gisagent.node.node import Node
from gisagent.owners.owner import Owner
from gisagent.records.store import DAEMON_FOLDER, RecordStore
from gisagent.tracking.checkpoints import CheckpointSchedule
from gisagent.tracking.groups import Groups
from gisagent.tracking.lifetimes import Lifetime, UntilStopped
from gisagent.tracking.restart import Predecessor
from gisagent.tracking.running_job import CONTINUES, RunningJob
from gisagent.tracking.saved import FILE_NAME, saved_text
from gisagent.tracking.view import JobRow
from gisagent.util.process_mark import own_mark
from gisagent.util.text import quoted

# However fast jobs come and go, a scrape stays small.
MAX_ENDED_ROWS = 500
MAX_LISTED = 100
CLOSE_SECONDS = 10


class JobRegistry:
    """The loop changes it while holding `lock`; `reports` may be called from any thread."""

    def __init__(self, node: Node, warn: Callable[[str], None]) -> None:
        self.lock = threading.RLock()
        self.running: dict[Owner, RunningJob] = {}
        self.store = RecordStore(node.settings.state_folder / DAEMON_FOLDER, warn, of_daemon=True)
        self.groups = Groups(node, warn)
        self._node, self._settings = node, node.settings
        self._ended: OrderedDict[Owner, tuple[float, JobRow]] = OrderedDict()
        self._mark = own_mark()
        self._boot = node.machine.boot_id() or ""
        self._predecessor = Predecessor(node, self.store, warn)
        self.store.apply_retention(node.settings)
        self._checkpoints = CheckpointSchedule(node.settings.interval)
        # Until this daemon has seen a GPU, the earlier one's file is left as it is.
        self._restoring = self._predecessor.left_a_list
        self._must_save = False
        if not self._restoring:
            self._predecessor.read_mail()

    def restore(self, snapshot: Snapshot) -> None:
        """Carry on with the earlier daemon's jobs, once there is a map to find their GPUs on."""
        if not self._restoring or not snapshot.map:
            return
        # First all that can fail, so that the next round can try again.
        lifetimes = [saved.lifetime(self._node.machine) for saved in self._predecessor.jobs]
        self._restoring, self._must_save = False, True
        self._predecessor.read_mail()
        for saved, lifetime in zip(self._predecessor.jobs, lifetimes, strict=True):
            stop = self._predecessor.stops.get(saved.owner)
            if lifetime is None and stop is None:
                continue
            # Of a job that is in doubt, a long absence must not be billed to it.
            certain = stop is not None or (lifetime is not None and not lifetime.in_doubt)
            job = self.begin(saved.owner, saved.info, lifetime or UntilStopped(None), certain)
            job.hold(filter(None, map(snapshot.map.find, saved.uuids)))
            job.series.id, job.series.start = saved.series_id or job.series.id, saved.start
            job.nested, job.group_name = saved.nested, saved.group_name
            job.wants_group |= saved.wants_group
            if stop:
                job.add_unread(snapshot, stop.monotonic or snapshot.monotonic)
                job.recording.note("The job was stopped while the daemon was not running.")
                self.end(job, exit_code=stop.exit_code, signal=stop.signal)

    def stop_unrestored(self, stop: Stop, peer: Peer) -> None:
        """The job may be one of the earlier daemon's, which we take up once a GPU answers."""
        if self._restoring:
            self._predecessor.add_stop(replace(stop, monotonic=time.monotonic()), peer)

    def begin(
        self, owner: Owner, info: JobInfo, lifetime: Lifetime, ran_throughout: bool | None = None
    ) -> RunningJob:
        """``ran_throughout``: see `Predecessor.hand_over`. None for a job that begins only now."""
        job = RunningJob(owner, info, lifetime, self._node)
        if earlier := self._ended.pop(owner, None):
            job.series.carry_on(earlier[1])
        elif owner.kind == "named" and any(row.job_id == owner.id for row in self.rows()):
            job.series.id = _qualified(owner)
        if ran_throughout is not None:
            self._predecessor.hand_over(job, ran_throughout=ran_throughout)
        self.running[owner] = job
        return job

    def end(
        self,
        job: RunningJob,
        *,
        complete: bool = True,
        exit_code: int | None = None,
        signal: int | None = None,
    ) -> Future[Report] | None:
        """The future is done when DCGM's figures are in the record too."""
        del self.running[job.owner]
        job.ended = True
        self._must_save |= job.lifetime.requested
        self._ended[job.owner] = time.monotonic(), job.row()

        def keep(dcgm: Mapping[str, DcgmFigures] | None = None) -> Report:
            report = job.recording.report(
                complete=complete, exit_code=exit_code, signal=signal, dcgm=dcgm
            )
            self.store.keep(report)
            return report

        keep()
        return self.groups.finish(job, keep)

    def save_soon(self) -> None:
        self._must_save = True

    def needing_energy_counter(self) -> set[str]:
        """The GPUs whose counter the next round must read: also for a record that waits for it."""
        now, needed = time.monotonic(), set[str]()
        for job in self.running.values():
            waits = self._checkpoints.has_come(job, now)
            needed.update(job.recording.uuids if waits else job.recording.needing_energy_counter)
        return needed

    def settle(self) -> None:
        """After each change: write what is due, and forget what has expired."""
        now = time.monotonic()
        for job in self.running.values():
            # A restart counts on from the record's last counter reading, so it waits for one.
            ready = job.series.gpus and not job.recording.awaits_energy_counter
            if ready and self._checkpoints.is_due(job, now):
                self.store.keep(job.recording.checkpoint(self._mark))
        if self._must_save and not self._restoring:
            self._must_save = False
            text = saved_text(self.running.values(), self._boot)
            self.store.keep_file(FILE_NAME, text)
        expired = now - self._settings.job_series_expiry
        while self._ended and (
            len(self._ended) > MAX_ENDED_ROWS or next(iter(self._ended.values()))[0] <= expired
        ):
            self._ended.popitem(last=False)
        self.store.tidy()

    def rows(self) -> tuple[JobRow, ...]:
        """A user may name a job as they like, but it never takes another's series."""
        rows = {owner: job.row() for owner, job in self.running.items()}
        rows |= {owner: row for owner, (_, row) in reversed(self._ended.items())}
        by_id: dict[str, JobRow] = {}
        for owner in sorted(rows, key=lambda owner: owner.kind == "named"):
            row = rows[owner]
            if owner.kind != "named":
                by_id.setdefault(row.job_id, row)
            elif owner.id != owner.within:
                if row.job_id in by_id:
                    row = replace(row, job_id=_qualified(owner))
                    # For good: a counter that went back to its first name would count twice.
                    if owner in self.running:
                        self.running[owner].series.id = row.job_id
                    else:
                        self._ended[owner] = self._ended[owner][0], row
                by_id.setdefault(row.job_id, row)
        return tuple(by_id.values())

    def reports(self, job_id: str | None = None, uid: int | None = None) -> list[Report]:
        """Those of one ID or else the latest, of one user or else of all. Newest first."""
        stored = self.store.latest(MAX_LISTED) if job_id is None else self.store.records(job_id)
        records = {report.run_ids: report for report in stored}
        with self.lock:
            jobs = [job for job in self.running.values() if job_id in (None, job.owner.id)]
        for job in jobs:
            # For one job at a time, so that a long list never holds up the loop.
            with self.lock:
                if not job.ended:
                    records[job.recording.run_id,] = job.recording.checkpoint(self._mark)
        reports = job_reports(
            _our_part(each) for each in records.values() if uid in (None, each.job.uid)
        )
        return sorted(reports, key=lambda report: -(report.job.start_timestamp_seconds or 0))

    def records_of(self, job: RunningJob) -> list[Report]:
        """An ended job's record, after those that it continues. It reads the disk."""
        stored = {record.run_ids[0]: record for record in self.store.records(job.owner.id)}
        # Retention may have taken it already.
        records = [stored.pop(job.recording.run_id, None) or job.recording.report(complete=True)]
        while earlier := stored.pop(records[0].job.labels.get(CONTINUES, ""), None):
            records.insert(0, earlier)
        return records

    def close(self) -> None:
        if not self._restoring and (self.running or self._must_save):
            text = saved_text(self.running.values(), self._boot, last=True)
            self.store.keep_file(FILE_NAME, text)
        if not self._restoring and not any(j.lifetime.requested for j in self.running.values()):
            mailbox.remove(self._settings)
        for job in list(self.running.values()):
            self.end(job, complete=False)
        self.groups.executor.drain(CLOSE_SECONDS)
        self.store.flush(CLOSE_SECONDS)
        self.store.close()


def _our_part(record: Report) -> Report:
    """A merge would name each other node as missing, and a few bytes can name 100,000."""
    nodes = ",".join(record.job.nodes)
    if "[" not in nodes and "," not in nodes:
        return record
    note = f"This is one node's part of a job on {quoted(nodes)}. `gisagent report` joins them."
    return replace(record, job=replace(record.job, nodes=()), notes=(note, *record.notes))


def _qualified(owner: Owner) -> str:
    return f"{owner.id}@{owner.within or owner.uid}"

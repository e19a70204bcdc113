"""The daemon's jobs from their beginning to their end: checkpoints, expiry and reports."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from itertools import cycle

from gisagent.insight.explain import explain, job_reports
from gisagent.model.gpu_map import GpuMap
from gisagent.model.job_info import JobInfo
from gisagent.model.report import DcgmFigures, Report
from gisagent.node.node import Node
from gisagent.owners.owner import Owner
from gisagent.owners.process import read_process
from gisagent.records.store import Archive
from gisagent.tracking.groups import Groups
from gisagent.tracking.running_job import RunningJob
from gisagent.tracking.saved import FILE_NAME, Handover, read_saved, saved_text
from gisagent.tracking.view import JobRow
from gisagent.util.text import quoted

CHECKPOINT_SECONDS = 8
# A crash costs a record 10 s at most, and the write needs some of them.
LONGEST_GAP_SECONDS = 9.5
# However fast jobs come and go, a scrape stays small.
MAX_ENDED_ROWS = 500
MAX_LISTED = 100
CLOSE_SECONDS = 10
# The longest stop of the daemon that leaves a job's report complete.
HANDOVER_SECONDS = 300


class JobRegistry:
    """The loop changes it while holding `lock`; `reports` may be called from any thread."""

    def __init__(self, node: Node, warn: Callable[[str], None]) -> None:
        self.lock = threading.RLock()
        self.running: dict[Owner, RunningJob] = {}
        self.archive = Archive(node.settings, warn)
        self.groups = Groups(node, warn)
        self._node, self._settings = node, node.settings
        self._ended: OrderedDict[Owner, tuple[float, JobRow]] = OrderedDict()
        self._boot = node.machine.boot_id() or ""
        saved = read_saved(self.archive.folder, self._boot, warn)
        self._saved = saved.jobs
        self._handovers = {handover.owner: handover for handover in saved.handovers}
        # Until this daemon has seen a GPU, the earlier one's file is left as it is.
        self._restoring = bool(saved.jobs or saved.handovers)
        self._must_save = False
        # Jobs that begin together, as after a restart, must not all be written in one round ever
        # after: a scrape would wait for them.
        self._turns = cycle(range(CHECKPOINT_SECONDS, 0, -1))

    def restore(self, gpu_map: GpuMap) -> None:
        """Carry on with the earlier daemon's jobs, once there is a map to find their GPUs on."""
        if not self._restoring or not gpu_map:
            return
        self._restoring, self._must_save = False, True
        for saved in self._saved:
            anchor = saved.anchor and read_process(self._node.machine, saved.anchor[0])
            if saved.anchor != (anchor and (anchor.pid, anchor.started)):
                continue
            killed = saved.owner not in self._handovers
            job = self.begin(saved.owner, saved.info)
            job.hold(filter(None, map(gpu_map.find, saved.uuids)))
            job.started_by_request, job.start, job.anchor = True, saved.start, anchor or None
            job.nested, job.cgroup = saved.nested, saved.cgroup
            job.wants_group |= saved.wants_group
            job.group_name, job.series_id = saved.group_name, saved.series_id or job.series_id
            job.restored = True
            job.in_doubt_since = time.monotonic() if saved.owner.kind == "slurm" else None
            if killed:
                job.recording.note("The daemon restarted during this job, and missed a part of it.")

    def begin(self, owner: Owner, info: JobInfo) -> RunningJob:
        job = RunningJob(owner, info, self._settings)
        job.wants_group = self._settings.dcgm_group
        if earlier := self._ended.pop(owner, None):
            job.carry_on(earlier[1])
        elif handover := self._handovers.pop(owner, None):
            self._take_over(job, handover)
        elif owner.kind == "named" and any(row.job_id == owner.id for row in self.rows()):
            job.series_id = _qualified(owner)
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
        self._must_save |= job.started_by_request
        self._ended[job.owner] = time.monotonic(), job.row()

        def keep(dcgm: Mapping[str, DcgmFigures] | None = None) -> Report:
            report = job.recording.report(
                complete=complete, exit_code=exit_code, signal=signal, dcgm=dcgm
            )
            self.archive.keep(report)
            return report

        keep()
        return self.groups.finish(job, keep)

    def save_soon(self) -> None:
        self._must_save = True

    def settle(self) -> None:
        """After each change: write what is due, and forget what has expired."""
        now = time.monotonic()
        for job in self.running.values():
            if job.recorded:
                self._checkpoint_if_due(job, now)
        if self._must_save and not self._restoring:
            self._must_save = False
            text = saved_text(self.running.values(), self._boot)
            self.archive.keep_file(FILE_NAME, text)
        expired = now - self._settings.job_series_expiry
        while self._ended and (
            len(self._ended) > MAX_ENDED_ROWS or next(iter(self._ended.values()))[0] <= expired
        ):
            self._ended.popitem(last=False)
        self.archive.tidy()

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
                        self.running[owner].series_id = row.job_id
                    else:
                        self._ended[owner] = self._ended[owner][0], row
                by_id.setdefault(row.job_id, row)
        return tuple(by_id.values())

    def reports(self, job_id: str | None = None, uid: int | None = None) -> list[Report]:
        """Those of one ID or else the latest, of one user or else of all. Newest first."""
        stored = self.archive.latest(MAX_LISTED) if job_id is None else self.archive.records(job_id)
        records = {report.run_ids: report for report in stored}
        with self.lock:
            jobs = [job for job in self.running.values() if job_id in (None, job.owner.id)]
        for job in jobs:
            # For one job at a time, so that a long list never holds up the loop.
            with self.lock:
                if not job.ended:
                    records[job.recording.run_id,] = job.recording.report()
        reports = job_reports(
            _our_part(each) for each in records.values() if uid in (None, each.job.uid)
        )
        return sorted(reports, key=lambda report: -(report.job.start_timestamp_seconds or 0))

    def close(self) -> None:
        if not self._restoring and (self.running or self._must_save):
            text = saved_text(self.running.values(), self._boot, last=True)
            self.archive.keep_file(FILE_NAME, text)
        for job in list(self.running.values()):
            self.end(job, complete=False)
        self.groups.executor.drain(CLOSE_SECONDS)
        self.archive.flush(CLOSE_SECONDS)

    def _checkpoint_if_due(self, job: RunningJob, now: float) -> None:
        # With a long interval, the round after this one would be too late.
        patience = max(LONGEST_GAP_SECONDS - self._settings.interval, CHECKPOINT_SECONDS / 2)
        if job.checkpoint_due is None:
            job.checkpoint_due = now + next(self._turns)
        elif now >= job.checkpoint_due:
            # It keeps its turn however late this is, or the jobs would drift into one round.
            missed = (now - job.checkpoint_due) // CHECKPOINT_SECONDS
            job.checkpoint_due += (missed + 1) * CHECKPOINT_SECONDS
        elif now - job.checkpointed < patience:
            return
        job.checkpointed = now
        self.archive.keep(job.recording.report())

    def _take_over(self, job: RunningJob, handover: Handover) -> None:
        job.carry_on(handover.row)
        missed = abs(time.time() - handover.time)
        job.recording.note(
            f"The daemon restarted during this job. The totals leave out {missed:,.0f} s."
        )
        if missed <= HANDOVER_SECONDS:
            self.archive.amend(job.owner.id, handover.run_id, _completed)


def _completed(record: Report) -> Report:
    """Another recording carries on from this one, and will say how the job ended."""
    return explain(replace(record, job=replace(record.job, complete=True)))


def _our_part(record: Report) -> Report:
    """A merge would name each other node as missing, and a few bytes can name 100,000."""
    nodes = ",".join(record.job.nodes)
    if "[" not in nodes and "," not in nodes:
        return record
    note = f"This is one node's part of a job on {quoted(nodes)}. `gisagent report` joins them."
    return replace(record, job=replace(record.job, nodes=()), notes=(note, *record.notes))


def _qualified(owner: Owner) -> str:
    return f"{owner.id}@{owner.within or owner.uid}"

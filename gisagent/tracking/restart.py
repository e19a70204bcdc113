"""Carries on with the jobs that an earlier daemon was recording when it stopped."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from gisagent.insight.explain import explain
from gisagent.jobs.requests import Stop
from gisagent.model.job_info import JobInfo
from gisagent.model.report import Report
from gisagent.node import mailbox
from gisagent.node.control import Peer
from gisagent.node.node import Node
from gisagent.owners.owner import Owner
from gisagent.records.store import RecordStore
from gisagent.tracking import control
from gisagent.tracking.checkpoints import LONGEST_GAP_SECONDS
from gisagent.tracking.running_job import RunningJob
from gisagent.tracking.saved import read_saved
from gisagent.util.errors import GisagentError

# The longest stop of the daemon that leaves a job's report complete.
HANDOVER_SECONDS = 300


class Predecessor:
    """What the earlier daemon of this boot left: its jobs, their records, and its mail."""

    def __init__(self, node: Node, store: RecordStore, warn: Callable[[str], None]) -> None:
        self._store, self._settings = store, node.settings
        saved = read_saved(store.folder, node.machine.boot_id() or "", warn)
        self.jobs = saved.jobs
        self._handovers = {handover.owner: handover for handover in saved.handovers}
        self.left_a_list = bool(saved.jobs or saved.handovers)
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        unfinished = store.unfinished(2 * max(LONGEST_GAP_SECONDS, node.settings.interval))
        self._records = {
            _key(record.job): record
            for record in sorted(unfinished, key=_end)
            if _end(record) > booted
        }
        self.stops: dict[Owner, Stop] = {}

    def read_mail(self) -> None:
        """Take the `job stop` requests that came while no daemon ran."""
        for arguments, peer in mailbox.collect(self._settings):
            with contextlib.suppress(GisagentError):
                self.add_stop(control.parse_request(Stop, arguments, peer), peer)

    def add_stop(self, stop: Stop, peer: Peer) -> None:
        owner: Owner | None = Owner("slurm", stop.id)
        if not stop.hook:
            asked = Owner("named", stop.id, peer.uid, stop.within)
            owner = control.owner_to_stop((job.owner for job in self.jobs), asked, peer)
        job = next((job for job in self.jobs if job.owner == owner), None)
        record = self._records.get(_key(job.info)) if job else None
        began = record.start_monotonic_seconds if record else None
        # Mail also comes while a daemon runs, and may be for an earlier job of that ID.
        if job and not (began and stop.monotonic and stop.monotonic < began):
            # Of several, the first counts.
            both = self.stops.get(job.owner, stop), stop
            self.stops[job.owner] = min(both, key=lambda each: each.monotonic or 0)

    def hand_over(self, job: RunningJob, *, ran_throughout: bool) -> None:
        """If the earlier daemon recorded this job, go on from its series and its record.

        ``ran_throughout``: the job certainly held its GPUs while no daemon ran, however long.
        """
        if handover := self._handovers.pop(job.owner, None):
            job.series.carry_on(handover.row)
        recording = job.recording
        earlier = self._records.pop(_key(recording.job), None)
        if earlier is None:
            if handover or any(saved.owner == job.owner for saved in self.jobs):
                recording.note("The daemon restarted during this job, and missed a part of it.")
            return
        job.describe(recording.job, continues=earlier.run_ids[0])
        missed = abs(time.time() - _end(earlier))
        said = f"The daemon restarted during this job, and was away for {missed:,.0f} s"
        if ran_throughout or missed <= HANDOVER_SECONDS:
            recording.continue_from(earlier)
            recording.note(f"{said}. Only the cards' counters span that time.")
        else:
            recording.note(f"{said}. The totals leave out that time.")
        if handover and missed <= HANDOVER_SECONDS:
            # The new recording will say how the job ended.
            self._store.keep(explain(replace(earlier, job=replace(earlier.job, complete=True))))


def _key(job: JobInfo) -> tuple[object, ...]:
    kind = job.labels.get("owner")
    return kind, job.id, job.restart, job.uid if kind == "named" else None, job.labels.get("within")


def _end(record: Report) -> float:
    return record.job.end_timestamp_seconds or 0

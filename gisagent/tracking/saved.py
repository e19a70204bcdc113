"""What the next daemon needs to carry on with the jobs that run.

Those that a prolog or a user started are always saved: nothing else would show them again.
A daemon that is stopped in good order also hands over every job's series.
"""

import json
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from gisagent.model.job_info import JobInfo
from gisagent.owners.cgroup import SlurmCgroup
from gisagent.owners.owner import Owner
from gisagent.owners.process import read_process
from gisagent.sources.machine import Machine
from gisagent.tracking.lifetimes import Lifetime, Presence, UntilStopped, UntilTheEpilog
from gisagent.tracking.running_job import RunningJob
from gisagent.tracking.view import JobRow
from gisagent.util.errors import UsageError
from gisagent.util.text import printable, read_bytes
from gisagent.util.typed_json import decode, encode

# Hidden, so that `gisagent report` does not take it for a record.
FILE_NAME = ".running.json"
MAX_BYTES = 32 * 2**20


@dataclass(frozen=True)
class SavedJob:
    owner: Owner
    info: JobInfo
    uuids: tuple[str, ...]
    start: float
    # The PID and start time of its owner process.
    anchor: tuple[int, int] | None = None
    nested: bool = False
    cgroup: SlurmCgroup | None = None
    wants_group: bool = False
    group_name: str | None = None
    series_id: str | None = None

    def lifetime(self, machine: Machine) -> Lifetime | None:
        """None if the job has ended meanwhile."""
        if self.owner.kind == "slurm":
            lifetime = UntilTheEpilog(self.cgroup, restored=True)
            return None if lifetime.is_over(machine, Presence()) else lifetime
        process = read_process(machine, self.anchor[0]) if self.anchor else None
        lives = self.anchor == (process and (process.pid, process.started))
        return UntilStopped(process) if lives else None


@dataclass(frozen=True)
class Handover:
    """A job's last figures. Older ones would be worse than none: Prometheus takes any fall of a
    counter for a reset, and counts all of its value again."""

    owner: Owner
    run_id: str
    time: float
    row: JobRow


@dataclass(frozen=True)
class Saved:
    format_version: int = 1
    boot_id: str = ""
    jobs: tuple[SavedJob, ...] = ()
    handovers: tuple[Handover, ...] = ()


def saved_text(jobs: Collection[RunningJob], boot: str, *, last: bool = False) -> str:
    saved = tuple(
        SavedJob(
            job.owner,
            job.recording.job,
            tuple(job.allocated),
            job.series.start,
            _owner_process(job),
            job.nested,
            job.lifetime.cgroup,
            job.wants_group,
            job.group_name,
            job.series.id,
        )
        for job in jobs
        if job.lifetime.requested
    )
    handovers = tuple(
        Handover(job.owner, job.recording.run_id, time.time(), job.row()) for job in jobs if last
    )
    return json.dumps(encode(Saved(1, boot, saved, handovers)))


def _owner_process(job: RunningJob) -> tuple[int, int] | None:
    process = job.lifetime.owner_process if isinstance(job.lifetime, UntilStopped) else None
    return (process.pid, process.started) if process else None


def read_saved(folder: Path, boot: str, warn: Callable[[str], None]) -> Saved:
    """No job outlives a reboot."""
    path = folder / FILE_NAME
    try:
        if not path.exists():
            return Saved()
        saved = decode(Saved, json.loads(read_bytes(path, "list of running jobs", MAX_BYTES)))
        if saved.format_version != 1:
            raise UsageError("it is of a newer format")
    except (OSError, ValueError, RecursionError) as error:
        warn(f"{printable(str(path))} is ignored: {error}. Jobs are found by their processes.")
        return Saved()
    return saved if saved.boot_id == boot else Saved()

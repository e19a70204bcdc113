"""What a job client asks: the same for the daemon and for a recorder.

These names are on the wire, where a client may meet a daemon or recorder of an earlier release.
"""

from dataclasses import dataclass

from gisagent.model.job_info import JobInfo


@dataclass(frozen=True, eq=False, repr=False)
class JobRequest:
    id: str = ""
    # From a Slurm prolog or epilog, for the job's user.
    hook: bool = False
    # When the hook's process began, in the kernel's ticks since boot.
    launched: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Show(JobRequest):
    """Asks for the report so far."""


@dataclass(frozen=True, eq=False, repr=False)
class Start(JobRequest):
    job: JobInfo | None = None
    uuids: tuple[str, ...] | None = None
    # A prolog's CUDA_VISIBLE_DEVICES and SLURM_JOB_GPUS, in place of uuids.
    visible: str | None = None
    indices: tuple[int, ...] | None = None
    uid: int | None = None
    sluid: str | None = None
    # The PID of the owner process: the job ends when that exits.
    anchor: int | None = None
    dcgm_group: bool = False
    dcgm_group_name: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Stop(JobRequest):
    exit_code: int | None = None
    signal: int | None = None
    # Whether the reply should hold the records, for the client to write.
    with_records: bool = False
    # It may be read late, when the caller has gone: the time, and the caller's Slurm job.
    monotonic: float | None = None
    within: str | None = None


DAEMON_OPERATIONS = {Start: "job_start", Stop: "job_stop", Show: "job_show"}

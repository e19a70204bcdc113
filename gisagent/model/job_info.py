"""A job's identity. It is a module of its own, so that `job run` can load the report late."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# The labels that gisagent sets itself. All others are the user's.
OWN_LABELS = frozenset(
    {
        *("scheduler", "slurm_job_id", "sluid", "step_tasks", "partition", "account"),
        *("array_job_id", "array_task_id", "namespace", "pod", "container_id"),
        *("recorded_by", "owner", "within", "continues"),
    }
)
TORCHRUN = "torchrun"


@dataclass(frozen=True)
class JobInfo:
    """Records that agree in ``cluster``, ``id`` and ``kind`` are of one job."""

    id: str
    name: str | None = None
    kind: Literal["job", "stress", "bench", "diag"] = "job"
    user: str | None = None
    uid: int | None = None
    cluster: str | None = None
    restart: int = 0
    step: str | None = None
    task: int | None = None
    # The hosts that should each give a record: names, or Slurm's lists such as gpu[01-64].
    nodes: tuple[str, ...] = ()
    # How it was recorded and where it ran, such as {"scheduler": "slurm", "partition": "gpu"};
    # and the user's own labels.
    labels: Mapping[str, str] = field(default_factory=dict)
    start_timestamp_seconds: float | None = None
    end_timestamp_seconds: float | None = None
    seconds: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    # False while it runs, and for good if its recorder was killed.
    complete: bool = False
    # It ran at ``end_timestamp_seconds``, and nothing says that it has stopped since.
    running: bool = False
    # Only with --record-command: arguments may hold secrets.
    command: str | None = None
    # The job (ID) or run (ID/NAME) whose recording holds this one, or `TORCHRUN`.
    part_of: str | None = None
    # A selector, CUDA_VISIBLE_DEVICES or Kubernetes chose its GPUs. Else it took all that it saw.
    # None in a record of the first release, which does not say.
    gpus_chosen: bool | None = None


def user_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in labels.items() if key not in OWN_LABELS}


def array_task(labels: Mapping[str, str]) -> str | None:
    """The name that squeue shows for a task of an array, such as 4242_7."""
    if "array_task_id" in labels and "array_job_id" in labels:
        return f"{labels['array_job_id']}_{labels['array_task_id']}"
    return None


def shown_id(job: JobInfo) -> str:
    """The ID that its user knows it by."""
    from_slurm = job.id == job.labels.get("slurm_job_id")
    return (from_slurm and array_task(job.labels)) or job.id


def is_whole_job(job: JobInfo) -> bool:
    """True for the daemon's record of a Slurm job, a pod or a container, whatever runs in it."""
    return job.labels.get("owner", "named") != "named"

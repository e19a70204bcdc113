"""A job's identity. It is a module of its own, so that `job run` can load the report late."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class JobInfo:
    """Records that agree in ``cluster``, ``id`` and ``kind`` are of one job."""

    id: str
    name: str | None = None
    kind: Literal["job", "stress", "bench"] = "job"
    user: str | None = None
    uid: int | None = None
    cluster: str | None = None
    restart: int = 0
    step: str | None = None
    task: int | None = None
    # The hosts that should each give a record: names, or Slurm's lists such as gpu[01-64].
    nodes: tuple[str, ...] = ()
    # How it was recorded and where it ran, such as {"scheduler": "slurm", "partition": "gpu"}.
    labels: Mapping[str, str] = field(default_factory=dict)
    start_timestamp_seconds: float | None = None
    end_timestamp_seconds: float | None = None
    seconds: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    # False while it runs, and for good if its recorder was killed.
    complete: bool = False

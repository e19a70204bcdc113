"""What to record. It is settled before any driver is asked, and can be sent to another process."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gisagent.mapping.selector import Selector
from gisagent.model.job_info import JobInfo
from gisagent.settings import Settings
from gisagent.util.errors import UsageError

_CHOOSE_GPUS = ("CUDA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    job: JobInfo
    selector: Selector
    # The user's folder for the record.
    folder: Path | None = None
    # Whether the record is (also) kept in the state folder, within the retention.
    kept: bool = False
    # The job's processes are this one and its descendants...
    root_pid: int | None = None
    # ...and those of this Slurm job, whose steps are children of Slurm.
    slurm_job_id: str | None = None
    dcgm_group_name: str | None = None
    # The longest that the job can take, so that DCGM keeps no more samples than that.
    time_limit: float | None = None

    def __post_init__(self) -> None:
        if self.dcgm_group_name is not None and not self.settings.dcgm_group:
            raise UsageError("--dcgm-group-name names the group of --dcgm-group. Add that flag.")

    def job_to_record(self, environ: Mapping[str, str] = os.environ) -> JobInfo:
        chosen = self.selector or any(variable in environ for variable in _CHOOSE_GPUS)
        return replace(self.job, gpus_chosen=bool(chosen))


def slurm_time_limit(environ: Mapping[str, str] = os.environ) -> float | None:
    """The seconds that Slurm allows the job. Slurm sets these variables from version 23.02."""
    try:
        seconds = int(environ["SLURM_JOB_END_TIME"]) - int(environ["SLURM_JOB_START_TIME"])
    except (KeyError, ValueError):
        return None
    return seconds if 0 < seconds < 2**31 else None

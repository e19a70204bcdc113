"""Reads a job's GPU indices from those Slurm variables that are valid on this node."""

import re
from collections.abc import Mapping

_INDICES = re.compile(r"[0-9]{1,4}(,[0-9]{1,4}){0,255}")


def job_gpu_indices(environ: Mapping[str, str]) -> tuple[int, ...] | None:
    """The job's or step's positions in Slurm's list of this node's GPUs."""
    text = environ.get("SLURM_STEP_GPUS")
    # A task inherits SLURM_JOB_GPUS from the batch script, where it describes the first node.
    if text is None and environ.get("SLURM_NODEID", "0") == "0" and not _in_task(environ):
        text = environ.get("SLURM_JOB_GPUS")
    if text is None or not _INDICES.fullmatch(text.strip()):
        return None
    return tuple(sorted(set(map(int, text.split(",")))))


def _in_task(environ: Mapping[str, str]) -> bool:
    # The batch and interactive steps have IDs near 2**32, where they have one.
    step = environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and len(step) < 10

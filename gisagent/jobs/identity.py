"""Which job this is, from the variables that Slurm sets."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from gisagent.model.job_info import TORCHRUN, JobInfo
from gisagent.owners.process import user_name
from gisagent.util.errors import UsageError
from gisagent.util.hostlist import expand_hostlist
from gisagent.util.text import quoted, storable

MAX_ID_CHARACTERS = 200
# Slurm numbers its batch, extern and interactive steps from here up.
_SPECIAL_STEPS = 0xFFFFFFF0
# mpirun starts the first node's ranks in no step, and the others' under one task for each node.
_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LABELS = {
    "partition": "SLURM_JOB_PARTITION",
    "account": "SLURM_JOB_ACCOUNT",
    "array_job_id": "SLURM_ARRAY_JOB_ID",
    "array_task_id": "SLURM_ARRAY_TASK_ID",
    "sluid": "SLURM_JOB_SLUID",
    "step_tasks": "SLURM_STEP_NUM_TASKS",
}


def identify(
    job_id: str | None = None,
    name: str | None = None,
    *,
    kind: Literal["job", "stress", "bench", "diag"] = "job",
    default_name: str | None = None,
    environ: Mapping[str, str] = os.environ,
) -> JobInfo:
    """What the caller gives stands before what Slurm says. With no ID at all, one is made up."""
    job_id = None if job_id is None else parse_job_id(job_id)
    slurm_id, cluster = slurm_job_id(environ), environ.get("SLURM_CLUSTER_NAME") or None
    if slurm_id is None:
        uid, name = os.getuid(), name or default_name
        return JobInfo(job_id or _new_id(), name, kind, user_name(uid), uid, cluster)

    job_uid = _number(environ, "SLURM_JOB_UID")
    uid = os.getuid() if job_uid is None else job_uid
    step = slurm_step(environ)
    # Left as Slurm writes it: expanded, each of a large job's records would name every node.
    nodes = (step and environ.get("SLURM_STEP_NODELIST")) or _node_list(environ)
    labels = {
        label: environ[variable] for label, variable in _LABELS.items() if variable in environ
    }
    return JobInfo(
        id=job_id or slurm_id,
        name=name or environ.get("SLURM_JOB_NAME") or default_name,
        kind=kind,
        user=environ.get("SLURM_JOB_USER") or user_name(uid),
        uid=uid,
        cluster=cluster,
        restart=_number(environ, "SLURM_RESTART_COUNT", "SLURM_JOB_RESTART_COUNT") or 0,
        step=step or ("batch" if environ.get("ENVIRONMENT") == "BATCH" else None),
        task=_number(environ, *_MPI_RANKS, *(["SLURM_PROCID"] if step else [])),
        nodes=(nodes,) if expand_hostlist(nodes) else (),
        labels={"scheduler": "slurm", "slurm_job_id": slurm_id, **labels},
    )


def with_labels(job: JobInfo, labels: Mapping[str, str]) -> JobInfo:
    return replace(job, labels={**job.labels, **labels})


def as_torchrun_rank(job: JobInfo, environ: Mapping[str, str] = os.environ) -> JobInfo:
    """Mark the job as a part, if this process is one of several that torchrun started."""
    rank, ranks = _number(environ, "RANK"), _number(environ, "WORLD_SIZE") or 0
    if rank is None or ranks < 2 or "LOCAL_RANK" not in environ:
        return job
    return replace(job, task=rank, part_of=TORCHRUN)


def parse_job_id(text: str) -> str:
    """An ID is any short text, and is never used as a path."""
    job_id = text.strip()
    if not 0 < len(job_id) <= MAX_ID_CHARACTERS:
        raise UsageError(
            f"{quoted(text)} is not a valid job ID. Give 1 to {MAX_ID_CHARACTERS} characters."
        )
    return storable(job_id)


def slurm_job_id(environ: Mapping[str, str] = os.environ) -> str | None:
    number = _number(environ, "SLURM_JOB_ID", "SLURM_JOBID")
    return None if number is None else str(number)


def slurm_step(environ: Mapping[str, str] = os.environ) -> str | None:
    """The step's number in a task of srun; None in a batch script, a hook or salloc's shell."""
    number = _number(environ, "SLURM_STEP_ID", "SLURM_STEPID")
    return str(number) if number is not None and number < _SPECIAL_STEPS else None


def job_nodes(environ: Mapping[str, str] = os.environ) -> tuple[str, ...]:
    """The whole allocation; none outside Slurm."""
    return (expand_hostlist(_node_list(environ)) or ()) if slurm_job_id(environ) else ()


def in_slurm_hook(environ: Mapping[str, str] = os.environ) -> bool:
    """Whether we are a node's prolog or epilog, which run as root and outside the job."""
    return environ.get("SLURM_SCRIPT_CONTEXT") in ("prolog_slurmd", "epilog_slurmd")


def _node_list(environ: Mapping[str, str]) -> str:
    return environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST") or ""


def _number(environ: Mapping[str, str], *variables: str) -> int | None:
    texts = (environ.get(variable, "").strip() for variable in variables)
    return next((int(text) for text in texts if re.fullmatch(r"[0-9]{1,10}", text)), None)


def _new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"

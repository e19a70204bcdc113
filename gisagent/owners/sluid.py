"""Finds the job ID for a SLUID, the name that Slurm 26.05 gives to a job's cgroup."""

import contextlib
import re
from collections.abc import Mapping

from gisagent.owners.cgroup import SlurmCgroup
from gisagent.sources.machine import Machine

_STEP_DAEMON = re.compile(rb"slurmstepd: \[([0-9]{1,10})\.")


def slurm_job_id(machine: Machine, cgroup: SlurmCgroup, environment: Mapping[str, str]) -> str:
    """The job ID, or else the SLUID. The environment is tried last: the user can change it."""
    return (
        cgroup.job_id
        or _from_step_daemon(machine, cgroup)
        or _from_environment(cgroup, environment)
        or str(cgroup.sluid)
    )


def _from_step_daemon(machine: Machine, cgroup: SlurmCgroup) -> str | None:
    # In a private cgroup namespace, the path can point outside the mounted tree.
    if ".." in cgroup.path.split("/"):
        return None
    folder = f"/sys/fs/cgroup{cgroup.path}"
    for step in dict.fromkeys((cgroup.step or "batch", "extern", "batch")):
        with contextlib.suppress(OSError, ValueError):
            for pid in machine.read(f"{folder}/step_{step}/slurm/cgroup.procs").split()[:8]:
                if title := _STEP_DAEMON.match(machine.read(f"/proc/{int(pid)}/cmdline")):
                    return title[1].decode()
    return None


def _from_environment(cgroup: SlurmCgroup, environment: Mapping[str, str]) -> str | None:
    job_id = environment.get("SLURM_JOB_ID", "")
    # A job submitted from within another may still carry that one's variables.
    own = environment.get("SLURM_JOB_SLUID", cgroup.sluid) == cgroup.sluid
    return job_id if own and re.fullmatch(r"[0-9]{1,10}", job_id) else None

"""The job, pod or container that a process belongs to."""

from dataclasses import dataclass
from typing import Literal

from gisagent.owners.cgroup import SlurmCgroup
from gisagent.sources.machine import Machine


@dataclass(frozen=True)
class Owner:
    """Many may name a job ``test``, so who named it, and where, is part of its identity."""

    kind: Literal["slurm", "pod", "container", "named"]
    id: str
    uid: int | None = None
    # The ID of the Slurm job, pod or container in which it was named.
    within: str | None = None


def pod_owner(namespace: str, pod: str) -> Owner:
    return Owner("pod", f"{namespace}/{pod}")


def cgroup_exists(machine: Machine, cgroup: SlurmCgroup) -> bool | None:
    """Whether the job still has its cgroup. None where Slurm's cgroups are out of our sight."""
    if ".." in cgroup.path.split("/"):
        return None
    folder = f"/sys/fs/cgroup/{cgroup.controller}".rstrip("/") + cgroup.path
    # Under v1, the user's folder goes with that user's last job.
    slurms_own = folder.rsplit("/", 1 if cgroup.uid is None else 2)[0]
    for path, answer in ((folder, True), (slurms_own, False)):
        try:
            machine.listdir(path)
        except OSError:
            continue
        return answer
    return None

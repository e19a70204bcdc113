"""The job, pod or container that a process belongs to."""

from dataclasses import dataclass

from gisagent.owners.cgroup import OwnerKind, SlurmCgroup
from gisagent.owners.process import OUT_OF_RESOURCES
from gisagent.sources.machine import Machine


@dataclass(frozen=True)
class Owner:
    """A job, pod or container. Job names can repeat, so user and context are part of the key."""

    kind: OwnerKind
    id: str
    uid: int | None = None
    # The ID of the Slurm job, pod or container in which it was named.
    within: str | None = None


def pod_owner(namespace: str, pod: str) -> Owner:
    return Owner("pod", f"{namespace}/{pod}")


def cgroup_exists(machine: Machine, cgroup: SlurmCgroup) -> bool | None:
    """True if the job's cgroup still exists. None if we cannot see Slurm's cgroups."""
    if ".." in cgroup.path.split("/"):
        return None
    folder = f"/sys/fs/cgroup/{cgroup.controller}".rstrip("/") + cgroup.path
    # Under v1, the user's folder is removed when that user's last job ends.
    slurm_root = folder.rsplit("/", 1 if cgroup.uid is None else 2)[0]
    for path, answer in ((folder, True), (slurm_root, False)):
        try:
            machine.listdir(path)
        except OSError as error:
            if error.errno in OUT_OF_RESOURCES:
                raise
            continue
        return answer
    return None

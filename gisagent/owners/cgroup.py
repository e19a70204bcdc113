"""Parses ``/proc/PID/cgroup`` to find the Slurm job, pod or container of a process."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

OwnerKind = Literal["slurm", "pod", "container", "named"]

# Match only the folder directly under Slurm's. The job can choose the names of deeper ones.
_SLURM_V1 = re.compile(r"/slurm(?:_[^/]+)?/uid_([0-9]{1,10})/job_([0-9]{1,10})(?=/|$)")
_SLURM_V2 = re.compile(
    r"/(?:[^/]+_)?slurmstepd\.scope/(?:job_([0-9]{1,10})|(s[0-9A-HJKMNP-TV-Z]{13}))(?=/|$)"
)
_STEP = re.compile(r"/step_([0-9]{1,10}|batch|extern|interactive)(?=/|$)")
# systemd delegates this subtree to the user, who could create a folder that imitates another job.
_USER_MANAGED = re.compile(r"/user@[0-9]+\.service(?=/|$)")
_POD = re.compile(
    r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?=\.slice|/|$)"
)
_CONTAINER = re.compile(
    r"[/:](?:(docker|cri-containerd|crio|libpod|nerdctl)[-:/])?([0-9a-f]{64})(?=\.scope|/|$)"
)
_LXC = re.compile(r"^/lxc(?:\.payload[./]|/)([^/]+)")
_RUNTIMES = {"cri-containerd": "containerd", "nerdctl": "containerd", "libpod": "podman"}


@dataclass(frozen=True)
class SlurmCgroup:
    """A Slurm job's cgroup. From Slurm 26.05 it is named by a SLUID, which hides the job ID."""

    job_id: str | None
    sluid: str | None
    step: str | None
    # Only cgroup v1 names the user.
    uid: int | None
    # The job's folder, from the root of its hierarchy.
    path: str
    # A v1 controller, such as "devices"; empty under v2.
    controller: str = ""


@dataclass(frozen=True)
class Cgroup:
    """The owners that a cgroup names. Slurm can run inside a pod, so all three may be set."""

    slurm: SlurmCgroup | None = None
    pod_uid: str | None = None
    container_id: str | None = None
    container_runtime: str | None = None


NOWHERE = Cgroup()


def cgroup_lines(text: str) -> Iterator[tuple[str, str]]:
    """Each hierarchy's controllers (none under v2), and the process's path in it."""
    for line in text.split("\n"):
        # The path may hold colons of its own.
        _, controller, path = [*line.rstrip().split(":", 2), "", ""][:3]
        yield controller, path


def owner_path(path: str, kind: OwnerKind) -> str | None:
    """The start of ``path`` that is the cgroup of its whole Slurm job, pod or container."""
    managed = _USER_MANAGED.split(path, maxsplit=1)[0]
    if kind == "slurm":
        return job.path if (job := _slurm(managed, "")) else None
    found = _POD.search(managed) if kind == "pod" else None
    if kind == "container":
        found = _CONTAINER.search(path) or _LXC.match(path)
    return found and path[: found.end()] + path[found.end() :].partition("/")[0]


def parse_cgroup(text: str) -> Cgroup:
    slurm, pod_uid, container = None, None, None
    for controller, path in cgroup_lines(text):
        managed = _USER_MANAGED.split(path, maxsplit=1)[0]
        found = _slurm(managed, controller)
        # Under v1, only some controllers go down to the step.
        if found and (slurm is None or (found.step and not slurm.step)):
            slurm = found
        if pod_uid is None and (pod := _POD.search(managed)):
            pod_uid = pod[1].replace("_", "-")
        container = container or _container(path)
    return Cgroup(slurm, pod_uid, *(container or ()))


def _slurm(path: str, controller: str) -> SlurmCgroup | None:
    matches = [found for layout in (_SLURM_V1, _SLURM_V2) if (found := layout.search(path))]
    if not matches:
        return None
    found = min(matches, key=lambda match: match.start())
    in_step = _STEP.match(path, found.end())
    step, folder = in_step[1] if in_step else None, path[: found.end()]
    if found.re is _SLURM_V1:
        return SlurmCgroup(found[2], None, step, int(found[1]), folder, controller)
    return SlurmCgroup(found[1], found[2], step, None, folder, controller)


def _container(path: str) -> tuple[str, str | None] | None:
    if found := _CONTAINER.search(path):
        return found[2], _RUNTIMES.get(found[1], found[1])
    if found := _LXC.match(path):
        return found[1], "lxc"
    return None

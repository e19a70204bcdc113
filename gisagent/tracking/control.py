"""The control socket's job operations: what they take, and who may ask for them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gisagent.jobs.identity import parse_job_id
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.job_info import JobInfo
from gisagent.node.control import Peer
from gisagent.owners.devices import slurm_allocation
from gisagent.owners.owner import Owner
from gisagent.tracking.running_job import RunningJob
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import quoted
from gisagent.util.typed_json import ShapeError, decode

MAX_JOBS_PER_USER = 100
MAX_EPILOGS = 1_000


@dataclass(frozen=True)
class Request:
    id: str = ""
    # From a Slurm prolog or epilog, for the job's user.
    hook: bool = False
    # When the hook's process began, in the kernel's ticks since boot.
    launched: int | None = None


@dataclass(frozen=True)
class Start(Request):
    job: JobInfo | None = None
    uuids: tuple[str, ...] | None = None
    # A prolog's CUDA_VISIBLE_DEVICES and SLURM_JOB_GPUS, in place of uuids.
    visible: str | None = None
    indices: tuple[int, ...] | None = None
    uid: int | None = None
    sluid: str | None = None
    # The PID whose end ends the job.
    anchor: int | None = None
    dcgm_group: bool = False
    dcgm_group_name: str | None = None

    def gpus(self, gpu_map: GpuMap, numbering: str | None) -> tuple[Gpu, ...]:
        if self.uuids is None:
            return slurm_allocation(gpu_map, self.visible or "", self.indices or (), numbering)
        gpus = {gpu.uuid: gpu for gpu in gpu_map.devices()}
        for uuid in self.uuids:
            if uuid not in gpus:
                raise UnavailableError(
                    f"the daemon sees no GPU {quoted(uuid)}. Use `gisagent job run` instead."
                )
        return tuple(gpus[uuid] for uuid in dict.fromkeys(self.uuids))


@dataclass(frozen=True)
class Stop(Request):
    exit_code: int | None = None
    signal: int | None = None


class Epilogs:
    """A slow prolog goes on in the background, and its job's epilog may reach us first.

    The restart count cannot tell it from a requeued job's prolog: the epilog has the new count.
    """

    def __init__(self) -> None:
        self._launched: dict[str, int] = {}

    def note(self, epilog: Stop) -> None:
        if epilog.launched is not None:
            self._launched.pop(epilog.id, None)
            self._launched[epilog.id] = epilog.launched
            if len(self._launched) > MAX_EPILOGS:
                del self._launched[next(iter(self._launched))]

    def refuse_overtaken(self, prolog: Start) -> None:
        if prolog.launched is not None and prolog.launched <= self._launched.get(prolog.id, -1):
            raise UnavailableError(
                f"job {quoted(prolog.id)} ended before its prolog reached the daemon, so GPUs that "
                "it left idle are not recorded. If that is common, put gisagent on a local disk."
            )


R = TypeVar("R", bound=Request)


def parse_request(kind: type[R], arguments: dict[str, Any], peer: Peer) -> R:
    try:
        request = decode(kind, arguments)
    except ShapeError as error:
        raise UsageError(f"the request is not understood: {error}. Use `gisagent job`.") from None
    if request.hook and not peer.privileged:
        raise UnavailableError("only root or the daemon's own user may act as a Slurm hook.")
    return replace(request, id=parse_job_id(request.id))


def require_room(jobs: Iterable[RunningJob], uid: int) -> None:
    if sum(job.owner.uid == uid for job in jobs) >= MAX_JOBS_PER_USER:
        raise UnavailableError(
            f"you have {MAX_JOBS_PER_USER} jobs recording already. Stop some: `gisagent job list`."
        )


def job_of_epilog(job: RunningJob | None, epilog: Stop) -> RunningJob | None:
    """A slow epilog must not end the requeued attempt whose prolog has overtaken it."""
    began = job and job.prolog_launched
    return None if began and epilog.launched and epilog.launched < began else job


def job_to_stop(jobs: Iterable[RunningJob], asked: Owner, peer: Peer) -> RunningJob | None:
    """The caller's own job of that name. Root and the daemon's user may stop anyone's."""
    named = [job for job in jobs if job.owner.kind == "named" and job.owner.id == asked.id]
    own = [job for job in named if job.owner.uid == peer.uid]
    if named and not own and not peer.privileged:
        raise UnavailableError(f"job {quoted(asked.id)} is another user's. Only they may stop it.")
    exact = [job for job in own if job.owner == asked]
    # From inside one Slurm job, a name never means that of another.
    candidates = exact or [job for job in own or named if None in (asked.within, job.owner.within)]
    if len(candidates) > 1:
        raise UsageError(
            f"several jobs are named {quoted(asked.id)}. Stop it where it was started."
        )
    return candidates[0] if candidates else None

"""The control socket's job operations: who may ask for them, and which job they mean."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from gisagent.jobs.identity import parse_job_id
from gisagent.jobs.requests import JobRequest, Start, Stop
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.node.control import Peer
from gisagent.owners.devices import slurm_allocation
from gisagent.owners.owner import Owner
from gisagent.tracking.lifetimes import UntilTheEpilog
from gisagent.tracking.running_job import RunningJob
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import quoted
from gisagent.util.typed_json import ShapeError, decode

MAX_JOBS_PER_USER = 100
MAX_EPILOGS = 1_000


def requested_gpus(start: Start, gpu_map: GpuMap, numbering: str | None) -> tuple[Gpu, ...]:
    if start.uuids is None:
        return slurm_allocation(gpu_map, start.visible or "", start.indices or (), numbering)
    gpus = {gpu.uuid: gpu for gpu in gpu_map.devices()}
    for uuid in start.uuids:
        if uuid not in gpus:
            raise UnavailableError(
                f"the daemon sees no GPU {quoted(uuid)}. Use `gisagent job run` instead."
            )
    return tuple(gpus[uuid] for uuid in dict.fromkeys(start.uuids))


class Epilogs:
    """A slow prolog goes on in the background, and its job's epilog may reach us first.

    The restart count does not distinguish it from a requeued job's: the epilog has the new count.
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


R = TypeVar("R", bound=JobRequest)


def parse_request(kind: type[R], arguments: dict[str, Any], peer: Peer) -> R:
    try:
        request = decode(kind, arguments)
    except ShapeError as error:
        raise UsageError(f"the request is not understood: {error}. Use `gisagent job`.") from None
    if request.hook and not peer.privileged:
        raise UnavailableError("only root or the daemon's own user may act as a Slurm hook.")
    return replace(request, id=parse_job_id(request.id))


def require_room(owners: Iterable[Owner], uid: int) -> None:
    if sum(owner.uid == uid for owner in owners) >= MAX_JOBS_PER_USER:
        raise UnavailableError(
            f"you have {MAX_JOBS_PER_USER} jobs recording already. Stop some: `gisagent job list`."
        )


def job_of_epilog(job: RunningJob | None, epilog: Stop) -> RunningJob | None:
    """A slow epilog must not end the requeued attempt whose prolog has overtaken it."""
    began = job.lifetime.launched if job and isinstance(job.lifetime, UntilTheEpilog) else None
    return None if began and epilog.launched and epilog.launched < began else job


def owner_to_stop(owners: Iterable[Owner], asked: Owner, peer: Peer) -> Owner | None:
    """The caller's own job of that name. Root and the daemon's user may stop anyone's."""
    named = [owner for owner in owners if owner.kind == "named" and owner.id == asked.id]
    own = [owner for owner in named if owner.uid == peer.uid]
    if named and not own and not peer.privileged:
        raise UnavailableError(f"job {quoted(asked.id)} is another user's. Only they may stop it.")
    if asked in own:
        return asked
    # From inside one Slurm job, a name never means that of another.
    candidates = [owner for owner in own or named if None in (asked.within, owner.within)]
    if len(candidates) > 1:
        raise UsageError(
            f"several jobs are named {quoted(asked.id)}. Stop it where it was started."
        )
    return candidates[0] if candidates else None

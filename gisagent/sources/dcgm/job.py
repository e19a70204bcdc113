"""The lifecycle of a DCGM job: its group, watches and statistics."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gisagent.sources.dcgm import errors
from gisagent.sources.dcgm.connection import GPU_ENTITY, WATCH_SECONDS, Connection
from gisagent.sources.dcgm.errors import DcgmError
from gisagent.util.errors import UnavailableError

# The fields that DCGM's job statistics need. Never watch 205 or call WatchJobFields: both turn on
# the card's accounting mode, and DCGM never turns it off.
JOB_FIELDS = (100, 101, 155, 156, 202, 203, 204, 210, 211, 220, 221, 230, 311, *range(240, 246))
HEALTH_SYSTEMS = {
    0x1: "pcie",
    0x2: "nvlink",
    0x10: "memory",
    0x40: "inforom",
    0x80: "thermal",
    0x100: "power",
    0x200: "driver",
}
_MAX_NAME_BYTES = 255


@dataclass(frozen=True)
class Incident:
    system: int
    # 10 is a warning, 20 a failure.
    health: int
    code: int
    message: str
    before_job: bool = False


@dataclass(frozen=True)
class CardStatistics:
    """DCGM's statistics for one card, with DCGM's field names and blank values."""

    usage: Mapping[str, Any]
    # None where the health check did not run.
    incidents: tuple[Incident, ...] | None


_ByCard = dict[int, tuple[Incident, ...]]


class Job:
    def __init__(
        self, connection: Connection, job_id: str, name: str, uuids: Sequence[str], keep: float
    ) -> None:
        self.connection, self.uuids, self._id = connection, uuids, job_id
        connection.discover()
        if unknown := [uuid for uuid in uuids if uuid not in connection.gpu_ids]:
            raise UnavailableError(f"DCGM does not know {unknown[0]}. Restart its host engine")
        self._uuid_by_id = {connection.gpu_ids[uuid]: uuid for uuid in uuids}
        name = name.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
        with contextlib.ExitStack() as undo:
            self._group = connection.create_group(name, self._uuid_by_id, undo)
            self.unwatch = connection.watch(self._group, JOB_FIELDS, keep, undo)
            # Pass the keep age: the default of ten minutes would drop the job's samples.
            watched = connection.try_call(
                "HealthSet_v2", self._group, sum(HEALTH_SYSTEMS), WATCH_SECONDS * 10**6, keep
            )
            # Without a health watch, DCGM's check always passes.
            self._earlier = None if watched is None else self._check_health({})
            connection.call("JobStartStats", self._group, job_id)
            self._undo = undo.pop_all()

    def stop(self) -> dict[str, CardStatistics]:
        """Stop the job and read its statistics. Call it before `remove`: DCGM needs the group."""
        self.connection.call("JobStopStats", self._id)
        reply = self.connection.call("JobGetStats", self._id)
        incidents = None if self._earlier is None else self._check_health(self._earlier)
        return {
            self._uuid_by_id[usage.gpuId]: CardStatistics(
                _plain(usage), None if incidents is None else incidents[usage.gpuId]
            )
            for usage in reply.gpus[: reply.numGpus]
            # Anyone may add a card to our group.
            if usage.gpuId in self._uuid_by_id
        }

    def remove(self) -> None:
        with self._undo:
            remove_job(self.connection, self._id)

    def _check_health(self, earlier: _ByCard) -> _ByCard | None:
        reply = self.connection.try_call("HealthCheck", self._group)
        if reply is None:
            return None
        found: _ByCard = dict.fromkeys(self._uuid_by_id, ())
        for item in reply.incidents[: reply.incidentCount]:
            gpu_id, code = item.entityInfo.entityId, item.error.code
            if item.entityInfo.entityGroupId == GPU_ENTITY and gpu_id in found:
                # The message tells one link from another, and holds a count that has grown.
                before = [(known.code, known.message) for known in earlier.get(gpu_id, ())]
                old = (code, item.error.msg) in before
                found[gpu_id] += (Incident(item.system, item.health, code, item.error.msg, old),)
        return found


def remove_job(connection: Connection, job_id: str) -> bool:
    """Remove a job from the engine. True if it existed."""
    try:
        connection.call("JobRemove", job_id)
    except DcgmError as error:
        if error.code != errors.NO_SUCH_JOB:
            raise
        return False
    return True


def _plain(value: Any) -> Any:
    """A ctypes structure as dictionaries and lists."""
    if isinstance(value, int | float | str):
        return value
    if hasattr(value, "_fields_"):
        return {name: _plain(getattr(value, name)) for name, *_ in value._fields_}
    return [_plain(item) for item in value]

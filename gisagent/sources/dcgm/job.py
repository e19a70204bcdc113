"""The lifecycle of a DCGM job: its group, watches and statistics."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gisagent.model.health import Incident
from gisagent.sources.dcgm import errors
from gisagent.sources.dcgm.connection import WATCH_SECONDS, Connection
from gisagent.sources.dcgm.errors import DcgmError
from gisagent.sources.dcgm.health import check_health, watch_health
from gisagent.util.errors import UnavailableError

# The fields that DCGM's job statistics need. Never watch 205 or call WatchJobFields: both turn on
# the card's accounting mode, and DCGM never turns it off.
JOB_FIELDS = (100, 101, 155, 156, 202, 203, 204, 210, 211, 220, 221, 230, 311, *range(240, 246))
_MAX_NAME_BYTES = 255


@dataclass(frozen=True)
class CardStatistics:
    """DCGM's statistics for one card, with DCGM's field names and blank values."""

    usage: Mapping[str, Any]
    # None where the health check did not run.
    incidents: tuple[Incident, ...] | None
    # Those that the check gave before the job.
    earlier: tuple[Incident, ...] = ()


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
            self._earlier = None
            with contextlib.suppress(DcgmError):
                # Pass the keep age: the default of ten minutes would drop the job's samples.
                watch_health(connection, self._group, WATCH_SECONDS, keep)
                self._earlier = self._incidents()
            connection.call("JobStartStats", self._group, job_id)
            self._undo = undo.pop_all()

    def stop(self) -> dict[str, CardStatistics]:
        """Stop the job and read its statistics. Call it before `remove`: DCGM needs the group."""
        self.connection.call("JobStopStats", self._id)
        reply = self.connection.call("JobGetStats", self._id)
        earlier = self._earlier or {}
        incidents = (self._incidents() if earlier else None) or {}
        return {
            uuid: CardStatistics(_plain(usage), incidents.get(uuid), earlier.get(uuid, ()))
            for usage in reply.gpus[: reply.numGpus]
            # Anyone may add a card to our group.
            if (uuid := self._uuid_by_id.get(usage.gpuId))
        }

    def remove(self) -> None:
        with self._undo:
            remove_job(self.connection, self._id)

    def _incidents(self) -> Mapping[str, tuple[Incident, ...]] | None:
        try:
            return check_health(self.connection, self._group, self._uuid_by_id).cards
        except DcgmError:
            return None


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

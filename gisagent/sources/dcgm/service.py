"""All of gisagent's DCGM operations. They run in a child process: see `gisagent.node.dcgm`."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gisagent.model.health import DcgmCheck
from gisagent.model.sighting import SourceStatus, Survey
from gisagent.sources.dcgm import errors
from gisagent.sources.dcgm.catalogue import PROFILING_IDS
from gisagent.sources.dcgm.connection import EMBEDDED, Connection
from gisagent.sources.dcgm.errors import DcgmError
from gisagent.sources.dcgm.groups import Group, find_groups
from gisagent.sources.dcgm.health import NodeWatch
from gisagent.sources.dcgm.install import Installation
from gisagent.sources.dcgm.job import CardStatistics, Job, remove_job
from gisagent.sources.dcgm.profiling import ProfilingWatches
from gisagent.util.errors import UnavailableError

if TYPE_CHECKING:
    from gisagent.model.dcgm_fields import NamedValues
    from gisagent.sources.dcgm.diag import CardDiag, DiagRequest
    from gisagent.sources.dcgm.named_fields import NamedWatch


class DcgmService:
    def __init__(self, installation: Installation, profiling_fields: Sequence[int]) -> None:
        # An embedded engine must count the node's cards, not those that CUDA would give,
        # and must write no log into the user's working folder.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.setdefault("__DCGM_DBG_LVL", "NONE")
        self._installation = installation
        self._profiling_fields = profiling_fields
        self._connection: Connection | None = None
        self._profiling: ProfilingWatches | None = None
        self._named: NamedWatch | None = None
        self._jobs: dict[str, Job] = {}
        self._health: NodeWatch | None = None
        # By the diagnostic's ID. A stop may overtake its start.
        self._stops: dict[str, threading.Event] = {}
        self._diagnosing = threading.Lock()

    def survey(self, address: str) -> Survey:
        """Connect if necessary, and re-read the engine's cards and IDs."""
        if self._connection is not None and self._connection.address == address:
            with contextlib.suppress(DcgmError):
                return self._survey(self._connection)
        self._disconnect()
        self._connection = Connection(self._installation.load(), address)
        self._profiling = ProfilingWatches(self._connection, self._profiling_fields)
        return self._survey(self._connection)

    def read(self, uuid: str, field_ids: Sequence[int]) -> dict[int, float]:
        connection = self._connected()
        gpu_id = connection.gpu_ids.get(uuid)
        if gpu_id is None:
            return {}
        plain = [number for number in field_ids if number not in PROFILING_IDS]
        values = connection.read(gpu_id, plain, live=True)
        if profiling := self._profiling:
            values |= profiling.read(uuid, field_ids)
        return values

    def read_instances(self, uuid: str, field_ids: Sequence[int]) -> dict[int, dict[int, float]]:
        """The profiling fields of a card's MIG GPU instances, by NVML's IDs of those."""
        profiling = self._profiling
        return profiling.read_instances(uuid, field_ids) if profiling else {}

    def read_named(self, names: Sequence[str], seconds: float) -> "NamedValues":
        """Starts a watch of these fields at first, and again when the engine has changed."""
        from gisagent.sources.dcgm.named_fields import NamedWatch

        if watch := self._named:
            with contextlib.suppress(DcgmError):
                return watch.read()
            self._named = None
            self._drop(watch)
        with self._own_connection() as connection:
            watch = NamedWatch(connection, names, seconds, bool(self._profiling_fields))
            values = watch.read()
        self._named = watch
        return values

    def check_health(self, longest_keep: float) -> DcgmCheck:
        """Starts a watch of all cards at first, and again when they or the engine have changed."""
        cards = {gpu_id: uuid for uuid, gpu_id in self._connected().gpu_ids.items()}
        if watch := self._health:
            if watch.uuids == cards:
                with contextlib.suppress(DcgmError):
                    return watch.check()
            self._health = None
            self._drop(watch)
        with self._own_connection() as connection:
            self._health = NodeWatch(connection, longest_keep)
        return self._health.check()

    def find_groups(self, wanted: str) -> list[Group]:
        return find_groups(self._connected(), wanted)

    def start_job(self, job_id: str, name: str, uuids: Sequence[str], keep: float) -> None:
        with self._own_connection() as connection:
            self._jobs[job_id] = Job(connection, job_id, name, uuids, keep)

    def finish_job(self, job_id: str) -> dict[str, CardStatistics]:
        if job_id not in self._jobs:
            raise DcgmError(errors.DISCONNECTED)
        try:
            return self._jobs[job_id].stop()
        finally:
            self._end(job_id)

    def remove_job(self, job_id: str) -> bool:
        """Remove a gisagent job, whichever process started it. True if it existed."""
        self._end(job_id)
        return remove_job(self._connected(), job_id)

    def run_diag(self, diag_id: str, request: "DiagRequest") -> "dict[str, CardDiag] | None":
        from gisagent.sources.dcgm.diag import run_diag

        stop = self._stops.setdefault(diag_id, threading.Event())
        with self._diagnosing, self._own_connection() as connection:
            results = run_diag(self._installation, connection, request, stop)
        if connection.address != EMBEDDED:
            connection.close()
        return results

    def stop_diag(self, diag_id: str) -> None:
        self._stops.setdefault(diag_id, threading.Event()).set()

    def close(self) -> None:
        """End our jobs and diagnostic, which would outlive us. Leave an embedded engine (1 s)."""
        for stop in list(self._stops.values()):
            stop.set()
        for job_id in list(self._jobs):
            self._end(job_id)
        with self._diagnosing:
            pass  # The diagnostic has ended.

    @contextlib.contextmanager
    def _own_connection(self) -> Iterator[Connection]:
        """DCGM tracks watches by connection, and ends them with it. It is closed on an error.

        An embedded engine has only one connection.
        """
        connection = self._connected()
        with contextlib.ExitStack() as undo:
            if connection.address != EMBEDDED:
                connection = Connection(self._installation.load(), connection.address)
                undo.callback(connection.close)
            yield connection
            undo.pop_all()

    def _survey(self, connection: Connection) -> Survey:
        sightings = connection.discover()
        if not sightings:
            raise DcgmError(errors.NO_NVML)
        assert self._profiling is not None
        self._profiling.follow()
        refused = self._profiling.refusal
        mode = EMBEDDED if connection.address == EMBEDDED else "host_engine"
        reason = refused and f"no profiling fields: {refused}"
        return Survey(SourceStatus("up", reason, connection.version, mode), sightings)

    def _drop(self, watch: "NodeWatch | NamedWatch") -> None:
        if watch.connection.address == EMBEDDED:
            watch.remove()
        else:
            watch.connection.close()

    def _end(self, job_id: str) -> None:
        job = self._jobs.pop(job_id, None)
        if job is None:
            return
        embedded = job.connection.address == EMBEDDED
        if embedded and all(set(job.uuids).isdisjoint(o.uuids) for o in list(self._jobs.values())):
            job.unwatch()
        with contextlib.suppress(UnavailableError):
            job.remove()
        if not embedded:
            job.connection.close()

    def _connected(self) -> Connection:
        if (connection := self._connection) is None:
            raise DcgmError(errors.DISCONNECTED)
        return connection

    def _disconnect(self) -> None:
        connection, self._connection, self._profiling = self._connection, None, None
        if connection is not None:
            connection.close()

"""Simulates the module ``dcgm_agent`` with the same names, so that the real adapter can use it."""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gisagent.simulator.dcgm.diag import diag_reply
from gisagent.simulator.dcgm.engine import BUILT_IN_GROUPS, EmbeddedEngine, HostEngine, Tables
from gisagent.simulator.dcgm.entities import Entities
from gisagent.simulator.dcgm.fields import GPU, SWITCH, fields_module
from gisagent.simulator.dcgm.statistics import Watch, usage
from gisagent.simulator.dcgm.structs import DCGMError, Struct, structs_module
from gisagent.simulator.dcgm.values import card_values, reply
from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Card
from gisagent.sources.dcgm import errors
from gisagent.sources.dcgm.install import DEFAULT_PORT, host_and_port
from gisagent.util.errors import UnavailableError

_CALL_TIMEOUT_SECONDS = 60
_MAX_FIELD_GROUPS, _MAX_FIELDS, _MAX_ENTITIES = 64, 128, 64
_PROFILING, _MAX_PROFILING_FIELDS = range(1001, 1100), 64
_POWER_CAP_BIT = 0x4
_NVML_INDEX = 52
_OF_THE_NODE, _READ_IN_ONE_CALL = range(1, 7), (300, 301, *range(310, 314))
_GENERIC_ERROR = -3
_HEARTBEAT_FLAG, _NO_GROUP = 0x20, 0x7FFFFFFA


@dataclass(frozen=True)
class SimulatedBindings:
    """A `gisagent.sources.dcgm.install.Installation`."""

    simulation: Simulation

    def load(self) -> tuple[Any, Any]:
        if self.simulation.faults("dcgm_no_library"):
            raise UnavailableError(
                "DCGM's simulated bindings found no libdcgm of their own major version"
            )
        agent = Agent(self.simulation)
        return agent, structs_module(agent, EmbeddedEngine(self.simulation).version)

    def refusal(self, address: str) -> str | None:
        host, port = host_and_port(address)
        local = host.lower() in ("127.0.0.1", "localhost") and port == DEFAULT_PORT
        return None if local and HostEngine(self.simulation).running else "Connection refused"


@dataclass
class _Handle:
    engine: EmbeddedEngine
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    watches: dict[int, Watch] = field(default_factory=dict)
    # The watched fields of what is no card, by its kind and ID.
    other_watches: dict[tuple[int, int], set[int]] = field(default_factory=dict)

    def wait_for_engine(self) -> None:
        if not isinstance(self.engine, HostEngine):
            return
        deadline = time.monotonic() + _CALL_TIMEOUT_SECONDS
        while self.engine.simulation.faults("dcgm_frozen"):
            _require(time.monotonic() < deadline, errors.TIMEOUT)
            time.sleep(0.05)
        _require(self.engine.running, errors.DISCONNECTED)

    @contextlib.contextmanager
    def tables(self) -> Iterator[Tables]:
        self.wait_for_engine()
        with self.engine.tables() as tables:
            _require(self.id in tables.connections, errors.DISCONNECTED)
            yield tables

    def entities(self) -> Entities:
        with self.tables():
            return Entities(self.engine)

    def group(self, group: ctypes.c_void_p) -> dict[str, Any]:
        with self.tables() as tables:
            if (number := group.value or 0) < len(BUILT_IN_GROUPS):
                gpus = [] if number else sorted(self.engine.cards())
                return {"name": BUILT_IN_GROUPS[number], "gpus": gpus}
            return _row(tables.groups, number, errors.NO_SUCH_GROUP)


class Agent:
    """The DCGM calls that gisagent uses. Any other, such as ``dcgmWatchJobFields``, raises."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self.dcgm_fields = fields_module()
        if _release(EmbeddedEngine(simulation).version) >= (4, 4, 2):
            self.dcgmDiagSendHeartbeat = _Handle.wait_for_engine

    def dcgmInit(self) -> None:
        """There is no library to set up."""

    def dcgmVersionInfo(self) -> Struct:
        return Struct(rawBuildInfoString=f"version:{EmbeddedEngine(self._simulation).version};")

    def dcgmHostengineVersionInfo(self, handle: _Handle, pointer: Any) -> int:
        with handle.tables():
            pointer.contents.rawBuildInfoString = f"version:{handle.engine.version};".encode()
        return 0

    def dcgmStartEmbedded(self, mode: int) -> _Handle:
        return _connect(EmbeddedEngine(self._simulation))

    def dcgmConnect_v2(self, address: str, parameters: Struct) -> _Handle:
        _require(not SimulatedBindings(self._simulation).refusal(address), errors.DISCONNECTED)
        return _connect(HostEngine(self._simulation))

    def dcgmDisconnect(self, handle: _Handle) -> None:
        for watch in handle.watches.values():
            watch.ended.set()
        with handle.engine.tables() as tables:
            if handle.id in tables.connections:
                tables.disconnect(handle.id)

    dcgmStopEmbedded = dcgmDisconnect

    def dcgmGetAllSupportedDevices(self, handle: _Handle) -> list[int]:
        with handle.tables():
            if self._simulation.faults("dcgm_no_gpus") or self._simulation.faults("no_driver"):
                _require(not handle.engine.version.startswith("3."), errors.NO_NVML)
                return []
            return sorted(handle.engine.cards())

    def dcgmEntitiesGetLatestValues(
        self, handle: _Handle, entities: Sequence[Struct], numbers: Sequence[int], live: int
    ) -> list[Struct]:
        _require(
            len(numbers) <= _MAX_FIELDS and len(entities) <= _MAX_ENTITIES, errors.BAD_PARAMETER
        )
        with handle.tables():
            cards = handle.engine.cards()
        if live and numbers[-1] in _OF_THE_NODE and _release(handle.engine.version) < (4, 5, 3):
            # DCGM then forgets the fields that NVML reads in one call, and its library counts.
            _require(set(numbers).isdisjoint(_READ_IN_ONE_CALL), _GENERIC_ERROR)
        replies = []
        for entity in entities:
            kind, number = entity.entityGroupId, entity.entityId
            if kind != GPU:
                values = Entities(handle.engine).values(kind, number)
                watched = handle.other_watches.get((kind, number), set())
            else:
                values = card_values(self._simulation, cards[number]) if number in cards else None
                watched = handle.watches[number].fields if number in handle.watches else set()
                if values is not None:
                    values[_NVML_INDEX] = list(cards).index(number)
            for asked in reversed(numbers):
                if values is None:
                    answer = reply(asked, None, errors.BAD_PARAMETER)
                elif asked in watched or (live and kind == GPU and asked not in _PROFILING):
                    answer = reply(asked, values.get(asked))
                else:
                    answer = reply(asked, None, errors.NOT_WATCHED)
                replies.append(Struct(**vars(answer), entityGroupId=kind, entityId=number))
        return replies

    def dcgmGetGpuInstanceHierarchy(self, handle: _Handle) -> Struct:
        return handle.entities().hierarchy()

    def dcgmGetCpuHierarchy(self, handle: _Handle) -> Struct:
        return handle.entities().cpu_hierarchy()

    def dcgmGetNvLinkLinkStatus(self, handle: _Handle) -> Struct:
        return handle.entities().link_status()

    def dcgmGetEntityGroupEntities(self, handle: _Handle, kind: int, flags: int) -> list[int]:
        found = list(handle.entities().by_kind.get(kind, ()))
        _require(found, errors.NO_MODULE)
        return found

    def dcgmProfGetSupportedMetricGroups(self, handle: _Handle, gpu_id: int) -> Struct:
        _require(not self._simulation.faults("dcgm_no_profiling"), errors.NO_MODULE)
        numbers = list(_profiling_fields(handle.engine.cards()[gpu_id]))
        group = Struct(numFieldIds=len(numbers), fieldIds=numbers)
        return Struct(numMetricGroups=1, metricGroups=[group])

    def dcgmGroupCreate(self, handle: _Handle, kind: int, name: str) -> ctypes.c_void_p:
        limit = 66 if handle.engine.version.startswith("3.") else 64
        with handle.tables() as tables:
            has_room = len(BUILT_IN_GROUPS) + len(tables.groups) < limit
            _require(has_room and not self._simulation.faults("dcgm_full"), errors.TABLE_FULL)
            return ctypes.c_void_p(tables.add_group(name[:255], (), handle.id))

    def dcgmGroupAddDevice(self, handle: _Handle, group: ctypes.c_void_p, gpu_id: int) -> None:
        with handle.tables() as tables:
            gpus = _row(tables.groups, group.value, errors.NO_SUCH_GROUP)["gpus"]
            _require(gpu_id in handle.engine.cards() and gpu_id not in gpus, errors.BAD_PARAMETER)
            gpus.append(gpu_id)

    def dcgmGroupAddEntity(
        self, handle: _Handle, group: ctypes.c_void_p, kind: int, number: int
    ) -> None:
        _require(Entities(handle.engine).values(kind, number) is not None, errors.BAD_PARAMETER)
        sick = {fault.details.get("switch") for fault in self._simulation.faults("dcgm_bad_switch")}
        _require(kind != SWITCH or number not in sick, errors.BAD_PARAMETER)
        with handle.tables() as tables:
            row = _row(tables.groups, group.value, errors.NO_SUCH_GROUP)
            row.setdefault("others", []).append([kind, number])
            _require(len(row["gpus"]) + len(row["others"]) <= _MAX_ENTITIES, errors.TABLE_FULL)

    def dcgmGroupDestroy(self, handle: _Handle, group: ctypes.c_void_p) -> None:
        with handle.tables() as tables:
            _require(tables.groups.pop(str(group.value), None), errors.NO_SUCH_GROUP)

    def dcgmGroupGetAllIds(self, handle: _Handle) -> list[int | None]:
        with handle.tables() as tables:
            ids = [None, 1, *map(int, tables.groups)]
        if len(ids) > 64:
            # DCGM 3 overruns its buffer.
            os.abort()
        return ids

    def dcgmGroupGetInfo(self, handle: _Handle, group: ctypes.c_void_p) -> Struct:
        row = handle.group(group)
        members = [Struct(entityGroupId=1, entityId=gpu_id) for gpu_id in row["gpus"]]
        return Struct(groupName=row["name"], count=len(members), entityList=members)

    def dcgmFieldGroupCreate(self, handle: _Handle, numbers: Sequence[int], name: str) -> str:
        with handle.tables() as tables:
            _require(len(numbers) <= _MAX_FIELDS, errors.BAD_PARAMETER)
            _require(name not in tables.field_groups, errors.DUPLICATE)
            _require(len(tables.field_groups) < _MAX_FIELD_GROUPS, errors.TABLE_FULL)
            tables.field_groups[name] = {"fields": list(numbers), "owner": handle.id}
        return name

    def dcgmFieldGroupDestroy(self, handle: _Handle, fields: str) -> None:
        with handle.tables() as tables:
            _require(tables.field_groups.pop(fields, None), errors.NO_SUCH_JOB)

    def dcgmWatchFields(
        self, handle: _Handle, group: Any, fields: str, microseconds: int, keep: float, samples: int
    ) -> None:
        with handle.tables() as tables:
            numbers = tables.field_groups[fields]["fields"]
            tables.field_groups[fields]["keep"] = keep
        profiles = not self._simulation.faults("dcgm_no_profiling")
        profiling, members = set(numbers).intersection(_PROFILING), handle.group(group)
        _require(len(profiling) <= _MAX_PROFILING_FIELDS, _GENERIC_ERROR)
        _require(profiles or not profiling, errors.NO_MODULE)
        refused = (fault.details.get("field") for fault in self._simulation.faults("dcgm_no_watch"))
        _require(set(numbers).isdisjoint(refused), errors.NOT_SUPPORTED)
        for gpu_id in members["gpus"]:
            offered = _profiling_fields(handle.engine.cards()[gpu_id])
            _require(profiling.issubset(offered), errors.NOT_SUPPORTED)
        for kind, number in members.get("others", ()):
            handle.other_watches.setdefault((kind, number), set()).update(numbers)
        for gpu_id in members["gpus"]:
            if gpu_id not in handle.watches:
                card = handle.engine.cards()[gpu_id]
                handle.watches[gpu_id] = Watch(self._simulation, card, microseconds / 1e6)
            handle.watches[gpu_id].fields.update(numbers)
            handle.watches[gpu_id].keep = keep

    def dcgmUnwatchFields(self, handle: _Handle, group: Any, fields: str) -> None:
        with handle.tables() as tables:
            numbers = tables.field_groups[fields]["fields"]
        for gpu_id in handle.watches.keys() & handle.group(group)["gpus"]:
            handle.watches[gpu_id].fields.difference_update(numbers)

    def dcgmHealthSet_v2(
        self, handle: _Handle, group: Any, systems: int, microseconds: int, keep: float
    ) -> int:
        with handle.tables() as tables:
            row = _row(tables.groups, group.value, errors.NO_SUCH_GROUP)
            row.update(health=systems, health_keep=keep)
        return 0

    def dcgmHealthCheck(self, handle: _Handle, group: Any) -> Struct:
        row, incidents = handle.group(group), []
        for gpu_id in row["gpus"] if row.get("health") else ():
            card = handle.engine.cards()[gpu_id]
            found = [fault.details for fault in self._simulation.faults("dcgm_incident", card.uuid)]
            if int(card_values(self._simulation, card).get(112, 0)) & _POWER_CAP_BIT:
                found.append({"system": 0x100, "health": 10, "code": 12, "message": "Power cap."})
            incidents += [
                Struct(
                    system=item.get("system", 0x10),
                    health=item.get("health", 20),
                    error=Struct(code=item.get("code", 4), msg=item.get("message", "ECC error.")),
                    entityInfo=Struct(entityGroupId=1, entityId=gpu_id),
                )
                for item in found
            ]
        return Struct(incidentCount=len(incidents), incidents=incidents)

    def dcgmJobStartStats(self, handle: _Handle, group: Any, job_id: str) -> None:
        xids = self._xids(handle, group)
        with handle.tables() as tables:
            _require(job_id, errors.BAD_PARAMETER)
            _require(job_id[:63] not in tables.jobs, errors.DUPLICATE)
            tables.jobs[job_id[:63]] = {"group": group.value, "start": time.time(), "xids": xids}

    def dcgmJobStopStats(self, handle: _Handle, job_id: str) -> None:
        with handle.tables() as tables:
            _row(tables.jobs, job_id[:63], errors.NO_SUCH_JOB)["end"] = time.time()

    def dcgmJobGetStats(self, handle: _Handle, job_id: str) -> Struct:
        with handle.tables() as tables:
            job = _row(tables.jobs, job_id[:63], errors.NO_SUCH_JOB)
        start, end, gpus = job["start"], job.get("end") or time.time(), []
        for key, xids in self._xids(handle, ctypes.c_void_p(job["group"])).items():
            watch = handle.watches.get(int(key))
            samples = watch.between(start, end) if watch else []
            gpus.append(usage(int(key), samples, start, end, xids - job["xids"].get(key, xids)))
        return Struct(numGpus=len(gpus), gpus=gpus)

    def dcgmJobRemove(self, handle: _Handle, job_id: str) -> None:
        with handle.tables() as tables:
            _require(tables.jobs.pop(job_id[:63], None), errors.NO_SUCH_JOB)

    def dcgmActionValidate_v2(self, handle: _Handle, request: Struct) -> Struct:
        simulation, run_id = self._simulation, os.urandom(8).hex()
        for fault in simulation.faults("dcgm_diag_error"):
            raise DCGMError(fault.details.get("code") or errors.NO_MODULE)
        listed = request.gpuList if hasattr(request, "gpuList") else request.entityIds
        # As in DCGM, the IDs are looked up in the default engine, whichever one was asked.
        host = HostEngine(simulation)
        cards = (host if host.running else EmbeddedEngine(simulation)).cards()
        if listed and getattr(request, "groupId", _NO_GROUP) == _NO_GROUP:
            cards = {int(n): cards[int(n)] for n in listed.split(",")}
        _require(len({card.name for card in cards.values()}) == 1, errors.MIXED_MODELS)
        slow = simulation.faults("dcgm_diag_slow")
        ends = time.monotonic() + (slow[-1].details.get("seconds") or 3_600 if slow else 0)
        with handle.tables() as tables:
            _require(tables.diag is None, errors.DIAG_RUNNING)
            owner = handle.id if request.flags & _HEARTBEAT_FLAG else None
            uuids = [card.uuid for card in cards.values()]
            tables.diag = {"id": run_id, "owner": owner, "uuids": uuids, "ends": ends}
        while True:
            with handle.tables() as tables:
                ours = tables.diag is not None and tables.diag["id"] == run_id
                if time.monotonic() >= ends:
                    tables.diag = None if ours else tables.diag
                    return diag_reply(simulation, handle.engine.version, cards, request.validate)
            _require(ours, errors.NVVS_KILLED)
            time.sleep(0.05)

    def dcgmStopDiagnostic(self, handle: _Handle) -> int:
        """It ends anyone's diagnostic."""
        with handle.tables() as tables:
            tables.diag = None
        return 0

    def _xids(self, handle: _Handle, group: ctypes.c_void_p) -> dict[str, int]:
        cards = handle.engine.cards()
        return {
            str(gpu_id): len(self._simulation.faults("xid", cards[gpu_id].uuid))
            for gpu_id in handle.group(group)["gpus"]
        }


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _profiling_fields(card: Card) -> range:
    return _PROFILING if card.gpm else range(1001, 1013)


def _connect(engine: EmbeddedEngine) -> _Handle:
    handle = _Handle(engine)
    handle.wait_for_engine()
    with engine.tables() as tables:
        tables.connections[handle.id] = os.getpid()
    return handle


def _row(table: dict[str, Any], key: object, code: int) -> dict[str, Any]:
    _require(str(key) in table, code)
    row: dict[str, Any] = table[str(key)]
    return row


def _require(condition: object, code: int) -> None:
    if not condition:
        raise DCGMError(code)

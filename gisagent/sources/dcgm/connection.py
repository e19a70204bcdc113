"""A connection to a DCGM engine. Any call can block for a minute: use it in a child process."""

import contextlib
import ctypes
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gisagent.model.bus_id import BusId
from gisagent.model.sighting import Sighting
from gisagent.sources.dcgm import blanks, errors
from gisagent.sources.dcgm.errors import DcgmError
from gisagent.util.errors import UnavailableError

EMBEDDED = "embedded"
GPU_ENTITY = 1
WATCH_SECONDS = 1
# Up to DCGM 4.1.0 the shortest keep age wins, and cuts other users' job statistics.
MIN_KEEP_SECONDS = 3_600
# Use numeric field IDs: DCGM 4.6 renamed most of the constants.
_NAME, _UUID, _BUS_ID = 50, 54, 57
# These fields read 0, not blank, when unsupported: memory temperature, the NVLink error totals (on
# Hopper) and the vGPU licence. If the value really is 0, NVML reports it.
_ZERO_IS_BLANK = (140, 409, 419, 429, 439, 526)
_LIVE = 1
_EMPTY_GROUP = 1
_AUTO_MODE = 1
_CONNECT_MILLISECONDS = 3_000
_STALE_SECONDS = 30

# DCGM's number for a kind of entity, and its ID among those.
EntityId = tuple[int, int]


class Connection:
    """A DCGM handle. Its groups, watches and GPU IDs last until it closes. Its jobs outlive it."""

    def __init__(self, modules: tuple[Any, Any], address: str) -> None:
        self._agent, self._structs = modules
        self.address = address
        self.gpu_ids: dict[str, int] = {}
        # Fields newer than the engine, which logs an error each time that it is asked for one.
        self._unknown_fields: set[int] = set()
        with self._translated():
            self._agent.dcgmInit()
            library = _version(self._agent.dcgmVersionInfo())
            if _major(library) < 3:
                raise UnavailableError(f"DCGM {library} is too old. Install DCGM 3 or 4")
            self._handle = self._open()
        try:
            # This also tests the handle: connecting to a frozen engine returns an unusable one.
            self.version = self._engine_version()
            if _major(self.version) != _major(library):
                raise UnavailableError(
                    f"DCGM's library is version {library}, but its host engine is {self.version}. "
                    "Restart the engine after an upgrade, or name the bindings of its version in "
                    "GISAGENT_DCGM_BINDINGS"
                )
        except UnavailableError:
            self.close()
            raise

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall("[0-9]+", self.version)))

    @property
    def fields_module(self) -> Any:
        """The bindings' module ``dcgm_fields``."""
        return self._agent.dcgm_fields

    @property
    def shortest_keep_wins(self) -> bool:
        """Whether a watch with a short keep age cuts the samples of every other watcher."""
        return self.release < (4, 1, 1)

    def call(self, function: str, *arguments: object) -> Any:
        """``dcgm<function>(handle, *arguments)``."""
        with self._translated():
            return getattr(self._agent, f"dcgm{function}")(self._handle, *arguments)

    def call_if_supported(self, function: str, *arguments: object) -> Any:
        """`call`, or None if this engine or this node has nothing of the kind."""
        try:
            return self.call(function, *arguments)
        except DcgmError as error:
            if error.refuses_request:
                return None
            raise

    def call_library(self, function: str, *arguments: object) -> None:
        """`call`, for a function of the library that the bindings do not wrap."""
        with self._translated():
            pointer = self._structs._dcgmGetFunctionPointer(f"dcgm{function}")
            self._structs._dcgmCheckReturn(pointer(self._handle, *arguments))

    def offers(self, function: str) -> bool:
        return hasattr(self._agent, f"dcgm{function}")

    def struct(self, name: str) -> Any:
        """A new struct of the bindings, filled with zeros."""
        with self._translated():
            return getattr(self._structs, name)()

    def close(self) -> None:
        with contextlib.suppress(DcgmError):
            self.call("StopEmbedded" if self.address == EMBEDDED else "Disconnect")

    def discover(self) -> tuple[Sighting, ...]:
        """List the engine's cards, and refresh `gpu_ids`."""
        sightings = []
        # GetAllDevices would keep a detached card's old ID and bus ID.
        for gpu_id in self.call("GetAllSupportedDevices"):
            replies = self._latest([(GPU_ENTITY, gpu_id)], (_NAME, _UUID, _BUS_ID), _LIVE)
            found = {reply.fieldId: _text(reply) for reply in replies}
            # DCGM's fake GPUs have no bus ID, and all share one UUID.
            if bus_id := BusId.parse(found.get(_BUS_ID) or ""):
                sightings.append(
                    Sighting("dcgm", gpu_id, bus_id, found.get(_UUID), found.get(_NAME))
                )
        self.gpu_ids = {s.uuid: s.index for s in sightings if s.uuid and s.index is not None}
        return tuple(sightings)

    def read(
        self, entity_id: int, field_ids: Sequence[int], *, live: bool, group: int = GPU_ENTITY
    ) -> dict[int, float]:
        """Values from the driver (``live``) or from a watch, in DCGM's units, without blanks."""
        values = {}
        oldest = 0 if live else (time.time() - _STALE_SECONDS) * 1e6
        for reply in self._latest([(group, entity_id)], field_ids, _LIVE if live else 0):
            value = _number(reply) if live or reply.ts >= oldest else None
            if value is not None and (value or reply.fieldId not in _ZERO_IS_BLANK):
                values[reply.fieldId] = value
        return values

    def read_watched(
        self, entities: Sequence[EntityId], field_ids: Sequence[int]
    ) -> Iterator[tuple[EntityId, int, float | str]]:
        """Each entity's latest numbers and texts, however old: some change only with an event."""
        for reply in self._latest(entities, field_ids, 0):
            # The reply for a field of the whole node may name no entity.
            entity = entities[0] if len(entities) == 1 else (reply.entityGroupId, reply.entityId)
            value = _text(reply) or _number(reply)
            if value is not None and entity in entities:
                yield entity, reply.fieldId, value

    def profilable(self, gpu_id: int, field_ids: Sequence[int]) -> list[int]:
        """Those of the profiling fields that the card offers. Any other fails a whole watch."""
        reply = self.call_if_supported("ProfGetSupportedMetricGroups", gpu_id)
        if reply is None:
            return list(field_ids)  # The watch will say why.
        groups = reply.metricGroups[: reply.numMetricGroups]
        offered = {number for group in groups for number in group.fieldIds[: group.numFieldIds]}
        return [number for number in field_ids if number in offered]

    def create_group(self, name: str, gpu_ids: Iterable[int], undo: contextlib.ExitStack) -> Any:
        return self.create_group_of(name, ((GPU_ENTITY, gpu_id) for gpu_id in gpu_ids), undo)

    def create_group_of(
        self, name: str, entities: Iterable[EntityId], undo: contextlib.ExitStack
    ) -> Any:
        group = self._empty_group(name, undo)
        # Our group must not be the one that makes another user's `dcgmi group -l` overflow.
        self.require_listable_groups()
        for entity in entities:
            self.add_to_group(group, entity)
        return group

    def add_to_group(self, group: Any, entity: EntityId) -> None:
        kind, entity_id = entity
        if kind == GPU_ENTITY:
            self.call("GroupAddDevice", group, entity_id)
        else:
            self.call("GroupAddEntity", group, kind, entity_id)

    def require_listable_groups(self) -> None:
        """Raise TABLE_FULL if there are over 64 groups.

        DCGM 3 allows 66, but listing them overflows buffers in both the shared engine and the
        client. The only safe way to count them is to try to create two more.
        """
        if _major(self.version) == 3:
            with contextlib.ExitStack() as undo:
                for _ in range(2):
                    self._empty_group("gisagent-probe", undo)

    def watch(
        self, group: Any, field_ids: Sequence[int], keep: float, undo: contextlib.ExitStack
    ) -> Callable[[], object]:
        """Sample these fields each second. Returns a function that stops the watch."""
        return self.watch_every(WATCH_SECONDS, group, field_ids, max(keep, MIN_KEEP_SECONDS), undo)

    def watch_every(
        self,
        seconds: float,
        group: Any,
        field_ids: Sequence[int],
        keep: float,
        undo: contextlib.ExitStack,
    ) -> Callable[[], object]:
        """As `watch`, with a keep age that may be short where that harms nobody."""
        # The names of field groups must be unique across the engine.
        fields = self.call("FieldGroupCreate", list(field_ids), f"gisagent-{os.urandom(8).hex()}")
        undo.callback(self.try_call, "FieldGroupDestroy", fields)
        keep = max(keep, MIN_KEEP_SECONDS if self.shortest_keep_wins else 2 * seconds)
        self.call("WatchFields", group, fields, round(seconds * 10**6), keep, 0)
        return lambda: self.try_call("UnwatchFields", group, fields)

    def try_call(self, function: str, *arguments: object) -> Any:
        """`call`, or None if DCGM refuses."""
        try:
            return self.call(function, *arguments)
        except DcgmError:
            return None

    def _empty_group(self, name: str, undo: contextlib.ExitStack) -> Any:
        group = self.call("GroupCreate", _EMPTY_GROUP, name)
        undo.callback(self.try_call, "GroupDestroy", group)
        return group

    def _open(self) -> Any:
        if self.address == EMBEDDED:
            return self._agent.dcgmStartEmbedded(_AUTO_MODE)
        parameters = self._structs.c_dcgmConnectV2Params_v2()
        parameters.timeoutMs = _CONNECT_MILLISECONDS
        parameters.persistAfterDisconnect = 0
        parameters.addressIsUnixSocket = int(self.address.startswith("unix://"))
        return self._agent.dcgmConnect_v2(self.address.removeprefix("unix://"), parameters)

    def _engine_version(self) -> str:
        # This call works across major versions.
        reply = self._structs.c_dcgmVersionInfo_v2()
        reply.version = self._structs.dcgmVersionInfo_version2
        self.call_library("HostengineVersionInfo", ctypes.pointer(reply))
        return _version(reply)

    def _latest(
        self, entities: Sequence[EntityId], field_ids: Sequence[int], flags: int
    ) -> list[Any]:
        # The node's own fields have the lowest IDs. Up to DCGM 4.5.2, a live read fails as a whole
        # if it ends with one of them.
        asked = sorted(number for number in field_ids if number not in self._unknown_fields)
        if not asked:
            return []
        pairs = [self._structs.c_dcgmGroupEntityPair_t() for _ in entities]
        for pair, entity in zip(pairs, entities, strict=True):
            pair.entityGroupId, pair.entityId = entity
        replies = self.call("EntitiesGetLatestValues", pairs, asked, flags)
        self._unknown_fields.update(r.fieldId for r in replies if r.status == errors.UNKNOWN_FIELD)
        # Replies come in any order, and a failed one may hold a 0 that looks valid.
        return [reply for reply in replies if reply.status == 0 and reply.fieldId]

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except self._structs.DCGMError as error:
            raise DcgmError(error.value, str(error)) from None
        except AttributeError as error:
            raise DcgmError(errors.FUNCTION_MISSING, str(error)) from None


def _number(reply: Any) -> float | None:
    kind = chr(reply.fieldType)
    if kind not in "dit":
        return None
    return blanks.number(reply.value.dbl if kind == "d" else reply.value.i64)


def _text(reply: Any) -> str | None:
    try:
        return blanks.text(os.fsdecode(reply.value.str)) if chr(reply.fieldType) == "s" else None
    except UnicodeDecodeError:
        return None


def _version(reply: Any) -> str:
    found = re.search(r"version:([0-9][\w.]*)", os.fsdecode(reply.rawBuildInfoString))
    if found is None:
        raise UnavailableError("DCGM does not say its version. Reinstall DCGM 3 or 4")
    return found[1]


def _major(version: str) -> int:
    return int(re.split(r"\D", version)[0])

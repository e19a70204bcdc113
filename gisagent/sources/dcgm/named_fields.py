"""Watches and reads any of DCGM's fields by name, on every entity that has them."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from gisagent.model.dcgm_fields import NODE, Entity, EntityKind, NamedValues
from gisagent.sources.dcgm import entities
from gisagent.sources.dcgm.catalogue import PROFILING_IDS, DcgmField, closest_name, look_up
from gisagent.sources.dcgm.connection import GPU_ENTITY, Connection, EntityId
from gisagent.sources.dcgm.entities import Entities
from gisagent.sources.dcgm.errors import DcgmError

# DCGM's limits on one call and one group. Each value of a reply takes 4 KB.
_MAX_FIELDS, _MAX_PROFILING_FIELDS, _MAX_ENTITIES, _MAX_VALUES = 128, 64, 64, 384
# Only the latest value is read, and the engine holds the others in memory.
_KEEP_SECONDS = 600
_GROUP_NAME = "gisagent-fields"
_SWITCH_IDS = range(700, 900)
_COMPUTE_CAPABILITY, _HOPPER = 63, 9 << 16
_KINDS: dict[int, tuple[EntityKind, ...]] = {
    0: ("node",),
    GPU_ENTITY: ("card",),
    entities.VGPU: ("card",),
    entities.GPU_INSTANCE: ("card", "instance"),
    entities.COMPUTE_INSTANCE: ("card", "instance"),
    entities.SWITCH: ("switch",),
    entities.LINK: ("card_link",),
    entities.CPU: ("cpu",),
    entities.CPU_CORE: ("cpu", "cpu_core"),
    entities.CONNECTX: ("connectx",),
}
T = TypeVar("T")


class NamedWatch:
    """It lasts as long as its connection, and follows the entities that come and go.

    ``profiling``: whether DCGM's profiling module may be used, which cards before Hopper need.
    """

    def __init__(
        self, connection: Connection, names: Sequence[str], seconds: float, profiling: bool
    ) -> None:
        self.connection, self._seconds, self._profiling = connection, seconds, profiling
        self._names: defaultdict[int, list[str]] = defaultdict(list)
        self._ids: defaultdict[EntityKind, set[int]] = defaultdict(set)
        self._texts: set[str] = set()
        self._skipped: dict[str, str] = {}
        self._entities: Entities = {}
        # Each watch that the engine took: its entities and its fields.
        self._watches: list[tuple[Entities, list[int]]] = []
        # What the engine took into no group, and may take later.
        self._refused: set[EntityId] = set()
        self._profiling_groups = contextlib.ExitStack()
        for name in names:
            self._add(name)

    def read(self) -> NamedValues:
        if (present := self._find_entities()) != self._entities or self._any_recovered():
            self._watch_all(present)
            self._entities = present
        values: defaultdict[Entity, dict[str, float | str]] = defaultdict(dict)
        for members, ids in self._watches:
            by_id = {key: entity for entity, key in members.items()}
            for some in _chunks(list(by_id), min(_MAX_ENTITIES, _MAX_VALUES // len(ids))):
                for key, number, value in self.connection.read_watched(some, ids):
                    values[by_id[key]].update(dict.fromkeys(self._names[number], value))
        own = frozenset(name for n in self._ids.get("instance", ()) for name in self._names[n])
        return NamedValues(dict(values), frozenset(self._texts), own, dict(self._skipped))

    def remove(self) -> None:
        self._profiling_groups.close()

    def _add(self, name: str) -> None:
        module, version = self.connection.fields_module, self.connection.version
        field = look_up(module, name)
        if field is None:
            near = closest_name(module, name)
            hint = f"Did you mean '{near}'?" if near else "Check the name, or upgrade DCGM."
            self._skipped[name] = f"is not a field of DCGM {version}. {hint}"
        elif field.type == "b":
            # This also keeps out field 205, whose watch turns accounting mode on for good.
            self._skipped[name] = "is neither a number nor text."
        elif field.level == entities.LINK and not entities.can_name_links(self.connection):
            self._skipped[name] = f"is for single links, which DCGM {version} mixes up. Use 4.3."
        else:
            self._names[field.id].append(name)
            if field.type == "s":
                self._texts.add(name)
            for kind in _kinds(field):
                self._ids[kind].add(field.id)

    def _find_entities(self) -> Entities:
        """Only the kinds that are asked for: listing one may load a module into the engine."""
        connection, wanted = self.connection, self._ids.keys()
        connection.discover()
        found = entities.cards(connection)
        if found:
            found[NODE] = next(iter(found.values()))  # Any card answers for the node.
        if "instance" in wanted:
            found |= entities.instances(connection)
        for kind in ("switch", "cpu", "connectx"):
            if kind in wanted:
                found |= entities.devices(connection, kind)
        if "cpu_core" in wanted:
            found |= entities.cpu_cores(connection)
        if wanted & {"card_link", "switch_link"}:
            # A link that goes down is still read: its last errors may say why.
            if all(self._entities.get(entity) == key for entity, key in _of(found, "card").items()):
                found |= _of(self._entities, "card_link") | _of(self._entities, "switch_link")
            found |= entities.links_up(connection)
        return found

    def _watch_all(self, present: Entities) -> None:
        self.remove()
        self._entities, self._watches, self._refused = {}, [], set()
        for kind, ids in self._ids.items():
            members = _of(present, kind)
            if not members and kind != "instance":
                self._skip(ids, f"has no values: DCGM finds no {kind.replace('_', ' ')} here.")
            for some in _chunks(list(members.items()), _MAX_ENTITIES):
                for numbers in _chunks(sorted(ids - PROFILING_IDS), _MAX_FIELDS):
                    # A watch outlives its groups, and the engine's tables are small and shared.
                    with contextlib.ExitStack() as undo:
                        self._watch(dict(some), numbers, undo)
        for card, (_, gpu_id) in _of(present, "card").items():
            parts = {entity: key for entity, key in present.items() if entity.device == card.device}
            self._watch_profiling(gpu_id, parts)

    def _watch_profiling(self, gpu_id: int, parts: Entities) -> None:
        """One card at a time: a card that cannot be profiled fails the watch of its whole group."""
        asked = {n for entity in parts for n in self._ids.get(entity.kind, ())} & PROFILING_IDS
        if not asked:
            return
        capability = self.connection.read(gpu_id, [_COMPUTE_CAPABILITY], live=True)
        if not self._profiling and capability.get(_COMPUTE_CAPABILITY, 0) < _HOPPER:
            self._skip(asked, "needs --dcgm-profiling on cards before Hopper.")
            return
        offered = set(self.connection.profilable(gpu_id, sorted(asked)))
        self._skip(asked - offered, "is not offered by every card here.")
        # The card and its instances share one watch, as DCGM's profiling module expects.
        links = _of(parts, "card_link")
        whole = {entity: key for entity, key in parts.items() if entity not in links}
        for members in (whole, links):
            ids = offered & {n for e in members for n in self._ids.get(e.kind, ())}
            for numbers in _chunks(sorted(ids), _MAX_PROFILING_FIELDS):
                self._watch(members, numbers, self._profiling_groups)

    def _watch(self, members: Entities, ids: list[int], undo: contextlib.ExitStack) -> None:
        connection = self.connection
        try:
            with contextlib.ExitStack() as attempt:
                group = connection.create_group_of(_GROUP_NAME, (), attempt)
                refused = {e: key for e, key in members.items() if not self._joins(group, key)}
                self._leave_out(refused, ids)
                if refused == members:
                    return
                stop = connection.watch_every(self._seconds, group, ids, _KEEP_SECONDS, attempt)
                if ids[0] in PROFILING_IDS:
                    attempt.callback(stop)
                undo.push(attempt.pop_all())
        except DcgmError as error:
            if not error.refuses_request:
                raise
            if len(ids) == 1 or ids[0] in PROFILING_IDS:
                self._skip(set(ids), f"cannot be watched: {error}.")
                return
            # One field that the engine refuses fails them all.
            for half in _chunks(ids, (len(ids) + 1) // 2):
                self._watch(members, half, undo)
        else:
            self._watches.append((members, ids))

    def _joins(self, group: Any, key: EntityId) -> bool:
        """DCGM lists a switch or an adapter that reports an error, but takes it into no group."""
        try:
            self.connection.add_to_group(group, key)
        except DcgmError as error:
            if not error.refuses_request:
                raise
            return False
        return True

    def _leave_out(self, refused: Entities, ids: list[int]) -> None:
        for entity, key in refused.items():
            kind = entity.kind.replace("_", " ")
            self._skip(set(ids), f"is not read for a {kind} that DCGM refuses to watch.")
            # A link is refused for its ID, and the engine would log each new try.
            if key[0] != entities.LINK:
                self._refused.add(key)

    def _any_recovered(self) -> bool:
        if not self._refused:
            return False
        with contextlib.ExitStack() as undo:
            group = self.connection.create_group_of(_GROUP_NAME, (), undo)
            return any(self._joins(group, key) for key in self._refused)

    def _skip(self, ids: set[int], reason: str) -> None:
        self._skipped.update({name: reason for number in ids for name in self._names[number]})


def _kinds(field: DcgmField) -> tuple[EntityKind, ...]:
    if field.level == entities.LINK and field.id in _SWITCH_IDS:
        # DCGM files a switch's UUID under its links.
        return ("switch_link", "switch") if field.type == "s" else ("switch_link",)
    return _KINDS.get(field.level, ("card",))


def _of(found: Entities, kind: EntityKind) -> dict[Entity, EntityId]:
    return {entity: key for entity, key in found.items() if entity.kind == kind}


def _chunks(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))

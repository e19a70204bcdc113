"""The watches behind our own profiling readings, for each card and its MIG GPU instances."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from gisagent.sources.dcgm import entities
from gisagent.sources.dcgm.connection import GPU_ENTITY, MIN_KEEP_SECONDS, Connection, EntityId
from gisagent.sources.dcgm.errors import DcgmError


@dataclass(frozen=True)
class _CardWatch:
    # The card, under None, and its GPU instances, under NVML's IDs.
    members: dict[int | None, EntityId]
    field_ids: Sequence[int]
    undo: contextlib.ExitStack
    refusal: str | None = None


class ProfilingWatches:
    """They last as long as their connection."""

    def __init__(self, connection: Connection, field_ids: Sequence[int]) -> None:
        self._connection, self._field_ids = connection, field_ids
        self._cards: dict[str, _CardWatch] = {}

    @property
    def refusal(self) -> str | None:
        """Why some card has no watch."""
        return next((card.refusal for card in self._cards.values() if card.refusal), None)

    def follow(self) -> None:
        """Watch the cards that are new, and those whose MIG layout has changed."""
        if not self._field_ids:
            return
        instances = entities.instances(self._connection)
        for uuid, gpu_id in self._connection.gpu_ids.items():
            members: dict[int | None, EntityId] = {None: (GPU_ENTITY, gpu_id)}
            members |= {part.part: key for part, key in instances.items() if part.device == uuid}
            old = self._cards.get(uuid)
            if old is None or old.members != members:
                if old:
                    old.undo.close()
                self._cards[uuid] = self._watch(gpu_id, members)

    def read(self, uuid: str, field_ids: Sequence[int]) -> dict[int, float]:
        return self._read(self._cards.get(uuid), None, field_ids)

    def read_instances(self, uuid: str, field_ids: Sequence[int]) -> dict[int, dict[int, float]]:
        card = self._cards.get(uuid)
        parts = [part for part in (card.members if card else ()) if part is not None]
        return {part: self._read(card, part, field_ids) for part in parts}

    def _read(
        self, card: _CardWatch | None, part: int | None, field_ids: Sequence[int]
    ) -> dict[int, float]:
        if card is None:
            return {}
        group, entity_id = card.members[part]
        watched = [number for number in field_ids if number in card.field_ids]
        return self._connection.read(entity_id, watched, live=False, group=group)

    def _watch(self, gpu_id: int, members: dict[int | None, EntityId]) -> _CardWatch:
        # A group for each card: one that cannot be profiled fails the watch for its whole group.
        connection = self._connection
        try:
            with contextlib.ExitStack() as undo:
                if field_ids := connection.profilable(gpu_id, self._field_ids):
                    group = connection.create_group_of("gisagent-profiling", members.values(), undo)
                    undo.callback(connection.watch(group, field_ids, MIN_KEEP_SECONDS, undo))
                return _CardWatch(members, field_ids, undo.pop_all())
        except DcgmError as error:
            return _CardWatch(members, (), contextlib.ExitStack(), str(error))

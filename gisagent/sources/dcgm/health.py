"""DCGM's health check: its watches, and the incidents that it reports."""

import contextlib
from collections.abc import Mapping
from typing import Any

from gisagent.model.health import DcgmCheck, Incident
from gisagent.sources.dcgm.connection import GPU_ENTITY, MIN_KEEP_SECONDS, Connection
from gisagent.util.text import printable

_SYSTEMS = {
    0x1: "pcie",
    0x2: "nvlink",
    0x10: "memory",
    0x40: "inforom",
    0x80: "thermal",
    0x100: "power",
    0x200: "driver",
}
# dcgmi's default. The check compares the samples of the last minute.
_NODE_WATCH_SECONDS = 30
_FAILED = 20


def watch_health(connection: Connection, group: Any, seconds: int, keep: float) -> None:
    """Without this, DCGM's check always passes."""
    connection.call("HealthSet_v2", group, sum(_SYSTEMS), seconds * 10**6, keep)


def check_health(connection: Connection, group: Any, uuids: Mapping[int, str]) -> DcgmCheck:
    """``uuids``: the cards that we put into the group, by ID. Anyone may add others."""
    reply = connection.call("HealthCheck", group)
    cards: dict[str, tuple[Incident, ...]] = dict.fromkeys(uuids.values(), ())
    node = []
    for item in reply.incidents[: reply.incidentCount]:
        system, message = _SYSTEMS.get(item.system, "health"), printable(item.error.msg.strip())
        incident = Incident(system, item.health >= _FAILED, item.error.code, message)
        entity = item.entityInfo
        if entity.entityGroupId == GPU_ENTITY and entity.entityId in uuids:
            cards[uuids[entity.entityId]] += (incident,)
        elif not entity.entityGroupId:
            node.append(incident)
    return DcgmCheck(cards, tuple(node))


class NodeWatch:
    """A health watch of all the engine's cards. It lasts as long as its connection."""

    def __init__(self, connection: Connection, longest_keep: float) -> None:
        self.connection = connection
        connection.discover()
        self.uuids = {gpu_id: uuid for uuid, gpu_id in connection.gpu_ids.items()}
        keep = longest_keep if connection.shortest_keep_wins else MIN_KEEP_SECONDS
        with contextlib.ExitStack() as undo:
            self._group = connection.create_group("gisagent-health", self.uuids, undo)
            watch_health(connection, self._group, _NODE_WATCH_SECONDS, max(keep, MIN_KEEP_SECONDS))
            self.remove = undo.pop_all().close

    def check(self) -> DcgmCheck:
        return check_health(self.connection, self._group, self.uuids)

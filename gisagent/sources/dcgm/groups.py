"""Looks up an existing DCGM group by ID or name."""

import ctypes
import re
from dataclasses import dataclass

from gisagent.sources.dcgm import errors
from gisagent.sources.dcgm.connection import GPU_ENTITY, Connection
from gisagent.sources.dcgm.errors import DcgmError
from gisagent.util.errors import UnavailableError


@dataclass(frozen=True)
class Group:
    id: int
    name: str
    # Each card's DCGM ID and UUID; None where the engine cannot name the card.
    cards: tuple[tuple[int, str | None], ...]
    # MIG instances, switches and the like.
    other_members: int


def find_groups(connection: Connection, wanted: str) -> list[Group]:
    """The group with this ID, or all those with this name."""
    connection.discover()
    if re.fullmatch(r"[0-9]{1,9}", wanted):
        return _describe(connection, [int(wanted)])
    groups = _describe(connection, _all_ids(connection))
    exact = [group for group in groups if group.name == wanted]
    return exact or [g for g in groups if g.name.strip().casefold() == wanted.casefold()]


def _all_ids(connection: Connection) -> list[int]:
    try:
        connection.require_listable_groups()
    except DcgmError as error:
        if error.code != errors.TABLE_FULL:
            raise
        raise UnavailableError(
            "DCGM 3 cannot list its groups while their table is full. Give the group's ID"
        ) from None
    # ctypes gives the ID 0 as None.
    return [group_id or 0 for group_id in connection.call("GroupGetAllIds")]


def _describe(connection: Connection, group_ids: list[int]) -> list[Group]:
    uuids = {gpu_id: uuid for uuid, gpu_id in connection.gpu_ids.items()}
    groups = []
    for group_id in group_ids:
        try:
            info = connection.call("GroupGetInfo", ctypes.c_void_p(group_id))
        except DcgmError as error:
            # The built-in group of switches needs a module that may be missing.
            if error.code in (errors.NO_SUCH_GROUP, errors.NO_MODULE):
                continue
            raise
        members = info.entityList[: info.count]
        cards = tuple(
            (member.entityId, uuids.get(member.entityId))
            for member in members
            if member.entityGroupId == GPU_ENTITY
        )
        try:
            name = info.groupName
        except UnicodeDecodeError:
            name = ""
        groups.append(Group(group_id, name, cards, len(members) - len(cards)))
    return groups

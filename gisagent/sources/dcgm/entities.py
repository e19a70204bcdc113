"""Lists what an engine has values for: cards, MIG instances, NVSwitches, links and CPUs."""

import os
from collections.abc import Iterator, Sequence

from gisagent.model.dcgm_fields import Entity, EntityKind
from gisagent.sources.dcgm.connection import GPU_ENTITY, Connection, EntityId

# DCGM's kinds of entity.
VGPU, SWITCH, GPU_INSTANCE, COMPUTE_INSTANCE, LINK, CPU, CPU_CORE, CONNECTX = range(2, 10)
_LINK_UP = 3

Entities = dict[Entity, EntityId]


def cards(connection: Connection) -> Entities:
    return {Entity("card", uuid): (GPU_ENTITY, n) for uuid, n in connection.gpu_ids.items()}


def instances(connection: Connection) -> Entities:
    reply = connection.call_if_supported("GetGpuInstanceHierarchy")
    return {
        Entity("instance", os.fsdecode(item.info.gpuUuid), item.info.nvmlInstanceId): (
            GPU_INSTANCE,
            item.entity.entityId,
        )
        for item in (reply.entityList[: reply.count] if reply else ())
        if item.entity.entityGroupId == GPU_INSTANCE
    }


def devices(connection: Connection, kind: EntityKind) -> Entities:
    """The switches, the CPUs or the network adapters."""
    group = {"switch": SWITCH, "cpu": CPU, "connectx": CONNECTX}[kind]
    numbers = connection.call_if_supported("GetEntityGroupEntities", group, 0) or ()
    return {Entity(kind, str(number)): (group, number) for number in numbers}


def cpu_cores(connection: Connection) -> Entities:
    reply = connection.call_if_supported("GetCpuHierarchy")
    return {
        Entity("cpu_core", str(cpu.cpuId), core): (CPU_CORE, core)
        for cpu in (reply.cpus[: reply.numCpus] if reply else ())
        for core in _set_bits(cpu.ownedCores.bitmask)
    }


def can_name_links(connection: Connection) -> bool:
    """From 4.0 to 4.2, a link's ID has no room for its switch or card."""
    return not (4,) <= connection.release < (4, 3)


def links_up(connection: Connection) -> Entities:
    reply = connection.call_if_supported("GetNvLinkLinkStatus")
    if reply is None:
        return {}
    uuids = {number: uuid for uuid, number in connection.gpu_ids.items()}
    # A link's ID packs the kind of its device, its own number, and the device's ID.
    shift = 16 if connection.release < (4,) else 24
    found: Entities = {}
    for group, rows in (
        (GPU_ENTITY, reply.gpus[: reply.numGpus]),
        (SWITCH, reply.nvSwitches[: reply.numNvSwitches]),
    ):
        kind: EntityKind = "switch_link" if group == SWITCH else "card_link"
        for row in rows:
            device = str(row.entityId) if group == SWITCH else uuids.get(row.entityId)
            for number, state in enumerate(row.linkState):
                if device and state == _LINK_UP:
                    packed = group | number << 8 | row.entityId << shift
                    found[Entity(kind, device, number)] = LINK, packed
    return found


def _set_bits(words: Sequence[int]) -> Iterator[int]:
    for position, word in enumerate(words):
        yield from (64 * position + bit for bit in range(64) if word >> bit & 1)

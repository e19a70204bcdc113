"""``--use-dcgm-group``: the cards of a group that somebody else made, which is left alone."""

from gisagent.model.gpu_map import Gpu
from gisagent.node.node import Node
from gisagent.sources.dcgm.connection import EMBEDDED
from gisagent.sources.dcgm.groups import Group
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import quoted


def group_gpus(node: Node, wanted: str) -> tuple[Gpu, ...]:
    """The cards of the group with this ID or name, in the group's order."""
    if not wanted.strip():
        raise UsageError("--use-dcgm-group is empty. Give a group's ID or name.")
    gpu_map = node.map()
    group = _only_group(node, wanted.strip())
    shown = f"DCGM group {group.id} ({quoted(group.name)})"
    if group.other_members:
        raise UsageError(f"{shown} holds more than whole GPUs. Select MIG slices with --uuid.")
    if not group.cards:
        raise UsageError(f"{shown} is empty. Add cards with `dcgmi group -g {group.id} -a ID`.")
    gpus = []
    for gpu_id, uuid in group.cards:
        gpu = gpu_map.find(uuid) if uuid else None
        if gpu is None or gpu.state == "hidden":
            raise UsageError(
                f"{shown} holds DCGM's GPU {gpu_id}, which this process cannot see. "
                "Use --dcgm-group instead, for a group of the cards that it can."
            )
        gpus.append(gpu)
    return tuple(gpus)


def _only_group(node: Node, wanted: str) -> Group:
    try:
        node.dcgm.require()
        if node.dcgm.address == EMBEDDED:
            raise UnavailableError("an embedded engine has nobody else's groups. Check --dcgm-host")
        groups: list[Group] = node.dcgm.call("find_groups", wanted)
    except UnavailableError as error:
        raise UnavailableError(
            f"cannot look up the DCGM group {quoted(wanted)}: {str(error).rstrip('.')}."
        ) from None
    if not groups:
        raise UsageError(f"DCGM has no group {quoted(wanted)}. `dcgmi group -l` lists its groups.")
    if len(groups) > 1:
        ids = ", ".join(str(group.id) for group in groups)
        raise UsageError(f"DCGM's groups {ids} are all called {quoted(wanted)}. Give one's ID.")
    return groups[0]

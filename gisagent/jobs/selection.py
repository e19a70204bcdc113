"""The GPUs that a selector stands for on this node."""

from gisagent.mapping.select import select
from gisagent.mapping.selector import Selector
from gisagent.model.gpu_map import Gpu
from gisagent.node.node import Node


def choose(node: Node, selector: Selector) -> tuple[Gpu, ...]:
    if selector.dcgm_group is None:
        return select(node.map(), selector)
    from gisagent.jobs.dcgm.lookup import group_gpus

    return group_gpus(node, selector.dcgm_group)

"""The Python API."""

from gisagent.jobs.track import track
from gisagent.mapping.select import select
from gisagent.mapping.selector import Selector
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.node.node import Node
from gisagent.settings import load_settings
from gisagent.util.errors import GisagentError, UsageError

__all__ = ["GisagentError", "Gpu", "GpuMap", "gpus", "resolve", "track"]


def gpus() -> GpuMap:
    """The map as this process sees it, a sequence of `Gpu`. Settings come from GISAGENT_*.

    If the process has started CUDA, the CUDA and torch indices are those that it really has,
    whatever its variables say by now. If it has not, this does not start it.
    """
    with Node(load_settings()) as node:
        node.require_named_engine()
        return node.map()


def resolve(**selector: int | str) -> Gpu:
    """The one GPU with that number: ``resolve(torch=0)``, ``resolve(pci="af:00")``.

    The keyword is one of torch (or pytorch), cuda, nvml, nvidia_smi, dcgm (or dcgm_id), minor,
    slurm, pci (or bus_id) and uuid. Raises `GisagentError` where there is no certain answer.
    """
    parsed = Selector.parse({kind: [value] for kind, value in selector.items()})
    if len(parsed.items) != 1:
        raise UsageError("resolve() takes one number, as in resolve(torch=0). See also gpus().")
    return select(gpus(), parsed)[0]

"""Which GPUs and processes of this node are a job's."""

import contextlib
import os
from collections.abc import Callable, Sequence

from gisagent.jobs.identity import in_slurm_hook, slurm_job_id
from gisagent.jobs.plan import Plan
from gisagent.mapping.allocation import title, titles
from gisagent.mapping.select import has_no_driver, no_driver_advice, select, usable
from gisagent.mapping.selector import Selector
from gisagent.mapping.slurm_env import job_gpu_indices
from gisagent.model.gpu_map import Gpu, GpuMap, sick_cards
from gisagent.node.node import Node
from gisagent.owners.devices import slurm_allocation
from gisagent.owners.process import Process, read_environment
from gisagent.records.totals.claims import descends_from
from gisagent.sources.machine import Machine
from gisagent.util.errors import UnavailableError, UsageError


def choose(node: Node, selector: Selector) -> tuple[Gpu, ...]:
    """The GPUs that a selector stands for."""
    if selector.dcgm_group is None:
        return select(node.map(), selector)
    from gisagent.jobs.dcgm.lookup import group_gpus

    return group_gpus(node, selector.dcgm_group)


def job_gpus(node: Node, plan: Plan) -> tuple[Gpu, ...]:
    """At least one GPU, or an error that says why there is none."""
    if plan.selector:
        return choose(node, plan.selector)
    gpu_map = node.map()
    if has_no_driver(gpu_map):
        raise UnavailableError(f"no GPU to record. {no_driver_advice(gpu_map)}")
    cuda = gpu_map.sources.get("cuda")
    indices = job_gpu_indices(os.environ)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    # A hook is outside the job, and without CUDA only Slurm knows which cards are the job's.
    if in_slurm_hook() or (indices and (cuda is None or cuda.state != "up")):
        gpus = slurm_allocation(gpu_map, visible, indices or (), node.settings.slurm_numbering)
    else:
        gpus = usable(gpu_map)
        # CUDA gives one process a slice and nothing else, but the job's others can use the rest.
        if indices and any(gpu.parent_uuid for gpu in gpus):
            with contextlib.suppress(UsageError):
                given = slurm_allocation(gpu_map, visible, indices, node.settings.slurm_numbering)
                gpus = tuple(dict.fromkeys((*gpus, *given)))
    if not gpus:
        down = (s.reason for s in (gpu_map.sources.get("nvml"), cuda) if s and s.state != "up")
        said = f"no GPU to record: {next(down, 'CUDA gives this job none')}."
        step = "`gisagent list` shows what is here."
        raise UnavailableError(" ".join([said, *sick_cards(gpu_map), step]))
    return gpus


def unpinned_warning(gpu_map: GpuMap, recorded: Sequence[Gpu]) -> str | None:
    """A warning if the GPU that programs use by default, cuda:0, is not among those recorded."""
    default = next((gpu for gpu in gpu_map.devices() if gpu.index.cuda == 0), None)
    if default is None or default in recorded or gpu_map.card_of(default) in recorded:
        return None
    return (
        f"this records {titles(gpu_map, recorded)},\n"
        f"but the command's cuda:0 is {title(gpu_map, default)}.\n"
        "Add --pin to run the command on the selected GPUs."
    )


def belongs_to_job(machine: Machine, plan: Plan) -> Callable[[Process], bool]:
    in_tree = None if plan.root_pid is None else descends_from(machine, plan.root_pid)

    def belongs(process: Process) -> bool:
        if in_tree and in_tree(process):
            return True
        if plan.slurm_job_id is None:
            return False
        if process.cgroup.slurm and process.cgroup.slurm.job_id:
            return process.cgroup.slurm.job_id == plan.slurm_job_id
        # Without Slurm's cgroups there are only its variables, and anyone can set those.
        environment = read_environment(machine, process) if process.uid == plan.job.uid else None
        return slurm_job_id(environment or {}) == plan.slurm_job_id

    return belongs

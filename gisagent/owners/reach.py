"""Infers which GPUs another process may open, without entering its cgroup."""

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gisagent.mapping.slurm import slurm_cards
from gisagent.mapping.slurm_env import job_gpu_indices
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.owners.devices import device_by_uuid
from gisagent.owners.process import Process
from gisagent.sources.machine import Machine
from gisagent.util.errors import GisagentError

_DEVICE_FILE = re.compile(r"nvidia([0-9]{1,4})")


@dataclass(frozen=True)
class Reach:
    """One candidate set of GPUs that a process may open."""

    basis: str
    # None means the same GPUs that we may open.
    gpus: tuple[Gpu, ...] | None = None


def possible_reaches(
    machine: Machine,
    gpu_map: GpuMap,
    process: Process,
    environment: Mapping[str, str],
    allocated: Collection[str],
    slurm_numbering: str | None,
) -> list[Reach]:
    """All candidate sets that fit the evidence. Empty if there is too little evidence."""
    cgroup = process.cgroup
    if _shares_our_cgroup(machine, process):
        return [Reach("launch_environment")]
    whole = [Reach("launch_environment")] if all(gpu.state != "hidden" for gpu in gpu_map) else []
    if cgroup.slurm:
        return _in_slurm_job(gpu_map, environment, allocated, slurm_numbering, whole)
    if cgroup.container_id or cgroup.pod_uid:
        given = _container_gpus(machine, gpu_map, process, environment, allocated)
        return [Reach("container_devices", given)] if given else []
    return whole


def _shares_our_cgroup(machine: Machine, process: Process) -> bool:
    try:
        return machine.read(f"/proc/{process.pid}/cgroup") == machine.read("/proc/self/cgroup")
    except OSError:
        return False


def _in_slurm_job(
    gpu_map: GpuMap,
    environment: Mapping[str, str],
    allocated: Collection[str],
    numbering: str | None,
    whole: list[Reach],
) -> list[Reach]:
    """Candidate sets for a Slurm job.

    Under cgroup v2 we cannot read whether Slurm constrains devices: the rule is an eBPF program.
    """
    visible = environment.get("CUDA_VISIBLE_DEVICES", "")
    words = [word for word in visible.split(",") if word]
    if words and all(device_by_uuid(gpu_map, word) for word in words):
        return whole
    indices = job_gpu_indices(environment) or ()
    # A step or a bound task may have fewer GPUs than the prolog reported.
    options = [tuple(filter(None, map(gpu_map.find, allocated)))]
    if indices and len(indices) != len(allocated):
        options = []
        for order in (numbering,) if numbering else ("nvml", "minor"):
            with contextlib.suppress(GisagentError):
                options.append(slurm_cards(gpu_map, indices, order))
    confined = [Reach("slurm_allocation", gpus) for gpus in options if gpus]
    if not confined:
        return []
    # Slurm numbers from 0 if it constrains devices. Otherwise it uses its own indices.
    own = [str(index) for index in indices]
    from_zero = [str(position) for position in range(len(indices))]
    if own != from_zero and words in (own, from_zero):
        return whole if words == own else confined
    return [*confined, *whole]


def _container_gpus(
    machine: Machine,
    gpu_map: GpuMap,
    process: Process,
    environment: Mapping[str, str],
    allocated: Collection[str],
) -> tuple[Gpu, ...]:
    """A container's GPUs, from its device files: a privileged one has more than it requested."""
    minors = _device_minors(machine, process.pid)
    cards = tuple(card for card in gpu_map if card.index.minor in minors)
    if len(cards) != len(minors):
        return ()
    if not any(card.mig_enabled for card in cards):
        return cards
    # No device file identifies a slice.
    names = allocated or environment.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
    named = tuple(filter(None, (device_by_uuid(gpu_map, name) for name in names)))
    return named if {gpu_map.card_of(gpu) for gpu in named} == set(cards) else ()


def _device_minors(machine: Machine, pid: int) -> set[int | None]:
    folder = f"/proc/{pid}/root/dev"
    with contextlib.suppress(OSError):
        # The container controls this path. A symlink here could point anywhere on the host.
        machine.readlink(folder)
        return set()
    try:
        return {
            int(f[1]) for name in machine.listdir(folder) if (f := _DEVICE_FILE.fullmatch(name))
        }
    except OSError:
        return set()

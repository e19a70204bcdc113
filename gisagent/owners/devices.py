"""Finds GPUs in the map by the names that Slurm and Kubernetes use."""

import re
from collections.abc import Sequence

from gisagent.mapping.slurm import cards_beside_slices, slurm_cards
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.util.errors import UsageError
from gisagent.util.text import quoted

_OLD_SLICE = re.compile(r"mig-(gpu-[0-9a-f-]+)/([0-9]{1,4})/([0-9]{1,4})")
_GKE = re.compile(r"nvidia([0-9]{1,4})(?:/gi([0-9]{1,4}))?(?:/vgpu[0-9]+)?")
_NUMBER = re.compile(r"[0-9]{1,4}")


def device_by_uuid(gpu_map: GpuMap, name: str) -> Gpu | None:
    """Find ``GPU-<uuid>``, ``MIG-<uuid>``, or an old driver's ``MIG-GPU-<uuid>/<gi>/<ci>``."""
    name = name.strip().lower()
    found = next((gpu for gpu in gpu_map.devices() if (gpu.uuid or "").lower() == name), None)
    if found is None and (old := _OLD_SLICE.fullmatch(name)):
        card, ids = device_by_uuid(gpu_map, old[1]), (int(old[2]), int(old[3]))
        slices = card.mig if card else ()
        return next((s for s in slices if (s.gpu_instance_id, s.compute_instance_id) == ids), None)
    return found


def kubelet_device(gpu_map: GpuMap, device_id: str) -> Gpu | None:
    """Find a device plugin's ID: a UUID, NVML index or GKE device file. It may be a replica."""
    name = device_id.partition("::")[0]
    if _NUMBER.fullmatch(name):
        return next((card for card in gpu_map if card.index.nvml == int(name)), None)
    if gke := _GKE.fullmatch(name):
        card = next((card for card in gpu_map if card.index.minor == int(gke[1])), None)
        if card is None or gke[2] is None:
            return card
        return next((part for part in card.mig if part.gpu_instance_id == int(gke[2])), None)
    return device_by_uuid(gpu_map, name)


def slurm_allocation(
    gpu_map: GpuMap, visible: str, indices: Sequence[int], numbering: str | None
) -> tuple[Gpu, ...]:
    """A job's GPUs, from a prolog's ``CUDA_VISIBLE_DEVICES`` and ``SLURM_JOB_GPUS``."""
    words = [word.strip() for word in visible.split(",") if word.strip()]
    named = [word for word in words if word.upper().startswith(("GPU-", "MIG-"))]
    if not named:
        # Prefer SLURM_JOB_GPUS: CUDA_VISIBLE_DEVICES holds Slurm's indices only if the prolog runs
        # outside the job.
        numbers = indices or [int(word) for word in words if _NUMBER.fullmatch(word)]
        return slurm_cards(gpu_map, tuple(numbers), numbering) if numbers else ()
    # Slurm lists the same devices in both variables, in the same order.
    paired = dict(zip(words, indices, strict=True)) if len(words) == len(indices) else {}
    found: dict[Gpu, int | None] = {}
    for word in named:
        if (gpu := device_by_uuid(gpu_map, word)) is None:
            raise UsageError(f"this node has no GPU {quoted(word)}. Check Slurm's gres.conf.")
        found[gpu] = paired.get(word)
    # Slurm names a slice by UUID and a whole card by number, so one job may have both.
    numbered = [word for word in words if _NUMBER.fullmatch(word)]
    if not numbered:
        return tuple(found)
    if (indices and not paired) or not all(gpu.parent_uuid for gpu in found):
        raise UsageError(
            f"CUDA_VISIBLE_DEVICES={quoted(visible)} is not as Slurm set it, so its numbers are "
            "ambiguous. Use --uuid."
        )
    numbers = [paired.get(word, int(word)) for word in numbered]
    return (*found, *cards_beside_slices(gpu_map, numbers, found))

"""The caller's allocation: the GPUs that it may run a program on."""

import os
from collections.abc import Iterable, Mapping

from gisagent.mapping.slurm import slurm_cards
from gisagent.mapping.slurm_env import job_gpu_indices
from gisagent.model.gpu_map import Gpu, GpuMap, usual_number
from gisagent.util.errors import UsageError
from gisagent.util.text import printable
from gisagent.util.words import some

VISIBLE = "CUDA_VISIBLE_DEVICES"


def allocation(gpu_map: GpuMap, environ: Mapping[str, str] = os.environ) -> tuple[Gpu, ...]:
    """The whole cards and MIG slices that the caller may use, in PCI order.

    Without cgroups a UUID opens any card, so the variables count too: they may be all that
    keeps two jobs apart.
    """
    cards = [card for card in gpu_map if card.state != "hidden"]
    reachable = [gpu for card in cards for gpu in (card.mig if card.mig_enabled else (card,))]
    listed = gpu_map.cuda_environment.get(VISIBLE)
    words = [word.strip().lower() for word in (listed or "").split(",")]
    ours = [
        gpu
        for gpu in reachable
        if listed is None
        or gpu.index.cuda is not None
        # CUDA numbers only one of several slices, and nothing at all while it is down.
        or any(uuid and uuid.lower() in words for uuid in (gpu.uuid, gpu.parent_uuid))
        or (words == ["0"] and len(reachable) == 1)
    ]
    indices = job_gpu_indices(environ)
    if indices is None or len(indices) >= len(reachable) or set(words) <= set(map(str, indices)):
        # No job, or its cgroup hides the other cards, or the variable is as Slurm set it.
        return tuple(ours)
    try:
        given = slurm_cards(gpu_map, indices, gpu_map.slurm_numbering)
    except UsageError:
        # Slurm's indices are ambiguous, so the variable is the only evidence.
        return tuple(ours) if listed is not None and len(ours) <= len(indices) else ()
    return tuple(gpu for gpu in ours if gpu in given)


def in_slurm_job(environ: Mapping[str, str] = os.environ) -> bool:
    return "SLURM_JOB_ID" in environ


def job_names_no_gpu(gpu_map: GpuMap) -> bool:
    """True in a Slurm job that neither lists its GPUs nor hides any.

    Either it asked for none, or Slurm does not manage this node's GPUs.
    """
    listed = VISIBLE in gpu_map.cuda_environment or job_gpu_indices(os.environ) is not None
    return in_slurm_job() and not listed and all(card.state != "hidden" for card in gpu_map)


def why_not_ours(gpu_map: GpuMap, gpu: Gpu) -> str:
    """The cause and the next step, for a GPU outside the allocation."""
    ours = allocation(gpu_map)
    if in_slurm_job() and ours:
        yours = f"yours {'is' if len(ours) == 1 else 'are'} {titles(gpu_map, ours)}"
        return f"it is not in your job; {yours}"
    if gpu_map.card_of(gpu).state == "hidden":
        return f"it is hidden: {gpu_map.card_of(gpu).reason}. `gisagent list` shows your GPUs"
    if in_slurm_job() or not ours:
        return why_none(gpu_map).removesuffix(".")
    return f"{shown_variable(gpu_map)} hides this GPU. Unset it if the GPU is yours to use"


def why_none(gpu_map: GpuMap) -> str:
    """The cause and the next step, for an empty allocation."""
    cuda = gpu_map.sources.get("cuda")
    if all(card.state == "hidden" for card in gpu_map):
        nvml = gpu_map.sources.get("nvml")
        if nvml and nvml.state != "up":
            return f"no GPU can be read: {nvml.reason}.\nRun `gisagent doctor`."
        return "this process may open no GPU. Run it in a job or a container that has one."
    if job_names_no_gpu(gpu_map):
        return "Slurm lists no GPU for your job. Ask for one with --gpus 1, or name one to use."
    if VISIBLE not in gpu_map.cuda_environment:
        if job_gpu_indices(os.environ) is None:
            return "every card is in MIG mode and has no slices. Create one, or leave MIG mode."
    elif cuda and cuda.state != "up":
        return (
            f"only CUDA can tell which GPUs {shown_variable(gpu_map)} allows, and it does not "
            f"answer: {cuda.reason}.\nRun `gisagent doctor`."
        )
    elif not any(gpu.index.cuda is not None for gpu in gpu_map.devices()):
        step = "Ask Slurm for one, with --gpus 1." if in_slurm_job() else "Unset it to use one."
        if job_gpu_indices(os.environ):
            step = "Leave it as Slurm sets it: your job may number its GPUs from 0."
        return f"{shown_variable(gpu_map)} hides every GPU. {step}"
    return (
        f"it is not certain which GPUs are your Slurm job's. Leave {VISIBLE} as Slurm sets it, "
        "or set --slurm-numbering."
    )


def shown_variable(gpu_map: GpuMap) -> str:
    return f"{VISIBLE}={printable(gpu_map.cuda_environment.get(VISIBLE, '')[:200])}"


def title(gpu_map: GpuMap, gpu: Gpu) -> str:
    """A GPU in a message: ``nvidia-smi 1 (RTX 4090, GPU-012aaf6f)``."""
    card = gpu_map.card_of(gpu)
    number = usual_number(card)
    place = str(card.bus_id or "a card") if number is None else f"nvidia-smi {number}"
    if gpu.parent_uuid:
        return f"a slice of {place} ({gpu.profile or 'MIG'}, {short_uuid(gpu)})"
    return f"{place} ({short_name(gpu)}, {short_uuid(gpu)})"


def titles(gpu_map: GpuMap, gpus: Iterable[Gpu]) -> str:
    return some([title(gpu_map, gpu) for gpu in gpus], 8)


def short_name(card: Gpu) -> str:
    return (card.name or "unknown").removeprefix("NVIDIA ").removeprefix("GeForce ")


def short_uuid(gpu: Gpu) -> str:
    """Enough of it for --uuid. An old driver's MIG-GPU-UUID/1/0 differs only at its end."""
    uuid = gpu.uuid or "no UUID"
    return uuid if "/" in uuid else uuid[:12]

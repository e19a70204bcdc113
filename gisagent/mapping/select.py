"""Resolves a selector to GPUs, and a GPU to its index in any numbering."""

from collections.abc import Iterable

from gisagent.mapping.allocation import (
    VISIBLE,
    allocation,
    in_slurm_job,
    shown_variable,
    titles,
    why_not_ours,
)
from gisagent.mapping.selector import NUMBERINGS, Selector
from gisagent.mapping.slurm import slurm_cards, with_slurm_indices
from gisagent.model.bus_id import BusPattern
from gisagent.model.gpu_map import Gpu, GpuMap, sick_cards
from gisagent.model.sighting import BROKEN
from gisagent.util.errors import GisagentError, UnavailableError, UsageError

_SOURCES = {"torch": "cuda", "slurm": "nvml"}


def select(gpu_map: GpuMap, selector: Selector) -> tuple[Gpu, ...]:
    """The selected cards or MIG slices, without duplicates, in the order requested."""
    if not selector:
        return usable(gpu_map)
    require_driver(gpu_map)
    return tuple(dict.fromkeys(_one(gpu_map, kind, value) for kind, value in selector.items))


def usable(gpu_map: GpuMap) -> tuple[Gpu, ...]:
    """Every GPU that this process may use through CUDA, in CUDA's order."""
    cuda = gpu_map.sources.get("cuda")
    if cuda and cuda.state == "up":
        numbered = [gpu for gpu in gpu_map.devices() if gpu.index.cuda is not None]
        return tuple(sorted(numbered, key=lambda gpu: gpu.index.cuda or 0))
    # An unresponsive card may recover, and a report must not omit it.
    cards = tuple(gpu for gpu in gpu_map if gpu.state in ("ok", "unresponsive"))
    if "CUDA_VISIBLE_DEVICES" not in gpu_map.cuda_environment:
        return cards
    # Only the driver can resolve the indices in this variable. Full UUIDs need no driver.
    named = gpu_map.cuda_environment["CUDA_VISIBLE_DEVICES"].split(",")
    found = tuple(filter(None, map(gpu_map.find, dict.fromkeys(named))))
    alone = sum(gpu.state != "hidden" for gpu in gpu_map) == 1
    return found or (cards if named == ["0"] and alone else ())


def require_driver(gpu_map: GpuMap) -> None:
    # Trust only NVML about "no GPUs": CUDA also reports none when no driver is loaded.
    nvml = gpu_map.sources.get("nvml")
    if has_no_driver(gpu_map):
        raise UnavailableError(f"no GPU was found. {no_driver_advice(gpu_map)}")
    if not gpu_map.gpus and nvml and nvml.state != "up":
        raise UnavailableError(
            f"no source sees a GPU: {nvml.reason}.\nTo try gisagent without one, add --simulate."
        )


def has_no_driver(gpu_map: GpuMap) -> bool:
    """True on a machine with no sign of a GPU, such as a login node."""
    nvml = gpu_map.sources.get("nvml")
    return not gpu_map.gpus and nvml is not None and nvml.state == "absent"


def no_driver_advice(gpu_map: GpuMap) -> str:
    """Most who read this have no root, and no GPU to install a driver for."""
    return (
        "On a cluster, run this in a job (srun --gpus 1 ...).\n"
        "To try gisagent without a GPU, add --simulate.\n"
        f"If this machine has a GPU: {gpu_map.sources['nvml'].reason}."
    )


def number_of(gpu_map: GpuMap, gpu: Gpu, kind: str) -> int | str:
    """A GPU's index or ID in a numbering. If that counts only cards, a slice gets its card's."""
    if kind == "slurm" and gpu.index.slurm is None:
        gpu = with_slurm_indices(gpu_map, gpu_map.slurm_numbering).find(gpu.uuid or "") or gpu
    holder = gpu if kind in ("uuid", "cuda", "torch", "slurm") else gpu_map.card_of(gpu)
    value: int | str | None = getattr(holder if kind in ("uuid", "bus_id") else holder.index, kind)
    if value is not None:
        return value
    _require_source(gpu_map, kind)
    if kind == "slurm":
        cause = "it is not certain here. Set --slurm-numbering (not under MIG)"
    elif kind in ("cuda", "torch") and gpu.mig_enabled:
        cause = "under MIG, CUDA numbers only slices. Select one by --uuid"
    elif kind in ("cuda", "torch") and gpu.state not in BROKEN and gpu not in allocation(gpu_map):
        cause = why_not_ours(gpu_map, gpu)
    elif kind in ("cuda", "torch") and gpu.state == "ok":
        cause = f"{_cuda_view(gpu_map)}. To use it: gisagent exec --uuid {gpu.uuid} -- COMMAND"
    else:
        cause = f"{gpu.reason or 'its source gives none'}. `gisagent list` shows what is known"
    raise UnavailableError(f"{gpu.uuid or gpu.bus_id} has no {NUMBERINGS[kind].title}: {cause}.")


def _one(gpu_map: GpuMap, kind: str, value: int | str) -> Gpu:
    if kind == "slurm":
        return slurm_cards(gpu_map, [int(value)], gpu_map.slurm_numbering)[0]
    if kind == "uuid":
        typed = _digits(str(value))
        wants_slice = str(value).lower().startswith("mig")
        matches = [
            gpu
            for gpu in gpu_map.devices()
            if gpu.uuid
            and _digits(gpu.uuid).startswith(typed)
            and (gpu.parent_uuid or not wants_slice)
            # Old drivers name a slice MIG-GPU-UUID/1/0. The card's UUID must not match that.
            and ("/" not in gpu.uuid or wants_slice or "/" in typed)
        ]
    elif kind == "bus_id":
        pattern = BusPattern.parse(str(value))
        matches = [gpu for gpu in gpu_map if pattern and gpu.bus_id and pattern.matches(gpu.bus_id)]
    else:
        matches = [gpu for gpu in gpu_map.devices() if getattr(gpu.index, kind) == value]
    if len(matches) == 1:
        return matches[0]
    if matches:
        listed = _listed(getattr(gpu, kind) for gpu in matches)
        raise UsageError(f"{value} fits more than one GPU: {listed}.\nGive more of it.")
    raise _no_match(gpu_map, kind, value)


def _no_match(gpu_map: GpuMap, kind: str, value: int | str) -> GisagentError:
    start = f"no GPU has {NUMBERINGS[kind].title} {value}"
    if kind in ("uuid", "bus_id"):
        known = _listed(filter(None, (getattr(gpu, kind) for gpu in gpu_map)))
        return UsageError(f"{start}: this node has {known}.\n`gisagent list` shows them all.")
    _require_source(gpu_map, kind)
    if kind not in ("cuda", "torch"):
        known = _listed(_numbers(gpu_map, kind))
        return UsageError(f"{start}: there are {known}.\n`gisagent list` shows every numbering.")
    step = "`gisagent list` shows every numbering."
    if in_slurm_job():
        step = f"Your job has {titles(gpu_map, allocation(gpu_map)) or 'no GPU here'}."
    elif value in _numbers(gpu_map, "nvidia_smi") and VISIBLE in gpu_map.cuda_environment:
        step = f"For the card that nvidia-smi calls {value}, unset it and use --nvidia-smi {value}."
    return UsageError(f"{start}: {_cuda_view(gpu_map)}.\n{step}")


def _require_source(gpu_map: GpuMap, kind: str) -> None:
    status = gpu_map.sources.get(_SOURCES.get(kind, kind))
    if status and status.state != "up" and not _numbers(gpu_map, kind):
        said = f"no {NUMBERINGS[kind].title} is known here: {status.reason or 'its source is off'}."
        step = "Use another numbering, or see `gisagent doctor`."
        raise UnavailableError("\n".join([said, *sick_cards(gpu_map), step]))


def _cuda_view(gpu_map: GpuMap) -> str:
    numbers = _numbers(gpu_map, "cuda")
    left = f"{'indices' if len(numbers) > 1 else 'only index'} {_listed(numbers)}"
    if VISIBLE not in gpu_map.cuda_environment:
        return f"CUDA has {left if numbers else 'no GPU'}"
    return f"{shown_variable(gpu_map)} {f'leaves {left}' if numbers else 'hides every GPU'}"


def _numbers(gpu_map: GpuMap, kind: str) -> list[int]:
    numbers = (getattr(gpu.index, kind) for gpu in gpu_map.devices())
    return sorted(number for number in numbers if number is not None)


def _listed(items: Iterable[object]) -> str:
    *rest, last = [str(item) for item in items] or ["none"]
    return f"{', '.join(rest)} and {last}" if rest else last


def _digits(uuid: str) -> str:
    return uuid.lower().replace("-", "").removeprefix("mig").removeprefix("gpu")

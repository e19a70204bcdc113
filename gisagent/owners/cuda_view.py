"""Finds which ``cuda:N`` each GPU is inside another process.

We query the driver with the launch environment of that process, once for each set of GPUs that it
might be allowed to open (a `Reach`). A set is dropped if NVML shows the process on a GPU outside
it. An index is reported only if all remaining sets agree on it.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.sighting import Survey
from gisagent.owners.process import Process, read_environment
from gisagent.owners.reach import Reach, possible_reaches
from gisagent.sources.cuda import cuda_variables
from gisagent.sources.machine import Machine

VISIBLE, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
MAX_VARIABLE_LENGTH = 8_192
BASES = {
    "launch_environment": "its launch environment",
    "slurm_allocation": "its launch environment and its Slurm allocation",
    "container_devices": "its launch environment and its container's devices",
    "only_gpu": "this node's having a single GPU",
}

Ask = Callable[[Mapping[str, str]], Survey]


@dataclass(frozen=True)
class CudaView:
    # A key of BASES, or "unknown".
    basis: str
    # By UUID.
    indices: Mapping[str, int] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    # Why it is unknown.
    reason: str | None = None


class _UnknownError(Exception):
    pass


def cuda_view(
    machine: Machine,
    gpu_map: GpuMap,
    process: Process,
    ask: Ask,
    *,
    seen: Collection[str],
    allocated: Collection[str] = (),
    slurm_numbering: str | None = None,
) -> CudaView:
    """The CUDA indices of a process. It runs on the GPUs ``seen``; its job has ``allocated``."""
    environment = read_environment(machine, process)
    # Use only its CUDA variables: its LD_PRELOAD would run its code with our privileges.
    variables = cuda_variables(environment or {})
    try:
        if environment is None:
            raise _UnknownError("its environment cannot be read. Run as its user or as root")
        if not environment:
            raise _UnknownError("its environment is empty, as after a program sets its own title")
        if any(len(value) > MAX_VARIABLE_LENGTH for value in variables.values()):
            variables = {}
            raise _UnknownError(f"a CUDA variable is over {MAX_VARIABLE_LENGTH:,} characters long")
        reaches = possible_reaches(
            machine, gpu_map, process, environment, allocated, slurm_numbering
        )
        answers = [(reach, _numbering(gpu_map, reach, variables, ask)) for reach in reaches]
        return _agreed(answers, seen, variables)
    except _UnknownError as unknown:
        if len(everything := list(gpu_map.devices())) == 1 and everything[0].uuid in seen:
            return CudaView("only_gpu", dict.fromkeys(seen, 0), variables)
        return CudaView("unknown", {}, variables, str(unknown))


def _agreed(
    answers: Sequence[tuple[Reach, dict[str, int]]],
    seen: Collection[str],
    variables: Mapping[str, str],
) -> CudaView:
    if not answers:
        raise _UnknownError("it is not known which GPUs it may open")
    fitting = [answer for answer in answers if all(uuid in answer[1] for uuid in seen)]
    if not fitting:
        raise _UnknownError(
            "NVML sees it on a GPU that its launch environment leaves out, "
            "so it has changed its variables since"
        )
    reach, first = fitting[0]
    agreed = {uuid: n for uuid, n in first.items() if all(a.get(uuid) == n for _, a in fitting)}
    if any(uuid not in agreed for uuid in seen) or (not agreed and any(a for _, a in fitting)):
        raise _UnknownError(
            "its Slurm allocation can be read in ways that disagree. Set --slurm-numbering, "
            "or have Slurm give UUIDs"
        )
    return CudaView(reach.basis, agreed, variables)


def _numbering(
    gpu_map: GpuMap, reach: Reach, variables: Mapping[str, str], ask: Ask
) -> dict[str, int]:
    if reach.gpus is None or {*reach.gpus} == {*gpu_map}:
        return _ordinals(gpu_map, ask(variables))
    if any(gpu.state != "ok" for gpu in reach.gpus):
        raise _UnknownError("it may open a GPU that is lost, or hidden from us")
    translated = variables.get(VISIBLE)
    if translated is None or not all(w.startswith(("GPU-", "MIG-")) for w in _words(translated)):
        translated = _translate(translated, _inner_order(gpu_map, reach.gpus, variables, ask))
    inside = {gpu.uuid for gpu in reach.gpus}
    indices: dict[str, int] = {}
    for uuid, index in _ordinals(gpu_map, ask({**variables, VISIBLE: translated})).items():
        # In that process, the list ends at the first UUID that it cannot open.
        if uuid not in inside:
            break
        indices[uuid] = index
    return indices


def _inner_order(
    gpu_map: GpuMap, gpus: Sequence[Gpu], variables: Mapping[str, str], ask: Ask
) -> list[str]:
    """The order in which the driver numbers these GPUs when it sees no others."""
    uuids = [str(gpu.uuid) for gpu in gpus]
    if len(gpus) == 1:
        return uuids
    # FASTEST_FIRST moves one card to the front, so a subset may have a different order.
    order = variables.get(ORDER)
    if order != "PCI_BUS_ID" and len({gpu.name for gpu in gpus}) > 1:
        raise _UnknownError(f"it has cards of several models, and {ORDER} is not PCI_BUS_ID")
    whole = _ordinals(gpu_map, ask({ORDER: "PCI_BUS_ID"} if order == "PCI_BUS_ID" else {}))
    if any(uuid not in whole for uuid in uuids):
        raise _UnknownError("the driver's order for its GPUs cannot be read from outside")
    return sorted(uuids, key=whole.__getitem__)


def _translate(visible: str | None, inside: Sequence[str]) -> str:
    """Replace the indices with UUIDs, because indices mean other GPUs outside that process."""
    if visible is None:
        return ",".join(inside)
    words = _words(visible)
    if all(re.fullmatch(r"-1|[0-9]{1,4}", word) for word in words):
        return ",".join(inside[n] if 0 <= n < len(inside) else "-1" for n in map(int, words))
    raise _UnknownError(f"its {VISIBLE} is neither plain numbers nor UUIDs")


def _words(visible: str) -> list[str]:
    return visible.removesuffix(",").split(",") if visible else []


def _ordinals(gpu_map: GpuMap, survey: Survey) -> dict[str, int]:
    """The CUDA index of each UUID, in the driver's order."""
    if survey.status.state != "up":
        raise _UnknownError(f"the CUDA driver gave no answer: {survey.status.reason}")
    # CUDA's UUID does not say whether it is a card's or a slice's.
    by_digits = {gpu.uuid[4:].lower(): gpu for gpu in gpu_map.devices() if gpu.uuid}
    ordinals = {}
    for sighting in survey.sightings:
        gpu = by_digits.get((sighting.uuid or "")[4:].lower())
        # Before driver 470 a slice has its card's UUID, so the slice cannot be identified.
        if gpu and not gpu.mig_enabled and sighting.index is not None:
            ordinals[str(gpu.uuid)] = sighting.index
    return ordinals

"""The map, numbered as another process numbers it. `gisagent list --pid` shows it."""

import time
from dataclasses import replace

from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.node.node import Node
from gisagent.owners.cuda_view import BASES, CudaView, cuda_view
from gisagent.owners.process import GpuPids, Process, read_environment, read_process
from gisagent.owners.sluid import slurm_job_id
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import quoted
from gisagent.util.threads import finishes, in_background

# Reading the environment of a process that is stuck in the driver blocks.
ENVIRONMENT_SECONDS = 10


def map_for_pid(node: Node, pid: int) -> GpuMap:
    """The map with that process's CUDA and torch indices, if known. Notes give the evidence."""
    machine = node.machine
    process = read_process(machine, pid)
    if process is None:
        raise UsageError(
            f"there is no process {pid} here, or it is hidden from you. "
            "Give its PID as `ps` shows it where you run this."
        )
    environment = in_background(read_environment, machine, process)
    if not finishes(environment, time.monotonic() + ENVIRONMENT_SECONDS):
        raise UnavailableError(f"process {pid} is stuck in the kernel. Look for XIDs in dmesg.")
    seen = _computes_on(node, pid)
    gpu_map, numbering = node.map(), node.settings.slurm_numbering
    view = cuda_view(machine, gpu_map, process, node.ask_cuda, seen=seen, slurm_numbering=numbering)
    slurm = process.cgroup.slurm
    job_id = slurm_job_id(machine, slurm, environment.result() or {}) if slurm else None
    notes = (_who(process, job_id), *_basis(view, [g for g in gpu_map.devices() if g.uuid in seen]))
    gpus = tuple(_renumbered(card, view) for card in gpu_map)
    return replace(gpu_map, gpus=gpus, cuda_environment=view.variables, notes=notes)


def _computes_on(node: Node, pid: int) -> set[str]:
    if not GpuPids(node.machine).look_up([pid]):
        return set()
    snapshot = node.snapshot()
    return {
        uuid
        for uuid, sample in snapshot.samples.items()
        if any(process.pid == pid and process.compute for process in sample.processes or ())
        # A card's list includes its slices' processes.
        and not any(card.uuid == uuid and card.mig_enabled for card in snapshot.map)
    }


def _renumbered(gpu: Gpu, view: CudaView) -> Gpu:
    number = view.indices.get(gpu.uuid or "")
    slices = tuple(_renumbered(part, view) for part in gpu.mig)
    return replace(gpu, index=replace(gpu.index, cuda=number, torch=number), mig=slices)


def _who(process: Process, job_id: str | None) -> str:
    cgroup = process.cgroup
    parts = [
        f"Process {process.pid} is {quoted(process.name)}",
        process.user and f"of user {quoted(process.user)}",
        job_id and f"in Slurm job {job_id}",
        cgroup.pod_uid and f"in pod {cgroup.pod_uid}",
        cgroup.container_id and f"in container {quoted(cgroup.container_id[:12])}",
    ]
    return f"{', '.join(filter(None, parts))}."


def _basis(view: CudaView, seen: list[Gpu]) -> list[str]:
    where = ", ".join(str(gpu.uuid if gpu.parent_uuid else gpu.bus_id) for gpu in seen)
    if view.basis == "unknown":
        unknown = f"Its CUDA and torch indices are unknown: {view.reason}."
        return [unknown, *([f"NVML sees it on {where}."] if seen else [])]
    return [
        f"The CUDA and torch indices are its own, by {BASES[view.basis]} (basis: {view.basis}). "
        "The other numbers are as this command sees them.",
        f"NVML sees it on {where}, which agrees."
        if seen
        else "NVML sees it on no GPU, so this is unchecked: it may yet change its variables.",
    ]

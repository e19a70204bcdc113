"""Chooses the GPUs to load, and gives the reason for each one that is skipped."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from gisagent.mapping.slurm_env import job_gpu_indices
from gisagent.model.gpu_map import Gpu, GpuMap, sick_cards
from gisagent.model.report_results import Reason, Verdict
from gisagent.model.sighting import BROKEN
from gisagent.model.snapshot import Snapshot
from gisagent.owners.process import GpuPids
from gisagent.sources.machine import Machine
from gisagent.stress.causes import broken, ended
from gisagent.util.errors import UnavailableError

# Desktop programs that the driver may list as compute processes. Names are cut to 15 characters.
DESKTOP = re.compile(
    r"(gnome|kwin|plasma|cosmic|mutter|xdg|snapd)[-_].*|plasmashell|Xorg|Xwayland|Hyprland|sway"
    r"|nautilus|ptyxis|gjs|chrome|chromium.*|firefox.*|msedge|brave|code|electron|steamwebhelper"
)


@dataclass(frozen=True)
class Target:
    gpu: Gpu
    # Set if the GPU is skipped.
    skipped: Verdict | None = None
    warnings: tuple[Reason, ...] = ()
    desktop_pids: frozenset[int] = frozenset()
    # The compute instances of one MIG GPU instance share its memory.
    memory_sharers: int = 1


def label(gpu: Gpu) -> str:
    """A GPU's name with its torch index, nvidia-smi index and location."""
    numbers = {"torch": gpu.index.torch, "nvidia-smi": gpu.index.nvidia_smi}
    parts = [f"{name} {number}" for name, number in numbers.items() if number is not None]
    parts.append(place(gpu))
    return f"{gpu.name or 'GPU'} ({', '.join(parts)})"


def place(gpu: Gpu) -> str:
    if gpu.parent_uuid and (uuid := gpu.uuid):
        # Before driver 470 a slice is MIG-GPU-<its card's UUID>/<instance>/<instance>.
        return uuid[:12] + uuid[uuid.find("/") :] if "/" in uuid else uuid[:12]
    return str(gpu.bus_id or "bus ID unknown")


def all_ours(gpu_map: GpuMap, offered: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that need a verdict when the user selects none.

    These can be more than CUDA has ``offered``: it omits broken cards, and if it uses a MIG slice,
    it omits every other slice and card.
    """
    seen = [card for card in gpu_map if card.state != "hidden" and not _only_in_dcgm(card)]
    listed = gpu_map.cuda_environment.get("CUDA_VISIBLE_DEVICES")
    allocated = job_gpu_indices(os.environ)
    if listed is None and allocated is None:
        return [*offered, *seen]
    entries = set((listed or "").split(","))
    named = [gpu for gpu in loadable(seen) if gpu.uuid in entries]
    # CUDA renumbers the remaining cards, so only a low count shows that a broken card is ours.
    promised = len(allocated or ()) if listed is None else sum(map(str.isdecimal, entries))
    # If CUDA is down it offers no cards, so its count proves nothing.
    short = promised > len(offered) if _cuda_down(gpu_map) is None else promised >= len(seen)
    given = (card for card in seen if short or card.index.slurm in (allocated or ()))
    # A card that CUDA numbers is ours even if NVML finds it broken.
    certain = (g for g in offered if g.state not in BROKEN or g.index.cuda is not None)
    return [*certain, *named, *(card for card in given if card.state in BROKEN)]


def _cuda_down(gpu_map: GpuMap) -> str | None:
    cuda = gpu_map.sources.get("cuda")
    return str(cuda.reason) if cuda and cuda.state != "up" else None


def _only_in_dcgm(card: Gpu) -> bool:
    """True if only DCGM sees the card. A host engine also sees other containers' cards."""
    index = card.index
    return index.dcgm is not None and index.nvml is None and index.minor is None


def loadable(selected: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Replace each card in MIG mode with its slices: the card itself cannot run work."""
    return tuple(dict.fromkeys(part for gpu in selected for part in gpu.mig or (gpu,)))


def nothing_to_load(gpu_map: GpuMap) -> UnavailableError:
    causes = [f"{name}: {s.reason}" for name, s in gpu_map.sources.items() if s.reason]
    step = "Run `gisagent doctor`, or try it out with --simulate."
    lines = ["there is no GPU to load.", *gpu_map.notes, *sick_cards(gpu_map), *causes, step]
    return UnavailableError("\n".join(lines))


def choose(gpus: Sequence[Gpu], snapshot: Snapshot, machine: Machine, named: bool) -> list[Target]:
    pids = {p.pid for sample in snapshot.samples.values() for p in sample.processes or ()}
    known = GpuPids(machine).look_up(sorted(pids))
    desktop = frozenset(pid for pid, each in known.items() if DESKTOP.fullmatch(each.name or ""))
    memories = [(gpu.parent_uuid or place(gpu), gpu.gpu_instance_id) for gpu in gpus]
    return [
        Target(gpu, *_access(gpu, snapshot, desktop, named), desktop, memories.count(memory))
        for gpu, memory in zip(gpus, memories, strict=True)
    ]


def computing(snapshot: Snapshot, gpu: Gpu, desktop: frozenset[int]) -> list[int] | None:
    """The PIDs of a GPU's compute processes, except the desktop's. None if unknown."""
    sample = snapshot.samples.get(gpu.uuid or "")
    if sample is None or sample.processes is None:
        return None
    return sorted({process.pid for process in sample.processes if process.compute} - desktop)


def shared(message: str) -> Reason:
    step = "Its speed is not compared with other cards'. For that, run again when it is idle."
    return Reason("shared", message, step)


def _access(
    gpu: Gpu, snapshot: Snapshot, desktop: frozenset[int], named: bool
) -> tuple[Verdict | None, tuple[Reason, ...]]:
    """The verdict if the GPU must be skipped, or else any warnings about it."""
    if skipped := _out_of_reach(gpu, snapshot.map):
        return skipped, ()
    others = computing(snapshot, gpu, desktop)
    if others is None:
        message = "the driver does not say whether other processes use this GPU"
        return None, (Reason("processes_unknown", message, "Check that it was idle."),)
    if not others:
        return None, ()
    message = f"another process is using this GPU (PID {', '.join(map(str, others[:5]))})"
    if named:
        return None, (shared(message),)
    step = f"Wait for it to end, or load the GPU anyway with --uuid {gpu.uuid}."
    return ended("inconclusive", "skipped", f"skipped: {message}", step), ()


def _out_of_reach(gpu: Gpu, gpu_map: GpuMap) -> Verdict | None:
    if gpu.state in BROKEN:
        return broken(gpu.state)
    if gpu.state != "ok" or gpu.uuid is None:
        message = f"skipped: it is {gpu.state}" + (f" ({gpu.reason})" if gpu.reason else "")
        return ended("inconclusive", "skipped", message, "See `gisagent list`.")
    if gpu.mig_enabled and not gpu.parent_uuid:
        message = "skipped: it is in MIG mode and has no slices"
        return ended("inconclusive", "skipped", message, "Create a slice, or leave MIG mode.")
    # A worker pinned by UUID could open any card, but this variable may be the scheduler's only
    # isolation. CUDA numbers only one of several listed slices, so match slices by UUID.
    allowed = gpu_map.cuda_environment.get("CUDA_VISIBLE_DEVICES")
    if allowed is not None and gpu.index.cuda is None and gpu.uuid not in allowed.split(","):
        if down := _cuda_down(gpu_map):
            message = f"skipped: only CUDA can tell if CUDA_VISIBLE_DEVICES allows it, and {down}"
            return ended("inconclusive", "skipped", message, "Run `gisagent doctor`.")
        numbered = any(other.index.cuda is not None for other in gpu_map.devices())
        cause = "leaves it out" if numbered else "is set, and CUDA offers no GPU"
        message = f"skipped: CUDA_VISIBLE_DEVICES {cause}"
        step = "Unset the variable if the card is yours to use; `gisagent list` shows its effect."
        return ended("inconclusive", "skipped", message, step)
    return None

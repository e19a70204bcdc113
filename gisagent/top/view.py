"""What one frame shows, as plain values. None is unknown."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gisagent.model.gpu_map import Gpu
from gisagent.model.health import Health, Problem

# A reading's past, oldest first. None stands for a time without a reading.
Bars = tuple[float | None, ...]


@dataclass(frozen=True)
class ProcessView:
    pid: int
    command: str | None = None
    user: str | None = None
    # Its job, pod or container, as in "job 4242". None if it is in none that we can see.
    owner: str | None = None
    # This GPU's cuda:N inside the process.
    cuda_index: int | None = None
    memory_bytes: int | None = None
    # False for a process that only draws, and so has no cuda:N.
    compute: bool = True


@dataclass(frozen=True)
class GpuView:
    """A card or a slice. Only a card has a history, health and slices."""

    gpu: Gpu
    # By field name. A reading that is unknown has no key.
    values: Mapping[str, float] = field(default_factory=dict)
    # None where they cannot be listed.
    processes: tuple[ProcessView, ...] | None = ()
    history: Mapping[str, Bars] = field(default_factory=dict)
    health: Health = Health("unknown")
    # Why it gives no readings, if it gives none.
    reason: str | None = None
    slices: tuple["GpuView", ...] = ()


@dataclass(frozen=True)
class NodeView:
    host: str
    simulated: bool = False
    # The wall clock at the reading. None before the first.
    time: float | None = None
    cards: tuple[GpuView, ...] = ()
    # The sources that gave the readings, with their versions.
    sources: tuple[str, ...] = ()
    health_from_daemon: bool = False
    # Those that belong to no card.
    problems: tuple[Problem, ...] = ()
    # Sentences that say why something is missing.
    notes: tuple[str, ...] = ()
    bar_seconds: float | None = None

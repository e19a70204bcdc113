"""One source's list of the node's GPUs, before the sources are joined."""

from dataclasses import dataclass
from typing import Literal

from gisagent.model.bus_id import BusId

# "earlier" is a long-running process's memory of a card that no source shows any more.
Source = Literal["nvml", "dcgm", "nvidia_smi", "cuda", "minor", "earlier"]
GpuState = Literal["ok", "lost", "unresponsive", "hidden"]
BROKEN = ("lost", "unresponsive")


@dataclass(frozen=True)
class Sighting:
    """One card or MIG slice, as one source sees it."""

    source: Source
    index: int | None
    bus_id: BusId | None
    uuid: str | None
    name: str | None = None
    state: GpuState = "ok"
    reason: str | None = None
    minor: int | None = None
    memory_total_bytes: int | None = None
    mig_enabled: bool = False
    # Set for a MIG slice, whose bus ID is its card's.
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None


@dataclass(frozen=True)
class SourceStatus:
    """``absent``: not on this node. ``down``: there, and failing. ``off``: by a setting."""

    state: Literal["up", "down", "absent", "off"]
    reason: str | None = None
    version: str | None = None
    # DCGM only: "host_engine" or "embedded".
    mode: str | None = None

    def to_json(self) -> dict[str, str]:
        return {key: value for key, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Survey:
    """A source's whole answer."""

    status: SourceStatus
    sightings: tuple[Sighting, ...] = ()

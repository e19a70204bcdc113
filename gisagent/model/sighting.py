"""One source's list of the node's GPUs, before the sources are joined."""

import re
from dataclasses import dataclass
from typing import Literal

from gisagent.model.bus_id import BusId

# "earlier" is a long-running process's memory of a card that no source shows any more.
Source = Literal["nvml", "dcgm", "nvidia_smi", "cuda", "minor", "earlier"]
GpuState = Literal["ok", "lost", "unresponsive", "hidden"]
BROKEN = ("lost", "unresponsive")
# What a technician or a vendor knows a card by: attributes of both `Sighting` and `Gpu`.
IDENTITY = ("serial", "part_number", "vbios", "module_id")


def prefixed_uuid(uuid: str) -> str:
    """A UUID as every source gives it. On a Jetson, NVML leaves out the prefix."""
    bare = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", uuid, re.IGNORECASE)
    return f"GPU-{uuid}" if bare else uuid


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
    serial: str | None = None
    part_number: str | None = None
    vbios: str | None = None
    # Its slot on a board of several GPUs, such as an HGX.
    module_id: int | None = None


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

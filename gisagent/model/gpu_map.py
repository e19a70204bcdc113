"""The map: every GPU with all its numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from gisagent.model.bus_id import BusId
from gisagent.model.sighting import BROKEN, IDENTITY, GpuState, SourceStatus


@dataclass(frozen=True)
class Indices:
    """A GPU's number in each numbering; None where it has none, or none that is certain."""

    nvml: int | None = None
    nvidia_smi: int | None = None
    cuda: int | None = None
    torch: int | None = None
    dcgm: int | None = None
    minor: int | None = None
    slurm: int | None = None

    def to_json(self) -> dict[str, int | None]:
        return dict(vars(self))


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG slice of one. A slice has a ``parent_uuid``, and only CUDA numbers it."""

    uuid: str | None
    bus_id: BusId | None
    name: str | None
    index: Indices = Indices()
    state: GpuState = "ok"
    reason: str | None = None
    memory_total_bytes: int | None = None
    mig_enabled: bool = False
    mig: tuple["Gpu", ...] = ()
    parent_uuid: str | None = None
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    # These four are a card's only.
    serial: str | None = None
    part_number: str | None = None
    vbios: str | None = None
    # Its slot on a board of several GPUs, such as an HGX.
    module_id: int | None = None

    @property
    def card_uuid(self) -> str | None:
        """Its own UUID, or that of a slice's card."""
        return self.parent_uuid or self.uuid

    @property
    def profile(self) -> str | None:
        """A slice's shape, such as ``1g.10gb``."""
        _, found, profile = (self.name or "").rpartition("MIG ")
        return profile if found and self.parent_uuid else None

    @property
    def identity(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in IDENTITY}

    def to_json(self) -> dict[str, Any]:
        common = {
            "uuid": self.uuid,
            "bus_id": self.bus_id and str(self.bus_id),
            "name": self.name,
            "state": self.state,
            "reason": self.reason,
            "memory_total_bytes": self.memory_total_bytes,
            "index": self.index.to_json(),
        }
        if self.parent_uuid is None:
            slices = [part.to_json() for part in self.mig]
            return {**common, **self.identity, "mig_enabled": self.mig_enabled, "mig": slices}
        return {
            **common,
            "parent_uuid": self.parent_uuid,
            "profile": self.profile,
            "gpu_instance_id": self.gpu_instance_id,
            "compute_instance_id": self.compute_instance_id,
        }


def usual_number(card: Gpu) -> int | None:
    """The index that people know a card by. Its other indices are compared with this one."""
    return card.index.nvml if card.index.nvidia_smi is None else card.index.nvidia_smi


@dataclass(frozen=True)
class Conflict:
    """Sources that disagree. The number in doubt is left out of the map."""

    source: str
    bus_id: BusId | None
    message: str


@dataclass(frozen=True)
class GpuMap(Sequence[Gpu]):
    """The node's cards in PCI order. A card's position here is none of its numbers."""

    gpus: tuple[Gpu, ...] = ()
    conflicts: tuple[Conflict, ...] = ()
    host: str = ""
    simulated: bool = False
    sources: Mapping[str, SourceStatus] = field(default_factory=dict)
    # The CUDA_* variables under which the CUDA and torch indices hold.
    cuda_environment: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # The setting of that name, which decides what a bare Slurm index means.
    slurm_numbering: str | None = None

    @overload
    def __getitem__(self, position: int) -> Gpu: ...
    @overload
    def __getitem__(self, position: slice) -> Sequence[Gpu]: ...
    def __getitem__(self, position: int | slice) -> Gpu | Sequence[Gpu]:
        return self.gpus[position]

    def __len__(self) -> int:
        return len(self.gpus)

    def devices(self) -> Iterator[Gpu]:
        """Each card, followed by its slices."""
        for card in self.gpus:
            yield card
            yield from card.mig

    def find(self, uuid: str) -> Gpu | None:
        return next((gpu for gpu in self.devices() if gpu.uuid == uuid), None)

    def card_of(self, gpu: Gpu) -> Gpu:
        """The card that holds a slice; a card is its own."""
        return (self.find(gpu.parent_uuid) if gpu.parent_uuid else None) or gpu

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": 1,
            "host": self.host,
            "simulated": self.simulated,
            "sources": {name: status.to_json() for name, status in self.sources.items()},
            "cuda_environment": dict(self.cuda_environment),
            "gpus": [gpu.to_json() for gpu in self.gpus],
            "conflicts": [dict(vars(conflict)) for conflict in self.conflicts],
            "notes": list(self.notes),
        }


def state_sentence(card: Gpu) -> str:
    return f"{card.bus_id or 'A card'} is {card.state}: {card.reason}."


def sick_cards(gpu_map: GpuMap) -> list[str]:
    """A sentence for each. One such card is often why a whole source does not answer."""
    return [state_sentence(card) for card in gpu_map if card.state in BROKEN]

"""A simulated node's description: what is in it, and what will go wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gisagent.model.bus_id import BusId

FAULT_KINDS = (
    *("lost", "vanished", "hang", "crash", "xid", "kernel_xid", "reading", "count"),
    *("counter_reset", "no_access", "no_driver", "version_mismatch", "cuda_fails", "repartition"),
    *("driver_hang", "call_fails", "no_kernel_log", "kernel_line"),
)
# The simulated host engine and the stress worker define their own kinds under these.
FAULT_FAMILIES = ("dcgm_", "worker_")


@dataclass(frozen=True)
class Slice:
    uuid: str
    profile: str
    gpu_instance_id: int
    compute_instance_id: int
    memory_bytes: int


@dataclass(frozen=True)
class Card:
    uuid: str
    bus_id: BusId
    name: str
    minor: int
    dcgm_id: int
    # Its position in CUDA's default order, which cannot be computed from other fields.
    cuda_rank: int
    # At idle, by field name.
    readings: Mapping[str, float]
    slices: tuple[Slice, ...] = ()
    gpm: bool = False
    serial: str | None = None
    part_number: str | None = None
    vbios: str | None = None
    module_id: int | None = None
    # As on a Jetson: only CUDA gives it a PCI address, and NVML's UUID has no prefix.
    integrated: bool = False
    compute_capability: tuple[int, int] = (9, 0)
    sms: int = 132

    @property
    def nvml_uuid(self) -> str:
        return self.uuid.removeprefix("GPU-") if self.integrated else self.uuid

    @property
    def brand(self) -> int:
        """An ``nvmlBrandType_t``."""
        return 5 if "GeForce" in self.name else 2 if "Tesla" in self.name else 14

    @property
    def inforom(self) -> Mapping[str, str]:
        """The versions of its InfoROM's image and objects, as on a real H100."""
        return {"image": "G520.0200.00.05", "oem": "2.1", "ecc": "7.16"} if self.serial else {}


@dataclass(frozen=True)
class DcgmSpec:
    version: str
    host_engine: bool
    nvswitches: int = 0
    # Those that DCGM can read: NVIDIA's Grace.
    cpus: int = 0


@dataclass(frozen=True)
class Fault:
    """A fault. Times are relative to the start in a description, and monotonic once it runs."""

    kind: str
    uuid: str | None
    details: Mapping[str, Any] = field(default_factory=dict)
    start: float = 0
    end: float | None = None


@dataclass(frozen=True)
class Load:
    """A process on a card or slice. The last four describe a made-up PID's /proc files."""

    uuid: str
    pid: int
    utilization: float = 1.0
    memory_bytes: int = 0
    compute: bool = True
    name: str | None = None
    uid: int | None = None
    cgroup: str | None = None
    environ: Mapping[str, str] | None = None


@dataclass(frozen=True)
class NodeSpec:
    name: str
    driver_version: str
    dcgm: DcgmSpec | None
    cards: tuple[Card, ...]
    # The minors that a process may open; None is all.
    visible: tuple[int, ...] | None = None
    faults: tuple[Fault, ...] = ()

    @property
    def driver_major(self) -> int:
        return int(self.driver_version.split(".")[0])

    @property
    def cuda_version(self) -> int:
        """As NVML gives it. Only the major number follows the driver's."""
        return (
            13_000 if self.driver_major >= 580 else 12_000 if self.driver_major >= 525 else 11_000
        )

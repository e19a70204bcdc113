"""The node's readings at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.health import Problem
from gisagent.model.xid import XidKind


@dataclass(frozen=True)
class GpuProcess:
    """A process on a GPU. Its PID is the driver's: in a container, that is the host's."""

    pid: int
    compute: bool = True
    # In a detailed snapshot, the most that it held since the snapshot before.
    memory_bytes: int | None = None
    # Detailed snapshots only: means since the snapshot before.
    sm_utilization_ratio: float | None = None
    memory_utilization_ratio: float | None = None


@dataclass(frozen=True)
class Sample:
    """One card's or slice's readings, by `Field` name. A reading that is unknown has no key."""

    monotonic: float
    values: Mapping[str, float]
    # Which of "dcgm" and "nvml" gave each value.
    sources: Mapping[str, str] = field(default_factory=dict)
    # The values read in this very round; the rest have a slower cadence and are carried over.
    fresh: frozenset[str] = frozenset()
    # Detailed snapshots only: the lowest and highest value since the snapshot before.
    extremes: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # None where the list cannot be read. A card's list includes its slices' processes.
    processes: tuple[GpuProcess, ...] | None = None
    # The readings that the driver answers with an error, and not with "not supported".
    failed: frozenset[str] = frozenset()
    # The readings whose rows are optional. They are in none of the above.
    optional: Mapping[str, float | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Listening:
    """The latest time, on the monotonic clock, in which none of a card's XIDs could be missed."""

    since: float
    until: float
    # All the XIDs counted so far came before this.
    read: float


@dataclass(frozen=True)
class Snapshot:
    """A GPU that is lost or hung has no sample; the map says why."""

    time: float
    monotonic: float
    map: GpuMap
    samples: Mapping[str, Sample]
    # By card, then by code, since the node was opened. No key where XIDs cannot be seen.
    xids: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    # By (source, kind) since the node was opened: "invalid_value", "timeout", "crash", "failure".
    errors: Mapping[tuple[str, str], int] = field(default_factory=dict)
    # By card. One that has XID counts and no key here has been listened to all along.
    listening: Mapping[str, Listening] = field(default_factory=dict)
    boot_id: str | None = None
    # `xids` again, with what came with each code, and the latest last.
    xid_kinds: Mapping[str, Mapping[XidKind, int]] = field(default_factory=dict)
    # The NVSwitches' errors. Their lines name no card.
    sxids: Mapping[XidKind, int] = field(default_factory=dict)
    # By card: the problems that it shows now. Only a `WatchedNode` gives them.
    problems: Mapping[str, tuple[Problem, ...]] = field(default_factory=dict)

    def xids_of(self, gpu: Gpu) -> dict[XidKind, int]:
        """The XIDs and SXids that are charged to a card or slice, since the node was opened."""
        card = gpu.card_uuid or ""
        kinds = self.xid_kinds.get(card) or {
            XidKind(code): count for code, count in self.xids.get(card, {}).items()
        }
        return {**self.sxids, **{kind: n for kind, n in kinds.items() if kind.concerns(gpu)}}


@dataclass(frozen=True)
class Reading:
    """NVML's raw values for one card or slice in one round, not yet checked or merged."""

    values: Mapping[str, float]
    extremes: Mapping[str, tuple[float, float]]
    processes: tuple[GpuProcess, ...] | None
    # As in `Sample`, of the readings that were asked for in this round.
    failed: frozenset[str] = frozenset()
    texts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CardReply:
    """The collector's answer for a card and its slices, by UUID."""

    readings: Mapping[str, Reading]
    # New since the last reply; None where the card cannot announce them.
    xids: tuple[XidKind, ...] | None = None
    # Why the card is lost, if it is.
    lost: str | None = None
    # Since when this collector has listened for the card's XIDs, on the monotonic clock.
    listening_since: float = 0.0

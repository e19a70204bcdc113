"""What the daemon knows of its node: one frozen value for each round, which scrapes read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.health import Health, Problem
from gisagent.model.snapshot import Sample, Snapshot
from gisagent.model.xid import XidKind, new_xids
from gisagent.node.nvml import CollectorFault

UNKNOWN = Health("unknown")
MAX_RECENT_XIDS = 1_000


def fresh_seconds(interval: float) -> float:
    """How long a reading is served."""
    return max(10.0, 3 * interval)


@dataclass(frozen=True)
class XidRecord:
    """A card's errors of one kind."""

    count: int
    last_time: float
    # When the latest of them came, on the monotonic clock.
    recent: tuple[float, ...]


XidRecords = Mapping[XidKind, XidRecord]


def with_new_xids(before: Mapping[str, XidRecords], snapshot: Snapshot) -> dict[str, XidRecords]:
    """`NodeState.xids` after this snapshot."""
    cards = {**before, **{uuid: {} for uuid in snapshot.xids.keys() - before.keys()}}
    for uuid, counts in snapshot.xid_kinds.items():
        old = cards[uuid]
        records = {kind: old.get(kind, XidRecord(0, 0, ())) for kind in counts}
        for kind, new in new_xids({k: r.count for k, r in old.items()}, counts).items():
            recent = records[kind].recent + (snapshot.monotonic,) * min(new, MAX_RECENT_XIDS)
            records[kind] = XidRecord(counts[kind], snapshot.time, recent[-MAX_RECENT_XIDS:])
        for kind, record in records.items():
            if fewer := record.count - counts[kind]:
                records[kind] = XidRecord(counts[kind], record.last_time, record.recent[:-fewer])
        cards[uuid] = records
    return cards


@dataclass(frozen=True)
class NodeState:
    map: GpuMap
    # Of the last round; None before the first.
    monotonic: float | None = None
    paused: bool = False
    samples: Mapping[str, Sample] = field(default_factory=dict)
    # When each card last gave a sample.
    answered: Mapping[str, float] = field(default_factory=dict)
    # By UUID; by bus ID for a card that gives none.
    health: Mapping[str, Health] = field(default_factory=dict)
    # Those that belong to no card in the map, such as one that has gone.
    node_problems: tuple[Problem, ...] = ()
    # By card, with the latest kind last. No key where XIDs cannot be seen.
    xids: Mapping[str, XidRecords] = field(default_factory=dict)
    sxids: Mapping[XidKind, int] = field(default_factory=dict)
    errors: Mapping[tuple[str, str], int] = field(default_factory=dict)
    mapping_changes: int = 0
    expected_sources: frozenset[str] = frozenset()
    # Whether the loop itself has fallen behind, so that nothing here is known any more.
    stale: bool = False

    def as_of(self, now: float, interval: float) -> "NodeState":
        """This state without the readings that are too old to serve."""
        oldest = now - fresh_seconds(interval)
        stale = self.monotonic is None or self.monotonic < oldest
        if self.paused or stale:
            # Nothing has shown that an open problem has ended.
            health = {key: replace(known, state="unknown") for key, known in self.health.items()}
            return replace(self, samples={}, health=health, stale=stale)
        samples = {uuid: s for uuid, s in self.samples.items() if s.monotonic >= oldest}
        return replace(self, samples=samples)

    @property
    def cards(self) -> dict[str, Gpu]:
        """The cards whose UUID is known, by UUID."""
        return {card.uuid: card for card in self.map if card.uuid}

    @property
    def card_samples(self) -> dict[str, Sample]:
        """The samples of whole cards, without those of MIG slices."""
        return {uuid: self.samples[uuid] for uuid in self.cards if uuid in self.samples}

    @property
    def driver_version(self) -> str | None:
        nvml = self.map.sources.get("nvml")
        return nvml.version if nvml else None

    @property
    def not_ready(self) -> str | None:
        if self.paused:
            return "paused"
        if self.samples:
            return None
        nvml = self.map.sources.get("nvml")
        cause = f": {nvml.reason}" if isinstance(nvml, CollectorFault) else ""
        return f"no fresh readings{cause}"

    def is_up(self, card: Gpu) -> bool | None:
        """Whether the card answers; None if the daemon is not asking, or cannot."""
        if self.paused or self.stale:
            return None
        if card.uuid in self.samples:
            return True
        blind = isinstance(self.map.sources.get("nvml"), CollectorFault)
        return None if blind and card.state == "ok" else False

    def health_of(self, card: Gpu) -> Health:
        return self.health.get(card.uuid or str(card.bus_id), UNKNOWN)

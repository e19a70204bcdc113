"""Turns snapshots into the daemon's state, and logs what changed."""

from dataclasses import replace

from gisagent.daemon.log import Level, Log
from gisagent.daemon.metrics.peaks import Peaks
from gisagent.daemon.state import NodeState, fresh_seconds, with_new_xids
from gisagent.health.monitor import HealthMonitor
from gisagent.health.xids import describe_xid
from gisagent.model.field import Fields
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.health import Health, Problem, health_of
from gisagent.model.snapshot import Sample, Snapshot
from gisagent.model.xid import XidKind, new_xids
from gisagent.node.nvml import CollectorFault
from gisagent.settings import Settings

_READABLE = ("ok", "hidden")


class StateBuilder:
    """Builds a `NodeState` from each snapshot. Only the loop calls it.

    Any thread may read ``state`` and ``peaks``.
    """

    def __init__(
        self, settings: Settings, fields: Fields, monitor: HealthMonitor, log: Log
    ) -> None:
        self._monitor, self._log = monitor, log
        self._fresh_seconds = fresh_seconds(settings.interval)
        named = {"dcgm"} if settings.dcgm_host not in ("auto", "off") else set()
        self.state = NodeState(
            GpuMap(host=settings.host, simulated=settings.simulated),
            expected_sources=frozenset({"nvml", *named}),
        )
        self.peaks = Peaks(fields)
        self._xids: dict[str, dict[XidKind, int]] = {}

    def observe(self, snapshot: Snapshot) -> None:
        before = self.state
        if snapshot.map is not before.map and snapshot.map != before.map:
            before = self._follow(snapshot.map)
        samples: dict[str, Sample] = {}
        oldest = snapshot.monotonic - self._fresh_seconds
        recent = {uuid: s for uuid, s in before.samples.items() if s.monotonic >= oldest}
        for card in snapshot.map:
            # One round that is missed, as when a collector is replaced, leaves no gap.
            earlier = recent if card.state == "ok" else {}
            for gpu in (card, *card.mig) if card.state in _READABLE else ():
                uuid = gpu.uuid or ""
                if sample := snapshot.samples.get(uuid) or earlier.get(uuid):
                    samples[uuid] = sample
        cards = {card.uuid: card for card in snapshot.map if card.uuid}
        answers = {uuid: snapshot.samples[uuid] for uuid in cards if uuid in snapshot.samples}
        self.peaks.add(answers, snapshot.monotonic)
        for uuid, card in cards.items():
            self._log_xids(uuid, card, snapshot)
        self.state = NodeState(
            snapshot.map,
            snapshot.monotonic,
            samples=samples,
            answered={**before.answered, **{uuid: s.monotonic for uuid, s in answers.items()}},
            health={
                card.uuid or str(card.bus_id): self._health(card, card.uuid in samples)
                for card in snapshot.map
            },
            xids=with_new_xids(before.xids, snapshot),
            sxids=snapshot.sxids,
            node_problems=self._node_problems(),
            errors=dict(snapshot.errors),
            mapping_changes=before.mapping_changes,
            expected_sources=before.expected_sources,
        )

    def pause(self) -> None:
        self.state = replace(self.state, paused=True, samples={})

    def resume(self) -> None:
        self.state = replace(self.state, paused=False)

    def _follow(self, gpu_map: GpuMap) -> NodeState:
        before = self.state
        working = {name for name, status in gpu_map.sources.items() if status.state == "up"}
        expected = before.expected_sources | working
        for name, status in gpu_map.sources.items():
            earlier = before.map.sources.get(name)
            new_fault = isinstance(status, CollectorFault) and status != earlier
            if earlier is None or earlier.state != status.state or new_fault:
                level: Level = "warning" if name in expected - working else "info"
                detail = status.reason or status.version
                self._log(level, f"{name} is {status.state}{f': {detail}' if detail else ''}")
        states = {card.bus_id or card.uuid: card.state for card in before.map}
        for card in gpu_map:
            if states.get(card.bus_id or card.uuid, "ok") != card.state:
                level = "info" if card.state == "ok" else "warning"
                reason = f": {card.reason}" if card.reason else ""
                self._log(level, f"{card.uuid or card.bus_id} is {card.state}{reason}")
        for conflict in set(gpu_map.conflicts) - set(before.map.conflicts):
            self._log("warning", f"the sources disagree: {conflict.message}")
        if not gpu_map and before.monotonic is None:
            self._log("warning", "no GPU was found. To try gisagent without one, add --simulate.")
        changed = bool(before.map) and _renumbered(before.map, gpu_map)
        return replace(
            before, mapping_changes=before.mapping_changes + changed, expected_sources=expected
        )

    def _log_xids(self, uuid: str, card: Gpu, snapshot: Snapshot) -> None:
        earlier, self._xids[uuid] = self._xids.get(uuid, {}), snapshot.xids_of(card)
        new = new_xids(earlier, self._xids[uuid])
        for xid in (describe_xid(kind) for kind in new if not kind.switch):
            self._log("warning", f"{uuid} had XID {xid.code}: {xid.meaning}")

    def _node_problems(self) -> tuple[Problem, ...]:
        problems = self._monitor.own_problems
        for problem in problems:
            if problem not in self.state.node_problems:
                self._log("warning", f"{problem.message}. {problem.next_step}")
        return problems

    def _health(self, card: Gpu, sampled: bool) -> Health:
        health = health_of(self._monitor.card_problems(card), known=sampled)
        logged = {(p.code, p.xid) for p in self.state.health_of(card).problems}
        for problem in health.problems:
            if (problem.code, problem.xid) not in logged:
                self._log(
                    "warning", f"{card.uuid or card.bus_id}: {problem.message}. {problem.next_step}"
                )
        return health


def _renumbered(before: GpuMap, after: GpuMap) -> bool:
    """A source that merely stops answering, and takes its numbers along, changes nothing."""
    old, new = (
        {gpu.uuid: vars(gpu.index) for gpu in gpu_map.devices() if gpu.state != "lost"}
        for gpu_map in (before, after)
    )
    return old.keys() != new.keys() or any(
        None not in (number, new[uuid][kind]) and number != new[uuid][kind]
        for uuid, numbers in old.items()
        for kind, number in numbers.items()
    )

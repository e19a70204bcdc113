"""A node's health over time: each card's, and the problems that belong to no card in the map."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from gisagent.health.card_watch import CardMemory, CardWatch, dated
from gisagent.health.dcgm_incidents import problem_of, states_among, xid_of
from gisagent.health.evidence import NO_EXPECTATIONS, Evidence, Expectations
from gisagent.health.failed_tests import StressRun
from gisagent.health.rules import BY_CODE
from gisagent.health.xids import xid_problems
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.health import Action, DcgmCheck, NodeFacts, Problem
from gisagent.model.snapshot import Snapshot
from gisagent.model.xid import XidKind, by_code, new_xids

# The fabric manager, and with it CUDA, may take this long to start after a boot.
BOOT_SECONDS = 300
FEWEST_FELLOWS = 3
# Links are read every 10 s, so a change of MIG mode shows in them later.
SETTLING_SECONDS = 30


@dataclass(frozen=True)
class NodeMemory:
    boot_id: str | None = None
    driver_load: str | None = None
    # By UUID; by bus ID for a card that has never given one.
    cards: Mapping[str, CardMemory] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
    # By card, the XIDs that DCGM's check named last. It goes on naming one that was cleared.
    dcgm_xids: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


class HealthMonitor:
    def __init__(self, expected: Expectations, memory: NodeMemory) -> None:
        self._expected = expected
        self._boot_id, self._driver_load = memory.boot_id, memory.driver_load
        self._cards = {key: CardWatch(card) for key, card in memory.cards.items()}
        self.own_problems = memory.problems
        self._xids: dict[str, dict[XidKind, int]] = {}
        self._dcgm_xids = memory.dcgm_xids
        self._map, self._time = GpuMap(), 0.0
        self._booted = False
        self.dcgm: DcgmCheck | None = None

    @property
    def memory(self) -> NodeMemory:
        cards = {key: watch.memory for key, watch in self._cards.items()}
        return NodeMemory(
            self._boot_id, self._driver_load, cards, self.own_problems, self._dcgm_xids
        )

    @property
    def unsettled(self) -> bool:
        """Whether a card shows a slowdown that has not yet lasted long enough to count."""
        return any(watch.unsettled for watch in self._cards.values())

    def observe(self, snapshot: Snapshot, facts: NodeFacts) -> None:
        self._follow_restarts(snapshot.boot_id, facts.driver_load)
        self._map, self._time = snapshot.map, snapshot.time
        self._booted, self.dcgm = (facts.uptime_seconds or 0) > BOOT_SECONDS, facts.dcgm
        self._follow_mig(snapshot)
        fellows = self._nvlinks_by_model(snapshot)
        for card in snapshot.map:
            watch = self._watch(card)
            if watch.evidence.state == "lost" and card.state == "ok":
                watch.start_afresh({"reset"})
            sample = snapshot.samples.get(card.uuid or "")
            incidents = self.dcgm.cards.get(card.uuid or "") if self.dcgm else None
            links = fellows.get(card.name, [0])
            node = Evidence(
                card.state,
                # The lower median: two cards with a bridge and two without are all sound.
                usual_nvlinks=sorted(links)[(len(links) - 1) // 2],
                best_nvlinks=max(links),
                vbios=card.vbios,
                booted=self._booted,
                cuda_failure=facts.cuda_failure if card.state == "ok" else None,
                incidents=states_among(incidents) if sample and incidents is not None else None,
                expected=self._expected,
            )
            watch.observe(card, sample, node, snapshot.monotonic, snapshot.time)
            if card.uuid:
                self._follow_xids(card.uuid, snapshot.xids_of(card))
            if card.uuid and incidents is not None and card.state != "hidden":
                self._follow_dcgm_xids(card.uuid, filter(None, map(xid_of, incidents)))
        self.own_problems = self.node_problems(self._expected)

    def shown(self) -> dict[str, tuple[Problem, ...]]:
        """By card: what it shows now. A job or a test is not judged by what came before it."""
        return {
            key: problems
            for key, watch in self._cards.items()
            if (problems := tuple(p for p in watch.shown if BY_CODE[p.code].about_the_card))
        }

    def card_problems(
        self, card: Gpu, expected: Expectations = NO_EXPECTATIONS
    ) -> tuple[Problem, ...]:
        watch = self._cards.get(self._key(card))
        return watch.problems(expected, self._time) if watch else ()

    def node_problems(self, expected: Expectations) -> tuple[Problem, ...]:
        found = self._node_problems(expected.over(self._expected))
        return dated(found, self.own_problems, self._time)

    def add_verdict(self, card: Gpu, run: StressRun, result: str, reasons: Collection[str]) -> None:
        self._watch(card).add_verdict(run, result, reasons, self._time)

    def reset_done(self) -> None:
        """The daemon was paused for a reset. What a card still shows comes back at once."""
        self._start_afresh({"reset"})

    def clear(self, uuids: Collection[str] | None) -> None:
        """Forget these cards' problems and baselines; or everything, the cards that went too."""
        self._cards = {k: w for k, w in self._cards.items() if uuids is not None and k not in uuids}
        if uuids is None:
            self.own_problems = ()

    def _key(self, card: Gpu) -> str:
        """A card that is lost may no longer give its UUID."""
        if card.uuid:
            return card.uuid
        place = str(card.bus_id)
        return next((k for k, w in self._cards.items() if w.memory.bus_id == place), place)

    def _watch(self, card: Gpu) -> CardWatch:
        key = self._key(card)
        if key not in self._cards:
            self._cards.pop(str(card.bus_id), None)
            self._cards[key] = CardWatch(CardMemory(mig=card.mig_enabled))
        return self._cards[key]

    def _follow_xids(self, uuid: str, counts: dict[XidKind, int]) -> None:
        earlier, self._xids[uuid] = self._xids.get(uuid, {}), counts
        if new := new_xids(earlier, counts):
            # NVML's bare code gives way to its line, and each recovery action to the next.
            bare = {problem.message for problem in xid_problems(earlier.keys() - counts.keys())}
            replaced = {kind.code for kind in new if kind.recovery is not None}
            self._cards[uuid].withdraw(lambda p: p.message in bare or p.xid in replaced)
            self._cards[uuid].add_events(xid_problems(new), self._time)

    def _follow_dcgm_xids(self, uuid: str, codes: Iterable[int]) -> None:
        """DCGM also knows those from before we listened. Of one that we heard, we know more."""
        named, earlier = tuple(sorted(set(codes))), self._dcgm_xids.get(uuid, ())
        if named != earlier:
            self._dcgm_xids = {**self._dcgm_xids, uuid: named}
            new = set(named).difference(earlier, by_code(self._xids[uuid]))
            self._cards[uuid].add_events(xid_problems(new), self._time)

    def _follow_restarts(self, boot_id: str | None, driver_load: str | None) -> None:
        if boot_id and self._boot_id and boot_id != self._boot_id:
            self._start_afresh({"reset", "reboot"})
            self._forget_states(lambda problem: problem.action != "replace")
            self.own_problems, self._dcgm_xids = (), {}
            # Only what a boot does not mend is worth keeping, and no card has gone since.
            self._cards = {key: w for key, w in self._cards.items() if w.memory.problems}
            for watch in self._cards.values():
                watch.memory = replace(watch.memory, bus_id=None)
        elif driver_load and self._driver_load and driver_load != self._driver_load:
            self._start_afresh({"reset"})
            self._forget_states(lambda problem: problem.action == "reset")
            # An engine can outlive a reload and go on naming its XIDs. But if nobody listened,
            # the same code may be a new one.
            if not self._xids:
                self._dcgm_xids = {}
        self._boot_id = boot_id or self._boot_id
        self._driver_load = driver_load or self._driver_load

    def _follow_mig(self, snapshot: Snapshot) -> None:
        """A card that enters MIG mode takes its links down, and so its neighbours' ends too."""
        both = self._cards.keys() & snapshot.samples.keys()
        known = (card for card in snapshot.map if card.uuid in both)
        if any(card.mig_enabled != self._cards[card.uuid or ""].memory.mig for card in known):
            for watch in self._cards.values():
                watch.settles_at = snapshot.monotonic + SETTLING_SECONDS

    def _nvlinks_by_model(self, snapshot: Snapshot) -> dict[str | None, list[float]]:
        """Each card's number of links up, for the models that have enough cards to compare.

        A card counts at its best, or one that fails would excuse the others.
        """
        by_model: defaultdict[str | None, list[float]] = defaultdict(list)
        for card in snapshot.map:
            sample, watch = snapshot.samples.get(card.uuid or ""), self._watch(card)
            up = sample.values.get("nvlink_links_up") if sample else None
            if watch.memory.most_nvlinks and snapshot.monotonic >= watch.settles_at:
                up = max(up or 0, watch.memory.most_nvlinks)
            if up is not None and card.name and not card.mig_enabled:
                by_model[card.name].append(up)
        return {name: counts for name, counts in by_model.items() if len(counts) >= FEWEST_FELLOWS}

    def _forget_states(self, mended: Callable[[Problem], bool]) -> None:
        """A card may never give the reading again, as when ECC was switched off."""
        for watch in self._cards.values():
            watch.withdraw(lambda problem: problem.code in BY_CODE and mended(problem))

    def _start_afresh(self, done: Collection[Action]) -> None:
        for watch in self._cards.values():
            watch.start_afresh(done)

    def _node_problems(self, expected: Expectations) -> Iterator[Problem]:
        nvml = self._map.sources.get("nvml")
        if nvml is None or nvml.state != "up":
            # Without the driver's answer, nothing is known to have changed.
            yield from self.own_problems
            return
        places = {str(card.bus_id) for card in self._map}
        gone = [
            watch.memory.bus_id
            for key, watch in self._cards.items()
            if watch.memory.bus_id and watch.memory.bus_id not in places and not self._map.find(key)
        ]
        step = "Look for XID 79 in dmesg, check the power cables and seating, and reboot."
        if gone:
            message = f"no GPU is at {', '.join(sorted(gone))} any more, as earlier in this boot"
            yield Problem("gone", "failure", message, step, "reboot")
        if len(self._map) < (expected.gpus or 0):
            message = f"{len(self._map)} of {expected.gpus} GPUs are present"
            yield Problem("expect_gpus", "failure", message, step, "inspect")
        if expected.driver and nvml.version and not _is_version(nvml.version, expected.driver):
            message = f"the driver is {nvml.version}, not {expected.driver}"
            step = "Install that driver, or change expect_driver."
            yield Problem("expect_driver", "failure", message, step, "inspect")
        if self.dcgm is None:
            yield from (p for p in self.own_problems if p.code == "dcgm_incident")
        elif self._booted and (incidents := states_among(self.dcgm.node)):
            yield problem_of(max(incidents, key=lambda incident: incident.fails))


def _is_version(version: str, wanted: str) -> bool:
    """A branch alone, such as 580, stands for each of its releases."""
    return f"{version}.".startswith(f"{wanted}.")

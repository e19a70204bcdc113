"""Writes the cards' histories, by comparing each round's state with the one before."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gisagent.daemon import published
from gisagent.daemon.log import Log
from gisagent.daemon.state import NodeState
from gisagent.health.history.card import CardHistory
from gisagent.health.history.events import Event, Identity, xid_event
from gisagent.health.history.results import keep_results
from gisagent.health.history.store import Change, HistoryStore
from gisagent.model.gpu_map import GpuMap
from gisagent.model.xid import XidKind
from gisagent.settings import Settings

# After a start, a problem that must last, or that a slow source reports, takes time to show again.
SETTLE_SECONDS = 600
# A result carries its run's own time, so that a copy which the run kept is known as one.
MAX_RESULT_DELAY_SECONDS = 3_600

Key = tuple[str, int | None]


@dataclass
class _Card:
    """What has been passed to the store."""

    identity: Identity | None = None
    xids: dict[XidKind, int] = field(default_factory=dict)
    problems: set[Key] = field(default_factory=set)
    # Since when it has been read without a break, on the monotonic clock.
    read_since: float | None = None
    settled: bool = False


class HistoryWriter:
    """Only the loop calls it, and no call waits for the disk."""

    def __init__(self, settings: Settings, log: Log) -> None:
        self.store = HistoryStore(settings, partial(log, "warning"))
        self._host = settings.host
        self._cards: dict[str, _Card] = {}
        self._map: GpuMap | None = None

    def observe(self, state: NodeState, now: float) -> None:
        """``now`` is the round's time on the wall clock."""
        if state.map is not self._map:
            self._map = state.map
            self._identify(state, now)
        for uuid, card in self._cards.items():
            changes = [
                *self._xids(uuid, card, state, now),
                *self._problems(uuid, card, state, now),
            ]
            if changes:
                self.store.change(uuid, *changes)
        self.store.retry()

    def add(self, uuid: str, kind: str, code: str, message: str) -> None:
        """Keep an event that no state shows. The message must name no user and no job."""
        event = Event(time.time(), self._host, kind, code, message)
        self.store.change(uuid, partial(CardHistory.add, event=event))

    def add_results(self, op: str, gpus: Any, gpu_map: GpuMap) -> None:
        """``gpus`` is what `Published` has accepted."""
        now = time.time()
        # A benchmark may have a verdict too, in the form of a stress run's.
        judged = {
            uuid: {"result": entry["result"], "reasons": entry.get("reasons")}
            for uuid, entry in gpus.items()
            if "result" in entry
        }
        verdicts = published.checked("stress_result", judged)
        entries = published.checked(op, gpus)
        for uuid, entry in entries.items():
            entry |= verdicts.get(uuid, {})
            if abs(entry.setdefault("time", now) - now) > MAX_RESULT_DELAY_SECONDS:
                entry["time"] = now
        keep_results(self.store, gpu_map, op, entries)

    def _identify(self, state: NodeState, now: float) -> None:
        for uuid, gpu in state.cards.items():
            card, identity = self._cards.setdefault(uuid, _Card()), Identity.of(gpu, state.map)
            if identity != card.identity:
                card.identity = identity
                self.store.change(uuid, partial(CardHistory.see, time=now, identity=identity))

    def _xids(self, uuid: str, card: _Card, state: NodeState, now: float) -> Iterator[Change]:
        for kind, record in state.xids.get(uuid, {}).items():
            new, card.xids[kind] = record.count - card.xids.get(kind, 0), record.count
            if new > 0:
                yield partial(CardHistory.add, event=xid_event(now, self._host, kind, new))

    def _problems(self, uuid: str, card: _Card, state: NodeState, now: float) -> Iterator[Change]:
        health = state.health.get(uuid)
        shown = {(p.code, p.xid): p for p in health.problems} if health else {}
        for key, problem in shown.items():
            if key not in card.problems:
                card.problems.add(key)
                yield partial(CardHistory.begin, time=now, host=self._host, problem=problem)
        # A card that cannot be read stops showing its problems, but they have not ended.
        if not health or health.state == "unknown" or uuid not in state.samples:
            card.read_since = None
            return
        for key in card.problems - shown.keys():
            card.problems.remove(key)
            yield partial(CardHistory.end, time=now, host=self._host, key=key)
        if not card.settled and state.monotonic is not None:
            card.read_since = state.monotonic if card.read_since is None else card.read_since
            if (waited := state.monotonic - card.read_since) >= SETTLE_SECONDS:
                card.settled = True
                yield partial(self._end_others, now - waited, frozenset(shown))

    def _end_others(self, when: float, shown: frozenset[Key], history: CardHistory) -> None:
        """End the problems that went away while no daemon ran."""
        for key in [problem.key for problem in history.unended if problem.key not in shown]:
            history.end(when, self._host, key)

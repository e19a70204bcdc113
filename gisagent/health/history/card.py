"""One card's history as a value: its JSON, its bounds, and the joining of several copies."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gisagent.health.history.events import (
    RESULT_KINDS,
    Event,
    Identity,
    OpenProblem,
    began_event,
    ended_event,
    identity_events,
)
from gisagent.model.health import Problem
from gisagent.util.typed_json import ShapeError, decode, encode

FORMAT_VERSION = 1
MAX_EVENTS = 500
# So many of the latest failures outlast any number of lesser events.
KEPT_FAILURES = 100
MAX_AGE_SECONDS = 5 * 365 * 86_400
# An event that comes again within this time is counted in the entry that it has.
FLOOD_SECONDS = 3_600


class NewerFormatError(ValueError):
    """A history that a later release wrote, and that we must leave as it is."""


@dataclass(frozen=True)
class _Saved:
    uuid: str
    events: tuple[Event, ...]
    simulated: bool = False
    identity: Identity = field(default_factory=Identity)
    unended: tuple[OpenProblem, ...] = ()


@dataclass
class CardHistory:
    uuid: str
    simulated: bool = False
    identity: Identity = field(default_factory=Identity)
    events: list[Event] = field(default_factory=list)
    unended: list[OpenProblem] = field(default_factory=list)
    # The JSON as it was read. Its keys that we do not know are written again.
    document: dict[str, Any] = field(default_factory=dict)
    _entries: dict[tuple[object, ...], Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: object) -> "CardHistory":
        """Raises `NewerFormatError` or `ShapeError`."""
        version = data.get("format_version") if isinstance(data, dict) else None
        if type(version) is int and version > FORMAT_VERSION:
            raise NewerFormatError(f"it is of the newer format {version}")
        if not isinstance(data, dict) or version != FORMAT_VERSION:
            raise ShapeError("it has no format_version 1")
        saved = decode(_Saved, data)
        entries = {e.key: entry for e, entry in zip(saved.events, data["events"], strict=True)}
        events, unended = list(saved.events), list(saved.unended)
        return cls(saved.uuid, saved.simulated, saved.identity, events, unended, data, entries)

    def to_json(self) -> dict[str, Any]:
        return {
            **self.document,
            "format_version": FORMAT_VERSION,
            "uuid": self.uuid,
            "simulated": self.simulated,
            "identity": {**self.document.get("identity", {}), **encode(self.identity)},
            "unended": encode(self.unended),
            "events": [{**self._entries.get(e.key, {}), **encode(e)} for e in self.events],
        }

    def add(self, event: Event) -> None:
        # A diagnosis that measured nothing may run every minute, so it is counted like a flood.
        if event.kind in RESULT_KINDS and (event.figures or event.kind != "diag"):
            if all(event.key != earlier.key for earlier in self.events):
                self.events.append(event)
            return
        for place, earlier in reversed(list(enumerate(self.events))):
            if _repeats(event, earlier):
                count, last = earlier.count + event.count, max(earlier.last, event.last)
                self.events[place] = replace(earlier, count=count, last_timestamp_seconds=last)
                return
        self.events.append(event)

    def see(self, time: float, identity: Identity) -> None:
        for event in identity_events(time, self.identity, identity):
            self.add(event)
        self.identity = self.identity.updated(identity)

    def begin(self, time: float, host: str, problem: Problem) -> None:
        """Nothing is added for a problem that has begun already, as before a restart."""
        if all(known.key != (problem.code, problem.xid) for known in self.unended):
            self.add(event := began_event(time, host, problem))
            self.unended.append(OpenProblem(problem.code, event.message, problem.xid))

    def end(self, time: float, host: str, key: tuple[str, int | None]) -> None:
        for problem in [known for known in self.unended if known.key == key]:
            self.add(ended_event(time, host, problem))
            self.unended.remove(problem)

    def trim(self, now: float) -> None:
        events = [event for event in self.events if event.last > now - MAX_AGE_SECONDS]
        by_age = sorted(range(len(events)), key=lambda place: events[place].last)
        failures = {*[p for p in by_age if events[p].severity == "failure"][-KEPT_FAILURES:]}
        kept = sorted(by_age, key=lambda place: place in failures)[-MAX_EVENTS:]
        self.events = [events[place] for place in sorted(kept)]


def _repeats(event: Event, earlier: Event) -> bool:
    return (
        (event.kind, event.code, event.xid) == (earlier.kind, earlier.code, earlier.xid)
        and (event.host, event.severity) == (earlier.host, earlier.severity)
        and abs(event.timestamp_seconds - earlier.last) <= FLOOD_SECONDS
        # A problem's message may hold a reading, which differs each time.
        and (event.message == earlier.message or event.kind.startswith("problem_"))
    )


def join(histories: Iterable[CardHistory]) -> list[CardHistory]:
    """One history for each card, from the copies of several folders."""
    copies: dict[str, list[CardHistory]] = {}
    for history in histories:
        copies.setdefault(history.uuid, []).append(history)
    return [_joined(each) for each in copies.values()]


def _joined(copies: Sequence[CardHistory]) -> CardHistory:
    joined = CardHistory(copies[0].uuid, copies[0].simulated)
    events: dict[tuple[object, ...], Event] = {}
    for copy in sorted(copies, key=lambda copy: max((e.last for e in copy.events), default=0)):
        joined.identity = joined.identity.updated(copy.identity)
        events |= {event.key: event for event in copy.events}
    for event in sorted(events.values(), key=lambda event: event.timestamp_seconds):
        # A user's folder sees the card for the first time too, long after the daemon's.
        if event.kind != "first_seen" or not joined.events or joined.events[-1].host != event.host:
            joined.events.append(event)
    return joined


def public_json(histories: Iterable[CardHistory], simulated: bool) -> dict[str, Any]:
    """What `gisagent history --json` prints."""
    gpus = [
        {"uuid": each.uuid, **encode(each.identity), "events": encode(each.events)}
        for each in histories
    ]
    return {"format_version": FORMAT_VERSION, "simulated": simulated, "gpus": gpus}

"""A card's XIDs during one recording, and when they could be heard."""

import math
from collections.abc import Mapping
from dataclasses import replace

from gisagent.model.report import Stretch, XidEvent
from gisagent.model.snapshot import Listening, Snapshot
from gisagent.records.counts import fewer_xids
from gisagent.records.totals.running import LATE_SECONDS, Stretches


class XidTotals:
    """Times are on the monotonic clock."""

    def __init__(self) -> None:
        self.heard = Stretches()
        # False if this card's XIDs could never be heard.
        self.supported = False
        self._counts: Mapping[int, int] | None = None
        self._until = self._first_listener = -math.inf
        self._events: list[XidEvent] = []

    def add(self, snapshot: Snapshot, card: str) -> None:
        now, counts = snapshot.monotonic, snapshot.xids.get(card)
        listening = snapshot.listening.get(card) or Listening(-math.inf, now, now)
        if self._counts is None:
            # Those of the first snapshot came before the job.
            self._counts, self._until = counts or {}, now
            self.supported = counts is not None
            # That snapshot may itself have started the listener; the job waits for it.
            self._first_listener = listening.since if listening.until >= now else -math.inf
            return
        if counts is None:
            return
        self.supported = True
        since = listening.since if listening.since > self._first_listener else -math.inf
        start = max(self._until, since)
        if (end := min(listening.until, now)) > self._until:
            self.heard.add(Stretch(min(start, end), end))
        new = [
            XidEvent(code, count - self._counts.get(code, 0), self._until, max(listening.read, now))
            for code, count in counts.items()
            if count > self._counts.get(code, 0)
        ]
        if new:
            self._events = fewer_xids([*self._events, *new])
        self._counts, self._until = counts, max(self._until, end)

    def events(self, start: float, end: float) -> tuple[list[XidEvent], bool]:
        """Those up to ``end``, timed from ``start``, and whether all surely came before it."""
        late = end + LATE_SECONDS
        kept = [e for e in self._events if e.start_seconds < end or e.end_seconds <= late]
        events = [replace(e, end_seconds=min(e.end_seconds, late)).later(-start) for e in kept]
        return events, all(event.end_seconds <= late for event in kept)

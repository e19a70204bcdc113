"""A card's or slice's XIDs during one recording, and when they could be heard."""

import math
from collections.abc import Mapping
from dataclasses import replace

from gisagent.model.gpu_map import Gpu
from gisagent.model.report import Stretch, XidEvent
from gisagent.model.snapshot import Listening, Snapshot
from gisagent.model.xid import XidKind, by_code, new_xids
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
        self._kinds: Mapping[XidKind, int] = {}
        self._first_kinds: Mapping[XidKind, int] = {}
        # For each kind that came during the recording: the times between which it first did.
        self._came: dict[XidKind, Stretch] = {}

    def add(self, snapshot: Snapshot, gpu: Gpu) -> None:
        now, card = snapshot.monotonic, gpu.card_uuid or ""
        earlier, self._kinds = self._kinds, snapshot.xids_of(gpu)
        counts = by_code(self._kinds) if card in snapshot.xids else None
        listening = snapshot.listening.get(card) or Listening(-math.inf, now, now)
        if self._counts is None:
            # Those of the first snapshot came before the job.
            self._counts, self._until = counts or {}, now
            self.supported, self._first_kinds = counts is not None, self._kinds
            # That snapshot may itself have started the listener; the job waits for it.
            self._first_listener = listening.since if listening.until >= now else -math.inf
            return
        for kind in new_xids(earlier, self._kinds):
            self._came.setdefault(kind, Stretch(self._until, max(listening.read, now)))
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

    def kinds(self, end: float) -> list[XidKind]:
        """What came up to ``end``, SXids included, with the latest last."""
        # A bare code from NVML leaves the counts when its line is read.
        standing = new_xids(self._first_kinds, self._kinds)
        return [kind for kind in standing if kind in self._came and _by(self._came[kind], end)]

    def events(self, start: float, end: float) -> tuple[list[XidEvent], bool]:
        """Those up to ``end``, timed from ``start``, and whether all surely came before it."""
        late = end + LATE_SECONDS
        kept = [e for e in self._events if _by(e, end)]
        events = [replace(e, end_seconds=min(e.end_seconds, late)).later(-start) for e in kept]
        return events, all(event.end_seconds <= late for event in kept)


def _by(window: Stretch | XidEvent, end: float) -> bool:
    return window.start_seconds < end or window.end_seconds <= end + LATE_SECONDS

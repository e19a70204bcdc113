"""Asks DCGM for the fields that a user has named, without holding up a round of readings."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future

from gisagent.model.dcgm_fields import NamedValues
from gisagent.node.dcgm import DcgmClient
from gisagent.util.text import printable
from gisagent.util.threads import finishes

# The engine reads them all on one thread, which its other users need too.
LEAST_SECONDS = 10
# The first answer is worth a wait: it may add labels to every series.
_FIRST_WAIT_SECONDS = 2


class NamedFields:
    def __init__(self, dcgm: DcgmClient, names: Sequence[str], interval: float) -> None:
        self._dcgm, self._names = dcgm, tuple(names)
        self._seconds = max(interval, LEAST_SECONDS)
        # With rounds far apart, an answer that waits for the next one would be stale.
        self._seldom = 2 * interval > LEAST_SECONDS
        self._call: Future[NamedValues] | None = None
        self._asked_at = self._answered_at = -math.inf
        self._latest: NamedValues | None = None
        # Why there are no values, though an engine answers.
        self.refusal: str | None = None

    def poll(self) -> NamedValues | None:
        """The latest answer, unless it is stale. Starts a call if one is due."""
        now, patience = time.monotonic(), 0.0
        # A little early, or a jitter in the caller's ticks would skip a whole one.
        due = now - self._asked_at >= self._seconds * 0.98
        if due and self._call is None and self._dcgm.connected:
            patience = _FIRST_WAIT_SECONDS if self._seldom or self._asked_at == -math.inf else 0
            self._asked_at = now
            self._call = self._dcgm.submit("named", "read_named", self._names, self._seconds)
        if self._call and finishes(self._call, now + patience):
            call, self._call = self._call, None
            error = call.exception()
            self._latest, self._answered_at = None if error else call.result(), now
            self.refusal = printable(str(error)) if error else None
        if not self._dcgm.connected or now - self._answered_at > 3 * self._seconds:
            self._latest = None
        return self._latest

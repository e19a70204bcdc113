"""Asks for DCGM's health check from time to time, without holding up a round of readings."""

import math
import time
from concurrent.futures import Future

from gisagent.model.health import DcgmCheck
from gisagent.node.dcgm import DcgmClient
from gisagent.util.text import printable
from gisagent.util.threads import finishes

CHECK_SECONDS = 10
# An answer is dropped at this age: the engine has stopped answering.
_STALE_SECONDS = 60


class DcgmHealth:
    def __init__(self, dcgm: DcgmClient, longest_keep: float) -> None:
        self._dcgm, self._longest_keep = dcgm, longest_keep
        self._call: Future[DcgmCheck] | None = None
        self._asked_at = -math.inf
        self._latest: DcgmCheck | None = None
        # Why there is no check, though an engine answers.
        self.refusal: str | None = None

    def ask(self) -> None:
        """Start a check if one is due."""
        due = time.monotonic() - self._asked_at >= CHECK_SECONDS
        if due and self._call is None and self._dcgm.connected:
            self._asked_at = time.monotonic()
            self._call = self._dcgm.submit("health", "check_health", self._longest_keep)

    def latest(self, patience: float) -> DcgmCheck | None:
        """The latest answer. A check under way gets ``patience`` seconds from its start."""
        if self._call and finishes(self._call, self._asked_at + patience):
            call, self._call = self._call, None
            error = call.exception()
            self._latest = None if error else call.result()
            self.refusal = printable(str(error)) if error else None
        elif self._call and time.monotonic() > self._asked_at + _STALE_SECONDS:
            self._latest, self.refusal = None, "the engine does not answer"
        if not self._dcgm.connected:
            self._latest = self.refusal = None
        return self._latest

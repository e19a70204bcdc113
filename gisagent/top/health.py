"""The health that `top` shows. Like `gisagent health`, it prefers the daemon's answer."""

import math
import time
from concurrent.futures import Future

from gisagent.health.check import ask_daemon
from gisagent.health.report import CardHealth, HealthReport
from gisagent.model.health import Health, health_of
from gisagent.settings import Settings
from gisagent.util.errors import GisagentError
from gisagent.util.threads import in_background

_ASK_SECONDS = 5


class DaemonReports:
    """The daemon remembers XIDs and failed tests from before we started."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._call: Future[tuple[HealthReport | None, list[str]]] | None = None
        self._asked_at = -math.inf
        self.latest: HealthReport | None = None
        # Why a daemon that runs was of no use.
        self.warnings: list[str] = []

    def poll(self) -> None:
        """Take up the answer, and ask again when it is due. Only the first call waits."""
        if self._asked_at == -math.inf:
            self._asked_at = time.monotonic()
            self.latest, self.warnings = self._ask()
        elif self._call is None and time.monotonic() - self._asked_at >= _ASK_SECONDS:
            self._asked_at, self._call = time.monotonic(), in_background(self._ask)
        elif self._call and self._call.done():
            call, self._call = self._call, None
            try:
                self.latest, self.warnings = call.result()
            except GisagentError as error:
                self.latest, self.warnings = None, [str(error)]

    def _ask(self) -> tuple[HealthReport | None, list[str]]:
        warnings: list[str] = []
        try:
            return ask_daemon(self._settings, None, False, warnings.append), warnings
        except GisagentError as error:
            return None, [f"the daemon refused to give the cards' health: {error}"]


def card_health(own: CardHealth, daemon: HealthReport | None) -> Health:
    """The daemon's answer is some seconds old, so it cannot vouch for a card that is silent now."""
    for told in daemon.gpus if daemon else ():
        if told.uuid == own.uuid if own.uuid else told.bus_id == own.bus_id:
            if own.reason is None:
                return told.health
            problems = {(p.code, p.xid): p for p in (*own.health.problems, *told.health.problems)}
            return health_of(problems.values(), known=False)
    return own.health

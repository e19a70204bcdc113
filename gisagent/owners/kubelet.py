"""Polls the kubelet in the background for each GPU's pod, so that no caller has to wait."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from gisagent.model.sighting import SourceStatus
from gisagent.node.child import Child
from gisagent.owners.pod_resources import CALL_SECONDS, Grant
from gisagent.settings import Settings
from gisagent.sources.machine import Machine
from gisagent.util.errors import GisagentError

DEFAULT_SOCKET = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
POD_LOGS = "/var/log/pods"
# Poll the kubelet once in this many sampling rounds, and at most once a second.
ROUNDS_BETWEEN_CALLS = 5
# Pods survive a kubelet restart, so its last reply stays valid for a while.
STALE_SECONDS = 60
_NOT_YET = SourceStatus("down", "it has not answered yet")


class Kubelet:
    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self.status = _NOT_YET
        self.grants: tuple[Grant, ...] = ()
        self._socket = settings.kubelet_socket or (None if settings.simulated else DEFAULT_SOCKET)
        if self._socket is None:
            self.status = SourceStatus("absent", "a simulated node needs --kubelet-socket")
        self._period = min(max(1.0, ROUNDS_BETWEEN_CALLS * settings.interval), 15.0)
        self._warn = warn
        self._child: Child | None = None
        self._call: Future[tuple[Grant, ...]] | None = None
        self._asked = self._answered = -float("inf")
        self._warned = False

    @property
    def tried(self) -> bool:
        """True once the first call has succeeded or failed."""
        return self.status is not _NOT_YET

    def poll(self) -> None:
        """Collect the reply if it has arrived, and send the next request when it is due."""
        now = time.monotonic()
        if self._call is not None and self._call.done():
            try:
                self.grants, self._answered = self._call.result(), now
                self.status, self._warned = SourceStatus("up"), False
            except GisagentError as error:
                self._fail(str(error))
            self._call = None
        elif self._call is not None and now - self._asked > 3 * CALL_SECONDS:
            self._fail("the call did not return")
            self.close()
        if self.status.state != "up" and now - self._answered > STALE_SECONDS:
            self.grants = ()
        if self._socket and self._call is None and now - self._asked >= self._period:
            self._asked = now
            self._ask(self._socket)

    def close(self) -> None:
        if self._child is not None:
            self._child.close(grace=0)
        self._child = self._call = None

    def _ask(self, socket: Path) -> None:
        try:
            if self._child is None or not self._child.alive:
                self.close()
                service = "gisagent.owners.pod_resources:PodResources"
                self._child = Child(service, str(socket.absolute()))
            self._call = self._child.submit("kubelet", "grants")
        except OSError as error:
            self._fail(str(error))

    def _fail(self, reason: str) -> None:
        self.status = SourceStatus("down", reason)
        if not self._warned:
            self._warn(f"the kubelet does not answer: {reason}")
        self._warned = True


def pod_names(machine: Machine) -> dict[str, tuple[str, str]] | None:
    """Namespace and name by pod UID, which a cgroup gives and the kubelet's API does not.

    None where the folder of pod logs cannot be listed.
    """
    try:
        folders = [name.split("_") for name in machine.listdir(POD_LOGS)]
    except OSError:
        return None
    return {parts[2]: (parts[0], parts[1]) for parts in folders if len(parts) == 3}

"""The link to DCGM, which lives in a child process because any of its calls can block."""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gisagent.model.field import Fields
from gisagent.model.sighting import SourceStatus, Survey
from gisagent.node.child import Child, ChildDiedError
from gisagent.settings import Settings
from gisagent.sources.dcgm import errors
from gisagent.sources.dcgm.errors import DcgmError
from gisagent.sources.dcgm.install import DEFAULT_PORT, Installation, find_bindings
from gisagent.sources.fields import FIELDS
from gisagent.util.errors import UnavailableError
from gisagent.util.text import printable
from gisagent.util.threads import in_background

if TYPE_CHECKING:
    from gisagent.simulator.simulation import Simulation
    from gisagent.sources.dcgm.diag import CardDiag, DiagRequest

LOCAL_ENGINE = f"127.0.0.1:{DEFAULT_PORT}"
DEADLINE_SECONDS = 10.0
# An embedded engine wakes every card as it starts.
EMBED_SECONDS = 30.0
# DCGM's own timeouts end a call within two minutes. One that outlasts them is inside the driver.
STUCK_SECONDS = 180.0
# DCGM gives its diagnostic 40 s to end before it kills it.
DIAG_STOP_SECONDS = 60.0


class DiagStoppedError(UnavailableError):
    """DCGM's diagnostic was stopped before its end."""


class DcgmClient:
    """Starts no child while DCGM is off, is not installed, or has no engine to talk to."""

    def __init__(
        self,
        settings: Settings,
        simulation: "Simulation | None",
        *,
        fields: Fields = FIELDS,
        embed_if_absent: bool = False,
    ) -> None:
        self._settings, self._fields = settings, fields
        self._simulation = simulation
        self._embed_if_absent = embed_if_absent
        self._lock = threading.RLock()
        self._child: Child | None = None
        self._survey: Future[Survey] | None = None
        # The child's survey and its start, which may outlast our deadline.
        self._asked: tuple[Future[Survey], float] | None = None
        self._closings = 0
        self.connected = False
        # "embedded", or the host engine that answered last.
        self.address: str | None = None

    def survey(self) -> Future[Survey]:
        """Connect or reconnect, and read the engine's cards. The future ends, and never fails."""
        with self._lock:
            if self._survey is None or self._survey.done():
                self._survey = in_background(self._run_survey, self._closings)
            return self._survey

    def read(self, uuid: str, field_ids: Sequence[int]) -> Future[dict[int, float]]:
        """A card's live values in DCGM's units, without blanks. The caller sets the deadline."""
        return self.submit(uuid, "read", uuid, tuple(field_ids))

    def read_instances(
        self, uuid: str, field_ids: Sequence[int]
    ) -> Future[dict[int, dict[int, float]]]:
        """As `read`, for the profiling fields of each of the card's MIG GPU instances."""
        return self.submit(uuid, "read_instances", uuid, tuple(field_ids))

    def submit(self, lane: str, method: str, *arguments: object) -> Future[Any]:
        """Start a call of `DcgmService`."""
        if (child := self._child) is None:
            refused: Future[Any] = Future()
            refused.set_exception(DcgmError(errors.DISCONNECTED))
            return refused
        future = child.submit(lane, method, *arguments)
        future.add_done_callback(self._notice_loss)
        return future

    def call(self, method: str, *arguments: object) -> Any:
        """Wait for a call about groups or jobs. They run in order, even past their deadline."""
        future = self.submit("jobs", method, *arguments)
        if not wait([future], DEADLINE_SECONDS).done:
            self.connected = False
            raise DcgmError(errors.TIMEOUT)
        return future.result()

    def run_diag(
        self, request: "DiagRequest", should_stop: Callable[[], bool]
    ) -> "dict[str, CardDiag]":
        """Wait for DCGM's diagnostic. It is stopped at its deadline, on request, or if we raise."""
        if should_stop():
            raise DiagStoppedError("the run was stopped before DCGM's diagnostic began")
        diag_id, deadline = os.urandom(8).hex(), time.monotonic() + request.seconds
        future = self.submit("diag", "run_diag", diag_id, request)
        try:
            while not (future.done() or should_stop() or time.monotonic() > deadline):
                wait([future], 0.1)
        finally:
            late = time.monotonic() > deadline
            if not future.done():
                self.submit("stop_diag", "stop_diag", diag_id)
                wait([future], DIAG_STOP_SECONDS)
        if not future.done():
            raise DiagStoppedError("DCGM's diagnostic did not stop when asked, and may still run")
        results: dict[str, CardDiag] | None = future.result()
        if results is None:
            when = f"at its deadline of {request.seconds:g} s" if late else "before its end"
            raise DiagStoppedError(f"DCGM's diagnostic was stopped {when}")
        return results

    def require(self) -> None:
        """Be connected, or raise the reason."""
        if not self.connected and (status := self.survey().result().status).state != "up":
            raise UnavailableError(status.reason)

    @property
    def gone(self) -> bool:
        """Whether no process of ours holds DCGM or, with an embedded engine, the driver."""
        return self._child is None or self._child.gone

    def close(self) -> None:
        """End the child, and with it our groups and jobs. The next survey starts afresh."""
        with self._lock:
            self._closings += 1
            self.connected, self.address, self._survey = False, None, None
            child = self._child
        if child is not None:
            child.close()

    def _notice_loss(self, call: Future[Any]) -> None:
        error = None if call.cancelled() else call.exception()
        if isinstance(error, ChildDiedError) or (
            isinstance(error, DcgmError) and error.code in (errors.DISCONNECTED, errors.TIMEOUT)
        ):
            self.connected = False

    def _run_survey(self, closings: int) -> Survey:
        # Leave every signal to the threads of the program that we run in.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            survey = self._find_and_survey(closings)
        except Exception as error:
            survey = Survey(SourceStatus("down", printable(str(error))))
        with self._lock:
            if closings == self._closings:
                self.connected = survey.status.state == "up"
        return survey

    def _find_and_survey(self, closings: int) -> Survey:
        host = self._settings.dcgm_host
        if host == "off":
            return Survey(SourceStatus("off", "turned off by --dcgm-host"))
        installation = self._installation()
        if isinstance(installation, SourceStatus):
            return Survey(installation)
        address = LOCAL_ENGINE if host == "auto" else host
        if self.address == "embedded":
            address = "embedded"
        elif host != "embedded" and (refusal := installation.refusal(address)):
            reason = f"no host engine answers at {printable(address)} ({refusal})"
            if host != "auto":
                raise UnavailableError(f"{reason}. Start it, or check --dcgm-host")
            if not self._embed_if_absent or self.address is not None:
                # An engine that answered before is expected back.
                reason += ". Start nvidia-dcgm, or use --dcgm-host embedded"
                return Survey(SourceStatus("down" if self.address else "absent", reason))
            address = "embedded"
        survey = self._ask(installation, address, closings)
        if address == "embedded" != host:
            # Its IDs are not those that dcgmi would show.
            return replace(
                survey, sightings=tuple(replace(s, index=None) for s in survey.sightings)
            )
        return survey

    def _installation(self) -> Installation | SourceStatus:
        named = self._settings.dcgm_bindings
        if self._simulation is not None:
            from gisagent.simulator.dcgm.bindings import SimulatedBindings

            if self._simulation.spec.dcgm is not None:
                return SimulatedBindings(self._simulation)
        elif bindings := find_bindings(named):
            return bindings
        elif named:
            reason = f"there is no pydcgm.py in {printable(str(named))}"
            return SourceStatus("down", f"{reason}. Check GISAGENT_DCGM_BINDINGS")
        return SourceStatus(
            "absent" if self._settings.dcgm_host == "auto" else "down",
            "DCGM's Python bindings were not found. Install NVIDIA's datacenter-gpu-manager, "
            "or name their folder in GISAGENT_DCGM_BINDINGS",
        )

    def _ask(self, installation: Installation, address: str, closings: int) -> Survey:
        with self._lock:
            if closings != self._closings:
                raise DcgmError(errors.DISCONNECTED)
            child = self._living_child(installation)
            if self._asked is None or self._asked[0].done():
                self._asked = child.submit("survey", "survey", address), time.monotonic()
            asked, since = self._asked
        if not wait([asked], EMBED_SECONDS if address == "embedded" else DEADLINE_SECONDS).done:
            if time.monotonic() - since > STUCK_SECONDS:
                child.close(0)
            raise DcgmError(errors.TIMEOUT)
        survey = asked.result()
        with self._lock:
            if closings == self._closings:
                self.address = address
        return survey

    def _living_child(self, installation: Installation) -> Child:
        if self._child is not None and not self._child.alive:
            self._child.close(0)
            if not self._child.gone:
                raise UnavailableError("an earlier call of DCGM is still stuck in the driver")
            self._child = self._asked = None
        if self._child is None:
            profiling = [
                field.dcgm.id
                for field in self._fields.values()
                if field.dcgm and field.dcgm.profiling and self._settings.dcgm_profiling
            ]
            self._child = Child(
                "gisagent.sources.dcgm.service:DcgmService", installation, profiling
            )
        return self._child

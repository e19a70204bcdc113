"""Runs DCGM's own diagnostic on chosen cards, and stops it."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from gisagent.sources.dcgm.connection import EMBEDDED, Connection
from gisagent.sources.dcgm.diag_reply import Outcome, outcomes
from gisagent.sources.dcgm.install import Installation
from gisagent.util.errors import UnavailableError
from gisagent.util.threads import finishes, in_background

_NVML_INDEX = 52
_NO_GROUP = 0x7FFFFFFA
_STATISTICS_ONLY_ON_FAILURE, _HEARTBEAT = 0x2, 0x20
_HEARTBEAT_SECONDS = 8
# A busy engine refuses a request well within this time of taking it up.
_REFUSAL_SECONDS = 1.0
# Our deadline comes first: DCGM's own would end our wait and leave the diagnostic running.
_SPARE_SECONDS = 600


class WrongCardsError(UnavailableError):
    """DCGM's test program might take the IDs for those of other cards."""


@dataclass(frozen=True)
class DiagRequest:
    uuids: tuple[str, ...]
    level: int
    # How long the caller will wait.
    seconds: float
    # The engine that DCGM's test program, nvvs, connects to.
    default_engine: str


@dataclass(frozen=True)
class CardDiag:
    gpu_id: int
    outcomes: Sequence[Outcome]


def run_diag(
    installation: Installation, connection: Connection, request: DiagRequest, stop: threading.Event
) -> dict[str, CardDiag] | None:
    """The results by UUID, without the cards that the engine lacks. None if it was stopped."""
    connection.discover()
    gpu_ids = {uuid: n for uuid, n in connection.gpu_ids.items() if uuid in request.uuids}
    # To DCGM, an empty list means all cards.
    if not gpu_ids:
        return {}
    _require_same_ids(installation, connection, gpu_ids, request.default_engine)
    with _scratch_folder() if connection.address == EMBEDDED else contextlib.nullcontext():
        reply = _run(connection, _parameters(connection, gpu_ids, request), stop)
    if reply is None:
        return None
    return {uuid: CardDiag(n, outcomes(reply, n, request.level)) for uuid, n in gpu_ids.items()}


def _require_same_ids(
    installation: Installation, connection: Connection, gpu_ids: Mapping[str, int], default: str
) -> None:
    """Whichever engine starts nvvs, it looks the IDs up in the one at the default address.

    If none answers there, it embeds a fresh engine, whose IDs are NVML's indices.
    """
    if connection.address == default:
        return
    theirs: Mapping[str, float | None]
    if installation.refusal(default):
        where = "a fresh engine of its own"
        theirs = {
            uuid: connection.read(gpu_id, [_NVML_INDEX], live=True).get(_NVML_INDEX)
            for uuid, gpu_id in gpu_ids.items()
        }
    else:
        where = f"the engine at {default}"
        with contextlib.closing(Connection(installation.load(), default)) as other:
            other.discover()
            theirs = other.gpu_ids
    if any(theirs.get(uuid) != gpu_id for uuid, gpu_id in gpu_ids.items()):
        raise WrongCardsError(
            f"DCGM's diagnostic would use {where}, which numbers the cards differently"
        )


@contextlib.contextmanager
def _scratch_folder() -> Iterator[None]:
    """nvvs writes into its engine's working folder, and fails if it may not."""
    with tempfile.TemporaryDirectory(prefix="gisagent-", ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir("/")


def _parameters(connection: Connection, gpu_ids: Mapping[str, int], request: DiagRequest) -> Any:
    # The newest layout that these bindings know, which is the one that their call expects.
    parameters = connection.struct("c_dcgmRunDiag_t")
    parameters.validate = request.level
    parameters.flags = _STATISTICS_ONLY_ON_FAILURE
    # A list, and not a group: anyone may add a card to a group.
    listed = ",".join(map(str, gpu_ids.values()))
    if hasattr(parameters, "entityIds"):
        parameters.entityIds, parameters.groupId = listed, _NO_GROUP
    else:
        parameters.gpuList = listed
    if hasattr(parameters, "timeoutSeconds"):
        parameters.timeoutSeconds = int(request.seconds) + _SPARE_SECONDS
    # With this, the engine ends the diagnostic when our connection ends, even after SIGKILL.
    if connection.offers("DiagSendHeartbeat") and connection.address != EMBEDDED:
        parameters.flags |= _HEARTBEAT
    return parameters


def _run(connection: Connection, parameters: Any, stop: threading.Event) -> Any:
    if stop.is_set():
        return None
    call = in_background(connection.call, "ActionValidate_v2", parameters)
    beat = time.monotonic()
    while not finishes(call, time.monotonic() + 0.1):
        if stop.is_set():
            # A test that was cut short may be reported as passed.
            return None if _stop(connection, call) else call.result()
        if parameters.flags & _HEARTBEAT and time.monotonic() - beat > _HEARTBEAT_SECONDS:
            beat = time.monotonic()
            connection.try_call("DiagSendHeartbeat")
    return call.result()


def _stop(connection: Connection, call: Future[Any]) -> bool:
    """End our diagnostic, and wait for that. False if it ended by itself.

    DCGM's stop ends whichever diagnostic runs. That is ours only if the engine has taken up our
    request and has not refused it. It takes requests in order, so any later answer shows the first.
    """
    stopped = False
    # A stop that comes before nvvs has started does nothing, so it is repeated.
    while not call.done():
        connection.call("GetAllSupportedDevices")
        if not finishes(call, time.monotonic() + _REFUSAL_SECONDS):
            stopped = True
            connection.call_library("StopDiagnostic")
    return stopped

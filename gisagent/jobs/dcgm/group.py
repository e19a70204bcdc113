"""A DCGM group and DCGM's job statistics around a recording.

The group and its watches end with their connection, however we die. Only the job outlives it, so
only jobs are written down and swept, and no remembered group ID is ever used.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from gisagent.jobs.dcgm import ledger
from gisagent.jobs.dcgm.figures import clean
from gisagent.model.gpu_map import Gpu
from gisagent.model.job_info import JobInfo
from gisagent.model.report import DcgmFigures
from gisagent.node.node import Node
from gisagent.sources.dcgm.connection import EMBEDDED, MIN_KEEP_SECONDS
from gisagent.util.errors import GisagentError, UnavailableError
from gisagent.util.text import printable

# An entry for an engine that we never meet again.
_FORGET_SECONDS = 30 * 86_400


class DcgmGroup:
    """Neither method raises or waits without bound; a failure is one warning."""

    def __init__(
        self,
        node: Node,
        gpus: Iterable[Gpu],
        job: JobInfo,
        *,
        name: str | None = None,
        time_limit: float | None = None,
        warn: Callable[[str], None],
    ) -> None:
        self._node, self._warn = node, warn
        # DCGM's job statistics know whole cards only.
        self._uuids = tuple(dict.fromkeys(filter(None, (g.card_uuid for g in gpus))))
        self._id = ledger.new_job_id()
        self._name = name or f"gisagent-{printable(job.id)}"
        most = node.settings.dcgm_max_keep
        # The minute is for a job that runs right up to its limit.
        self._keep = max(MIN_KEEP_SECONDS, min(time_limit + 60 if time_limit else most, most))
        self._lock = threading.Lock()
        self._entry: ledger.Entry | None = None
        self._running = self._left_behind = False
        self._removal_over: threading.Event | None = None
        self._figures: Mapping[str, DcgmFigures] = {}

    def start(self) -> bool:
        """Whether DCGM now records the job."""
        with self._lock:
            if self._uuids and not self._running:
                try:
                    self._start()
                except GisagentError as error:
                    self._warn(f"no DCGM group, so NVML alone records: {_sentence(error)}")
            return self._running

    def finish(self) -> Mapping[str, DcgmFigures]:
        """Each card's figures, by UUID. The job and the group are removed."""
        with self._lock:
            if self._running:
                self._running = False
                try:
                    cards = self._node.dcgm.call("finish_job", self._id)
                except GisagentError as error:
                    self._warn(
                        f"DCGM's job statistics are lost, NVML's are kept: {_sentence(error)}"
                    )
                else:
                    self._figures = {uuid: clean(card, self._keep) for uuid, card in cards.items()}
                self._remove()
            return self._figures

    def settle(self, seconds: float) -> None:
        """Finish, and give a slow engine the time to remove our job. For when nobody waits."""
        self.finish()
        if self._removal_over and not self._removal_over.is_set():
            self._warn(f"waiting up to {seconds:.0f} s for DCGM to remove this job's statistics.")
        if self._removal_over and self._removal_over.wait(seconds) and self._left_behind:
            with contextlib.suppress(GisagentError):
                self._node.dcgm.require()
                sweep(self._node)

    def _start(self) -> None:
        link = self._node.dcgm
        link.require()
        if (address := link.address) and address != EMBEDDED:
            sweep(self._node)
            try:
                self._entry = ledger.write_down(_folder(self._node), self._id, address)
            except OSError as error:
                raise UnavailableError(
                    f"cannot write to {printable(str(_folder(self._node)))} ({error.strerror}). "
                    "Name another folder in GISAGENT_STATE_DIR"
                ) from None
        # An embedded engine is one watcher for all our jobs: the last keep age would cut the rest.
        if address == EMBEDDED:
            self._keep = self._node.settings.dcgm_max_keep
        try:
            link.call("start_job", self._id, self._name, self._uuids, self._keep)
        except GisagentError:
            self._remove()
            raise
        self._running = True

    def _remove(self) -> None:
        link, entry, self._entry = self._node.dcgm, self._entry, None
        with contextlib.suppress(GisagentError):
            if link.connected:
                link.call("remove_job", self._id)
                if entry:
                    entry.release(forget=True)
                return
        over = self._removal_over = threading.Event()

        def answered(removal: Future[Any]) -> None:
            self._left_behind = removal.exception() is not None
            if entry:
                entry.release(forget=not self._left_behind)
            over.set()

        # For when the engine thaws. Till then the entry stays locked: the job's start may still be
        # on its way, and another's sweep would find no job and forget it.
        link.submit("jobs", "remove_job", self._id).add_done_callback(answered)


def sweep(node: Node) -> None:
    """Remove the DCGM jobs that this user's dead gisagent processes left. It never raises."""
    link = node.dcgm
    for entry in ledger.abandoned(_folder(node)):
        forget = False
        with contextlib.suppress(GisagentError, OSError):
            if link.connected and link.address != EMBEDDED:
                forget = (
                    link.call("remove_job", entry.job_id)
                    or entry.address == link.address
                    or entry.age_seconds > _FORGET_SECONDS
                )
        entry.release(forget=forget)


def _folder(node: Node) -> Path:
    return node.settings.state_folder / "dcgm-jobs"


def _sentence(error: GisagentError) -> str:
    return f"{str(error).rstrip('.')}."

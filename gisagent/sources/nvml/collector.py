"""The service that the collector child runs. Each card is read on its own thread."""

import threading
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gisagent.model.connection import Connection
from gisagent.model.field import Fields
from gisagent.model.sighting import Sighting, SourceStatus, Survey
from gisagent.model.snapshot import CardReply
from gisagent.sources.machine import Machine
from gisagent.sources.minors import survey_minors
from gisagent.sources.nvml import binding
from gisagent.sources.nvml.card import CardSampler
from gisagent.sources.nvml.events import XidEvents
from gisagent.sources.nvml.identity import Identities, identify
from gisagent.sources.nvml.processes import ProcessLists
from gisagent.sources.nvml.readings import CardLostError, Reader
from gisagent.sources.nvml.topology import connection
from gisagent.util.errors import UnavailableError
from gisagent.util.limits import NO_THREAD

# A survey stops waiting after this long without a reply from any card.
STALL_SECONDS = 4


class Collector:
    def __init__(self, machine: Machine, fields: Fields) -> None:
        self._machine, self._fields = machine, fields
        self._nvml: Any = None
        self._cards: dict[str, CardSampler] = {}
        self._events: dict[str, XidEvents] = {}
        self._sightings: dict[int, list[Sighting]] = {}
        self._identities: Identities = {}
        self._identifying: set[int] = set()
        self._progress = threading.Condition()
        self._failure: Exception | None = None

    def minors(self) -> Survey:
        """Read device minors here in the child: the /proc files take driver locks and can hang."""
        return survey_minors(self._machine)

    def survey(self) -> Survey:
        if self._nvml is None:
            try:
                nvml = binding.start(self._machine)
            except binding.NotStartedError as error:
                return Survey(error.status)
            self._lists, self._nvml = ProcessLists(nvml), nvml
        version = binding.read_string(self._nvml, "nvmlSystemGetDriverVersion")
        indices = range(self._nvml.nvmlDeviceGetCount())
        with self._progress:
            asked = set(indices) - self._identifying
            for index in asked:
                try:
                    threading.Thread(target=self._identify, args=(index,), daemon=True).start()
                except RuntimeError:
                    raise UnavailableError(NO_THREAD) from None
                self._identifying.add(index)
            while asked & self._identifying and self._progress.wait(STALL_SECONDS):
                pass
            failure, self._failure = self._failure, None
            if failure:
                raise failure
            sightings = [sighting for index in indices for sighting in self._seen(index)]
        return Survey(SourceStatus("up", version=version), tuple(sightings))

    def read(self, uuid: str, names: Collection[str], detail: bool) -> CardReply:
        card = self._cards.get(uuid)
        if card is None:
            return CardReply({})
        if uuid not in self._events:
            self._events[uuid] = XidEvents(self._nvml, card.readers[uuid].handle)
        xids, since = self._events[uuid].take(), self._events[uuid].since
        try:
            return CardReply(card.read(names, detail), xids, listening_since=since)
        except CardLostError as error:
            return CardReply({}, xids, lost=str(error), listening_since=since)

    def connection(self, uuid: str, other_uuid: str) -> Connection | None:
        if uuid not in self._cards or other_uuid not in self._cards:
            return None
        handle, other = (self._cards[each].readers[each].handle for each in (uuid, other_uuid))
        return connection(self._nvml, handle, other)

    def rest(self, uuid: str) -> None:
        """Stop tracking a card's peak values."""
        if uuid in self._cards:
            self._cards[uuid].stop()

    def close(self) -> None:
        """No-op: exit releases the driver, and nvmlShutdown could hang or free memory in use."""

    def _seen(self, index: int) -> list[Sighting]:
        known = self._sightings.get(index, [Sighting("nvml", index, None, None)])
        if index not in self._identifying:
            return known
        reason = "a driver call for it does not return"
        return [replace(sighting, state="unresponsive", reason=reason) for sighting in known]

    def _identify(self, index: int) -> None:
        try:
            found = identify(self._nvml, index, self._identities)
        except Exception as error:
            # A pynvml error, not a card fault: fail the survey, and mark no card as hung.
            found, self._failure = [], error
        sightings = [sighting for sighting, _ in found]
        if found and found[0][1] is not None:
            self._update_sampler(found)
        elif found and self._sightings.get(index):
            # Within one NVML session an index stays the same card.
            lost = sightings[0]
            sightings = [replace(self._sightings[index][0], state="lost", reason=lost.reason)]
        with self._progress:
            self._sightings[index] = sightings
            self._identifying.discard(index)
            self._progress.notify_all()

    def _update_sampler(self, found: list[tuple[Sighting, Any]]) -> None:
        uuid, card = str(found[0][0].uuid), found[0][1]
        old = self._cards.get(uuid)
        if old and list(old.readers) == [sighting.uuid for sighting, _ in found]:
            return
        self.rest(uuid)
        readers = {
            str(sighting.uuid): Reader(
                self._nvml, handle, card, sighting.gpu_instance_id, self._fields
            )
            for sighting, handle in found
        }
        self._cards[uuid] = CardSampler(self._nvml, self._lists, readers, self._fields)

"""Samples one card, and optionally tracks its peak values between samples."""

from collections.abc import Collection, Mapping
from typing import Any

from gisagent.model.field import Fields
from gisagent.model.snapshot import Reading
from gisagent.sources.nvml.peaks import Peaks, PeakWatch, with_peak_memory
from gisagent.sources.nvml.processes import ProcessLists, ProcessUse, running_on
from gisagent.sources.nvml.readings import Reader


class CardSampler:
    """Samples a card and its MIG slices. The card's reader comes first in ``readers``."""

    def __init__(
        self, nvml: Any, lists: ProcessLists, readers: Mapping[str, Reader], fields: Fields
    ) -> None:
        self._nvml, self._lists, self.readers, self._fields = nvml, lists, readers, fields
        # Set during a detailed recording.
        self._detail: tuple[PeakWatch, ProcessUse] | None = None

    def read(self, names: Collection[str], detail: bool) -> dict[str, Reading]:
        (card_uuid, card), *slices = self.readers.items()
        if not detail:
            self.stop()
        elif self._detail is None:
            started = PeakWatch(self._lists, self.readers, self._fields)
            started.start()
            self._detail = started, ProcessUse(self._nvml, card.handle)
        own = [name for name in names if self._fields[name].per_slice] if slices else []
        found = {card_uuid: card.read(names)} | {uuid: part.read(own) for uuid, part in slices}
        listed = running_on(self._lists, self.readers)
        watch, use = self._detail or (None, None)
        watched, readings = watch.take(listed) if watch else {}, {}
        for uuid, (values, failed) in found.items():
            peaks, processes = watched.get(uuid) or Peaks(), None
            if (running := listed[uuid]) is not None:
                processes = list(with_peak_memory(peaks.processes, running).values())
                if use and processes and uuid == card_uuid:
                    processes = use.added_to(processes, values)
            readings[uuid] = Reading(
                values,
                peaks.extremes,
                None if processes is None else tuple(processes),
                frozenset(failed),
                card.read_texts(names) if uuid == card_uuid else {},
            )
        return readings

    def stop(self) -> None:
        detail, self._detail = self._detail, None
        if detail:
            detail[0].stop()

"""Samples one card, and optionally tracks its peak values between samples."""

import contextlib
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from gisagent.model.field import Fields
from gisagent.model.snapshot import GpuProcess, Reading
from gisagent.sources.nvml.processes import ProcessLists, ProcessUse
from gisagent.sources.nvml.readings import CardLostError, Reader

_PEAK_POLL_SECONDS = 0.05


class CardSampler:
    """Samples a card and its MIG slices. The card's reader comes first in ``readers``."""

    def __init__(
        self, nvml: Any, lists: ProcessLists, readers: Mapping[str, Reader], fields: Fields
    ) -> None:
        self._fields, self._peaks = fields, [name for name, row in fields.items() if row.peaks]
        self._nvml, self._lists, self.readers = nvml, lists, readers
        self._lock = threading.Lock()
        self._extremes: dict[str, dict[str, tuple[float, float]]] = {}
        self._processes: dict[str, dict[int, GpuProcess]] = {}
        # Set during a detailed recording. The peak-tracking thread exits when it changes.
        self._use: ProcessUse | None = None

    def read(self, names: Collection[str], detail: bool) -> dict[str, Reading]:
        if not detail:
            self.stop()
        elif self._use is None:
            self._use = ProcessUse(self._nvml, next(iter(self.readers.values())).handle)
            self._extremes, self._processes = {}, {}
            threading.Thread(target=self._track_peaks, args=(self._use,), daemon=True).start()
        found = self._read_devices(names)
        with self._lock:
            extremes, self._extremes = self._extremes, {}
            seen, self._processes = self._processes, {}
        readings = {}
        for position, (uuid, ((values, failed), running)) in enumerate(found.items()):
            processes = None if running is None else list(running.values())
            if (use := self._use) and running is not None:
                processes = list(_merge_peaks(seen.get(uuid, {}), running).values())
                if processes and position == 0:
                    processes = use.added_to(processes)
            readings[uuid] = Reading(
                values,
                extremes.get(uuid, {}) if detail else {},
                None if processes is None else tuple(processes),
                frozenset(failed),
                self.readers[uuid].read_texts(names) if position == 0 else {},
            )
        return readings

    def stop(self) -> None:
        self._use = None

    def _read_devices(
        self, names: Collection[str]
    ) -> dict[str, tuple[tuple[dict[str, float], set[str]], dict[int, GpuProcess] | None]]:
        (uuid, card), *slices = self.readers.items()
        answer, running = card.read(names), self._lists.running(card.handle)
        own = [name for name in names if self._fields[name].per_slice] if slices else []
        parts = {key: (part.read(own), self._lists.running(part.handle)) for key, part in slices}
        # Under MIG, the card's own list needs privileges; its slices' lists do not.
        for _, on_slice in parts.values():
            if on_slice is not None:
                running = {**on_slice, **(running or {})}
        return {uuid: (answer, running), **parts}

    def _track_peaks(self, use: ProcessUse) -> None:
        while self._use is use:
            with contextlib.suppress(CardLostError):
                found = self._read_devices(self._peaks)
                with self._lock:
                    for uuid, ((values, _), running) in found.items():
                        self._update_peaks(uuid, values, running or {})
            time.sleep(_PEAK_POLL_SECONDS)

    def _update_peaks(
        self, uuid: str, values: dict[str, float], running: dict[int, GpuProcess]
    ) -> None:
        extremes = self._extremes.setdefault(uuid, {})
        for name, value in values.items():
            if self._fields[name].accepts(value):
                low, high = extremes.get(name, (value, value))
                extremes[name] = min(low, value), max(high, value)
        self._processes[uuid] = _merge_peaks(self._processes.get(uuid, {}), running)


def _merge_peaks(old: dict[int, GpuProcess], new: dict[int, GpuProcess]) -> dict[int, GpuProcess]:
    """Merge two process lists, keeping the peak memory of each process."""
    merged = {**old, **new}
    for pid in old.keys() & new.keys():
        if (old[pid].memory_bytes or 0) > (new[pid].memory_bytes or 0):
            merged[pid] = replace(new[pid], memory_bytes=old[pid].memory_bytes)
    return merged

"""Watches a card and its MIG slices between two samples, so that a short peak is not missed."""

import contextlib
import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gisagent.model.field import Fields
from gisagent.model.snapshot import GpuProcess
from gisagent.sources.nvml.processes import ProcessLists, running_on
from gisagent.sources.nvml.readings import CardLostError, Reader

POLL_SECONDS = 0.05
_MEMORY = "memory_used_bytes"


@dataclass
class Peaks:
    """Of one card or slice: each reading's lowest and highest value, and all processes seen."""

    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)
    processes: dict[int, GpuProcess] = field(default_factory=dict)


class PeakWatch:
    """The card's reader comes first in ``readers``.

    It runs for as long as any job does, so it asks the driver only for what can have changed.
    """

    def __init__(self, lists: ProcessLists, readers: Mapping[str, Reader], fields: Fields) -> None:
        self._lists, self._readers, self._fields = lists, readers, fields
        # Each with the number of polls from one of its reads to the next.
        self._rows = [
            (row, max(int(row.renewed_seconds / POLL_SECONDS), 1))
            for row in fields.values()
            if row.peaks
        ]
        self._lock = threading.Lock()
        self._peaks: dict[str, Peaks] = {}
        self._polls = 0
        self._memory: list[float | None] = []
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    def take(self) -> dict[str, Peaks]:
        """By UUID, since the last call."""
        with self._lock:
            peaks, self._peaks, self._polls = self._peaks, {}, 0
        return peaks

    def poll(self) -> None:
        """The first poll after `take` reads everything."""
        with self._lock:
            polls, self._polls = self._polls, self._polls + 1
        due = [row for row, every in self._rows if not polls % every]
        found = {
            uuid: reader.read([row.name for row in due if row.per_slice or not position])[0]
            for position, (uuid, reader) in enumerate(self._readers.items())
        }
        # A process cannot start, end or grow without a change in the memory that is in use.
        before, self._memory = self._memory, [values.get(_MEMORY) for values in found.values()]
        unchanged = self._memory == before and any(used is not None for used in before)
        running = {} if polls and unchanged else running_on(self._lists, self._readers)
        with self._lock:
            for uuid, values in found.items():
                self._add(uuid, values, running.get(uuid))

    def _run(self) -> None:
        while not self._stopped:
            with contextlib.suppress(CardLostError):
                self.poll()
            time.sleep(POLL_SECONDS)

    def _add(
        self, uuid: str, values: dict[str, float], running: dict[int, GpuProcess] | None
    ) -> None:
        peaks = self._peaks.get(uuid) or self._peaks.setdefault(uuid, Peaks())
        for name, value in values.items():
            low, high = peaks.extremes.get(name, (math.inf, -math.inf))
            if not low <= value <= high and self._fields[name].accepts(value):
                peaks.extremes[name] = min(low, value), max(high, value)
        if running:
            peaks.processes = with_peak_memory(peaks.processes, running)


def with_peak_memory(
    old: dict[int, GpuProcess], new: dict[int, GpuProcess]
) -> dict[int, GpuProcess]:
    """Merge two process lists, keeping the peak memory of each process."""
    merged = {**old, **new}
    for pid in old.keys() & new.keys():
        if (old[pid].memory_bytes or 0) > (new[pid].memory_bytes or 0):
            merged[pid] = replace(new[pid], memory_bytes=old[pid].memory_bytes)
    return merged

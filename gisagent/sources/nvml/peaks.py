"""Watches a card and its MIG slices between two samples, so that a short peak is not missed."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gisagent.model.field import Field, Fields, NvmlCall, scaled
from gisagent.model.snapshot import GpuProcess
from gisagent.sources.nvml.polled import Poll
from gisagent.sources.nvml.processes import Listed, ProcessLists, running_on
from gisagent.sources.nvml.readings import Reader

POLL_SECONDS = 0.05
_MEMORY = "memory_used_bytes"


@dataclass
class Peaks:
    """Of one card or slice: each reading's lowest and highest value, and all processes seen."""

    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)
    processes: dict[int, GpuProcess] = field(default_factory=dict)


@dataclass(slots=True)
class _Watched:
    """One reading of one card or slice."""

    uuid: str
    row: Field
    scale: float
    poll: Poll
    # The number of polls from one of its reads to the next.
    every: int
    last: int | None = None


class PeakWatch:
    """The card's reader comes first in ``readers``.

    It runs for as long as any job does, so it does nothing for what cannot have changed.
    """

    def __init__(self, lists: ProcessLists, readers: Mapping[str, Reader], fields: Fields) -> None:
        self._lists, self._readers = lists, readers
        self._watched = [
            _Watched(uuid, row, how.scale, reader.polled(how), _polls_apart(row))
            for position, (uuid, reader) in enumerate(readers.items())
            for row in fields.values()
            if row.peaks and (row.per_slice or not position)
            if isinstance(how := row.nvml, NvmlCall)
        ]
        self._lock = threading.Lock()
        self._peaks: defaultdict[str, Peaks] = defaultdict(Peaks)
        self._polls = 0
        self._listed: Listed = {}
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    def take(self, listed: Listed) -> dict[str, Peaks]:
        """By UUID, since the last call. ``listed``: the processes of this moment."""
        with self._lock:
            peaks, self._peaks, self._polls = self._peaks, defaultdict(Peaks), 0
            self._listed = listed
        return dict(peaks)

    def poll(self) -> None:
        """The first poll after `take` keeps everything, changed or not."""
        with self._lock:
            polls, self._polls, listed = self._polls, self._polls + 1, self._listed
        memory_known = memory_changed = False
        for watched in self._watched:
            if polls % watched.every:
                continue
            number = watched.poll()
            if watched.row.name == _MEMORY:
                memory_known |= number is not None
                memory_changed |= number != watched.last
            if number is not None and (number != watched.last or not polls):
                self._widen(watched, scaled(number, watched.scale))
            watched.last = number
        # A process cannot start, end or grow without a change in the memory that is in use.
        if memory_changed or not memory_known:
            self._keep(running_on(self._lists, self._readers))
        elif not polls:
            self._keep(listed)

    def _run(self) -> None:
        while not self._stopped:
            self.poll()
            time.sleep(POLL_SECONDS)

    def _widen(self, watched: _Watched, value: float) -> None:
        if watched.row.accepts(value):
            with self._lock:
                extremes = self._peaks[watched.uuid].extremes
                low, high = extremes.get(watched.row.name, (value, value))
                extremes[watched.row.name] = min(low, value), max(high, value)

    def _keep(self, listed: Listed) -> None:
        with self._lock:
            for uuid, running in listed.items():
                if running:
                    peaks = self._peaks[uuid]
                    peaks.processes = with_peak_memory(peaks.processes, running)


def _polls_apart(row: Field) -> int:
    return max(int(row.renewed_seconds / POLL_SECONDS), 1)


def with_peak_memory(
    old: dict[int, GpuProcess], new: dict[int, GpuProcess]
) -> dict[int, GpuProcess]:
    """Merge two process lists, keeping the peak memory of each process."""
    merged = {**old, **new}
    for pid in old.keys() & new.keys():
        if (old[pid].memory_bytes or 0) > (new[pid].memory_bytes or 0):
            merged[pid] = replace(new[pid], memory_bytes=old[pid].memory_bytes)
    return merged

"""The highest readings between scrapes."""

import threading
from collections import defaultdict, deque
from collections.abc import Mapping

from gisagent.model.field import Fields
from gisagent.model.snapshot import Sample

PEAK_WINDOW_SECONDS = 60
LONGEST_WINDOW_SECONDS = 3_600


class Peaks:
    """A scrape resets nothing within the window, so two servers both see every peak."""

    def __init__(self, fields: Fields) -> None:
        self._watched = [name for name, field in fields.items() if field.peaks]
        # (time, value), each value above all that came after it: the first is the peak.
        self._falling: defaultdict[tuple[str, str], deque[tuple[float, float]]] = defaultdict(deque)
        self._scraped = 0.0
        self._lock = threading.Lock()

    def add(self, samples: Mapping[str, Sample], now: float) -> None:
        with self._lock:
            for uuid, sample in samples.items():
                for name in self._watched:
                    if (value := sample.values.get(name)) is not None:
                        if extremes := sample.extremes.get(name):
                            value = max(value, extremes[1])
                        falling = self._falling[uuid, name]
                        while falling and falling[-1][1] <= value:
                            falling.pop()
                        falling.append((now, value))
                        if falling[0][0] < now - LONGEST_WINDOW_SECONDS:
                            falling.popleft()

    def highest(self, now: float, *, scrape: bool) -> dict[tuple[str, str], float]:
        """By UUID and reading. Only a ``scrape`` clears the peaks that it has been served."""
        since = now - PEAK_WINDOW_SECONDS
        with self._lock:
            if scrape:
                since, self._scraped = min(since, self._scraped), now
            return {
                key: peak
                for key, falling in self._falling.items()
                if (peak := next((v for time, v in falling if time >= since), None)) is not None
            }

"""The recent past of a card's readings, as one mean for each bar of the screen."""

from collections.abc import Mapping

from gisagent.top.view import Bars

MAX_BARS = 30


class History:
    def __init__(self) -> None:
        self._bar = 0
        self._closed: dict[str, Bars] = {}
        # The readings of the bar that is still being filled.
        self._open: dict[str, list[float]] = {}

    def add(self, bar: int, values: Mapping[str, float]) -> dict[str, Bars]:
        """Count readings into the bar of that number, and return each reading's bars."""
        if bar > self._bar:
            # Bars that were skipped, as under Ctrl-Z, stay empty.
            gap = (None,) * min(bar - self._bar - 1, MAX_BARS)
            self._closed = {name: (*b, *gap)[1 - MAX_BARS :] for name, b in self._bars().items()}
            self._bar, self._open = bar, {name: [] for name in self._open}
        for name, value in values.items():
            self._open.setdefault(name, []).append(value)
        return self._bars()

    def _bars(self) -> dict[str, Bars]:
        return {
            name: (*self._closed.get(name, ()), sum(seen) / len(seen) if seen else None)
            for name, seen in self._open.items()
        }

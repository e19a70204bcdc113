"""Running figures of one reading, each in constant memory."""

import math
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal

from gisagent.model.report import Range, Stretch
from gisagent.model.series import Series
from gisagent.sources.fields import WATTS

# Counters move in steps, so they may be ahead of our clock by this much.
SLACK_SECONDS = 2.0
# A reading that is this close to a recording's end counts as taken at the end.
LATE_SECONDS = 0.5
MAX_POINTS = 240
MAX_STRETCHES = 16


class Gauge:
    """A mean over time, with the extremes."""

    __slots__ = ("area", "high", "low", "seconds", "time", "value")

    def __init__(self) -> None:
        self.area = self.seconds = self.value = 0.0
        self.time = self.high = -math.inf
        self.low = math.inf

    def add(self, time: float, value: float, max_gap: float, *, is_mean: bool = False) -> float:
        """Returns the area added. ``is_mean``: the value covers the time since the last one."""
        elapsed = time - self.time
        area = 0.0
        if elapsed <= max_gap:
            area = elapsed * (value if is_mean else (value + self.value) / 2)
            self.area += area
            self.seconds += elapsed
        self.time, self.value = time, value
        self.widen(value, value)
        return area

    def widen(self, low: float, high: float) -> None:
        if low < self.low:
            self.low = low
        if high > self.high:
            self.high = high

    @property
    def mean(self) -> float:
        return self.area / self.seconds if self.seconds else self.value

    def range(self) -> Range:
        return around(self.mean, self.high, self.low)


def around(mean: float, high: float | None, low: float | None) -> Range:
    """The extremes are widened to hold the mean."""
    return Range(
        tidy(mean),
        None if high is None else tidy(max(high, mean)),
        None if low is None else tidy(min(low, mean)),
    )


def mean_power(sampled: Range | None, joules: float | None, seconds: float) -> Range | None:
    """Energy over time, where there is enough of it: the power reading lags by seconds."""
    if joules is None or seconds < SLACK_SECONDS:
        return sampled
    sampled = sampled or Range()
    return around(joules / seconds, sampled.max, sampled.min)


def most_watts(limit: float | None) -> float:
    """The most that a card with this power limit can draw, on average over a few seconds."""
    return 2 * limit if limit else WATTS[1]


class Stretches:
    """The times in which something was observed, on the monotonic clock, with its growth."""

    __slots__ = ("_apart", "growth", "rows", "seconds")

    def __init__(self) -> None:
        self.rows: list[Stretch] = []
        self.growth = self.seconds = 0.0
        self._apart = False

    def add(self, stretch: Stretch, *, apart: bool = False) -> None:
        """``apart``: it spans a gap, in which the job may turn out to have ended."""
        self.growth += stretch.growth
        self.seconds += stretch.end_seconds - stretch.start_seconds
        rows = self.rows
        if apart:
            rows[:] = [*join_touching(rows), stretch]
        else:
            rows[-1:] = (
                [*rows[-1:], stretch] if self._apart else join_touching([*rows[-1:], stretch])
            )
        self._apart = apart
        if len(rows) > MAX_STRETCHES:
            # The oldest loses its place in time, and keeps its length and growth.
            a, b = rows[:2]
            start = b.start_seconds - (a.end_seconds - a.start_seconds)
            rows[:2] = [Stretch(start, b.end_seconds, a.growth + b.growth)]


def cut(
    rows: Iterable[Stretch], start: float, end: float, *, steady: bool = False
) -> tuple[list[Stretch], bool]:
    """The stretches up to ``end``, timed from ``start``, and whether their growth is exact.

    Across the end, a ``steady`` counter grows in proportion to time; errors all count.
    """
    kept, exact = [], True
    for row in rows:
        a, b = min(row.start_seconds, end), row.end_seconds
        if b > end + LATE_SECONDS:
            if a == end:
                continue
            if row.growth:
                part = (end - a) / (b - a) if steady else 1
                row, exact = Stretch(a, b, row.growth * part), False
        kept.append(Stretch(a - start, min(b, end) - start, row.growth, row.last).later(0))
    return [replace(row, growth=round(row.growth, 6)) for row in join_touching(kept)], exact


def join_touching(rows: Iterable[Stretch]) -> list[Stretch]:
    joined: list[Stretch] = []
    for b in rows:
        a = joined[-1] if joined else None
        if a and a.end_seconds == b.start_seconds and (a.last is None) == (b.last is None):
            joined[-1] = Stretch(a.start_seconds, b.end_seconds, a.growth + b.growth, b.last)
        else:
            joined.append(b)
    return joined


class Counter:
    """A hardware counter's growth. ``max_rate`` is the most that it can grow in a second."""

    __slots__ = ("counted", "max_gap", "max_rate", "source", "time", "value")

    def __init__(self, max_rate: float, max_gap: float) -> None:
        self.max_rate, self.max_gap = max_rate, max_gap
        self.time, self.value = -math.inf, math.nan
        self.source: str | None = None
        self.counted = Stretches()

    def add(self, time: float, value: float, source: str | None) -> bool:
        """False where the growth since its last value is unknown."""
        step, elapsed = value - self.value, time - self.time
        most = self.max_rate * (elapsed + SLACK_SECONDS)
        if -most < step < 0 and source != self.source and value > self.value / 2:
            # DCGM's copy of a counter can lag behind NVML's.
            return True
        followed = 0 <= step <= most
        if followed:
            self.counted.add(Stretch(self.time, time, step, value), apart=elapsed > self.max_gap)
        elif not self.counted.rows:
            self.counted.add(Stretch(time, time, 0, value))
        elif self.max_rate == math.inf and 2**32 - 2**24 < self.value < 2**32:
            self.counted.add(Stretch(self.time, time, step + 2**32))
        elif self.max_rate == math.inf:
            # A counter of events was reset. What it shows came after that; the rest is lost.
            self.counted.add(Stretch(time, time, value, value))
        self.time, self.value, self.source = time, value, source
        return followed


class Energy:
    """The counter's growth, and integrated power for the time that the counter does not cover."""

    def __init__(self, max_gap: float) -> None:
        self.counter = Counter(WATTS[1], max_gap)
        self._integrated = Stretches()
        # Integrated since the counter last moved; its next step replaces this.
        self._pending = Stretches()
        self._stuck = self._broken = False

    def integrate(self, start: float, end: float, joules: float) -> None:
        self._pending.add(Stretch(start, end, joules))

    def count(self, time: float, joules: float, source: str | None) -> None:
        counter, first = self.counter, not self.counter.counted.rows
        if joules == counter.value:
            # It moves every 100 ms: a job that is over sooner has not used nothing.
            self._stuck = time - counter.time > SLACK_SECONDS
            return
        if self._stuck and 0 < joules - counter.value < self._pending.growth / 2:
            # It moves again, and has not made up for the time that it stood still.
            counter.time, counter.value, counter.source = time, joules, source
            followed = False
        else:
            followed = counter.add(time, joules, source)
            if counter.time != time:
                return
        if not followed:
            for row in self._pending.rows:
                self._integrated.add(row)
            self._broken |= not first and bool(self._pending.rows)
        self._pending, self._stuck = Stretches(), False

    @property
    def follows_counter(self) -> bool:
        return bool(self.counter.counted.seconds) and not self._stuck

    @property
    def seconds(self) -> float:
        """The time that the energy accounts for."""
        return self.counter.counted.seconds + self._integrated.seconds + self._pending.seconds

    @property
    def joules(self) -> float:
        return self.counter.counted.growth + self._integrated.growth + self._pending.growth

    def rows(self, *, to_last_count: bool) -> list[Stretch]:
        """``to_last_count``: without the power since the counter last moved."""
        pending = () if to_last_count else self._pending.rows
        rows = (*self.counter.counted.rows, *self._integrated.rows, *pending)
        return sorted(rows, key=lambda row: (row.start_seconds, row.end_seconds))

    def source(
        self, interval: float, *, only_spared: bool
    ) -> Literal["counter", "integrated", "mixed"] | None:
        """``only_spared``: the power since its last reading will be replaced, or is left out."""
        if not self.counter.counted.seconds:
            return "integrated" if self.seconds else None
        # A job that the daemon finds has its first counter reading one interval later.
        late = self._integrated.seconds > interval + SLACK_SECONDS / 2
        stopped = self._pending.seconds > SLACK_SECONDS and not only_spared
        return "mixed" if self._broken or late or stopped else "counter"


class Timeline:
    """Means over equal steps. When it is full, neighbours are joined and the step doubles."""

    def __init__(self, step: float, points: int = MAX_POINTS) -> None:
        self._step, self._points = step, points
        self._rows: dict[str, tuple[array[float], array[float]]] = {}

    def add(self, start: float, end: float, values: Mapping[str, float]) -> None:
        """These values held from ``start`` to ``end``, in seconds from the beginning."""
        while end > self._step * self._points:
            self._step *= 2
            self._rows = {name: (_halved(a), _halved(w)) for name, (a, w) in self._rows.items()}
        step = self._step
        for point in range(int(max(start, 0) / step), math.ceil(end / step)):
            weight = min(end, (point + 1) * step) - max(start, point * step)
            for name, value in values.items():
                if name not in self._rows:
                    self._rows[name] = array("d"), array("d")
                areas, weights = self._rows[name]
                while len(areas) <= point:
                    areas.append(0)
                    weights.append(0)
                areas[point] += value * weight
                weights[point] += weight

    def series(self) -> Series | None:
        values = {
            name: array(
                "d", [tidy(a / w, 4) if w > 1e-9 else math.nan for a, w in zip(*row, strict=True)]
            )
            for name, row in self._rows.items()
        }
        return Series(self._step, values) if values else None


def _halved(row: "array[float]") -> "array[float]":
    return array("d", [sum(row[at : at + 2]) for at in range(0, len(row), 2)])


def tidy(value: float, digits: int = 9) -> float:
    """Without the noise of floating-point sums."""
    return float(f"{value:.{digits}g}")


def weighted_mean(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    """The mean of the known values, each with its weight."""
    known = [(value, weight or 0.0) for value, weight in pairs if value is not None]
    if len(known) < 2:
        return tidy(known[0][0]) if known else None
    weights = sum(weight for _, weight in known)
    if weights <= 0:
        return tidy(sum(value for value, _ in known) / len(known))
    return tidy(sum(value * weight for value, weight in known) / weights)

"""Running figures of one reading, each in constant memory."""

import math
from array import array
from collections.abc import Iterable, Mapping
from typing import Literal

from gisagent.model.report import Range, Series
from gisagent.sources.fields import WATTS

# Counters move in steps, so they may be ahead of our clock by this much.
SLACK_SECONDS = 2.0
MAX_POINTS = 240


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


class Counter:
    """A hardware counter's growth. ``max_rate`` is the most that it can grow in a second."""

    __slots__ = ("growth", "max_rate", "seconds", "source", "time", "unbroken", "value")

    def __init__(self, time: float, value: float, source: str | None, max_rate: float) -> None:
        self.time, self.value, self.source, self.max_rate = time, value, source, max_rate
        self.growth = self.seconds = 0.0
        self.unbroken = True

    def add(self, time: float, value: float, source: str | None) -> bool:
        """False where the counter broke off, so that the growth since its last value is unknown."""
        step, elapsed = value - self.value, time - self.time
        most = self.max_rate * (elapsed + SLACK_SECONDS)
        if -most < step < 0 and source != self.source and value > self.value / 2:
            # DCGM's copy of a counter can lag behind NVML's.
            return True
        followed = 0 <= step <= most
        if followed:
            self.growth += step
            self.seconds += elapsed
        elif step < 0 and self.max_rate == math.inf:
            # An event counter: what it shows has happened since it was reset, or wrapped.
            wrapped = 2**32 - 2**24 < self.value < 2**32
            self.growth += step + 2**32 if wrapped else value
            self.seconds += elapsed
        self.time, self.value, self.source = time, value, source
        self.unbroken &= followed
        return followed

    def break_off(self, time: float, value: float, source: str | None) -> None:
        self.time, self.value, self.source, self.unbroken = time, value, source, False


class Energy:
    """The counter's growth, and integrated power for the time that the counter does not cover."""

    def __init__(self) -> None:
        self.counter: Counter | None = None
        self._integrated = self._integrated_seconds = 0.0
        # Integrated since the counter last moved; its next step replaces them.
        self._pending = self._pending_seconds = 0.0
        self._stuck = False

    def integrate(self, joules: float, seconds: float) -> None:
        self._pending += joules
        self._pending_seconds += seconds

    def count(self, time: float, joules: float, source: str | None) -> None:
        if self.counter is None:
            self.counter = Counter(time, joules, source, WATTS[1])
            followed = False
        elif joules == self.counter.value:
            # It moves every 100 ms: a job that is over sooner has not used nothing.
            self._stuck = time - self.counter.time > SLACK_SECONDS
            return
        elif self._stuck and 0 < joules - self.counter.value < self._pending / 2:
            # It moves again, and has not made up for the time that it stood.
            self.counter.break_off(time, joules, source)
            followed = False
        else:
            followed = self.counter.add(time, joules, source)
            if self.counter.time != time:
                return
        if not followed:
            self._integrated += self._pending
            self._integrated_seconds += self._pending_seconds
        self._pending = self._pending_seconds = 0.0
        self._stuck = False

    @property
    def seconds(self) -> float:
        """The time that the energy accounts for."""
        counted = self.counter.seconds if self.counter else 0.0
        return counted + self._integrated_seconds + self._pending_seconds

    @property
    def joules(self) -> float | None:
        counted = self.counter.growth if self.counter else 0.0
        return counted + self._integrated + self._pending if self.seconds else None

    @property
    def source(self) -> Literal["counter", "integrated", "mixed"] | None:
        if not (self.counter and self.counter.seconds):
            return "integrated" if self.seconds else None
        return "mixed" if self._integrated or self._pending_seconds > SLACK_SECONDS else "counter"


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
    if not known:
        return None
    weights = sum(weight for _, weight in known)
    if weights <= 0:
        return tidy(sum(value for value, _ in known) / len(known))
    return tidy(sum(value * weight for value, weight in known) / weights)

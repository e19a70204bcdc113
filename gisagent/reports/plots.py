"""Readings over time as inline SVG, which needs no script and prints as it is."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import filterfalse
from statistics import fmean

from gisagent.model.report import Report
from gisagent.records.labels import gpu_labels
from gisagent.records.series import Plotted
from gisagent.records.totals.running import MAX_POINTS
from gisagent.reports.gpu_blocks import READINGS
from gisagent.reports.strips import phase_marks
from gisagent.util.text import printable

# With more GPUs than colours, a plot shows their mean, within a band from lowest to highest.
COLOURS = 8
_WIDTH, _HEIGHT = 520, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 494, 10, 174
# Each plotted reading's unit, and the factor to it.
_UNITS = {
    "utilization_ratio": ("%", 100.0),
    "power_watts": ("W", 1.0),
    "sm_activity_ratio": ("%", 100.0),
    "memory_used_bytes": ("GiB", 2.0**-30),
    "temperature_celsius": ("&deg;C", 1.0),
    "sm_clock_hertz": ("MHz", 1e-6),
}
_CPU_LINES = {
    "cpu_cores": "All its processes",
    "gpu_process_cores": "Those on a GPU",
    "worker_cores": "Their workers",
}
_TIME_UNITS = ((86_400, "d"), (3_600, "h"), (60, "min"), (1, "s"))

# Seconds from the job's start, and a value. NaN breaks the line.
Points = list[tuple[float, float]]


@dataclass(frozen=True)
class _Frame:
    seconds: float
    top: float
    # Between two lines of the grid.
    step: float

    def x(self, seconds: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * min(seconds / self.seconds, 1)

    def y(self, value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * min(max(value / self.top, 0), 1)

    def path(self, points: Points) -> str:
        """A point with no neighbour is a line of no length, which round caps show as a dot."""
        moves, joined = [], False
        for seconds, value in points:
            if not math.isnan(value):
                place = f"{self.x(seconds):.1f},{self.y(value):.1f}"
                moves.append(f"L{place}" if joined else f"M{place}h0")
            joined = not math.isnan(value)
        return "".join(moves)


def plots(report: Report) -> str:
    start = report.job.start_timestamp_seconds or 0.0
    seconds = max((report.job.end_timestamp_seconds or 0.0) - start, 0.001)
    labels = [escape(printable(label)) for label in gpu_labels(report.gpus)]
    many = len(report.gpus) > COLOURS
    phases = phase_marks(report, _LEFT, _RIGHT - _LEFT, _TOP, _BOTTOM - _TOP)
    figures = []
    for name, (unit, factor) in _UNITS.items():
        if many:
            drawn = _band(report, name, start, seconds, factor)
        else:
            drawn = [_points(gpu, name, start, factor) for gpu in report.gpus]
        if frame := _frame(drawn, seconds, unit):
            marks = _band_marks(frame, *drawn) if many else _line_marks(frame, drawn, labels)
            figures.append(_figure(name, READINGS[name][0], unit, frame, [phases, *marks]))
    if usage := report.host_usage:
        drawn = [_points(usage, name, start, 1) for name in _CPU_LINES]
        if frame := _frame(drawn, seconds, "cores"):
            marks = _line_marks(frame, drawn, list(_CPU_LINES.values()))
            unit = "cores, the mean of its nodes or tasks" if report.run_ids[1:] else "cores"
            figure = _figure("cpu_cores", "CPU", unit, frame, [phases, *marks], _CPU_LINES.values())
            # Beside the GPUs' busy time.
            figures.insert(min(1, len(figures)), figure)
    if not figures:
        return ""
    keys = [f"Mean of {len(labels):,} GPUs, with the lowest and highest"] if many else labels
    return (
        f"<section><h2>Over time</h2>{_legend(keys)}"
        f'<div class="plots">{"".join(figures)}</div></section>'
    )


def _frame(drawn: Sequence[Points], seconds: float, unit: str) -> _Frame | None:
    """None if there is nothing to draw."""
    peak = max((v for line in drawn for _, v in line if not math.isnan(v)), default=None)
    if peak is None:
        return None
    if unit == "%":
        return _Frame(seconds, 100.0, 25.0)
    step = _round_step(max(peak, 1 if unit == "cores" else 0.01) / 4)
    return _Frame(seconds, step * max(math.ceil(peak / step), 1), step)


def _figure(
    name: str,
    heading: str,
    unit: str,
    frame: _Frame,
    marks: Iterable[str],
    keys: Iterable[str] = (),
) -> str:
    return (
        f'<figure data-reading="{name}"><figcaption>{heading} <span>{unit}</span></figcaption>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{heading} over time">'
        f"{''.join(_axes(frame))}{''.join(marks)}</svg>{_legend(keys)}</figure>"
    )


def _legend(keys: Iterable[str]) -> str:
    items = "".join(f'<li class="c{n}">{key}</li>' for n, key in enumerate(keys))
    return items and f'<ul class="legend">{items}</ul>'


def _points(gpu: Plotted, name: str, start: float, factor: float) -> Points:
    if gpu.series is None:
        return []
    offset, step = (gpu.start_timestamp_seconds or start) - start, gpu.series.step_seconds
    values = gpu.series.values.get(name, ())
    return [(offset + (n + 0.5) * step, value * factor) for n, value in enumerate(values)]


def _band(report: Report, name: str, start: float, seconds: float, factor: float) -> list[Points]:
    """The mean, the lowest and the highest at each time."""
    times = [(n + 0.5) * seconds / MAX_POINTS for n in range(MAX_POINTS)]
    columns = [array("d") for _ in times]
    for gpu in report.gpus:
        if gpu.series and gpu.series.step_seconds >= 1e-3:
            values, step = gpu.series.values.get(name, ()), gpu.series.step_seconds
            offset, count = (gpu.start_timestamp_seconds or start) - start, len(values)
            for time, column in zip(times, columns, strict=True) if values else ():
                if 0 <= (point := (time - offset) / step) < count:
                    column.append(values[int(point)])
    known = [list(filterfalse(math.isnan, column)) or [math.nan] for column in columns]
    return [
        [(time, pick(column) * factor) for time, column in zip(times, known, strict=True)]
        for pick in (fmean, min, max)
    ]


def _line_marks(frame: _Frame, lines: Sequence[Points], labels: Sequence[str]) -> Iterator[str]:
    for number, (line, label) in enumerate(zip(lines, labels, strict=True)):
        if path := frame.path(line):
            yield f'<path class="line c{number}" d="{path}"><title>{label}</title></path>'


def _band_marks(frame: _Frame, mean: Points, low: Points, high: Points) -> Iterator[str]:
    width = (_RIGHT - _LEFT) / MAX_POINTS
    bars = "".join(
        f"M{frame.x(time) - width / 2:.2f},{frame.y(least):.1f}V{frame.y(most):.1f}"
        f"h{width:.2f}V{frame.y(least):.1f}z"
        for (time, least), (_, most) in zip(low, high, strict=True)
        if not math.isnan(least)
    )
    yield f'<path class="band c0" d="{bars}"/><path class="line c0" d="{frame.path(mean)}"/>'


def _axes(frame: _Frame) -> Iterator[str]:
    step = frame.step
    for tick in range(round(frame.top / step) + 1):
        y = frame.y(tick * step)
        yield f'<path class="grid" d="M{_LEFT},{y:.1f}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 7}" y="{y + 4:.1f}" text-anchor="end">{tick * step:g}</text>'
    size, unit = next((u for u in _TIME_UNITS if frame.seconds >= 3 * u[0]), _TIME_UNITS[-1])
    every = _round_step(frame.seconds / size / 6)
    for tick in range(int(frame.seconds / size / every + 1e-6) + 1):
        x = frame.x(tick * every * size)
        label = f"{tick * every:g} {unit}"
        yield f'<text x="{x:.1f}" y="{_HEIGHT - 8}" text-anchor="middle">{label}</text>'


def _round_step(least: float) -> float:
    """The next of 1, 2, 5, 10, 20 and so on."""
    magnitude = 10.0 ** math.floor(math.log10(least))
    return next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude >= least)

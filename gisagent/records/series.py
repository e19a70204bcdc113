"""Joins the series of several recordings on one axis of time."""

import math
from collections.abc import Sequence
from typing import Protocol

from gisagent.model.series import Series
from gisagent.records.totals.running import Timeline


class Plotted(Protocol):
    @property
    def series(self) -> Series | None: ...
    @property
    def start_timestamp_seconds(self) -> float | None: ...
    @property
    def end_timestamp_seconds(self) -> float | None: ...


def join_series(ordered: Sequence[Plotted]) -> Series | None:
    """From the start of the first. Where several overlap, their mean."""
    steps = [each.series.step_seconds for each in ordered if each.series]
    if not steps or min(steps) < 1e-3:
        return None
    timeline = Timeline(max(steps))
    origin = next((e.start_timestamp_seconds for e in ordered if e.start_timestamp_seconds), 0.0)
    for each in ordered:
        start = (each.start_timestamp_seconds or origin) - origin
        lasted = max((each.end_timestamp_seconds or origin) - origin - start, 0)
        step = each.series.step_seconds if each.series else 0.0
        for name, values in each.series.values.items() if each.series else ():
            for point, value in enumerate(values):
                if not math.isnan(value):
                    end = min((point + 1) * step, lasted)
                    timeline.add(start + min(point * step, end), start + end, {name: value})
    return timeline.series()

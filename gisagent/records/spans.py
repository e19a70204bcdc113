"""When recordings ran: a requeued job's wait is no part of its run."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from gisagent.model.report import GpuReport

Span = tuple[float, float]
# Times are stored to the millisecond.
ROUNDING_SECONDS = 0.002


def spans_of(gpu: GpuReport) -> Sequence[Span]:
    start, end = gpu.start_timestamp_seconds, gpu.end_timestamp_seconds
    return gpu.spans or (() if start is None or end is None else ((start, end),))


def held(gpus: Iterable[GpuReport]) -> list[Span]:
    """When any of them was recorded."""
    return union(span for gpu in gpus for span in spans_of(gpu))


def union(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, max(start, end)))
    return joined


def length(spans: Iterable[Span]) -> float:
    """Of spans that do not overlap."""
    return round(sum(end - start for start, end in spans), 3)


def contains(spans: Iterable[Span], start: float, end: float) -> bool:
    return any(a - ROUNDING_SECONDS <= start and end <= b + ROUNDING_SECONDS for a, b in spans)


def overlap(spans: Iterable[Span], start: float, end: float) -> float:
    """The time from ``start`` to ``end`` that lies in spans that do not overlap."""
    return sum(max(min(b, end) - max(a, start), 0) for a, b in spans)


def outside(spans: Iterable[Span], start: float, end: float) -> Iterator[Span]:
    """The parts of the time from ``start`` to ``end`` that lie in none of the sorted spans."""
    for a, b in spans:
        if start < min(a, end):
            yield start, min(a, end)
        start = max(start, b)
    if start < end:
        yield start, end


def overlapping(gpus: Iterable[GpuReport]) -> list[list[GpuReport]]:
    """In order of time, in groups of which each ends before the next begins."""
    groups: list[list[GpuReport]] = []
    reached = -math.inf
    # Of two that start together the longer comes first, and so holds the other.
    for gpu in sorted(gpus, key=lambda g: (g.start_timestamp_seconds or 0, -(g.seconds or 0))):
        if not groups or (gpu.start_timestamp_seconds or math.inf) > reached:
            groups.append([])
        groups[-1].append(gpu)
        reached = max(reached, gpu.end_timestamp_seconds or 0)
    return groups


def sums_over_time(values: Iterable[tuple[GpuReport, float]]) -> Iterator[tuple[float, float]]:
    """For each set of GPUs that were held together: for how many seconds, and their values' sum."""
    changes = sorted(
        # At one instant, beginnings come first, so that a recording of no length counts.
        (time, ends, value)
        for gpu, value in values
        for span in spans_of(gpu) or ((0.0, 0.0),)
        for ends, time in enumerate(span)
    )
    count, total = 0, 0.0
    for (time, ends, value), (following, _, _) in pairwise(changes):
        count, total = (count - 1, total - value) if ends else (count + 1, total + value)
        if count:
            yield following - time, total

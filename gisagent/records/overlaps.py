"""Joins what several recordings of one card counted, so that each moment counts once.

All times are on one clock. Each function also says whether its result is exact.
"""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from gisagent.model.report import Stretch, XidEvent
from gisagent.records.spans import ROUNDING_SECONDS, Span, contains, outside, overlap
from gisagent.records.totals.running import SLACK_SECONDS


@dataclass(frozen=True)
class Part:
    """One recording's stretches of one figure, and when it ran."""

    stretches: Sequence[Stretch]
    spans: Sequence[Span]


def join_stretches(
    parts: Sequence[Part], held: Sequence[Span], max_rate: float = math.inf
) -> tuple[list[Stretch], bool]:
    """The hardware counter decides where it was read; the rest counts in proportion to time.

    ``held``: when any ran, in order. ``max_rate``: the most that the figure grows in a second.
    """
    joined, exact = _by_counter(parts, held, max_rate)
    counted = [(s.start_seconds, s.end_seconds) for s in joined]
    rest = [s for part in parts for s in part.stretches if s.last is None]
    reached = -math.inf
    for stretch in sorted(rest, key=_order):
        start, end = stretch.start_seconds, stretch.end_seconds
        if end <= start:
            joined += [stretch] if start > reached and not contains(counted, start, end) else []
        for a, b in outside(counted, max(start, reached), end):
            joined.append(Stretch(a, b, stretch.growth * (b - a) / (end - start)))
            # Power fills in for a moment at a recording's ends, where the counter has not moved.
            brief = max_rate < math.inf and end - start <= SLACK_SECONDS
            exact &= brief or not stretch.growth or b - a >= end - start - ROUNDING_SECONDS
        reached = max(reached, end)
    return sorted(joined, key=_order), exact


def _by_counter(
    parts: Sequence[Part], held: Sequence[Span], max_rate: float
) -> tuple[list[Stretch], bool]:
    """Recordings of a card read one counter, so it also spans time in which all were blind."""
    counted = [[s for s in part.stretches if s.last is not None] for part in parts]
    # A recording that read both sides of these found that the counter had been reset, or stuck.
    breaks = [
        (a.end_seconds, b.start_seconds)
        for part, own in zip(parts, counted, strict=True)
        for a, b in pairwise(own)
        if contains(part.spans, a.end_seconds, b.start_seconds)
    ]
    runs: list[Stretch] = []
    exact = True
    for b in sorted((s for own in counted for s in own), key=_order):
        if not runs:
            runs.append(b)
            continue
        a = runs[-1]
        (a_first, a_last), (b_first, b_last) = _values(a), _values(b)
        between = a.end_seconds, b.start_seconds
        gap, step = b.start_seconds - a.end_seconds, b_first - a_last
        possible = step <= 0 or max_rate == math.inf or step <= max_rate * (gap + SLACK_SECONDS)
        if gap < -ROUNDING_SECONDS:
            # Values that do not fit mean that the times are wrong, as after a step of the clock.
            same_run = possible and b_last >= a_first
            exact &= same_run
        else:
            # A job of thousands of runs has as many spans, of which only the nearest can hold it.
            near = bisect(held, (a.end_seconds + ROUNDING_SECONDS, math.inf))
            spanned = contains(held[max(near - 1, 0) : near], *between)
            spanned = spanned and not contains(breaks, *between)
            same_run = possible and step >= -1e-3 and spanned
        if same_run:
            last, end = max(a_last, b_last), max(a.end_seconds, b.end_seconds)
            runs[-1] = Stretch(a.start_seconds, end, round(last - min(a_first, b_first), 6), last)
        else:
            runs.insert(len(runs) - (b.end_seconds < a.end_seconds), b)
    return sorted(runs, key=_order), exact


def join_xids(
    heard: Sequence[Sequence[Span]], events: Sequence[Sequence[XidEvent]]
) -> tuple[list[XidEvent], bool]:
    """Each moment's XIDs come from one recording. Both lists have an item for each recording."""
    joined: list[XidEvent] = []
    exact = True
    for code in {event.code for own in events for event in own}:
        alike = [[event for event in own if event.code == code] for own in events]
        kept = []
        for number, turns in _turns(heard, alike).items():
            for event in alike[number]:
                window = event.start_seconds, event.end_seconds
                whole = overlap(heard[number], *window)
                share = overlap(turns, *window) / whole if whole else contains(turns, *window)
                exact &= not 1e-6 < share < 1 - 1e-6
                kept.append(replace(event, count=round(event.count * share)))
        # Whatever the times say, no fewer happened than one recording heard.
        fullest = max(alike, key=_count)
        exact &= _count(kept) >= _count(fullest)
        joined += (event for event in max(kept, fullest, key=_count) if event.count)
    return joined, exact


def _turns(
    heard: Sequence[Sequence[Span]], events: Sequence[Sequence[XidEvent]]
) -> dict[int, list[Span]]:
    """When each recording is believed. One hands over to the next where neither heard an XID."""
    turns: defaultdict[int, list[Span]] = defaultdict(list)
    since, until, current = -math.inf, -math.inf, 0
    pieces = ((start, end, number) for number, own in enumerate(heard) for start, end in own)
    for start, end, number in sorted(pieces, key=lambda piece: (piece[0], -piece[1])):
        if end <= until:
            continue
        if start < until:
            windows = [
                (e.start_seconds, e.end_seconds) for e in (*events[current], *events[number])
            ]
            earliest = max(start, since)
            moments = sorted({earliest, *(b for _, b in windows if earliest < b < until)})
            start = next((t for t in moments if not any(a < t < b for a, b in windows)), until)
            turns[current][-1] = since, start
        since, until, current = start, end, number
        turns[number].append((start, end))
    return turns


def first_seconds(spans: Sequence[Sequence[Span]]) -> list[float]:
    """For each recording's spans, the time that no earlier span covers."""
    seconds, reached = [0.0] * len(spans), -math.inf
    pieces = ((start, end, number) for number, own in enumerate(spans) for start, end in own)
    for start, end, number in sorted(pieces, key=lambda piece: (piece[0], -piece[1])):
        seconds[number] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return seconds


def _order(stretch: Stretch) -> tuple[float, float]:
    return stretch.start_seconds, -stretch.end_seconds


def _values(stretch: Stretch) -> tuple[float, float]:
    last = stretch.last or 0.0
    return last - stretch.growth, last


def _count(events: Sequence[XidEvent]) -> int:
    return sum(event.count for event in events)

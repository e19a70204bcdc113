"""A GPU's counted figures, each derived from the stretches of time in which it was observed.

A recording and a merge both set them here and nowhere else, so neither can report time that was
not seen as if nothing had happened in it. Times are seconds from the GPU's start.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gisagent.health.rules import WATCHED_COUNTERS
from gisagent.model.health import Health
from gisagent.model.report import ERROR_COUNTS, GpuReport, Stretch, XidEvent
from gisagent.records.spans import ROUNDING_SECONDS, Span, spans_of
from gisagent.records.totals.running import LATE_SECONDS, mean_power

ENERGY, SHARE, XIDS, SAMPLES = "energy_joules", "energy_share_joules", "xid_errors", "samples"
# For each GPU. Beyond it, neighbours of one code are joined: the counts stay exact.
MAX_XID_EVENTS = 32


def with_counts(
    gpu: GpuReport, stretches: Mapping[str, Sequence[Stretch]], xids: Sequence[XidEvent]
) -> GpuReport:
    """Set energy, counts and coverage, and what they leave out.

    ``stretches`` has a key for each counter, for `SAMPLES`, and for `XIDS` if they could be heard.
    """
    seconds = gpu.seconds or 0.0
    codes: Counter[int] = Counter()
    for event in xids:
        codes[event.code] += event.count
    sums = {name: sum(s.growth for s in each) for name, each in stretches.items()}
    sums |= {XIDS: codes.total()} if XIDS in sums else {}
    seen = {name: duration(each) for name, each in stretches.items()}
    samples, sampled = round(sums.pop(SAMPLES, 0)), seen.pop(SAMPLES, 0.0)
    if not samples:
        seen = dict.fromkeys((ENERGY, *ERROR_COUNTS, XIDS), 0.0) | seen
    unseen = {
        name: round(seconds - time, 3)
        for name, time in seen.items()
        # The energy counter moves in steps, so it may not have reached the very end.
        if seconds - time > (LATE_SECONDS if name == ENERGY else 5 * ROUNDING_SECONDS)
    }
    # What was counted always shows. Zero is a claim about the whole time.
    known = {n: v for n, v in sums.items() if v or (seen[n] and (n == ENERGY or n not in unseen))}
    watched = [unseen.get(name, 0.0) for name in (*WATCHED_COUNTERS, XIDS) if name in seen]
    # A slowdown shows only in a sample.
    watched.append(gpu.unseen_seconds.get("clock_event_reasons", 0.0))
    if blind := max(*watched, unread_seconds(gpu)):
        unseen["health"] = blind
    if ENERGY in unseen and gpu.energy_share_joules is not None:
        unseen[SHARE] = unseen[ENERGY]

    figures: dict[str, Any] = {
        name: round(known[name]) if name in known else None for name in (*ERROR_COUNTS, XIDS)
    }
    if (joules := known.get(ENERGY)) is not None:
        figures[ENERGY], figures["energy_seconds"] = round(joules, 3), round(seen[ENERGY], 3)
        figures["power_watts"] = mean_power(gpu.power_watts, joules, seen[ENERGY])
    others = {n: {"growth": round(v, 6)} for n, v in known.items() if n not in figures}
    last = {n: s.last for n, each in stretches.items() for s in each if s.last is not None}
    gpu = replace(
        gpu,
        **figures,
        samples=samples,
        coverage_ratio=round(min(sampled / seconds, 1), 4) if seconds > 0 else float(samples > 0),
        health=Health("unknown") if blind and gpu.health.state == "healthy" else gpu.health,
        unseen_seconds=dict(sorted({**gpu.unseen_seconds, **unseen}.items())),
        readings=dict(sorted({**gpu.readings, **others}.items())),
        xids=dict(sorted(codes.items())) if XIDS in known else None,
        xid_events=tuple(fewer_xids(xids)),
        last_counters=last,
    )
    # Nearly always there is one stretch from end to end, which the figure itself implies.
    implied = stretches_of(replace(gpu, energy_seconds=None))
    kept = {n: tuple(each) for n, each in stretches.items() if not _same(each, implied.get(n))}
    return replace(gpu, stretches=kept) if kept else gpu


def stretches_of(gpu: GpuReport, *, in_full: bool = True) -> dict[str, Sequence[Stretch]]:
    """The stretches that `with_counts` was given, or the nearest that an older record allows.

    Unless ``in_full``, only those of the energy and of the samples.
    """
    sums = {ENERGY: gpu.energy_joules}
    if in_full:
        sums |= {name: getattr(gpu, name) for name in ERROR_COUNTS}
        sums |= {name: total.get("growth") for name, total in gpu.readings.items()}
        sums[XIDS] = None if gpu.xids is None else 0
    sums[SAMPLES] = gpu.samples
    spans = own_spans(gpu)
    whole = sum(end - start for start, end in spans)
    # An older record says for how long it was blind, and not when: the end is the likeliest.
    counted = gpu.energy_seconds if has_untimed_gaps(gpu) else None
    covered = {XIDS: whole, SAMPLES: whole * (gpu.coverage_ratio or 0)}
    found: dict[str, Sequence[Stretch]] = {}
    for name, growth in sums.items():
        if growth is not None and name not in gpu.stretches:
            part = covered.get(name, counted or whole) / whole if whole > 0 else 1
            last = gpu.last_counters.get(name) if len(spans) == 1 else None
            found[name] = [
                Stretch(a, a + (b - a) * part, growth * ((b - a) / whole if whole > 0 else 1), last)
                for a, b in spans
            ]
    return found | {name: own for name, own in gpu.stretches.items() if in_full or name in sums}


def xids_of(gpu: GpuReport) -> Sequence[XidEvent]:
    """An older record has no times for them, so each may have come at any time in it."""
    end = own_spans(gpu)[-1][1]
    return gpu.xid_events or [XidEvent(code, n, 0, end) for code, n in (gpu.xids or {}).items()]


def has_untimed_gaps(gpu: GpuReport) -> bool:
    """True for a record from before stretches were kept whose counters missed some time."""
    missed = (gpu.seconds or 0) - (gpu.energy_seconds or gpu.seconds or 0)
    return ENERGY not in gpu.stretches and missed > LATE_SECONDS


def with_marks(gpu: GpuReport) -> GpuReport:
    """Add the marks that follow from the energy's time and source, which older records lack."""
    if has_untimed_gaps(gpu):
        missed = round((gpu.seconds or 0) - (gpu.energy_seconds or 0), 3)
        gpu = replace(gpu, unseen_seconds={ENERGY: missed, **gpu.unseen_seconds})
    # For a card with no counter, integrating power is the ordinary way to measure.
    if gpu.energy_source == "mixed" and ENERGY not in gpu.estimated:
        names = (ENERGY,) if gpu.energy_share_joules is None else (ENERGY, SHARE)
        gpu = replace(gpu, estimated=tuple(sorted({*gpu.estimated, *names})))
    return gpu


def unread_seconds(gpu: GpuReport) -> float:
    """The time from the last sample to the end, if the closing reading never came."""
    last, end = gpu.last_sample_timestamp_seconds, gpu.end_timestamp_seconds
    unread = 0.0 if last is None or end is None else round(end - last, 3)
    return unread if unread > LATE_SECONDS else 0.0


def own_spans(gpu: GpuReport) -> list[Span]:
    origin = gpu.start_timestamp_seconds or 0
    spans = [(round(a - origin, 3), round(b - origin, 3)) for a, b in spans_of(gpu)]
    return spans or [(0.0, gpu.seconds or 0.0)]


def duration(stretches: Iterable[Stretch]) -> float:
    return sum(stretch.end_seconds - stretch.start_seconds for stretch in stretches)


def fewer_xids(events: Iterable[XidEvent]) -> list[XidEvent]:
    """At most `MAX_XID_EVENTS`, or one for each code: the closest of one code become one."""
    kept = sorted(events, key=lambda event: (event.code, event.start_seconds))
    while len(kept) > MAX_XID_EVENTS:
        widths = [
            (kept[n + 1].end_seconds - event.start_seconds, n)
            for n, event in enumerate(kept[:-1])
            if event.code == kept[n + 1].code
        ]
        if not widths:
            break
        n = min(widths)[1]
        a, b = kept[n : n + 2]
        end = max(a.end_seconds, b.end_seconds)
        kept[n : n + 2] = [XidEvent(a.code, a.count + b.count, a.start_seconds, end)]
    return sorted(kept, key=lambda event: event.end_seconds)


def _same(given: Sequence[Stretch], implied: Sequence[Stretch] | None) -> bool:
    if implied is None or not len(given) == len(implied) == 1:
        return False
    [a], [b] = given, implied
    apart = abs(a.start_seconds - b.start_seconds) + abs(a.end_seconds - b.end_seconds)
    return apart <= ROUNDING_SECONDS and a.last == b.last

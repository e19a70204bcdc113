"""Several GPUs' figures as one: sums of what adds up, and means of the rest."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from gisagent.model.report import ERROR_COUNTS, RANGES, SLOWDOWNS, GpuReport, Range, Total
from gisagent.records.combine import combine
from gisagent.records.figures import (
    count_processes,
    energy_seconds,
    known_max,
    known_sum,
    mean_range,
    sampled_seconds,
    worst_health,
)
from gisagent.records.spans import held, length, overlapping, sums_over_time
from gisagent.records.totals.running import around, weighted_mean
from gisagent.records.work import total_flops

# A job's tasks begin and end this far apart, which is no fall in its power.
_STAGGER_SECONDS = 2.0


def total_of(gpus: Sequence[GpuReport]) -> Total:
    # Slices repeat their card's energy and errors, which must count once.
    by_card = defaultdict(list)
    for gpu in gpus:
        by_card[gpu.card_uuid or (gpu.host, gpu.bus_id)].append(gpu)
    cards = [combine(parts) for parts in by_card.values()]
    seen = [(gpu, sampled_seconds(gpu)) for gpu in gpus]
    unseen: Counter[str] = Counter()
    for card in cards:
        unseen.update(card.unseen_seconds)
    sums = {n: known_sum(getattr(c, n) for c in cards) for n in (*ERROR_COUNTS, "xid_errors")}
    figures: dict[str, Any] = {
        **{name: mean_range((getattr(g, name), time) for g, time in seen) for name in RANGES},
        **{name: None if name in unseen and not count else count for name, count in sums.items()},
        "power_watts": _summed_power(cards),
    }
    joules = known_sum(card.energy_joules for card in cards)
    shares = [card.energy_share_joules for card in cards if card.energy_joules is not None]
    share = None if None in shares else known_sum(shares)
    spans = held(gpus)
    return Total(
        seconds=length(spans) if spans else None,
        process_count=count_processes(gpus),
        energy_joules=None if joules is None else round(joules, 3),
        energy_share_joules=None if share is None else round(share, 3),
        max_memory_used_bytes=_summed_memory(gpus),
        slowed_ratio={
            reason: weighted_mean((c.slowed_ratio.get(reason), sampled_seconds(c)) for c in cards)
            for reason in SLOWDOWNS
        },
        idle_ratio=weighted_mean((gpu.idle_ratio, time) for gpu, time in seen),
        samples=known_sum(gpu.samples for gpu in gpus),
        coverage_ratio=weighted_mean((gpu.coverage_ratio, gpu.seconds) for gpu in gpus),
        health=worst_health([gpu.health for gpu in gpus]),
        estimated=tuple(sorted({name for card in cards for name in card.estimated})),
        unseen_seconds={name: round(unseen[name], 3) for name in sorted(unseen)},
        gpu_count=len(gpus),
        gpu_seconds=round(sum(gpu.seconds or 0.0 for gpu in gpus), 3),
        cards_without_energy=sum(card.energy_joules is None for card in cards),
        estimated_flops_per_second=total_flops(gpus, length(spans)),
        **figures,
    )


def _summed_memory(gpus: Sequence[GpuReport]) -> int | None:
    peaks = [(g, g.max_memory_used_bytes) for g in gpus if g.max_memory_used_bytes is not None]
    return known_max(round(total) for _, total in sums_over_time(peaks))


def _summed_power(cards: Sequence[GpuReport]) -> Range | None:
    """The cards need not peak together, so the summed extremes are bounds."""
    known = [(card, card.power_watts) for card in cards if card.power_watts]
    if len(known) < 2:
        return known[0][1] if known else None
    # The mean is over the time in which any card's energy is known.
    seconds = sum(
        length(held(group)) * max(energy_seconds(card) / (card.seconds or 1) for card in group)
        for group in overlapping(card for card, _ in known)
    )
    mean = sum((p.avg or 0) * (energy_seconds(c) / seconds if seconds else 1) for c, p in known)
    if any(power.max is None or power.min is None for _, power in known):
        return around(mean, None, None)
    highs = sums_over_time((card, power.max or 0) for card, power in known)
    lows = list(sums_over_time((card, power.min or 0) for card, power in known))
    lasting = min(_STAGGER_SECONDS, max(time for time, _ in lows))
    low = min(total for time, total in lows if time >= lasting)
    return around(mean, max(total for _, total in highs), low)

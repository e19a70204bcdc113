"""Each model's cards in order of speed, over the stress runs and benchmarks of many nodes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from gisagent.insight.outliers import is_crowded, layouts, slow_ones
from gisagent.model.report import GpuReport, Report
from gisagent.records.labels import gpu_labels

Layout = tuple[str, ...]
# Kind, model, type (None for memory bandwidth), the product's shape, layout and power limit.
Contest = tuple[str, str, str | None, tuple[int, ...], Layout, float | None]


@dataclass(frozen=True)
class RankedCard:
    rank: int
    label: str
    host: str
    uuid: str | None
    bus_id: str | None
    value: float
    median_ratio: float
    outlier: bool


@dataclass(frozen=True)
class Ranking:
    kind: str
    model: str
    dtype: str | None
    shape: tuple[int, ...]
    # For slices: the names of all that were loaded on each one's card.
    layout: Layout
    power_limit_watts: float | None
    # The unit of ``median`` and of each card's ``value``.
    measure: str
    median: float
    cards: tuple[RankedCard, ...]


def rank(reports: Sequence[Report], outlier_percent: float) -> list[Ranking]:
    """Only like is ranked with like, each card by its latest run. One node needs no ranking."""
    contests: defaultdict[Contest, dict[object, tuple[float, str, GpuReport]]] = defaultdict(dict)
    for report in sorted(reports, key=lambda report: report.job.start_timestamp_seconds or 0):
        if report.job.kind != "job":
            layout = layouts(report.gpus)
            for label, gpu in zip(
                gpu_labels(report.gpus, with_host=True), report.gpus, strict=True
            ):
                for contest, rate in _rates(gpu, layout.get(gpu.parent_uuid, ())):
                    if rate >= 1:
                        contests[contest][gpu.uuid or (gpu.host, gpu.bus_id)] = rate, label, gpu
    if len({gpu.host for entries in contests.values() for _, _, gpu in entries.values()}) < 2:
        return []
    return [
        _ranking(contest, list(entries.values()), outlier_percent)
        for contest, entries in sorted(contests.items(), key=lambda item: item[0][:2])
        if len(entries) > 1
    ]


def _rates(gpu: GpuReport, layout: Layout) -> Iterator[tuple[Contest, float]]:
    # Beside a neighbour's work, a card's speed says nothing of the card.
    warnings = gpu.verdict.warnings if gpu.verdict else ()
    if gpu.name is None or is_crowded(gpu) or any(warning.code == "shared" for warning in warnings):
        return
    limit = gpu.power_limit_watts
    if stress := gpu.stress:
        held = stress.target_utilization_ratio or stress.target_power_watts or stress.pulsed
        # A run that was cut short may not have reached its speed.
        cut_short = gpu.verdict and gpu.verdict.result == "inconclusive"
        dtype, flops = stress.speed()
        if dtype and flops and not held and not cut_short:
            yield ("stress", gpu.name, dtype, stress.shape, layout, limit), flops
    if gpu.bench:
        for dtype, rate in gpu.bench.flops_per_second.items():
            yield ("bench", gpu.name, dtype, (), layout, limit), rate.value
        if memory := gpu.bench.memory_bytes_per_second:
            yield ("bench", gpu.name, None, (), layout, limit), memory.value


def _ranking(
    contest: Contest, entries: list[tuple[float, str, GpuReport]], outlier_percent: float
) -> Ranking:
    entries.sort(key=lambda entry: -entry[0])
    middle = median(rate for rate, _, _ in entries)
    slow = slow_ones({n: (None, entry[0]) for n, entry in enumerate(entries)}, outlier_percent)
    cards = tuple(
        RankedCard(n + 1, label, gpu.host, gpu.uuid, gpu.bus_id, rate, rate / middle, n in slow)
        for n, (rate, label, gpu) in enumerate(entries)
    )
    return Ranking(
        *contest, "flops_per_second" if contest[2] else "bytes_per_second", middle, cards
    )

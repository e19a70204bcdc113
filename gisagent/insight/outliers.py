"""Cards that are slow beside others of their kind."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from statistics import median
from typing import TypeVar

from gisagent.model.gpu_map import Gpu
from gisagent.model.report import GpuReport

Key = TypeVar("Key")

# Of two cards that differ, nothing says which one is right.
MIN_GROUP = 3


def layouts(loaded: Iterable[Gpu | GpuReport]) -> dict[str | None, tuple[str, ...]]:
    """By card, its slices' names. They share its power: one of seven is slower than one of two."""
    names = defaultdict(list)
    for gpu in loaded:
        if gpu.parent_uuid:
            names[gpu.parent_uuid].append(gpu.name or "")
    return {card: tuple(sorted(each)) for card, each in names.items()}


def is_crowded(gpu: GpuReport) -> bool:
    """A neighbour on another slice takes its part of the card's power."""
    return bool(gpu.shared and gpu.parent_uuid)


def slow_ones(rates: Mapping[Key, tuple[Hashable, float]], percent: float) -> dict[Key, float]:
    """The keys whose rate is over ``percent`` below their group's median, with that median."""
    groups: dict[Hashable, list[float]] = defaultdict(list)
    for group, rate in rates.values():
        groups[group].append(rate)
    medians = {group: median(all_) for group, all_ in groups.items() if len(all_) >= MIN_GROUP}
    return {
        key: medians[group]
        for key, (group, rate) in rates.items()
        if group in medians and rate < medians[group] * (1 - percent / 100)
    }

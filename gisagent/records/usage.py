"""What any number of recordings took of their GPUs. Those of one GPU that overlap count once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from gisagent.model.report import GpuReport, Usage
from gisagent.records.combine import combine
from gisagent.records.counts import ENERGY, SHARE
from gisagent.records.figures import known_max, known_sum, sampled_seconds
from gisagent.records.ownership import shares_a_card
from gisagent.records.spans import overlapping
from gisagent.records.totals.running import SLACK_SECONDS, weighted_mean

IDLE = "idle_gpu_seconds"


def usage_of(gpus: Sequence[GpuReport]) -> Usage:
    pieces = list(_apart(gpus, _gpu))
    # Slices repeat their card's energy.
    sliced = any(gpu.parent_uuid for gpu in gpus)
    cards = list(_apart(gpus, lambda gpu: gpu.parent_uuid or _gpu(gpu))) if sliced else pieces
    unseen: Counter[str] = Counter()
    estimated = False
    energies = []
    for card in cards:
        in_part = shares_a_card([card])
        key = SHARE if in_part and card.energy_share_joules is not None else ENERGY
        energies.append(joules := getattr(card, key))
        estimated |= key in card.estimated or (in_part and key == ENERGY and joules is not None)
        if missed := card.seconds if joules is None else card.unseen_seconds.get(key):
            unseen.update({ENERGY: missed})
    timed = [(gpu, sampled_seconds(gpu)) for gpu in pieces]
    for gpu, time in timed:
        missed = (gpu.seconds or 0) - (0 if gpu.idle_ratio is None else time)
        if missed > (0 if gpu.idle_ratio is None else SLACK_SECONDS):
            unseen.update({IDLE: missed})
    idle = known_sum(gpu.idle_ratio * time for gpu, time in timed if gpu.idle_ratio is not None)
    joules = known_sum(energies)
    return Usage(
        gpu_count=len(set(map(_gpu, pieces))),
        gpu_seconds=round(sum(gpu.seconds or 0.0 for gpu in pieces), 3),
        idle_gpu_seconds=None if idle is None else round(idle, 3),
        utilization_ratio=weighted_mean((_utilization(gpu), time) for gpu, time in timed),
        sm_activity_ratio=weighted_mean(
            (gpu.sm_activity_ratio.avg, time) for gpu, time in timed if gpu.sm_activity_ratio
        ),
        max_memory_used_bytes=known_max(gpu.max_memory_used_bytes for gpu in pieces),
        energy_joules=None if joules is None else round(joules, 3),
        estimated=(ENERGY,) if estimated else (),
        unseen_seconds={name: round(unseen[name], 3) for name in sorted(unseen)},
    )


def _gpu(gpu: GpuReport) -> object:
    return gpu.uuid or (gpu.host, gpu.bus_id)


def _utilization(gpu: GpuReport) -> float | None:
    if gpu.utilization_ratio:
        return gpu.utilization_ratio.avg
    # Under MIG there is no plain utilization.
    return gpu.readings.get("graphics_activity_ratio", {}).get("avg")


def _apart(gpus: Sequence[GpuReport], key: Callable[[GpuReport], object]) -> Iterator[GpuReport]:
    """Recordings of which no two with one key overlap. Only those that did are merged."""
    if len(gpus) == 1:
        yield combine(gpus)
        return
    by_key = defaultdict(list)
    for gpu in gpus:
        by_key[key(gpu)].append(gpu)
    for recordings in by_key.values():
        for group in overlapping(recordings):
            yield combine(list(_not_held(group)), in_full=False)


def _not_held(ordered: Iterable[GpuReport]) -> Iterator[GpuReport]:
    """Leave out each recording within one that saw everything: merging it would add nothing."""
    reached = None
    for gpu in ordered:
        end = gpu.end_timestamp_seconds
        if reached is None or end is None or end > reached:
            yield gpu
            whole = not (gpu.spans or gpu.unseen_seconds or gpu.estimated or gpu.parent_uuid)
            if whole and gpu.shared is False and gpu.energy_joules is not None:
                reached = end

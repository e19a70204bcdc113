"""Means over a GPU's work, and the merge of several recordings' accounts of it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gisagent.model.explanation import TIME_PARTS, Work
from gisagent.model.report import GpuReport
from gisagent.records.overlaps import first_seconds
from gisagent.records.spans import ROUNDING_SECONDS, overlapping, spans_of
from gisagent.records.totals.running import tidy
from gisagent.records.totals.work import longest_pauses

# A recording, its work, and the share of its time that no other recording covers.
_Counted = tuple[GpuReport, Work, float]


def mean_readings(parts: Iterable[tuple[Mapping[str, float], float]]) -> dict[str, float]:
    """Each part comes with its seconds. A reading must be there for most of the time."""
    areas, times, seconds = Counter[str](), Counter[str](), 0.0
    for readings, weight in parts:
        seconds += weight
        areas.update({name: value * weight for name, value in readings.items()})
        times.update(dict.fromkeys(readings, weight))
    return {n: tidy(areas[n] / time, 4) for n, time in times.items() if 2 * time >= seconds > 0}


def at_work(work: Work) -> Mapping[str, float]:
    """The means over both its work and its stalls."""
    if not (stalled := work.seconds.get("stalled")):
        return work.working
    return mean_readings([(work.working, work.seconds.get("working", 0)), (work.stalled, stalled)])


def is_anothers(gpu: GpuReport) -> bool:
    """True if all the work on it was a neighbour's."""
    return bool(gpu.shared) and gpu.process_count == 0


def flops_of(gpu: GpuReport) -> float | None:
    """Unknown on a shared card, whose activity is that of all its users."""
    return None if gpu.shared or not gpu.work else at_work(gpu.work).get("flops_per_second")


def total_flops(gpus: Sequence[GpuReport], seconds: float) -> float | None:
    """Of the GPUs that the job worked on, each for its share of the job's ``seconds``."""
    used = [g for g in gpus if g.work and g.work.at_work_seconds and not is_anothers(g)]
    rates = [(gpu.estimated_flops_per_second, gpu.seconds or 0) for gpu in used]
    if not used or not seconds or any(rate is None for rate, _ in rates):
        return None
    return tidy(sum((rate or 0) * min(held / seconds, 1) for rate, held in rates), 4)


def join_work(gpus: Sequence[GpuReport], origin: float) -> Work | None:
    """One GPU's recordings, as one that starts at the time ``origin``."""
    counted: list[_Counted] = []
    for group in overlapping(gpu for gpu in gpus if gpu.work):
        # Each task may record all the GPUs, and knows the host's side only of its own.
        group = [gpu for gpu in group if gpu.process_count != 0] or group
        new = first_seconds([spans_of(gpu) for gpu in group])
        for gpu, seconds in zip(group, new, strict=True):
            if gpu.work and gpu.seconds:
                counted.append((gpu, gpu.work, min(seconds / gpu.seconds, 1)))
    if not counted:
        return None

    counted = [each for chain in _chains(counted) for each in _as_one_recording(chain)]

    def timed(part: str) -> list[tuple[Work, float]]:
        return [(work, work.seconds.get(part, 0) * share) for _, work, share in counted]

    pauses = (
        pause.later((gpu.start_timestamp_seconds or origin) - origin)
        for gpu, work, _ in counted
        for pause in work.pauses
    )
    return Work(
        {part: round(sum(seconds for _, seconds in timed(part)), 3) for part in TIME_PARTS},
        round(sum(work.bursts * share for _, work, share in counted)),
        round(sum(work.stalls * share for _, work, share in counted)),
        mean_readings((work.working, seconds) for work, seconds in timed("working")),
        mean_readings((work.stalled, seconds) for work, seconds in timed("stalled")),
        tuple(longest_pauses(pauses)),
    )


def _chains(ordered: Iterable[_Counted]) -> list[list[_Counted]]:
    """A daemon that restarts carries on with a job exactly where its last recording ended."""
    chains: list[list[_Counted]] = []
    for each in ordered:
        ended = (chains and chains[-1][-1][0].end_timestamp_seconds) or 0
        if not chains or abs((each[0].start_timestamp_seconds or 0) - ended) > ROUNDING_SECONDS:
            chains.append([])
        chains[-1].append(each)
    return chains


def _as_one_recording(chain: Sequence[_Counted]) -> Iterator[_Counted]:
    """Where two of them meet, idle time is neither the job's start-up nor its end."""
    worked = [place for place, (_, work, _) in enumerate(chain) if work.seconds.get("working")]
    for place, (gpu, work, share) in enumerate(chain):
        seconds = dict(work.seconds)
        if worked and chain[1:]:
            # Each idle part of this recording, by where it lies beside the recording's work.
            for part, offset in (("startup", -0.5), ("never_used", 0), ("idle_at_end", 0.5)):
                at, moved = place + offset, work.seconds.get(part, 0)
                to = (
                    "startup" if at < worked[0] else "idle_at_end" if at > worked[-1] else "stalled"
                )
                seconds[part] = seconds.get(part, 0) - moved
                seconds[to] = seconds.get(to, 0) + moved
        resumed = bool(work.seconds.get("startup")) and place in worked[1:]
        yield gpu, replace(work, seconds=seconds, stalls=work.stalls + resumed), share

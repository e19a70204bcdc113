"""The causes that need all of a job's GPUs at once. They outrank those of a single GPU."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from gisagent.insight.evidence import FULL, Evidence
from gisagent.model.explanation import HUNG_SECONDS, Bottleneck, Pause
from gisagent.model.job_info import JobInfo
from gisagent.util.words import duration, local_time, percent, scaled, some

# Of the highest clock. Sound cards that nothing holds down stay above it.
LOW_CLOCK = 0.7
# Of the time at work.
SLOWED_SHARE = 0.2
_MAX_HANGS_TRIED = 16
_SEE_AN_ADMIN = "Show this to the node's admin, who can check its cooling, power and clocks."


@dataclass(frozen=True)
class JobEvidence:
    job: JobInfo
    # Each GPU whose readings are the job's own; and those of them that it worked on for a while.
    gpus: Sequence[Evidence]
    used: Sequence[Evidence]


@dataclass(frozen=True)
class JobCause:
    code: str
    # For the manual.
    when: str
    test: Callable[[JobEvidence], Bottleneck | None]


def _pauses(seen: Evidence) -> Iterator[Pause]:
    return (pause.later(seen.gpu.start_timestamp_seconds or 0) for pause in seen.work.pauses)


def _common_part(pause: Pause, gpus: Sequence[Evidence]) -> tuple[float, float]:
    """The part of a pause in which no GPU made progress. A rank may well wait for another."""
    start, end = pause.start_seconds, pause.end_seconds
    for seen in gpus:
        began, ended = seen.gpu.start_timestamp_seconds or 0, seen.gpu.end_timestamp_seconds or 0
        # One that was not recorded all the while, such as a rank that died, says nothing.
        if min(ended, end) - max(began, start) >= HUNG_SECONDS:
            both = ((max(p.start_seconds, start), min(p.end_seconds, end)) for p in _pauses(seen))
            start, end = max(both, key=lambda span: span[1] - span[0], default=(0, 0))
    return start, end


def _hung(seen: JobEvidence) -> Bottleneck | None:
    spins = [(p, g) for g in seen.gpus for p in _pauses(g) if p.busy_seconds >= HUNG_SECONDS]
    spins.sort(key=lambda pair: -pair[0].end_seconds)
    for pause, gpu in spins[:_MAX_HANGS_TRIED]:
        start, end = _common_part(pause, seen.gpus)
        if end - start >= HUNG_SECONDS:
            now = seen.job.running and end >= (seen.job.end_timestamp_seconds or 0) - 10
            waiting = [g.label for p, g in spins if p.start_seconds < end and p.end_seconds > start]
            return Bottleneck(
                "hung",
                f"The job {'is hung: it has made' if now else 'was hung: it made'} no progress "
                f"for {duration(end - start)}, from {local_time(start)}.",
                (f"Busy, with no arithmetic, memory traffic or copies: {some(waiting, 4)}.",),
                "That is how a collective looks when a rank has died, is late, or makes another "
                "call. See where each rank is with py-spy dump --pid PID, and set NCCL_DEBUG=INFO.",
                *((gpu.gpu.host, gpu.gpu.uuid) if len(waiting) == 1 else ()),
            )
    return None


def _lowered_clock(seen: Evidence) -> str | None:
    """Why its clock was low, if that was not plain power capping."""
    working, highest = seen.working, seen.level("max_sm_clock_hertz")
    clock = working["sm_clock_hertz"]
    limit, default = working["power_limit_watts"], seen.level("default_power_limit_watts")
    if not seen.busy >= 0.7 or not clock < 0.9 * highest:
        return None
    said = f"{seen.label} ran at {scaled(clock, 'Hz')}, of up to {scaled(highest, 'Hz')}"
    for name, cause in (("overheated", "heat"), ("braked", "its hardware")):
        if (share := working[f"{name}_ratio"]) >= SLOWED_SHARE:
            return f"{said}: {cause} slowed it for {percent(share)} of its work."
    if clock < LOW_CLOCK * highest and working["power_capped_ratio"] < SLOWED_SHARE:
        return f"{said}, and not for lack of power: its clock may be locked."
    if clock < LOW_CLOCK * highest and limit < 0.8 * default:
        return f"{said}: its power limit is {limit:.0f} W, and not {default:.0f} W."
    return None


def _throttled(seen: JobEvidence) -> Bottleneck | None:
    slowed = [(gpu, why) for gpu in seen.used if (why := _lowered_clock(gpu))]
    if not slowed:
        return None
    name, host, uuid = _named([gpu for gpu, _ in slowed])
    evidence = tuple(why for _, why in slowed[:4])
    return Bottleneck(
        "throttled", f"{name} ran at a lowered clock.", evidence, _SEE_AN_ADMIN, host, uuid
    )


def _arithmetic(seen: Evidence) -> float:
    return seen.pipe[1] * seen.usual["sm_clock_hertz"]


def _straggler(seen: JobEvidence) -> Bottleneck | None:
    models = defaultdict(list)
    for gpu in seen.used:
        models[gpu.gpu.name].append(gpu)
    gpus = max(models.values(), key=len, default=[])
    # GPUs that exchange nothing do not wait for each other.
    if len(gpus) < 2 or not all(gpu.exchanges_data for gpu in gpus):
        return None

    def usual(figure: Callable[[Evidence], float], better: Callable[..., float]) -> float:
        """Of two GPUs, the other one's; NaN if any is unknown."""
        values = [figure(gpu) for gpu in gpus]
        return math.nan if any(map(math.isnan, values)) else median([*values, better(values)])

    clock = usual(lambda gpu: gpu.working["sm_clock_hertz"], max)
    busy, work = usual(lambda gpu: gpu.busy, max), usual(_arithmetic, min)
    sms = usual(lambda gpu: gpu.usual["sm_activity_ratio"], min)
    # Those that wait do so inside a collective, and so look busy.
    if not busy >= FULL:
        return None
    for suspect, what, step in (
        (
            lambda gpu: gpu.working["sm_clock_hertz"] < 0.85 * clock and _lowered_clock(gpu),
            "ran at a lowered clock",
            f"{_SEE_AN_ADMIN} Until then, leave that node out (sbatch --exclude).",
        ),
        (
            lambda gpu: gpu.busy < busy - 0.2 and abs(_arithmetic(gpu) - work) <= 0.15 * work,
            "got its work late",
            "Look at that rank's DataLoader, at its cores, and at what only it does, such as logs.",
        ),
        (
            lambda gpu: sms < 0.7 * busy and gpu.usual["sm_activity_ratio"] > max(1.3 * sms, 0.6),
            "had more to do",
            "Balance the work between the ranks: batch by length, or even out a pipeline's stages.",
        ),
    ):
        if 0 < len(late := [gpu for gpu in gpus if suspect(gpu)]) <= len(gpus) / 2:
            name, host, uuid = _named(late)
            waiting = next(gpu for gpu in gpus if not suspect(gpu))
            evidence = (
                _lowered_clock(late[0]) or late[0].summary(),
                waiting.summary(),
                *(
                    f"{late[0].label} had a problem: {p.message}."
                    for p in late[0].gpu.health.problems
                ),
            )
            message = f"{name} {what}, and made the other GPUs wait."
            return Bottleneck("straggler", message, evidence[:4], step, host, uuid)
    return None


def _named(gpus: Sequence[Evidence]) -> tuple[str, str | None, str | None]:
    """Words for some GPUs, and the host and UUID that they have in common."""
    first, names = gpus[0].gpu, some([gpu.label for gpu in gpus], 4)
    if any(gpu.gpu.host != first.host for gpu in gpus):
        return names, None, None
    return names, first.host, None if gpus[1:] else first.uuid


# fmt: off
JOB_CAUSES = (
    JobCause("hung", "For a minute, a GPU is busy with no arithmetic, memory traffic or copies, no "
             "other rank works, and the job reads and writes next to nothing", _hung),
    JobCause("straggler", "GPUs of one model exchange data, and up to half of them have a lowered "
             "clock, less busy time for the same work, or far more to do", _straggler),
    JobCause("throttled", "A busy GPU's clock is lowered by heat, its hardware, a lock or a power "
             "limit far under its default", _throttled),
)
# fmt: on

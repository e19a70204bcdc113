"""DCGM's job statistics in our units, without its blanks and impossible values."""

from collections.abc import Mapping
from typing import Any

from gisagent.health.dcgm_incidents import is_normal, says_nothing_of_a_job, xid_of
from gisagent.jobs.dcgm.comparison import BEFORE_THE_JOB
from gisagent.model.health import Health, Incident, Problem, health_of
from gisagent.model.report import DcgmFigures, ProcessReport, Range
from gisagent.sources.dcgm.blanks import number
from gisagent.sources.dcgm.connection import WATCH_SECONDS
from gisagent.sources.dcgm.job import CardStatistics
from gisagent.sources.fields import FIELDS, MILLI, NANO, PERCENT

_RANGES = {
    "power_watts": "powerUsage",
    "sm_clock_hertz": "smClock",
    "memory_clock_hertz": "memoryClock",
    "utilization_ratio": "smUtilization",
    "memory_utilization_ratio": "memoryUtilization",
}
# In nanoseconds, although DCGM's header says microseconds.
_SLOWDOWNS = {
    "power": "powerViolationTime",
    "thermal": "thermalViolationTime",
    "reliability": "reliabilityViolationTime",
    "board_limit": "boardLimitViolationTime",
    "low_utilization": "lowUtilizationTime",
    "sync_boost": "syncBoostTime",
}
_MOST_XIDS = 10


def clean(statistics: CardStatistics, keep_seconds: float) -> DcgmFigures:
    usage = statistics.usage
    seconds = (usage["endTime"] - usage["startTime"]) / 1e6
    ranges = {name: _range(name, usage[key]) for name, key in _RANGES.items()}
    # With no sample in the job's window, clocks and utilization are 0 instead of blank.
    sampled = any(
        (found := ranges[name]) and found.max for name in ("power_watts", "sm_clock_hertz")
    )
    if not sampled:
        ranges = dict.fromkeys(ranges)
    energy = _scaled(usage["energyConsumed"], MILLI, FIELDS["power_watts"].valid[1] * seconds)
    lost = _samples_were_lost(energy, ranges["power_watts"], seconds)
    processes = _processes(usage)
    xids = usage["numXidCriticalErrors"]
    values: dict[str, Any] = {
        **ranges,
        "energy_joules": None if lost else energy or None,
        # These two are 0 whenever DCGM does not know.
        "process_count": len(processes) or None,
        "max_memory_used_bytes": number(usage["maxGpuMemoryUsed"]) or None,
        # These two are the counter's highest value, which gives its growth only if it is 0.
        "uncorrectable_ecc_errors": 0 if sampled and usage["eccDoubleBit"] == 0 else None,
        "pcie_replays": 0 if sampled and usage["pcieReplays"] == 0 else None,
        "xid_errors": xids if (sampled or xids) and 0 <= xids < _MOST_XIDS else None,
    }
    partial = lost or seconds > keep_seconds
    slowed = {
        reason: _scaled(usage[key], NANO / seconds, 1)
        # One sample gives a difference of 0, and a part of the job no share of the whole.
        if seconds >= 2 * WATCH_SECONDS and not partial
        else None
        for reason, key in _SLOWDOWNS.items()
    }
    return DcgmFigures(
        **values,
        seconds=seconds if seconds >= 0 else None,
        slowed_ratio=slowed,
        health=_health(statistics),
        processes=processes,
        partial=partial,
        dropped=(
            *(name for name, value in values.items() if value is None),
            *(f"slowed_ratio.{reason}" for reason, value in slowed.items() if value is None),
        ),
    )


def _scaled(raw: float, factor: float, most: float) -> float | None:
    value = number(raw)
    return value * factor if value is not None and 0 <= value * factor <= most else None


def _range(name: str, raw: Mapping[str, float]) -> Range | None:
    field = FIELDS[name]
    assert field.dcgm is not None
    low, mean, high = (
        _scaled(raw[key], field.dcgm.scale, field.valid[1])
        for key in ("minValue", "average", "maxValue")
    )
    # One impossible sample has spoiled the mean as well.
    if low is None or mean is None or high is None or low > high:
        return None
    # Blank samples enlarge the divisor, which can pull the mean under the minimum.
    return Range(mean if low * 0.999 <= mean <= high * 1.001 else None, high, low)


def _samples_were_lost(energy: float | None, power: Range | None, seconds: float) -> bool:
    """Up to DCGM 4.1.0, any other client's short keep age silently cuts the job's samples."""
    if energy is None or power is None or power.avg is None:
        return False
    return energy < power.avg * (seconds - 4 * WATCH_SECONDS) / 2


def _processes(usage: Mapping[str, Any]) -> tuple[ProcessReport, ...]:
    listed = {
        item["pid"]: ProcessReport(
            item["pid"],
            # DCGM lists whoever was on the card.
            attributed=False,
            compute=kind == "Compute",
            sm_utilization_ratio=_scaled(item["smUtil"], PERCENT, 1),
            memory_utilization_ratio=_scaled(item["memUtil"], PERCENT, 1),
        )
        for kind in ("Graphics", "Compute")
        for item in usage[f"{kind.lower()}Pids"][: max(usage[f"num{kind}Pids"], 0)]
        if number(item["pid"])
    }
    return tuple(listed.values())


def _health(statistics: CardStatistics) -> Health:
    if statistics.incidents is None:
        return Health("unknown")
    # The message tells one link from another, and holds a count that has grown.
    problems = [
        _problem(incident, before_job=incident in statistics.earlier)
        for incident in statistics.incidents
        if not is_normal(incident)
        and not (incident in statistics.earlier and says_nothing_of_a_job(incident))
    ]
    return health_of(problems, known=True)


def _problem(incident: Incident, *, before_job: bool) -> Problem:
    since = f", {BEFORE_THE_JOB}" if before_job else ""
    return Problem(
        f"dcgm_{incident.system}",
        "failure" if incident.fails and not before_job else "warning",
        f"DCGM's health check{since}: {incident.message}",
        "Drain the node and run dcgmi diag -r 2.",
        "inspect",
        xid=xid_of(incident),
    )

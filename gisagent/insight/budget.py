"""Where a job's time went."""

from gisagent.model.explanation import TIME_PARTS, TimeBudget
from gisagent.model.report import Report
from gisagent.records.ownership import own_gpus
from gisagent.records.spans import ROUNDING_SECONDS, held, length
from gisagent.records.work import is_anothers

UNSEEN = "unseen"


def time_budget(report: Report) -> TimeBudget | None:
    """Over its own GPUs. None for a record of a release that did not divide the time."""
    gpus = own_gpus(report)
    whole = sum(gpu.seconds or 0 for gpu in gpus)
    if not whole or not any(gpu.work for gpu in gpus):
        return None
    parts = dict.fromkeys(TIME_PARTS, 0.0)
    for gpu in gpus:
        own = gpu.work.seconds if gpu.work else {}
        for part in TIME_PARTS:
            parts["never_used" if is_anothers(gpu) else part] += own.get(part, 0)
    rest = whole - sum(parts.values())
    parts[UNSEEN] = rest if rest > len(TIME_PARTS) * ROUNDING_SECONDS * len(gpus) else 0.0
    share = length(held(gpus)) / whole
    return TimeBudget(
        {part: round(seconds * share, 3) for part, seconds in parts.items()},
        {part: round(seconds, 3) for part, seconds in parts.items()},
    )

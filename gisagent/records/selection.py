"""The jobs in some files and folders, as `gisagent report` and `gisagent.load` select them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from gisagent.model.job_info import shown_id
from gisagent.model.report import Report
from gisagent.records.files import job_names, read_records
from gisagent.records.merge import MergedJob, merge
from gisagent.util.errors import UsageError
from gisagent.util.text import printable, quoted
from gisagent.util.words import local_time, some


def select_jobs(
    places: Sequence[Path],
    warn: Callable[[str], None],
    *,
    job_ids: Sequence[str] = (),
    since: float = -math.inf,
    series: bool = False,
) -> list[MergedJob]:
    """At least one job, or an error that says why there is none."""
    where = some([printable(str(place)) for place in places], 3)
    records = read_records(places, warn, job_ids=job_ids, series=series)
    if missing := _missing(job_ids, records):
        # A comma may be part of an ID. If it is not, it parts several, as for sacct.
        listed = [part.strip() for name in missing for part in name.split(",") if part.strip()]
        if listed and listed != missing:
            wanted = [*(name for name in job_ids if name not in missing), *listed]
            records = read_records(places, lambda _: None, job_ids=wanted, series=series)
            missing = _missing(wanted, records)
    absent = f"there is no record of job {some([quoted(name) for name in missing])} in {where}."
    if not records:
        if job_ids and (others := read_records(places, lambda _: None)):
            known = some([quoted(name) for name in dict.fromkeys(shown_id(r.job) for r in others)])
            raise UsageError(f"{absent} Jobs there: {known}.")
        raise UsageError(
            f"no record could be read in {where}. Give the gisagent-*.json files that a job wrote, "
            "or their folder."
        )
    if missing:
        warn(absent)
    if not (jobs := merge(records, since)):
        last = max(record.job.end_timestamp_seconds or 0 for record in records)
        raise UsageError(
            f"nothing in {where} ran since {local_time(since)}: the last record ends at "
            f"{local_time(last)}. Give an earlier time."
        )
    return jobs


def _missing(job_ids: Sequence[str], records: Sequence[Report]) -> list[str]:
    if not job_ids:
        return []
    found = {name for record in records for name in job_names(record.job.id, record.job.labels)}
    return [name for name in job_ids if name not in found]

"""The jobs in some files and folders, as `gisagent report` and `gisagent.load` select them."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from gisagent.model.job_info import shown_id
from gisagent.model.report import Report
from gisagent.records.files import job_names, read_records
from gisagent.records.merge import MergedJob, merge
from gisagent.util.errors import UsageError
from gisagent.util.hostlist import expand_hostlist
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
    everything: Sequence[Report] = ()
    if missing := _missing(job_ids, records):
        everything = read_records(places, lambda _: None, series=series)
        records, missing = _as_slurm_names_them(job_ids, missing, everything)
    absent = f"there is no record of job {some([quoted(name) for name in missing])} in {where}."
    if not records:
        if shown := dict.fromkeys(shown_id(record.job) for record in everything):
            known = some([quoted(name) for name in shown])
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


def _as_slurm_names_them(
    job_ids: Sequence[str], missing: Sequence[str], records: Sequence[Report]
) -> tuple[list[Report], list[str]]:
    """The records, and the names that still have none.

    What is no job's ID may be a list, such as 7,8 or squeue's 7_[0-9%2]. It may also be the Slurm
    job in which runs with IDs of their own were recorded.
    """
    listed = (part for name in missing for part in _listed(name))
    wanted = dict.fromkeys([*(name for name in job_ids if name not in missing), *listed])
    unknown = dict.fromkeys(_missing(list(wanted), records))
    found = [
        record
        for record in records
        if record.job.labels.get("slurm_job_id") in unknown
        or not wanted.keys().isdisjoint(job_names(record.job.id, record.job.labels))
    ]
    slurm_jobs = {record.job.labels.get("slurm_job_id") for record in found}
    return found, [name for name in unknown if name not in slurm_jobs]


def _listed(name: str) -> Sequence[str]:
    tasks = expand_hostlist(re.sub(r"%[0-9]+\]", "]", name)) if "_[" in name else None
    return tasks or [part.strip() for part in name.split(",") if part.strip()] or [name]


def _missing(job_ids: Sequence[str], records: Sequence[Report]) -> list[str]:
    if not job_ids:
        return []
    found = {name for record in records for name in job_names(record.job.id, record.job.labels)}
    return [name for name in job_ids if name not in found]

"""Marks the recordings that ran inside another, as `track()` does inside `job run`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gisagent.model.job_info import JobInfo, shown_id, user_labels
from gisagent.model.report import Report
from gisagent.records.totals.running import LATE_SECONDS


def mark_parts(ordered: Iterable[Report]) -> Iterator[Report]:
    """A part's process descends from the other's, on one of its GPUs and within its time.

    It also gets the other's labels. The records are in the order of their starts.
    """
    # For each process and GPU, the recording of it that ends last.
    holders: dict[tuple[object, ...], Report] = {}
    for record in ordered:
        places = [(record.boot_id, record.hosts, gpu.uuid) for gpu in record.gpus]
        found = (holders.get((pid, *place)) for pid in record.lineage_pids for place in places)
        if outer := next((each for each in found if each and _holds(each, record)), None):
            labels = user_labels(outer.job.labels) | dict(record.job.labels)
            job = replace(record.job, part_of=_name(outer.job, record.job), labels=labels)
            yield replace(record, job=job)
        else:
            yield record
        for key in ((pid, *place) for pid in record.lineage_pids[:1] for place in places):
            if key not in holders or _end(holders[key]) < _end(record):
                holders[key] = record


def _name(outer: JobInfo, inner: JobInfo) -> str:
    """Within one job, the ID alone does not say which run is meant."""
    return shown_id(outer) + (f"/{outer.name}" if outer.id == inner.id and outer.name else "")


def _holds(outer: Report, inner: Report) -> bool:
    began_within = (inner.job.start_timestamp_seconds or 0) < _end(outer)
    # A checkpoint may be older than the end of a part.
    return began_within and (not outer.job.complete or _end(inner) <= _end(outer) + LATE_SECONDS)


def _end(record: Report) -> float:
    return record.job.end_timestamp_seconds or 0

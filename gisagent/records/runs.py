"""Sorts one job's records into runs: a run's tasks and nodes each write a record of their own."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from gisagent.model.job_info import JobInfo, is_whole_job, user_labels
from gisagent.model.report import Report
from gisagent.records.totals.running import SLACK_SECONDS

# How many runs of one name may be under way at once, and still be told apart.
_MAX_OPEN_RUNS = 256


@dataclass
class _Run:
    records: list[Report] = field(default_factory=list)
    # A task, or a node where there are no tasks, gives one record to a run.
    writers: set[object] = field(default_factory=set)
    step: str | None = None
    end: float = 0.0

    def fits(self, record: Report) -> bool:
        step = _numbered_step(record.job)
        if step and self.step:
            return step == self.step
        # mpirun starts some ranks in a step and some in none. Nodes' clocks differ a little.
        alike = (record.job.task is None) == (self.records[0].job.task is None)
        return alike and (record.job.start_timestamp_seconds or 0) <= self.end + SLACK_SECONDS

    def add(self, record: Report) -> None:
        self.records.append(record)
        self.writers.add(_writer(record))
        self.step = self.step or _numbered_step(record.job)
        self.end = max(self.end, record.job.end_timestamp_seconds or 0)


def split_into_runs(records: Sequence[Report]) -> list[Sequence[Report]]:
    """Both the records and the runs are in the order of their starts."""
    if len(records) == 1:
        return [records]
    runs: list[_Run] = []
    latest: defaultdict[object, deque[_Run]] = defaultdict(lambda: deque(maxlen=_MAX_OPEN_RUNS))
    by_run_id: dict[str, _Run] = {}
    for record in records:
        job = record.job
        whole = is_whole_job(job)
        alike = latest[job.restart if whole else _launch(job)]
        run = by_run_id.get(job.labels.get("continues", ""))
        writer = _writer(record)
        lacking = (each for each in alike if whole or writer not in each.writers)
        run = run or next((each for each in lacking if whole or each.fits(record)), None)
        if run is None or len(record.runs) > 1:
            runs.append(run := _Run())
            # A report that was merged from several runs cannot be taken apart again.
            alike.extend([run] if len(record.runs) <= 1 else [])
        run.add(record)
        by_run_id |= dict.fromkeys(record.run_ids, run)
    return [run.records for run in runs]


def _launch(job: JobInfo) -> tuple[object, ...]:
    """What all the records of one run agree in."""
    labels = frozenset(user_labels(job.labels).items())
    return job.labels.get("slurm_job_id"), job.restart, job.name, labels, job.part_of


def _writer(record: Report) -> object:
    return record.hosts if record.job.task is None else record.job.task


def _numbered_step(job: JobInfo) -> str | None:
    return job.step if job.step and job.step.isdecimal() else None

"""Reports as a Python program gets them: they print briefly, show in a notebook, and give rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import overload

from gisagent.insight.explain import explain_job
from gisagent.model.report import Report
from gisagent.records.merge import MergedJob
from gisagent.reports import notebook
from gisagent.reports.groups import GROUPINGS, group_table, parse_grouping
from gisagent.reports.rows import Row, phase_rows, run_rows, sample_rows
from gisagent.reports.spreadsheet import gpu_rows, group_rows
from gisagent.reports.text import short_text, table_text
from gisagent.util.errors import UsageError
from gisagent.util.text import quoted, suggestion
from gisagent.util.typed_json import attributes

# Printing a folder of thousands of jobs must not flood a notebook.
MAX_SHOWN_JOBS = 40
_ROWS: dict[str, Callable[[Sequence[Report]], Iterator[Row]]] = {
    "run": run_rows,
    "gpu": gpu_rows,
    "phase": phase_rows,
    "sample": sample_rows,
}


class JobReport(Report):
    """One job's report. Its attributes are the keys of its JSON."""

    def rows(self, per: str = "run") -> list[Row]:
        """A flat dict for each ``run``, ``gpu``, ``phase`` or ``sample``. Unknown is None."""
        return list(_ROWS[_row_kind(per)]([self]))

    def __repr__(self) -> str:
        return short_text(self)

    def _repr_html_(self) -> str:
        return notebook.job_html(self)


class JobReports(Sequence[JobReport]):
    """The reports of several jobs, oldest first."""

    def __init__(self, jobs: Sequence[MergedJob]) -> None:
        self._jobs = jobs

    def rows(self, per: str = "run", *, by: str | None = None) -> list[Row]:
        """As `JobReport.rows`; or with ``by``, the groups of `gisagent report --by`."""
        kind = _row_kind(per)
        if by is not None:
            if kind != "run":
                raise UsageError(f"rows() cannot be both per {kind} and by a group. Give one.")
            return list(group_rows(group_table(self._jobs, parse_grouping(str(by)))))
        if kind == "sample":
            # A job's own series is coarser: it also spans the time between its runs.
            return list(sample_rows([run for job in self._jobs for run in job.runs]))
        return list(_ROWS[kind](list(map(explain_job, self._jobs))))

    @overload
    def __getitem__(self, place: int) -> JobReport: ...

    @overload
    def __getitem__(self, place: slice) -> "JobReports": ...

    def __getitem__(self, place: int | slice) -> "JobReport | JobReports":
        if isinstance(place, slice):
            return JobReports(self._jobs[place])
        if isinstance(place, str):
            raise UsageError(
                f"reports go by position. For one job, write load(job={quoted(place)})."
            )
        return for_python(explain_job(self._jobs[place]))

    def __len__(self) -> int:
        return len(self._jobs)

    def __repr__(self) -> str:
        if not self._jobs:
            return "No jobs"
        return table_text(group_table(self._jobs, "job"), MAX_SHOWN_JOBS).rstrip("\n")

    def _repr_html_(self) -> str | None:
        if not self._jobs:
            return None
        return notebook.table_html(group_table(self._jobs, "job"), MAX_SHOWN_JOBS)


def for_python(report: Report) -> JobReport:
    return JobReport(**attributes(report))


def _row_kind(typed: object) -> str:
    kind = str(typed).strip().lower()
    kind = "sample" if kind == "series" else kind.removesuffix("s")
    if kind not in _ROWS:
        step = f"Write rows(by={kind!r})." if kind in GROUPINGS else suggestion(kind, _ROWS)
        raise UsageError(f"there are no rows per {quoted(typed)}. {step}")
    return kind

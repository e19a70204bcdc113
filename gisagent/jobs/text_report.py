"""The text report that is saved beside a record."""

import os
from pathlib import Path

from gisagent.insight.explain import job_reports
from gisagent.jobs.identity import in_slurm_hook
from gisagent.model.report import Report
from gisagent.reports.text import job_text, summary_line
from gisagent.util.errors import UnavailableError
from gisagent.util.files import replace_file
from gisagent.util.text import printable


def write_text_report(report: Report, record: Path | None) -> str:
    """Write it beside the record. Returns a line or two for a terminal."""
    report = with_missing_nodes(report)
    if record is None or not record.exists():
        return summary_line(report)
    path = record.with_suffix(".txt")
    try:
        replace_file(path, job_text(report))
    except OSError as error:
        raise UnavailableError(
            f"cannot write {printable(str(path))}: {error.strerror}. "
            "`gisagent report` shows the record beside it."
        ) from None
    return f"{summary_line(report)}\nThe report is {_short(path)}"


def with_missing_nodes(report: Report) -> Report:
    """A task or a hook has peers on the other nodes. A batch script's recording has none."""
    if len(report.run_ids) != 1 or report.job.task is not None or in_slurm_hook():
        return report
    return report if report.job.nodes in ((), report.hosts) else job_reports([report])[0]


def _short(path: Path) -> str:
    try:
        return min(str(path), os.path.relpath(path), key=len)
    except OSError:
        return str(path)

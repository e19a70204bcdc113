"""Reports as users get them: with their findings."""

from collections.abc import Iterable
from dataclasses import replace

from gisagent.insight.findings import findings
from gisagent.model.report import Report
from gisagent.records.merge import merge


def explain(report: Report) -> Report:
    return replace(report, findings=findings(report))


def job_reports(records: Iterable[Report]) -> list[Report]:
    """One report for each job, merged from its records. Oldest job first."""
    return [explain(job.report) for job in merge(records)]

"""Reports as users get them: with their time budget, bottleneck and findings."""

from collections.abc import Iterable
from dataclasses import replace

from gisagent.insight.bottleneck import bottleneck_of_run, bottleneck_of_runs
from gisagent.insight.budget import time_budget
from gisagent.insight.findings import findings
from gisagent.model.report import Report, Run
from gisagent.records.merge import MergedJob, merge


def explain(report: Report) -> Report:
    """Of several runs, each must have its bottleneck already: see `explain_job`."""
    if report.job.kind == "job":
        runs = judged_runs(report)
        bottleneck, budget = bottleneck_of_runs(runs), time_budget(report)
        report = replace(report, runs=runs, bottleneck=bottleneck, time_budget=budget)
    return replace(report, findings=findings(report))


def explain_job(job: MergedJob) -> Report:
    if len(job.runs) == 1:
        return explain(job.report)
    judged = {run.run_ids: run for report in job.runs for run in judged_runs(report)}
    runs = tuple(judged.get(run.run_ids, run) for run in job.report.runs)
    return explain(replace(job.report, runs=runs))


def judged_runs(report: Report) -> tuple[Run, ...]:
    """A report that was merged from several runs keeps what was found for each."""
    if len(report.runs) != 1 or report.job.kind != "job":
        return report.runs
    return (replace(report.runs[0], bottleneck=bottleneck_of_run(report)),)


def job_reports(records: Iterable[Report]) -> list[Report]:
    """One report for each job, merged from its records. Oldest job first."""
    return [explain_job(job) for job in merge(records)]

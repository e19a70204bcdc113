"""Derives a report's total, verdict and run from its GPUs."""

from dataclasses import replace

from gisagent.model.report import GpuReport, Report, Run
from gisagent.model.report_results import Reason, Verdict
from gisagent.records.ownership import own_gpus, unused_gpus
from gisagent.records.total import total_of
from gisagent.records.usage import usage_of

_UNJUDGED = Verdict(
    "inconclusive",
    (
        Reason(
            "no_verdict", "the record ends before its verdict", "Let it finish, or run it again."
        ),
    ),
)


def summarise(report: Report) -> Report:
    """A report that lists no runs is one run."""
    if report.job.kind != "job" or report.verdict or any(gpu.verdict for gpu in report.gpus):
        report = _with_verdict(report)
    if unused := unused_gpus(report.job, report.gpus):
        report = replace(report, unused_gpus=unused)
    return replace(report, total=total_of(report.gpus), runs=report.runs or (_as_run(report),))


def _as_run(report: Report) -> Run:
    return Run(job=report.job, run_ids=report.run_ids, **vars(usage_of(own_gpus(report))))


def _with_verdict(report: Report) -> Report:
    gpus = tuple(g if g.verdict else replace(g, verdict=_UNJUDGED) for g in report.gpus)
    verdicts = [_located(gpu, gpu.verdict) for gpu in gpus if gpu.verdict]
    verdicts += [report.verdict] if report.verdict else []
    if report.missing_nodes:
        message = f"{len(report.missing_nodes):,} of the job's nodes gave no record"
        reason = Reason("missing_nodes", message, "Run it again on those nodes.")
        verdicts.append(Verdict("inconclusive", (reason,)))
    return replace(report, gpus=gpus, verdict=Verdict.worst(verdicts))


def _located(gpu: GpuReport, verdict: Verdict) -> Verdict:
    reasons, warnings = (
        tuple(replace(reason, host=gpu.host, uuid=gpu.uuid) for reason in some)
        for some in (verdict.reasons, verdict.warnings)
    )
    return Verdict(verdict.result, reasons, warnings)

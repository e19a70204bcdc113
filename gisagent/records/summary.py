"""Derives a report's total and verdict from its GPUs."""

from dataclasses import replace

from gisagent.model.report import GpuReport, Report
from gisagent.model.report_results import Reason, Verdict
from gisagent.records.total import total_of

_UNJUDGED = Verdict(
    "inconclusive",
    (
        Reason(
            "no_verdict", "the record ends before its verdict", "Let it finish, or run it again."
        ),
    ),
)


def summarise(report: Report) -> Report:
    if report.job.kind != "job" or report.verdict or any(gpu.verdict for gpu in report.gpus):
        report = _with_verdict(report)
    return replace(report, total=total_of(report.gpus))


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

"""A checked all-reduce across the node's cards, with a worker for each."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from gisagent.model.report_results import BenchResult, Rate, Verdict
from gisagent.stress import causes
from gisagent.stress.gpu_run import GpuRun
from gisagent.stress.session import Session
from gisagent.stress.verdict import Outcome
from gisagent.stress.worker.protocol import Measure, Measured, WorkerPlan, Wrong

# It takes about a second over NVLink, and ten over a slow PCIe path.
DEADLINE_SECONDS = 45.0
_STEP = "Run nccl-tests with NCCL_DEBUG=INFO; check the NVLinks, PCIe ACS and the IOMMU."


def all_reduce(session: Session, ranks: Sequence[GpuRun]) -> list[Outcome]:
    """No rank's result says which card is at fault, so all get the same verdict."""
    uuids, engines = [rank.uuid for rank in ranks], session.engines.only_torch()
    with tempfile.TemporaryDirectory(prefix="gisagent-") as folder:
        meeting = str(Path(folder, "ranks"))
        for number, rank in enumerate(ranks):
            plan = WorkerPlan("all_reduce", rank=number, ranks=len(ranks), meeting_file=meeting)
            # Its own card is its device 0. NCCL needs to see the others to copy to them directly.
            rank.start(engines, plan, [*uuids[number:], *uuids[:number]])
        replies = session.replies(ranks, DEADLINE_SECONDS, together=True)
        if started := len(replies) == len(ranks):
            for rank in ranks:
                rank.order(Measure("all_reduce", 0))
            replies = session.replies(ranks, DEADLINE_SECONDS, together=True)
        verdicts = [_ending(rank, started) for rank in ranks]

    wrong = [reply.text for _, reply in replies if isinstance(reply, Wrong)]
    verdicts += [causes.ended("fail", "all_reduce", text, _STEP) for text in wrong[:1]]
    rates = [median(reply.rates) for _, reply in replies if isinstance(reply, Measured)]
    finished = len(rates) == len(ranks)
    if not finished and not any(verdicts):
        verdicts.append(causes.interrupted())
    verdict = Verdict.worst([Verdict("pass"), *filter(None, verdicts)])
    result = (
        BenchResult(all_reduce_bytes_per_second=Rate(min(rates), engine="torch"))
        if finished
        else None
    )
    return [Outcome(rank.gpu, verdict, bench=result) for rank in ranks]


def _ending(rank: GpuRun, started: bool) -> Verdict | None:
    """Ends the worker. What went wrong in it concerns all ranks; what its card showed does not."""
    ending = rank.end_shared_work()
    if ending is None:
        return None
    (reason,) = ending.reasons
    if started and reason.code == "hang":
        message = f"the all-reduce did not finish within {DEADLINE_SECONDS:.0f} s"
        return causes.ended("fail", "all_reduce", message, _STEP)
    if started and ending.result == "fail":
        return causes.ended("fail", "all_reduce", f"in the all-reduce {reason.message}", _STEP)
    message = f"the all-reduce could not run: {reason.message}"
    return causes.ended(
        "inconclusive", "no_all_reduce", message, "Run it again with NCCL_DEBUG=INFO."
    )

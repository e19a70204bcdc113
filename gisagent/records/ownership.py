"""Which of the recorded GPUs are a job's own.

With no scheduler and no selector a job sees every card of its machine, also its neighbours'.
"""

from collections.abc import Sequence

from gisagent.model.job_info import JobInfo, is_whole_job
from gisagent.model.report import GpuReport, Report, Total
from gisagent.records.total import total_of


def is_scheduled(job: JobInfo) -> bool:
    return "scheduler" in job.labels or is_whole_job(job)


def unused_gpus(job: JobInfo, gpus: Sequence[GpuReport]) -> tuple[str, ...]:
    """A GPU whose processes are unknown is not among them. Nor is any, if it was seen on none."""
    if is_scheduled(job) or job.gpus_chosen is not False or job.kind != "job":
        return ()
    if not any(gpu.process_count or gpu.processes for gpu in gpus):
        # Its process may have been too brief to see, or be taken for a neighbour's.
        return ()
    return tuple(gpu.uuid for gpu in gpus if gpu.uuid and gpu.process_count == 0)


def own_gpus(report: Report) -> Sequence[GpuReport]:
    if not report.unused_gpus:
        return report.gpus
    unused = set(report.unused_gpus)
    return [gpu for gpu in report.gpus if gpu.uuid not in unused]


def own_total(report: Report) -> Total:
    return total_of(own_gpus(report)) if report.unused_gpus else report.total


def shares_a_card(gpus: Sequence[GpuReport]) -> bool:
    """True if some of the cards' energy may be another job's."""
    return any(gpu.shared or gpu.parent_uuid for gpu in gpus)

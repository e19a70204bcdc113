"""Jobs without the names of users, jobs and processes, for clients that have not logged in."""

from dataclasses import replace
from functools import lru_cache

from gisagent.model.job_info import JobInfo
from gisagent.model.report import GpuReport, ProcessReport, Report
from gisagent.tracking.view import JobRow, JobsView, ProcessRow

PUBLIC_PREFIX = "pod-"
_PLAIN_LABELS = ("scheduler", "partition")


@lru_cache(maxsize=4_096)
def public_id(job_id: str) -> str:
    """A pod's ID is NAMESPACE/POD. What stands for it is the same on every node."""
    if "/" not in job_id:
        return job_id
    # hashlib loads OpenSSL, which most daemons never need.
    import hashlib

    return PUBLIC_PREFIX + hashlib.sha256(job_id.encode(errors="replace")).hexdigest()[:16]


def nameless_view(view: JobsView) -> JobsView:
    jobs = tuple(
        JobRow(
            public_id(job.job_id),
            job.kind,
            job.running,
            job.start,
            tuple(replace(gpu, container=None) if gpu.container else gpu for gpu in job.gpus),
            partition=job.partition,
        )
        for job in view.jobs
    )
    processes = tuple(
        ProcessRow(
            row.pid,
            row.uuid,
            job_id=row.job_id and public_id(row.job_id),
            cuda_index=row.cuda_index,
            cuda_index_basis=row.cuda_index_basis,
            memory_bytes=row.memory_bytes,
            sm_utilization_ratio=row.sm_utilization_ratio,
        )
        for row in view.processes
    )
    return replace(view, jobs=jobs, processes=processes)


def nameless_report(report: Report) -> Report:
    """Notes go too: they are free text, which may quote a name."""
    return replace(
        report,
        job=_nameless_job(report.job),
        gpus=tuple(map(_nameless_gpu, report.gpus)),
        notes=(),
        runs=tuple(replace(run, job=_nameless_job(run.job)) for run in report.runs),
        phases=(),
    )


def _nameless_job(job: JobInfo) -> JobInfo:
    labels = {key: job.labels[key] for key in _PLAIN_LABELS if key in job.labels}
    job = replace(job, name=None, user=None, uid=None, command=None, part_of=None)
    return replace(job, id=public_id(job.id), labels=labels)


def _nameless_gpu(gpu: GpuReport) -> GpuReport:
    dcgm = gpu.dcgm and replace(gpu.dcgm, processes=_nameless(gpu.dcgm.processes))
    return replace(gpu, processes=_nameless(gpu.processes), dcgm=dcgm)


def _nameless(processes: tuple[ProcessReport, ...]) -> tuple[ProcessReport, ...]:
    return tuple(replace(process, name=None) for process in processes)

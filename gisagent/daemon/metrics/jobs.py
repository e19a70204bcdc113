"""The series of jobs and of processes."""

from gisagent.daemon.metrics.exposition import Exposition, labels
from gisagent.daemon.metrics.node import export_source
from gisagent.tracking.view import JobRow, JobsView, ProcessRow


def export_owners(scrape: Exposition, view: JobsView, *, live: bool, processes: bool) -> None:
    """Without ``live`` readings only the totals are served: the rest would be stale."""
    scrape.add("gisagent_jobs", "", sum(job.running for job in view.jobs))
    for job in view.jobs:
        _job(scrape, job, live)
    if processes and live:
        scrape.add("gisagent_processes_omitted", "", view.processes_omitted)
        for process in view.processes:
            _process(scrape, process)
    for name, status in view.sources.items():
        export_source(scrape, name, status, expected=True)


def _job(scrape: Exposition, job: JobRow, live: bool) -> None:
    key = labels(job_id=job.job_id)
    scrape.add("gisagent_job_running", key, job.running)
    scrape.add("gisagent_job_start_timestamp_seconds", key, job.start)
    about = labels(
        kind=job.kind, user=job.user, job_name=job.name, namespace=job.namespace, pod=job.pod
    )
    for gpu in job.gpus:
        pairs = f"{key},{labels(uuid=gpu.uuid)}"
        scrape.add("gisagent_job_gpu_info", f"{pairs},{about},{labels(container=gpu.container)}", 1)
        scrape.add("gisagent_job_gpu_energy_joules_total", pairs, gpu.energy_joules)
        scrape.add("gisagent_job_gpu_held_seconds_total", pairs, gpu.held_seconds)
        scrape.add("gisagent_job_gpu_busy_seconds_total", pairs, gpu.busy_seconds)
        scrape.add("gisagent_job_gpu_shared", pairs, gpu.shared)
        scrape.add("gisagent_job_gpu_peak_memory_used_bytes", pairs, gpu.peak_memory_used_bytes)
        if live and job.running:
            scrape.add("gisagent_job_gpu_processes", pairs, gpu.processes)
            scrape.add("gisagent_job_gpu_memory_used_bytes", pairs, gpu.memory_used_bytes)


def _process(scrape: Exposition, process: ProcessRow) -> None:
    key = labels(pid=process.pid, uuid=process.uuid)
    about = labels(
        name=process.name,
        user=process.user,
        job_id=process.job_id,
        cuda_index=process.cuda_index,
        cuda_index_basis=process.cuda_index_basis,
    )
    scrape.add("gisagent_process_info", f"{key},{about}", 1)
    scrape.add("gisagent_process_memory_used_bytes", key, process.memory_bytes)
    scrape.add("gisagent_process_sm_utilization_ratio", key, process.sm_utilization_ratio)

"""The collectors of jobs and of processes. Without fresh readings, only totals are served."""

from collections.abc import Iterator

from gisagent.daemon.metrics.exposition import Metric, metric
from gisagent.daemon.metrics.inputs import ScrapeInputs


# fmt: off
def collect_jobs(inputs: ScrapeInputs) -> Iterator[Metric]:
    jobs = inputs.jobs.jobs
    held = [(job, gpu) for job in jobs for gpu in job.gpus]
    live = [(job, gpu) for job, gpu in held if job.running and inputs.state.samples]
    yield metric(
        "gisagent_jobs", "", "Jobs, pods and containers that hold a GPU now.",
        [(sum(job.running for job in jobs),)])
    yield metric(
        "gisagent_job_running", "job_id", "1 while the job runs; then 0, until its series expire.",
        ((job.job_id, job.running) for job in jobs))
    yield metric(
        "gisagent_job_start_timestamp_seconds", "job_id", "When the job's recording began.",
        ((job.job_id, job.start) for job in jobs))
    yield metric(
        "gisagent_job_gpu_info",
        "job_id uuid kind user job_name namespace pod container account partition",
        "A job holds, or lately held, this card or slice.",
        ((job.job_id, gpu.uuid, job.kind, job.user, job.name, job.namespace, job.pod,
          gpu.container, job.account, job.partition, 1) for job, gpu in held))
    # Each of these serves the attribute of JobGpuRow that it is named after.
    for stem, pairs, text in (
        ("energy_joules_total", held, "The job's share of the card's energy."),
        ("held_seconds_total", held, "Time for which the job held the GPU."),
        ("busy_seconds_total", held, "Time held, weighted by utilization."),
        ("measured_seconds_total", held, "Time held in which the utilization could be read."),
        ("shared", held, "1 if another job has used the card meanwhile."),
        ("processes", live, "The job's processes on the GPU; 0 if it idles."),
        ("memory_used_bytes", live, "Memory that the job's processes hold."),
        ("no_progress_seconds", live, "Time since the GPU, or its process on the CPU, worked."),
        ("peak_memory_used_bytes", held, "Most memory that the job held."),
    ):
        attribute = stem.removesuffix("_total")
        yield metric(
            f"gisagent_job_gpu_{stem}", "job_id uuid", text,
            ((job.job_id, gpu.uuid, getattr(gpu, attribute)) for job, gpu in pairs))
    running = [job for job in jobs if job.running and inputs.state.samples]
    yield metric(
        "gisagent_job_hung", "job_id",
        "1 if a GPU is busy, and none of the job's on this node has made progress for a minute.",
        ((job.job_id, job.hung) for job in running))
    yield metric(
        "gisagent_job_time_budget_seconds", "job_id part",
        "Its GPUs' time so far. Idle time at the end becomes a stall when the work goes on.",
        ((job.job_id, *part) for job in jobs for part in job.gpu_seconds.items()))
    yield metric(
        "gisagent_job_cpu_seconds_total", "job_id role",
        "CPU time of its processes on GPUs, of their workers, and of the others.",
        ((job.job_id, *role) for job in jobs for role in job.cpu_seconds.items()))
    yield metric(
        "gisagent_job_cpu_cores", "job_id", "The cores that the job may use.",
        ((job.job_id, job.cpu_cores) for job in running))


def collect_processes(inputs: ScrapeInputs) -> Iterator[Metric]:
    yield metric(
        "gisagent_gpu_processes", "uuid", "Processes on the card, its slices' included.",
        ((uuid, len({p.pid for p in sample.processes}))
         for uuid, sample in inputs.state.card_samples.items() if sample.processes is not None))
    served = inputs.process_metrics and inputs.state.samples
    processes = inputs.jobs.processes if served else ()
    yield metric(
        "gisagent_process_info", "pid uuid name user job_id cuda_index cuda_index_basis",
        "A process on a GPU, and which cuda:N that GPU is inside it (--process-metrics).",
        ((p.pid, p.uuid, p.name, p.user, p.job_id, p.cuda_index, p.cuda_index_basis, 1)
         for p in processes))
    yield metric(
        "gisagent_process_memory_used_bytes", "pid uuid", "Memory that the process holds.",
        ((p.pid, p.uuid, p.memory_bytes) for p in processes))
    yield metric(
        "gisagent_process_sm_utilization_ratio", "pid uuid", "The process's use of the SMs.",
        ((p.pid, p.uuid, p.sm_utilization_ratio) for p in processes))
    yield metric(
        "gisagent_processes_omitted", "", "Processes left out for --max-process-series.",
        [(inputs.jobs.processes_omitted if served else None,)])
# fmt: on

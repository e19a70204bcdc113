"""Every metric: its name, type, labels and help. The readings' rows come from their own table."""

from dataclasses import dataclass

from gisagent.model.field import COUNTER, GAUGE, Field, Kind
from gisagent.sources.fields import FIELDS

PEAK_WINDOW_SECONDS = 60


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Kind
    labels: tuple[str, ...]
    help: str


def _row(stem: str, labels: str, text: str) -> Metric:
    kind = COUNTER if stem.endswith("_total") else GAUGE
    return Metric(f"gisagent_{stem}", kind, tuple(labels.split()), text)


def slice_metric(field: Field) -> str:
    """Slices have names of their own, so that a sum over cards counts nothing twice."""
    return f"gisagent_mig_{field.name}"


def peak_metric(field: Field) -> str:
    return f"gisagent_gpu_peak_{field.name}"


def _reading(field: Field) -> Metric:
    labels = ("uuid", field.family[1]) if field.family else ("uuid",)
    return Metric(field.metric, field.kind, labels, field.help)


def _peak(field: Field) -> Metric:
    text = (
        f"Highest {field.metric} in the last {PEAK_WINDOW_SECONDS} s, "
        "or since the scrape before if that is longer ago."
    )
    return Metric(peak_metric(field), GAUGE, ("uuid",), text)


# fmt: off
SECTIONS: dict[str, tuple[Metric, ...]] = {
    "The map": (
        _row("gpu_info",
             "uuid bus_id name nvml_index nvidia_smi_index cuda_index torch_index dcgm_id minor "
             "slurm_index",
             "A card and its numbers. The CUDA and torch indices are the daemon's own."),
        _row("gpu_up", "uuid", "1 if the card answers. Absent while the daemon is paused."),
        _row("gpu_state", "uuid state", "1 for its state: ok, lost, unresponsive or hidden."),
        _row("gpus", "state", "Cards in each state, those without a known UUID included."),
        _row("mapping_conflicts", "", "Disagreements between the sources about a card."),
        _row("mapping_changes_total", "", "Times that a GPU came, went or was renumbered."),
    ),
    "Readings": tuple({field.metric: _reading(field) for field in FIELDS.values()}.values()),
    "Peaks": tuple(_peak(field) for field in FIELDS.values() if field.peaks),
    "Health": (
        _row("gpu_health", "uuid state",
             "1 for the card's health and 0 for the others: healthy, warning, failure, unknown."),
        _row("gpu_problem", "uuid reason severity", "1 for each reason why a card is not healthy."),
        _row("gpu_slowdown", "uuid reason", "1 while the clocks are held down for this reason."),
        _row("gpu_xid_errors_total", "uuid xid", "XID errors since the daemon started, by code."),
        _row("gpu_xid_causes_total", "uuid cause",
             "XID errors by cause: hardware, application or other. Starts at 0, for increase()."),
        _row("gpu_xid_timestamp_seconds", "uuid xid cause meaning", "When an XID was last seen."),
    ),
    "MIG slices": (
        _row("mig_info",
             "uuid parent_uuid profile gpu_instance_id compute_instance_id cuda_index torch_index",
             "A MIG slice and its card."),
        *(Metric(slice_metric(field), field.kind, ("uuid", "parent_uuid"), field.help)
          for field in FIELDS.values() if field.per_slice),
    ),
    "Jobs": (
        _row("jobs", "", "Jobs, pods and containers that hold a GPU now."),
        _row("job_running", "job_id", "1 while the job runs; then 0, until its series expire."),
        _row("job_start_timestamp_seconds", "job_id", "When the job's recording began."),
        _row("job_gpu_info", "job_id uuid kind user job_name namespace pod container",
             "A job holds, or lately held, this card or slice."),
        _row("job_gpu_energy_joules_total", "job_id uuid", "The job's share of the card's energy."),
        _row("job_gpu_held_seconds_total", "job_id uuid", "Time for which the job held the GPU."),
        _row("job_gpu_busy_seconds_total", "job_id uuid", "Time held, weighted by utilisation."),
        _row("job_gpu_shared", "job_id uuid", "1 if another job has used the card meanwhile."),
        _row("job_gpu_processes", "job_id uuid", "The job's processes on the GPU; 0 if it idles."),
        _row("job_gpu_memory_used_bytes", "job_id uuid", "Memory that the job's processes hold."),
        _row("job_gpu_peak_memory_used_bytes", "job_id uuid", "Most memory that the job held."),
    ),
    "Processes": (
        _row("gpu_processes", "uuid", "Processes on the card, its slices' included."),
        _row("process_info", "pid uuid name user job_id cuda_index cuda_index_basis",
             "A process on a GPU, and which cuda:N that GPU is inside it (--process-metrics)."),
        _row("process_memory_used_bytes", "pid uuid", "Memory that the process holds."),
        _row("process_sm_utilization_ratio", "pid uuid", "The process's use of the SMs."),
        _row("processes_omitted", "", "Processes left out for --max-process-series."),
    ),
    "Stress runs and benchmarks": (
        _row("stress_running", "uuid", "1 while a stress run loads the GPU."),
        _row("stress_progress_ratio", "uuid", "How much of the running test's duration has gone."),
        _row("stress_flops_per_second", "uuid dtype", "Rate of the running test, or of the last."),
        _row("stress_wrong_results", "uuid", "Wrong results in the running test, or in the last."),
        _row("stress_result", "uuid result",
             "1 for the last verdict and 0 for the others: pass, fail, inconclusive."),
        _row("stress_reason", "uuid reason", "1 for each reason of the last verdict."),
        _row("stress_duration_seconds", "uuid", "Length of the last stress run."),
        _row("stress_finished_timestamp_seconds", "uuid", "When the last stress run ended."),
        _row("bench_flops_per_second", "uuid dtype", "Measured arithmetic rate."),
        _row("bench_flops_per_joule", "uuid dtype", "Measured work for each joule."),
        _row("bench_bytes_per_second", "uuid path",
             "Measured bandwidth: memory, host_to_device, device_to_host or peer."),
        _row("bench_finished_timestamp_seconds", "uuid", "When the last benchmark ended."),
    ),
    "The agent": (
        _row("build_info", "version python_version", "This build of gisagent."),
        _row("node_info", "host driver_version", "The node's name and its driver."),
        _row("simulated", "", "1 if the node is simulated."),
        _row("paused", "", "1 between gisagent pause and gisagent resume."),
        _row("start_timestamp_seconds", "", "When the daemon started."),
        _row("source_up", "source", "1 if the source answers; 0 also where it is absent."),
        _row("source_expected", "source", "1 if the source ought to answer. Alert only on these."),
        _row("source_info", "source state version mode", "A source's state and version."),
        _row("gpu_readings", "uuid source", "How many of the card's readings each source gave."),
        _row("sample_age_seconds", "", "Time since the last round of readings."),
        _row("gpu_sample_age_seconds", "uuid", "Time since the card last answered."),
        _row("rounds_total", "", "Rounds of readings since the daemon started."),
        _row("interval_seconds", "", "Time between rounds of readings."),
        _row("errors_total", "source kind", "Failed calls, timeouts, crashes and dropped values."),
        _row("privilege", "privilege", "1 if the daemon has this optional access."),
    ),
}
# fmt: on

METRICS = {metric.name: metric for section in SECTIONS.values() for metric in section}

"""The collector of the stress runs and benchmarks that were published to the daemon."""

from collections.abc import Iterator

from gisagent.daemon.metrics.exposition import Metric, metric
from gisagent.daemon.metrics.inputs import ScrapeInputs
from gisagent.daemon.published import RESULTS


# fmt: off
def collect_stress(inputs: ScrapeInputs) -> Iterator[Metric]:
    present = {gpu.uuid for gpu in inputs.state.map.devices()}
    running, results, benchmarks = (
        {uuid: entry for uuid, entry in inputs.published.get(op, {}).items() if uuid in present}
        for op in ("stress_progress", "stress_result", "bench_result"))
    latest = (results | running).items()
    yield metric(
        "gisagent_stress_running", "uuid", "1 while a stress run loads the GPU.",
        ((uuid, uuid in running) for uuid, _ in latest))
    yield metric(
        "gisagent_stress_progress_ratio", "uuid",
        "How much of the running test's duration has gone.",
        ((uuid, run.get("progress_ratio")) for uuid, run in latest))
    yield metric(
        "gisagent_stress_flops_per_second", "uuid dtype",
        "Rate of the running test, or of the last.",
        ((uuid, run.get("dtype"), run.get("flops_per_second")) for uuid, run in latest))
    yield metric(
        "gisagent_stress_wrong_results", "uuid",
        "Wrong results in the running test, or in the last.",
        ((uuid, run.get("wrong_results")) for uuid, run in latest))
    yield metric(
        "gisagent_stress_result", "uuid result",
        "1 for the last verdict and 0 for the others: pass, fail, inconclusive.",
        ((uuid, name, name == run["result"]) for uuid, run in results.items() for name in RESULTS))
    yield metric(
        "gisagent_stress_reason", "uuid reason", "1 for each reason of the last verdict.",
        ((uuid, reason, 1) for uuid, run in results.items() for reason in run.get("reasons", ())))
    yield metric(
        "gisagent_stress_duration_seconds", "uuid", "Length of the last stress run.",
        ((uuid, run.get("seconds")) for uuid, run in results.items()))
    yield metric(
        "gisagent_stress_finished_timestamp_seconds", "uuid", "When the last stress run ended.",
        ((uuid, run.get("time")) for uuid, run in results.items()))
    for key, label, text in (
        ("flops_per_second", "dtype", "Measured arithmetic rate."),
        ("flops_per_joule", "dtype", "Measured work for each joule."),
        ("bytes_per_second", "path",
         "Measured bandwidth: memory, host_to_device, device_to_host or peer."),
    ):
        yield metric(
            f"gisagent_bench_{key}", f"uuid {label}", text,
            ((uuid, *rate) for uuid, run in benchmarks.items()
             for rate in run.get(key, {}).items()))
    yield metric(
        "gisagent_bench_finished_timestamp_seconds", "uuid", "When the last benchmark ended.",
        ((uuid, run.get("time")) for uuid, run in benchmarks.items()))
# fmt: on

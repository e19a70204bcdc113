"""The list of collectors. Each is a generator that declares its metrics as it yields them."""

from collections.abc import Callable, Iterator

from gisagent.daemon.metrics import agent, diag, jobs, node, stress
from gisagent.daemon.metrics.exposition import Metric
from gisagent.daemon.metrics.inputs import ScrapeInputs
from gisagent.daemon.state import NodeState
from gisagent.model.field import Fields
from gisagent.model.gpu_map import GpuMap

# By their headings in docs/metrics.md. The agent's is last, since it counts the others' failures.
COLLECTORS: dict[str, Callable[[ScrapeInputs], Iterator[Metric]]] = {
    "The map": node.collect_map,
    "Readings": node.collect_readings,
    "Peaks": node.collect_peaks,
    "Health": node.collect_health,
    "MIG slices": node.collect_slices,
    "Jobs": jobs.collect_jobs,
    "Processes": jobs.collect_processes,
    "Stress runs and benchmarks": stress.collect_stress,
    "Diagnoses": diag.collect_diag,
    "The agent": agent.collect_agent,
}


def describe(fields: Fields) -> dict[str, list[Metric]]:
    """Every metric, by collector. So a collector must yield all of its own, even with no series."""
    empty = ScrapeInputs(NodeState(GpuMap()), fields)
    return {title: list(collect(empty)) for title, collect in COLLECTORS.items()}

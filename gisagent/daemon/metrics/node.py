"""The series of the map, the readings, the cards' health and the sources."""

from collections import Counter
from collections.abc import Mapping
from typing import get_args

from gisagent.daemon.metrics.catalog import peak_metric, slice_metric
from gisagent.daemon.metrics.exposition import Exposition, labels
from gisagent.daemon.state import NodeState, XidRecord
from gisagent.health.xids import Cause, describe_xid
from gisagent.model.gpu_map import Gpu
from gisagent.model.health import SLOWDOWN_BITS
from gisagent.model.sighting import GpuState, SourceStatus
from gisagent.model.snapshot import Sample
from gisagent.sources.fields import FIELDS

_HEALTH_STATES = ("healthy", "warning", "failure", "unknown")
# By reading: its metric, and the label that sets it apart in its family.
_OF_CARDS = {
    name: (field.metric, f",{labels(**dict([field.family[1:]]))}" if field.family else "")
    for name, field in FIELDS.items()
}
_OF_SLICES = {name: slice_metric(field) for name, field in FIELDS.items() if field.per_slice}


def export_node(scrape: Exposition, state: NodeState, now: float) -> None:
    for card in state.map:
        if card.uuid:
            _card(scrape, state, card, card.uuid, now)
            for part in card.mig:
                _slice(scrape, part, state.samples.get(part.uuid or ""))
    if state.monotonic is not None:
        cards = Counter(card.state for card in state.map)
        for name in get_args(GpuState):
            scrape.add("gisagent_gpus", labels(state=name), cards[name])
        scrape.add("gisagent_mapping_conflicts", "", len(state.map.conflicts))
        scrape.add("gisagent_sample_age_seconds", "", _age(state.monotonic, now))
    scrape.add("gisagent_mapping_changes_total", "", state.mapping_changes)
    scrape.add("gisagent_simulated", "", state.map.simulated)
    scrape.add("gisagent_paused", "", state.paused)
    node = labels(host=state.map.host, driver_version=driver_version(state))
    scrape.add("gisagent_node_info", node, 1)
    for name, status in state.map.sources.items():
        export_source(scrape, name, status, expected=name in state.expected_sources)
    for (source, kind), count in state.errors.items():
        scrape.add("gisagent_errors_total", labels(source=source, kind=kind), count)


def export_source(scrape: Exposition, name: str, status: SourceStatus, *, expected: bool) -> None:
    scrape.add("gisagent_source_up", labels(source=name), status.state == "up")
    scrape.add("gisagent_source_expected", labels(source=name), expected)
    about = labels(source=name, state=status.state, version=status.version, mode=status.mode)
    scrape.add("gisagent_source_info", about, 1)


def export_peaks(
    scrape: Exposition, state: NodeState, peaks: Mapping[tuple[str, str], float]
) -> None:
    for (uuid, name), peak in peaks.items():
        if uuid in state.samples:
            scrape.add(peak_metric(FIELDS[name]), labels(uuid=uuid), peak)


def driver_version(state: NodeState) -> str | None:
    nvml = state.map.sources.get("nvml")
    return nvml.version if nvml else None


def _card(scrape: Exposition, state: NodeState, card: Gpu, uuid: str, now: float) -> None:
    gpu, index = labels(uuid=uuid), card.index
    about = labels(
        uuid=uuid,
        bus_id=card.bus_id,
        name=card.name,
        nvml_index=index.nvml,
        nvidia_smi_index=index.nvidia_smi,
        cuda_index=index.cuda,
        torch_index=index.torch,
        dcgm_id=index.dcgm,
        minor=index.minor,
        slurm_index=index.slurm,
    )
    scrape.add("gisagent_gpu_info", about, 1)
    scrape.add("gisagent_gpu_up", gpu, state.is_up(card))
    scrape.add("gisagent_gpu_state", labels(uuid=uuid, state=card.state), 1)
    if uuid in state.answered:
        scrape.add("gisagent_gpu_sample_age_seconds", gpu, _age(state.answered[uuid], now))
    health = state.health_of(card)
    for name in _HEALTH_STATES:
        scrape.add("gisagent_gpu_health", f'{gpu},state="{name}"', name == health.state)
    # Several XIDs can share a reason and a severity: that is one series.
    for problem in health.problems:
        pairs = labels(uuid=uuid, reason=problem.code, severity=problem.severity)
        scrape.add("gisagent_gpu_problem", pairs, 1)
    if uuid in state.xids:
        _xids(scrape, uuid, state.xids[uuid])
    if sample := state.samples.get(uuid):
        _readings(scrape, gpu, sample)


def _readings(scrape: Exposition, gpu: str, sample: Sample) -> None:
    for name, value in sample.values.items():
        metric, family = _OF_CARDS[name]
        scrape.add(metric, gpu + family, value)
    if (events := sample.values.get("clock_event_reasons")) is not None:
        for reason, bit in SLOWDOWN_BITS.items():
            scrape.add("gisagent_gpu_slowdown", f'{gpu},reason="{reason}"', bool(int(events) & bit))
    given = Counter(sample.sources.values())
    for source in ("dcgm", "nvml"):
        scrape.add("gisagent_gpu_readings", f'{gpu},source="{source}"', given[source])
    if sample.processes is not None:
        scrape.add("gisagent_gpu_processes", gpu, len({p.pid for p in sample.processes}))


def _xids(scrape: Exposition, uuid: str, records: Mapping[int, XidRecord]) -> None:
    causes = dict.fromkeys(get_args(Cause), 0)
    for code, record in records.items():
        xid = describe_xid(code)
        causes[xid.cause] += record.count
        scrape.add("gisagent_gpu_xid_errors_total", labels(uuid=uuid, xid=code), record.count)
        about = labels(uuid=uuid, xid=code, cause=xid.cause, meaning=xid.meaning)
        scrape.add("gisagent_gpu_xid_timestamp_seconds", about, record.last_time)
    for cause, count in causes.items():
        scrape.add("gisagent_gpu_xid_causes_total", labels(uuid=uuid, cause=cause), count)


def _slice(scrape: Exposition, part: Gpu, sample: Sample | None) -> None:
    gpu = labels(uuid=part.uuid, parent_uuid=part.parent_uuid)
    about = labels(
        profile=part.profile,
        gpu_instance_id=part.gpu_instance_id,
        compute_instance_id=part.compute_instance_id,
        cuda_index=part.index.cuda,
        torch_index=part.index.torch,
    )
    scrape.add("gisagent_mig_info", f"{gpu},{about}", 1)
    for name, metric in _OF_SLICES.items() if sample else ():
        scrape.add(metric, gpu, sample.values.get(name) if sample else None)


def _age(then: float, now: float) -> float:
    return round(max(0.0, now - then), 3)

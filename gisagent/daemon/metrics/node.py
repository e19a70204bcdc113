"""The collectors of the map, the readings, their peaks, the cards' health and the MIG slices."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import get_args

from gisagent.daemon.metrics.exposition import Metric, metric
from gisagent.daemon.metrics.inputs import ScrapeInputs
from gisagent.daemon.metrics.peaks import PEAK_WINDOW_SECONDS
from gisagent.daemon.metrics.problems import problem_metrics
from gisagent.daemon.state import NodeState
from gisagent.health.xid_table import Cause
from gisagent.health.xids import describe_xid
from gisagent.model.field import Field
from gisagent.model.health import SLOWDOWN_BITS
from gisagent.model.sighting import GpuState
from gisagent.model.xid import by_code

_HEALTH_STATES = ("healthy", "warning", "failure", "unknown")


# fmt: off
def collect_map(inputs: ScrapeInputs) -> Iterator[Metric]:
    state = inputs.state
    cards, surveyed = state.cards.values(), state.monotonic is not None
    yield metric(
        "gisagent_gpu_info",
        "uuid bus_id name nvml_index nvidia_smi_index cuda_index torch_index dcgm_id minor "
        "slurm_index",
        "A card and its numbers. The CUDA and torch indices are the daemon's own.",
        ((c.uuid, c.bus_id, c.name, c.index.nvml, c.index.nvidia_smi, c.index.cuda, c.index.torch,
          c.index.dcgm, c.index.minor, c.index.slurm, 1) for c in cards))
    yield metric(
        "gisagent_gpu_up", "uuid", "1 if the card answers. Absent while the daemon cannot ask.",
        ((card.uuid, state.is_up(card)) for card in cards))
    yield metric(
        "gisagent_gpu_state", "uuid state", "1 for its state: ok, lost, unresponsive or hidden.",
        ((card.uuid, card.state, 1) for card in cards))
    counts = Counter(card.state for card in state.map)
    yield metric(
        "gisagent_gpus", "state", "Cards in each state, those without a known UUID included.",
        ((name, counts[name]) for name in get_args(GpuState) if surveyed))
    yield metric(
        "gisagent_gpus_expected", "", "The setting expect_gpus. Absent if it is not set.",
        [(inputs.expected_gpus,)])
    yield metric(
        "gisagent_mapping_conflicts", "", "Disagreements between the sources about a card.",
        [(len(state.map.conflicts) if surveyed else None,)])
    yield metric(
        "gisagent_mapping_changes_total", "", "Times that a GPU came, went or was renumbered.",
        [(state.mapping_changes,)])


def collect_readings(inputs: ScrapeInputs) -> Iterator[Metric]:
    families: defaultdict[str, list[Field]] = defaultdict(list)
    for field in inputs.fields.values():
        families[field.metric].append(field)
    samples = inputs.state.card_samples.items()
    for name, fields in families.items():
        family = fields[-1].family
        yield metric(
            name, f"uuid {family[1] if family else ''}", fields[-1].help,
            ((uuid, *(field.family or ())[2:], sample.values.get(field.name))
             for uuid, sample in samples for field in fields))


def collect_peaks(inputs: ScrapeInputs) -> Iterator[Metric]:
    for field in inputs.fields.values():
        if field.peaks:
            yield metric(
                f"gisagent_gpu_peak_{field.name}", "uuid",
                f"Highest {field.metric} in the last {PEAK_WINDOW_SECONDS} s, "
                "or since the scrape before if that is longer ago.",
                ((uuid, inputs.peaks.get((uuid, field.name))) for uuid in inputs.state.samples))


def collect_health(inputs: ScrapeInputs) -> Iterator[Metric]:
    state = inputs.state
    health = {uuid: state.health_of(card) for uuid, card in state.cards.items()}
    yield metric(
        "gisagent_gpu_health", "uuid state",
        "1 for the card's health and 0 for the others: healthy, warning, failure, unknown.",
        ((uuid, name, name == health[uuid].state) for uuid in health for name in _HEALTH_STATES))
    yield from problem_metrics(state)
    yield metric(
        "gisagent_gpu_slowdown", "uuid reason", "1 while the clocks are held down for this reason.",
        ((uuid, reason, bool(int(events) & bit))
         for uuid, sample in state.card_samples.items()
         if (events := sample.values.get("clock_event_reasons")) is not None
         for reason, bit in SLOWDOWN_BITS.items()))
    yield from _xids(state)


def _xids(state: NodeState) -> Iterator[Metric]:
    cards = state.cards
    # A card that has left the map keeps its XIDs, which may say why.
    watched = {uuid: records for uuid, records in state.xids.items() if records or uuid in cards}
    yield metric(
        "gisagent_gpu_xid_errors_total", "uuid xid",
        "XID errors since the daemon started, by code.",
        ((uuid, code, count) for uuid, records in watched.items()
         for code, count in by_code({kind: r.count for kind, r in records.items()}).items()))
    causes: Counter[tuple[str, str]] = Counter()
    times: dict[tuple[str, int, str, str], float] = {}
    for uuid, records in watched.items():
        for kind, record in records.items():
            xid = describe_xid(kind)
            causes[uuid, xid.cause] += record.count
            times[uuid, xid.code, xid.cause, xid.meaning] = record.last_time
    yield metric(
        "gisagent_gpu_xid_causes_total", "uuid cause",
        "XID errors by cause: hardware, application, other or harmless. "
        "Starts at 0, for increase().",
        ((uuid, cause, causes[uuid, cause]) for uuid in watched for cause in get_args(Cause)))
    yield metric(
        "gisagent_gpu_xid_timestamp_seconds", "uuid xid cause meaning",
        "When an XID was last seen.",
        ((*labels, time) for labels, time in times.items()))
    yield metric(
        "gisagent_nvswitch_sxid_errors_total", "bus_id sxid fatal",
        "NVSwitch errors in the kernel's log since the daemon started. fatal is true or false.",
        ((k.switch, k.code, str(k.fatal).lower(), count) for k, count in state.sxids.items()))


def collect_slices(inputs: ScrapeInputs) -> Iterator[Metric]:
    slices = [part for card in inputs.state.cards.values() for part in card.mig]
    yield metric(
        "gisagent_mig_info",
        "uuid parent_uuid profile gpu_instance_id compute_instance_id cuda_index torch_index",
        "A MIG slice and its card.",
        ((s.uuid, s.parent_uuid, s.profile, s.gpu_instance_id, s.compute_instance_id,
          s.index.cuda, s.index.torch, 1) for s in slices))
    sampled = [(s, sample) for s in slices if (sample := inputs.state.samples.get(s.uuid or ""))]
    for field in inputs.fields.values():
        if field.per_slice:
            # Slices have names of their own, so that a sum over cards counts nothing twice.
            yield metric(
                field.metric.replace("_gpu_", "_mig_", 1), "uuid parent_uuid", field.help,
                ((s.uuid, s.parent_uuid, sample.values.get(field.name)) for s, sample in sampled))
# fmt: on

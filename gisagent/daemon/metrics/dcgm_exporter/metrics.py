"""Our readings under dcgm-exporter's names, units and labels."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from gisagent.daemon.metrics.dcgm_exporter import counters
from gisagent.daemon.metrics.dcgm_exporter.from_dcgm import FromDcgm
from gisagent.daemon.metrics.dcgm_exporter.health_status import health_series
from gisagent.daemon.metrics.dcgm_exporter.job_mapping import JobMapping
from gisagent.daemon.metrics.dcgm_exporter.over_time import (
    NVLINK_COUNTERS,
    WINDOW_SECONDS,
    ClockEvents,
    NvlinkRates,
)
from gisagent.daemon.metrics.exposition import ABSENT, Metric
from gisagent.daemon.state import NodeState
from gisagent.health.xid_table import RECOVERY_CODE
from gisagent.health.xids import describe_xid
from gisagent.model.dcgm_fields import NODE, Entity
from gisagent.model.field import COUNTER, GAUGE, Fields
from gisagent.model.gpu_map import Gpu
from gisagent.model.health import Health
from gisagent.model.xid import by_code
from gisagent.node.dcgm import DcgmClient
from gisagent.settings import Settings
from gisagent.sources.fields import FIELDS
from gisagent.tracking.view import JobGpuRow, JobRow, JobsView

_WINDOW: dict[str, object] = {"window_size_in_ms": WINDOW_SECONDS * 1_000}
_MIB = 2**20

Holders = list[tuple[JobRow, JobGpuRow]]
Labels = Mapping[str, object]
Series = Iterator[tuple[Labels, object]]


class DcgmExporter:
    """`observe` is for the loop; `collect` may be called from any thread."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self._settings = settings
        chosen = counters.DEFAULTS
        if settings.collectors:
            chosen = counters.read_counters(settings.collectors, warn)
        self._chosen = chosen
        rows = filter(None, (counters.READINGS.get(counter.field) for counter in chosen))
        # What the node must read.
        self.fields: Fields = {**FIELDS, **{row.name: row for row in rows}}
        self._from_dcgm = FromDcgm(settings, chosen, warn)
        folder = settings.hpc_job_mapping_dir
        self._mapping = JobMapping(folder, warn) if folder else None
        self._dcgm_ids: dict[str, int] = {}
        # Each card as it last answered, and its number then.
        self._last_served: dict[str, tuple[int, Gpu]] = {}
        self._read_labels = [c for c in chosen if _is_read_label(c)]
        # By a card's UUID. Kept while it is silent, so that its XID and health stay one series.
        self._last_labels: dict[str, dict[str, float | str]] = {}
        self._nvlink = NvlinkRates()
        self._clock_events = ClockEvents()
        self._counts_clock_events = any(c.field == counters.CLOCK_EVENTS for c in chosen)

    def read_from(self, dcgm: DcgmClient) -> None:
        """Name the client that gives the fields which have no row of ours."""
        self._from_dcgm.read_from(dcgm)

    def observe(self, state: NodeState) -> None:
        self._dcgm_ids = self._ids(state)
        self._last_served = self._last_served | self._answering(state)
        self._remember_labels(state)
        self._nvlink.add(state.samples)
        if self._counts_clock_events:
            self._clock_events.add(state.card_samples)
        self._from_dcgm.observe(state)

    def collect(self, state: NodeState, view: JobsView, now: float) -> Iterator[Metric]:
        holders: defaultdict[str, Holders] = defaultdict(list)
        for job in view.jobs:
            for held in job.gpus if job.running else ():
                holders[held.uuid].append((job, held))
        # A list: another card may have taken a silent one's number.
        served = [*self._served(state), *self._silent(state)]
        mapped = self._mapping.jobs(dict(served)) if self._mapping else None
        devices: list[tuple[Labels, Gpu, Gpu]] = []
        for key, (number, card, parts) in served:
            own = [holder for part in parts for holder in holders[part.uuid or ""]]
            device = self._device_labels(state, card, parts[0], number) | self._pod_labels(own)
            # Only the mapping folder repeats a series for each job, as its users expect.
            jobs = _sole_slurm_job(own) if mapped is None else mapped.get(key, [])
            variants = [{**device, "hpc_job": job} for job in jobs] or [device]
            devices += [(labels, card, parts[0]) for labels in variants]
        others = self._other_entities(state, devices)
        for counter in self._chosen:
            if self._from_dcgm.is_label(counter):
                continue
            if counter.field == counters.HEALTH:
                found = self._health(state, devices)
            else:
                found = (
                    ({**labels, **extra}, value)
                    for labels, card, gpu in devices
                    for extra, value in self._values(counter.field, state, card, gpu, now)
                )
            series = [
                (labels, value)
                for labels, value in (*found, *others.get(counter.name, ()))
                if isinstance(value, int | float)
            ]
            kind = COUNTER if counter.kind == COUNTER else GAUGE
            names = tuple({name: None for labels, _ in series for name in labels})
            rows = [(*(labels.get(n, ABSENT) for n in names), value) for labels, value in series]
            yield Metric(counter.name, kind, names, counter.help, tuple(rows))

    def _remember_labels(self, state: NodeState) -> None:
        for uuid, card in state.cards.items() if self._read_labels else ():
            read = {c.name: self._value(c.field, state, card, card) for c in self._read_labels}
            known = {name: value for name, value in read.items() if value is not None}
            self._last_labels[uuid] = self._last_labels.get(uuid, {}) | known

    def _ids(self, state: NodeState) -> dict[str, int]:
        """DCGM's IDs are remembered, so that an engine's restart does not relabel every series."""
        ids = {c.uuid: c.index.dcgm for c in state.map if c.uuid and c.index.dcgm is not None}
        return ids or self._dcgm_ids

    def _answering(self, state: NodeState) -> dict[str, tuple[int, Gpu]]:
        return {uuid: pair for uuid, pair in self._numbered(state).items() if uuid in state.samples}

    def _numbered(self, state: NodeState) -> dict[str, tuple[int, Gpu]]:
        # A scrape may have this state before `observe` does.
        dcgm_ids = self._ids(state)
        return {
            uuid: (number, card)
            for uuid, card in state.cards.items()
            if (number := dcgm_ids.get(uuid) if dcgm_ids else card.index.nvml) is not None
        }

    def _served(self, state: NodeState) -> Iterator[tuple[str, tuple[int, Gpu, list[Gpu]]]]:
        """By its file's name in the mapping folder: each device's number, card and parts."""
        for number, card in self._answering(state).values():
            yield from _devices(number, card)

    def _silent(self, state: NodeState) -> Iterator[tuple[str, tuple[int, Gpu, list[Gpu]]]]:
        """As `_served`, for the cards that stopped answering after an XID, which may say why."""
        for uuid, (number, card) in self._last_served.items():
            if state.xids.get(uuid) and not (uuid in state.samples or state.paused or state.stale):
                yield from _devices(number, card)

    def _device_labels(
        self, state: NodeState, card: Gpu, gpu: Gpu, number: int
    ) -> dict[str, object]:
        pairs: dict[str, object] = {
            "gpu": number,
            "uuid" if self._settings.use_old_namespace else "UUID": card.uuid,
            "pci_bus_id": _bus_id(card),
            # dcgm-exporter builds this from the ID, whatever the card's real minor is.
            "device": f"nvidia{number}",
            "modelName": card.name,
        }
        if gpu.parent_uuid:
            pairs["GPU_I_PROFILE"] = re.sub(r"^[0-9]+c\.", "", gpu.profile or "")
            pairs["GPU_I_ID"] = gpu.gpu_instance_id
        pairs |= self._host_labels(state)
        for label in filter(self._from_dcgm.is_label, self._chosen):
            if label.field in counters.KNOWN:
                value = self._value(label.field, state, card, gpu)
                if value is None and card.uuid not in state.samples:
                    value = self._last_labels.get(card.uuid or "", {}).get(label.name)
                pairs[label.name] = _label(value)
            else:
                pairs[label.name] = _label(
                    self._from_dcgm.of_gpu(label.name, card, gpu, label=True)
                )
        return pairs

    def _host_labels(self, state: NodeState) -> dict[str, object]:
        spelling = self._settings.hostname_label
        names = ("hostname", "Hostname") if spelling == "both" else (spelling,)
        return {} if self._settings.no_hostname else dict.fromkeys(names, state.map.host)

    def _other_entities(
        self, state: NodeState, devices: list[tuple[Labels, Gpu, Gpu]]
    ) -> dict[str, list[tuple[Labels, object]]]:
        """By field: the series of switches, single links, CPUs and network adapters."""
        if state.paused or state.stale:
            return {}
        latest, own_labels = self._from_dcgm.latest, self._from_dcgm.labels
        cards = {card.uuid: labels for labels, card, _ in devices if card.uuid in state.samples}
        of_a_card = next(iter(cards.values()), {})
        node_wide = [c.name for c in self._chosen if c.field in counters.OF_THE_NODE]
        common = self._host_labels(state) | {n: of_a_card[n] for n in node_wide if n in of_a_card}
        series: defaultdict[str, list[tuple[Labels, object]]] = defaultdict(list)
        for entity, values in latest.values.items():
            if place := _entity_labels(entity, cards.get(entity.device)):
                own = {**own_labels.get(NODE, {}), **own_labels.get(entity, {})}
                labels = place | common | {name: _label(value) for name, value in own.items()}
                for name, value in values.items():
                    series[name].append((labels, value))
        return series

    def _health(self, state: NodeState, devices: list[tuple[Labels, Gpu, Gpu]]) -> Series:
        """As in dcgm-exporter, it is served for whole cards, also under MIG."""
        whole = [(labels, card) for labels, card, gpu in devices if gpu is card]
        shown = {card.uuid for _, card in whole}
        for uuid, (number, card) in (self._last_served | self._numbered(state)).items():
            if uuid not in shown:
                whole.append((self._device_labels(state, card, card, number), card))
        gone = Health("failure", tuple(p for p in state.node_problems if p.code == "gone"))
        for labels, card in whole:
            health = state.health_of(card) if card.uuid in state.cards else gone
            for extra, value in health_series(health, card.uuid in state.samples):
                yield {**labels, **extra}, value

    def _pod_labels(self, holders: Holders) -> dict[str, object]:
        pods = {(job.pod, job.namespace, held.container) for job, held in holders if job.pod}
        if len(pods) != 1 or not self._settings.kubernetes:
            return {}
        old = ("pod_name", "pod_namespace", "container_name")
        names = old if self._settings.use_old_namespace else ("pod", "namespace", "container")
        return dict(zip(names, pods.pop(), strict=True))

    def _values(self, name: str, state: NodeState, card: Gpu, gpu: Gpu, now: float) -> Series:
        """The field's series, each with its further labels."""
        uuid = card.uuid or ""
        if name in (counters.LAST_XID, counters.XID_COUNT):
            yield from _xid_values(name, state, gpu, now)
        elif uuid not in state.samples:
            return
        elif name == counters.CLOCK_EVENTS:
            if (counts := self._clock_events.counts.get(uuid)) is not None:
                each = [({**_WINDOW, "clock_event": event}, n) for event, n in counts.items()]
                yield from each or [(_WINDOW, 0)]
        elif name in counters.KNOWN:
            yield {}, self._value(name, state, card, gpu)
        else:
            yield {}, self._from_dcgm.of_gpu(name, card, gpu)

    def _value(self, name: str, state: NodeState, card: Gpu, gpu: Gpu) -> float | str | None:
        """One of the fields that we know, in DCGM's unit."""
        if name in _FACTS:
            return _FACTS[name](state, card)
        uuid, row = card.uuid or "", counters.READINGS.get(name)
        per_slice = row.per_slice if row else name == counters.MEMORY_SHARE
        sample = state.samples.get((gpu.uuid or "") if per_slice else uuid)
        if sample is None:
            return None
        if row and row.dcgm:
            value = (sample.optional if row.optional else sample.values).get(row.name)
            if value is None and (total := counters.NVLINK_TRAFFIC.get(name)) in sample.values:
                value = self._nvlink.latest.get((uuid, str(total)))
            if value is None or isinstance(value, str):
                return value
            value /= row.dcgm.scale
            return int(value) if row.dcgm.scale == _MIB else round(value, 6)
        if name == counters.MEMORY_SHARE:
            return _memory_share(sample.values)
        if name == counters.CAPABILITY and "compute_capability" in sample.values:
            major, minor = divmod(round(10 * sample.values["compute_capability"]), 10)
            return major << 16 | minor
        if name == counters.NVLINK_RATE and NVLINK_COUNTERS[0] in sample.values:
            sent, received = (self._nvlink.latest.get((uuid, each)) for each in NVLINK_COUNTERS)
            # Despite its name and type, DCGM gives this field as thousands of KiB a second.
            return None if sent is None or received is None else (sent + received) // 1_024_000
        return None


def _bus_id(card: Gpu) -> str | None:
    domain, _, rest = (card.bus_id or "").upper().partition(":")
    return f"{domain:0>8}:{rest}" if card.bus_id else None


_FACTS: dict[str, Callable[[NodeState, Gpu], int | str | None]] = {
    "DCGM_FI_DRIVER_VERSION": lambda state, _: state.driver_version,
    "DCGM_FI_DEV_NAME": lambda _, card: card.name,
    "DCGM_FI_DEV_UUID": lambda _, card: card.uuid,
    "DCGM_FI_DEV_MINOR_NUMBER": lambda _, card: card.index.minor,
    "DCGM_FI_DEV_NVML_INDEX": lambda _, card: card.index.nvml,
    "DCGM_FI_DEV_PCI_BUSID": lambda _, card: _bus_id(card),
    "DCGM_FI_DEV_SERIAL": lambda _, card: card.serial,
    "DCGM_FI_DEV_VBIOS_VERSION": lambda _, card: card.vbios,
}


def _is_read_label(counter: counters.Counter) -> bool:
    """Whether it is a label that comes from a card's sample."""
    from_sample = counter.field in counters.KNOWN and counter.field not in _FACTS
    return from_sample and counter.kind == counters.LABEL


def _label(value: float | str | None) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _entity_labels(entity: Entity, card: Labels | None) -> dict[str, object] | None:
    """None for what is served with the cards. ``card``: the labels of the entity's card."""
    switch = {"nvswitch": f"nvswitch{entity.device}"}
    if entity.kind == "card_link" and card:
        # On a link's series, dcgm-exporter spells two of the card's labels differently.
        same = {name: card[name] for name in ("gpu", "pci_bus_id", "device")}
        other = {"gpu_uuid": entity.device, "model_name": card["modelName"]}
        return {"nvlink": entity.part, **same, **other}
    places: dict[str, dict[str, object]] = {
        "switch": {**switch},
        "switch_link": {"nvlink": entity.part, **switch},
        "cpu": {"cpu": entity.device},
        "cpu_core": {"cpucore": entity.part, "cpu": entity.device},
        "connectx": {"connectx": entity.device},
    }
    return places.get(entity.kind)


def _devices(number: int, card: Gpu) -> Iterator[tuple[str, tuple[int, Gpu, list[Gpu]]]]:
    """As in dcgm-exporter, a card with slices is served as its GPU instances."""
    instances = defaultdict(list)
    for gpu in card.mig or (card,):
        instances[gpu.gpu_instance_id].append(gpu)
    for instance, parts in instances.items():
        yield f"{number}.{instance}" if card.mig else str(number), (number, card, parts)


def _xid_values(name: str, state: NodeState, gpu: Gpu, now: float) -> Iterator[tuple[Labels, int]]:
    if (records := state.xids.get(gpu.card_uuid or "")) is None:
        return
    own = {
        kind: record
        for kind, record in records.items()
        if not gpu.parent_uuid or kind.gpu_instance_id in (None, gpu.gpu_instance_id)
    }
    if name == counters.LAST_XID:
        # XID 154 only follows up another, whose code is the one that alerts look for.
        last = [kind for kind in own if kind.code != RECOVERY_CODE] or list(own)
        code, text = (last[-1].code, describe_xid(last[-1]).meaning) if last else (0, "No Error")
        yield {"err_code": code, "err_msg": text}, code
    else:
        recent = {k: sum(now - t < WINDOW_SECONDS for t in r.recent) for k, r in own.items()}
        counts = [({**_WINDOW, "xid": code}, n) for code, n in by_code(recent).items() if n]
        yield from counts or [(_WINDOW, 0)]


def _sole_slurm_job(holders: Holders) -> list[str]:
    jobs = {job.job_id for job, _ in holders if job.kind == "slurm"}
    return list(jobs) if len(jobs) == 1 else []


def _memory_share(values: Mapping[str, float]) -> float | None:
    usable = values.get("memory_total_bytes", 0) - values.get("memory_reserved_bytes", 0)
    used = values.get("memory_used_bytes")
    return None if used is None or usable <= 0 else round(used / usable, 6)

"""Our readings under dcgm-exporter's names, units and labels."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from gisagent.daemon.metrics.dcgm_exporter import counters
from gisagent.daemon.metrics.dcgm_exporter.job_mapping import JobMapping
from gisagent.daemon.metrics.exposition import ABSENT, Metric
from gisagent.daemon.state import NodeState
from gisagent.health.xid_table import RECOVERY_CODE
from gisagent.health.xids import describe_xid
from gisagent.model.field import COUNTER, GAUGE
from gisagent.model.gpu_map import Gpu
from gisagent.model.xid import by_code
from gisagent.settings import Settings
from gisagent.tracking.view import JobGpuRow, JobRow, JobsView

XID_WINDOW_SECONDS = 300
_NVLINK_COUNTERS = ("nvlink_tx_bytes", "nvlink_rx_bytes")
_MIB = 2**20

Holders = list[tuple[JobRow, JobGpuRow]]
Labels = Mapping[str, object]


class DcgmExporter:
    """`observe` is for the loop; `collect` may be called from any thread."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self._settings = settings
        chosen = counters.DEFAULTS
        if settings.collectors:
            chosen = counters.read_counters(settings.collectors, warn)
        self._labels = [counter for counter in chosen if counter.kind == counters.LABEL]
        self._counters = [counter for counter in chosen if counter.kind != counters.LABEL]
        folder = settings.hpc_job_mapping_dir
        self._mapping = JobMapping(folder, warn) if folder else None
        self._dcgm_ids: dict[str, int] = {}
        # Each card as it last answered, and its number then.
        self._last_served: dict[str, tuple[int, Gpu]] = {}
        self._nvlink_totals: dict[str, tuple[float, float]] = {}
        self._nvlink_rates: dict[str, float] = {}

    def observe(self, state: NodeState) -> None:
        self._dcgm_ids = self._ids(state)
        self._last_served = self._last_served | self._answering(state)
        for uuid, sample in state.samples.items():
            if sample.fresh.issuperset(_NVLINK_COUNTERS):
                total = sum(sample.values.get(name, 0) for name in _NVLINK_COUNTERS)
                then, earlier = self._nvlink_totals.get(uuid, (sample.monotonic, total))
                self._nvlink_totals[uuid] = sample.monotonic, total
                if sample.monotonic > then and total >= earlier:
                    # Despite its name and type, DCGM gives this field as thousands of KiB a second.
                    rate = (total - earlier) / (sample.monotonic - then) / 1_024_000
                    self._nvlink_rates[uuid] = int(rate)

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
        for counter in self._counters:
            series = [
                ({**labels, **extra}, value)
                for labels, card, gpu in devices
                for extra, value in self._values(counter.field, state, card, gpu, now)
            ]
            kind = COUNTER if counter.kind == COUNTER else GAUGE
            names = tuple({name: None for labels, _ in series for name in labels})
            rows = [(*(labels.get(n, ABSENT) for n in names), value) for labels, value in series]
            yield Metric(counter.name, kind, names, counter.help, tuple(rows))

    def _ids(self, state: NodeState) -> dict[str, int]:
        """DCGM's IDs are remembered, so that an engine's restart does not relabel every series."""
        ids = {c.uuid: c.index.dcgm for c in state.map if c.uuid and c.index.dcgm is not None}
        return ids or self._dcgm_ids

    def _answering(self, state: NodeState) -> dict[str, tuple[int, Gpu]]:
        # A scrape may have this state before `observe` does.
        dcgm_ids = self._ids(state)
        return {
            uuid: (number, card)
            for uuid, card in state.cards.items()
            if uuid in state.samples
            and (number := dcgm_ids.get(uuid) if dcgm_ids else card.index.nvml) is not None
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
        domain, _, rest = (card.bus_id or "").upper().partition(":")
        bus_id = f"{domain:0>8}:{rest}" if card.bus_id else None
        pairs: dict[str, object] = {
            "gpu": number,
            "uuid" if self._settings.use_old_namespace else "UUID": card.uuid,
            "pci_bus_id": bus_id,
            # dcgm-exporter builds this from the ID, whatever the card's real minor is.
            "device": f"nvidia{number}",
            "modelName": card.name,
        }
        if gpu.parent_uuid:
            pairs["GPU_I_PROFILE"] = re.sub(r"^[0-9]+c\.", "", gpu.profile or "")
            pairs["GPU_I_ID"] = gpu.gpu_instance_id
        if not self._settings.no_hostname:
            pairs[self._settings.hostname_label] = state.map.host
        facts = {
            "DCGM_FI_DRIVER_VERSION": state.driver_version,
            "DCGM_FI_DEV_NAME": card.name,
            "DCGM_FI_DEV_UUID": card.uuid,
            "DCGM_FI_DEV_MINOR_NUMBER": card.index.minor,
            "DCGM_FI_DEV_PCI_BUSID": bus_id,
        }
        return pairs | {label.name: facts[label.field] for label in self._labels}

    def _pod_labels(self, holders: Holders) -> dict[str, object]:
        pods = {(job.pod, job.namespace, held.container) for job, held in holders if job.pod}
        if len(pods) != 1 or not self._settings.kubernetes:
            return {}
        old = ("pod_name", "pod_namespace", "container_name")
        names = old if self._settings.use_old_namespace else ("pod", "namespace", "container")
        return dict(zip(names, pods.pop(), strict=True))

    def _values(
        self, name: str, state: NodeState, card: Gpu, gpu: Gpu, now: float
    ) -> Iterator[tuple[Labels, float | None]]:
        """The field's series, each with its further labels."""
        uuid = card.uuid or ""
        sample = state.samples.get(gpu.uuid or "")
        own = sample.values if sample else {}
        if name in (counters.LAST_XID, counters.XID_COUNT):
            yield from _xid_values(name, state, gpu, now)
        elif uuid not in state.samples:
            return
        elif (field := counters.READINGS.get(name)) and field.dcgm:
            values = own if field.per_slice else state.samples[uuid].values
            if (value := values.get(field.name)) is not None:
                value /= field.dcgm.scale
                yield {}, int(value) if field.dcgm.scale == _MIB else round(value, 6)
        elif name == counters.MEMORY_SHARE:
            yield {}, _memory_share(own)
        elif name == counters.NVLINK_RATE and _NVLINK_COUNTERS[0] in state.samples[uuid].values:
            yield {}, self._nvlink_rates.get(uuid)


def _devices(number: int, card: Gpu) -> Iterator[tuple[str, tuple[int, Gpu, list[Gpu]]]]:
    """As in dcgm-exporter, a card with slices is served as its GPU instances."""
    instances = defaultdict(list)
    for gpu in card.mig or (card,):
        instances[gpu.gpu_instance_id].append(gpu)
    for instance, parts in instances.items():
        yield f"{number}.{instance}" if card.mig else str(number), (number, card, parts)


def _xid_values(name: str, state: NodeState, gpu: Gpu, now: float) -> Iterator[tuple[Labels, int]]:
    if (records := state.xids.get(gpu.parent_uuid or gpu.uuid or "")) is None:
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
        window = {"window_size_in_ms": XID_WINDOW_SECONDS * 1_000}
        recent = {k: sum(now - t < XID_WINDOW_SECONDS for t in r.recent) for k, r in own.items()}
        counts = [({**window, "xid": code}, n) for code, n in by_code(recent).items() if n]
        yield from counts or [(window, 0)]


def _sole_slurm_job(holders: Holders) -> list[str]:
    jobs = {job.job_id for job, _ in holders if job.kind == "slurm"}
    return list(jobs) if len(jobs) == 1 else []


def _memory_share(values: Mapping[str, float]) -> float | None:
    usable = values.get("memory_total_bytes", 0) - values.get("memory_reserved_bytes", 0)
    used = values.get("memory_used_bytes")
    return None if used is None or usable <= 0 else round(used / usable, 6)

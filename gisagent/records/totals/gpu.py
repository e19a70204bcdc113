"""One GPU's running totals over a job's snapshots."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from gisagent.health.rules import assess
from gisagent.model.field import Fields
from gisagent.model.gpu_map import Gpu
from gisagent.model.health import SLOWDOWN_BITS
from gisagent.model.report import ERROR_COUNTS, RANGES, SLOWDOWNS, GpuReport
from gisagent.model.snapshot import Sample, Snapshot
from gisagent.records.totals.claims import Claim
from gisagent.records.totals.processes import ProcessTotals
from gisagent.records.totals.running import Counter, Energy, Gauge, Timeline, mean_power, tidy

PLOTTED = (
    "power_watts",
    "utilization_ratio",
    "sm_activity_ratio",
    "memory_used_bytes",
    "temperature_celsius",
    "sm_clock_hertz",
)
IDLE_BELOW = 0.015

_GAUGES = (*RANGES, "memory_used_bytes")
_COUNTER_RATES = {
    **dict.fromkeys((*ERROR_COUNTS, "recovery_nvlink_errors"), math.inf),
    **{f"slowed_{reason}_seconds": 1.0 for reason in SLOWDOWNS},
}
_HIGHEST = (
    "memory_total_bytes",
    "power_limit_watts",
    "row_remap_failed",
    "row_remap_pending",
    "retired_pages_pending",
)
# For a card with no slowdown counters, the share of time is sampled from these bits.
_SLOWDOWN_MASKS = {
    "power": SLOWDOWN_BITS["power"],
    "thermal": SLOWDOWN_BITS["software_thermal"] | SLOWDOWN_BITS["hardware_thermal"],
    "sync_boost": SLOWDOWN_BITS["sync_boost"],
}


class GpuTotals:
    def __init__(
        self, gpu: Gpu, fields: Fields, interval: float, points: int, *, granted: bool
    ) -> None:
        self.gpu, self._fields = gpu, fields
        self._granted = granted
        self.seconds = self.busy_seconds = 0.0
        self._state = gpu.state
        # A longer wait between two samples is a gap, over which nothing is assumed.
        self._max_gap = 2 * interval + 3
        self._start: tuple[float, float] | None = None
        self._sampled = -math.inf
        self._samples = 0
        self._covered = 0.0
        self._gauges: defaultdict[str, Gauge] = defaultdict(Gauge)
        self._counters: dict[str, Counter] = {}
        self._highest: dict[str, float] = {}
        self._events = self._last_events = 0
        self._energy = Energy()
        self._share_joules = self._highest_share_joules = 0.0
        self._shared_by_allocation = False
        self._processes = ProcessTotals()
        self._first_xids: Mapping[int, int] | None = None
        self._last_xids: Mapping[int, int] = {}
        self._sources: set[str] = set()
        self._timeline = Timeline(interval, points)

    def add(self, snapshot: Snapshot, claims: Mapping[int, Claim], share: float) -> None:
        if self._start is None:
            self._start = snapshot.time, snapshot.monotonic
        self.seconds = max(self.seconds, snapshot.monotonic - self._start[1])
        uuid = self.gpu.uuid or ""
        card_uuid = self.gpu.parent_uuid or uuid
        card = snapshot.map.find(card_uuid)
        if card and self._state != "lost":
            self._state = card.state
        if (xids := snapshot.xids.get(card_uuid)) is not None:
            self._last_xids = dict(xids)
            if self._first_xids is None:
                self._first_xids = self._last_xids
        whole = sample = snapshot.samples.get(card_uuid)
        if whole and self.gpu.parent_uuid:
            sample = _of_slice(whole, snapshot.samples.get(uuid), self._fields)
        if whole is None or sample is None or sample.monotonic <= self._sampled:
            return

        elapsed = sample.monotonic - self._sampled
        elapsed = elapsed if elapsed <= self._max_gap else 0.0
        joules_before = self._energy.joules or 0.0
        self._add_gauges(sample, elapsed)
        self._add_counters(sample)
        if whole.processes is not None and sample.processes is not None:
            self._processes.add(sample.processes, whole.processes, claims, elapsed)
        self._shared_by_allocation |= share < 1 and not self.gpu.parent_uuid
        self._share_joules += ((self._energy.joules or 0.0) - joules_before) * share
        self._highest_share_joules = max(self._highest_share_joules, self._share_joules)

        end = sample.monotonic - self._start[1]
        plotted = {name: sample.values[name] for name in PLOTTED if name in sample.values}
        self._timeline.add(end - elapsed, end, plotted)
        self._sources.update(sample.sources.values())
        self._sampled = sample.monotonic
        self._samples += 1
        self._covered += elapsed

    def backdate(self, seconds: float) -> None:
        if self._start:
            self._start = self._start[0] - seconds, self._start[1] - seconds
            self.seconds += seconds

    def _add_gauges(self, sample: Sample, elapsed: float) -> None:
        time, values = sample.monotonic, sample.values
        for name in _GAUGES:
            if name not in sample.fresh or name not in values:
                continue
            gauge, cadence = self._gauges[name], self._fields[name].cadence
            seconds_before = gauge.seconds
            area = gauge.add(time, values[name], self._max_gap + cadence, is_mean=cadence > 0)
            if name == "power_watts":
                self._energy.integrate(area, gauge.seconds - seconds_before)
            # The first sample's extremes date from before the job.
            if self._samples and name in sample.extremes:
                gauge.widen(*sample.extremes[name])
        for name in _HIGHEST:
            if name in values:
                self._highest[name] = max(self._highest.get(name, 0), values[name])
        if "clock_event_reasons" in values:
            events = int(values["clock_event_reasons"])
            if "clock_event_reasons" in sample.fresh:
                # The bare hardware bit also shows for a moment at a change of clocks.
                self._events |= events & (~SLOWDOWN_BITS["hardware"] | self._last_events)
                self._last_events = events
            for reason, mask in _SLOWDOWN_MASKS.items():
                self._gauges[reason].add(time, bool(events & mask), self._max_gap)
        # Under MIG there is no plain utilisation.
        busy = values.get("utilization_ratio", values.get("graphics_activity_ratio"))
        if busy is not None:
            self._gauges["idle"].add(time, busy < IDLE_BELOW, self._max_gap, is_mean=True)
            self.busy_seconds += busy * elapsed

    def _add_counters(self, sample: Sample) -> None:
        time, values = sample.monotonic, sample.values
        if "energy_joules" in sample.fresh and "energy_joules" in values:
            self._energy.count(time, values["energy_joules"], sample.sources.get("energy_joules"))
        for name, rate in _COUNTER_RATES.items():
            if name not in sample.fresh or name not in values:
                continue
            if name in self._counters:
                self._counters[name].add(time, values[name], sample.sources.get(name))
            else:
                self._counters[name] = Counter(time, values[name], sample.sources.get(name), rate)

    @property
    def energy_share(self) -> float | None:
        """It never falls, so it can be served as a counter."""
        known = self._granted or self._processes.all_attributed
        return self._highest_share_joules if known and self._energy.seconds else None

    def report(self, host: str) -> GpuReport:
        gpu, gauges, energy = self.gpu, self._gauges, self._energy
        joules = energy.joules
        figures: dict[str, Any] = {name: gauges[name].range() for name in RANGES if name in gauges}
        if joules is not None:
            figures["energy_seconds"] = round(energy.seconds, 3)
            figures["power_watts"] = mean_power(figures.get("power_watts"), joules, energy.seconds)
        growth = {name: c.growth for name, c in self._counters.items() if c.seconds}
        figures |= {name: int(growth[name]) for name in ERROR_COUNTS if name in growth}
        if self._start:
            figures["start_timestamp_seconds"] = start = round(self._start[0], 3)
            figures["end_timestamp_seconds"] = round(start + round(self.seconds, 3), 3)
        if "memory_used_bytes" in gauges:
            figures["max_memory_used_bytes"] = int(gauges["memory_used_bytes"].high)
        if joules is not None and self.energy_share is not None:
            figures["energy_share_joules"] = round(min(max(self._share_joules, 0), joules), 3)
        xids = self._xids()
        seen = {**self._highest, "clock_event_reasons": self._events} if self._samples else {}
        return GpuReport(
            host,
            gpu.uuid,
            gpu.bus_id and str(gpu.bus_id),
            gpu.name,
            gpu.index,
            gpu.parent_uuid,
            state=self._state,
            recorders=tuple(sorted(self._sources)),
            seconds=round(self.seconds, 3),
            process_count=self._processes.count,
            energy_joules=None if joules is None else round(joules, 3),
            energy_source=energy.source,
            xid_errors=None if xids is None else sum(xids.values()),
            xids=xids,
            slowed_ratio={reason: self._slowed(reason) for reason in SLOWDOWNS},
            idle_ratio=self._mean("idle"),
            samples=self._samples,
            coverage_ratio=self._coverage(),
            health=assess(self._state, seen, growth, xids or ()),
            shared=self._shared_by_allocation or self._processes.shared,
            memory_total_bytes=int(seen.get("memory_total_bytes", 0)) or gpu.memory_total_bytes,
            power_limit_watts=seen.get("power_limit_watts"),
            processes=self._processes.report(),
            other_pids=tuple(sorted(self._processes.other_pids)),
            last_counters=self._last_counters(),
            series=self._timeline.series(),
            **figures,
        )

    def _mean(self, name: str) -> float | None:
        gauge = self._gauges.get(name)
        return tidy(gauge.mean) if gauge and gauge.seconds else None

    def _coverage(self) -> float:
        if not self.seconds:
            return float(self._samples > 0)
        return round(min(self._covered / self.seconds, 1.0), 4)

    def _slowed(self, reason: str) -> float | None:
        counter = self._counters.get(f"slowed_{reason}_seconds")
        if counter and counter.seconds:
            return round(min(counter.growth / counter.seconds, 1.0), 6)
        return self._mean(reason)

    def _xids(self) -> dict[int, int] | None:
        if self._first_xids is None:
            return None
        growth = {code: n - self._first_xids.get(code, 0) for code, n in self._last_xids.items()}
        return {code: count for code, count in sorted(growth.items()) if count > 0}

    def _last_counters(self) -> dict[str, float]:
        counters = {name: self._counters.get(name) for name in ERROR_COUNTS}
        if self._energy.source == "counter":
            counters["energy_joules"] = self._energy.counter
        return {name: c.value for name, c in counters.items() if c and c.unbroken}


def _of_slice(card: Sample, part: Sample | None, fields: Fields) -> Sample:
    """The slice's own memory, activity and processes, with the rest from its card."""
    part = part or Sample(card.monotonic, {})
    common = {name for name in card.values if not fields[name].per_slice}
    return Sample(
        card.monotonic,
        {name: card.values[name] for name in common} | dict(part.values),
        {**card.sources, **part.sources},
        (card.fresh & common) | part.fresh,
        {name: pair for name, pair in card.extremes.items() if name in common} | {**part.extremes},
        part.processes,
    )

"""One GPU's running totals over a job's snapshots. Each reading's row says how it is totalled."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from gisagent.model.field import Fields
from gisagent.model.gpu_map import Gpu
from gisagent.model.health import SLOWDOWN_BITS, THERMAL_SLOWDOWN
from gisagent.model.report import RANGES, SLOWDOWNS, GpuReport, Stretch
from gisagent.model.snapshot import Sample, Snapshot
from gisagent.records import counts
from gisagent.records.counts import ENERGY, SAMPLES, SHARE, XIDS
from gisagent.records.spans import ROUNDING_SECONDS
from gisagent.records.totals.claims import Claim
from gisagent.records.totals.health import HealthTotals
from gisagent.records.totals.phases import Progress
from gisagent.records.totals.processes import ProcessTotals
from gisagent.records.totals.running import (
    LATE_SECONDS,
    SLACK_SECONDS,
    Counter,
    Energy,
    Gauge,
    Stretches,
    Timeline,
    cut,
    most_watts,
    tidy,
)
from gisagent.records.totals.work import IDLE_BELOW, WorkTotals
from gisagent.records.totals.xids import XidTotals
from gisagent.records.work import flops_of

# The power stands in for the energy counter for this long. Any longer would count as a gap.
_STAND_IN_SECONDS = 3
# For a card with no slowdown counters, the share of time is sampled from these bits.
_SLOWDOWN_MASKS = {
    "power": SLOWDOWN_BITS["power"],
    "thermal": THERMAL_SLOWDOWN,
    "sync_boost": SLOWDOWN_BITS["sync_boost"],
}


class GpuTotals:
    """Times are on the monotonic clock, until `report` converts them."""

    def __init__(
        self, gpu: Gpu, fields: Fields, interval: float, points: int, *, granted: bool
    ) -> None:
        self.gpu, self._fields, self._interval, self._granted = gpu, fields, interval, granted
        # The second is the time in which the first was measured.
        self.busy_seconds = self.measured_seconds = 0.0
        self._state = gpu.state
        # A longer wait between two samples is a gap, over which no gauge is assumed.
        self._max_gap = 2 * interval + 3
        # The recording's start may precede its first snapshot.
        self.start = self._first = math.inf
        self._continued = False
        self._last = self._sampled = self._taken = -math.inf
        self._samples = Stretches()
        # The readings of the first and of the latest snapshot, fresh or carried over.
        self._opening: frozenset[str] = frozenset()
        self._closing: Mapping[str, float] = {}
        # For each reading that the card ever gave: the sampled time in which it gave none.
        self._missing: dict[str, float] = {}
        self._gauges: defaultdict[str, Gauge] = defaultdict(Gauge)
        # Shares of time: "idle", and each reason for a slowdown.
        self._time_shares: defaultdict[str, Gauge] = defaultdict(Gauge)
        self._counters: dict[str, Counter] = {}
        self._levels: dict[str, float] = {}
        self._last_events = 0
        self._recent_memory: float | None = None
        self._energy = Energy(self._max_gap)
        self._energy_was_spared = False
        self._share = self._share_joules = self._highest_share_joules = 0.0
        self._restart_share_joules = 0.0
        self._share_estimated = self._shared_by_allocation = False
        self._processes = ProcessTotals()
        self._xids, self._health = XidTotals(), HealthTotals()
        self._sources: set[str] = set()
        self._timeline = Timeline(interval, points)
        self.work = WorkTotals(whole=not gpu.parent_uuid)

    @property
    def seconds(self) -> float:
        return max(self._last - self.start, 0.0)

    def progress(self) -> Progress:
        busy = self._closing.keys() & {"utilization_ratio", "graphics_activity_ratio"}
        return Progress(
            self._samples.seconds,
            self.busy_seconds if busy else None,
            self._share_joules if self._energy.seconds else None,
            self._recent_memory,
        )

    def continue_from(self, earlier: GpuReport, ended: float) -> None:
        """Start where an earlier recording ``ended``, with the counters that it read to its end."""
        # The driver may have been reloaded since, so a counter's 0 says nothing of the gap.
        self.start, self._continued = ended, True
        end = counts.own_spans(earlier)[-1][1]
        stretches = counts.stretches_of(earlier)
        for name, value in earlier.last_counters.items():
            # A slow counter that was read only once has no stretch yet.
            last = (stretches.get(name) or [Stretch(end, end, 0, value)])[-1]
            read_to_the_end = last.end_seconds >= end - ROUNDING_SECONDS
            if name in self._fields and last.last is not None and read_to_the_end:
                self._counter(name).add(ended, last.last, None)
                self._missing[name] = 0.0

    def add(
        self,
        snapshot: Snapshot,
        claims: Mapping[int, Claim],
        share: float,
        host: Mapping[str, float] | None,
        ended: float = math.inf,
    ) -> None:
        """A snapshot from after the job ``ended`` only closes the counters.

        ``host``: the host's readings. With None, as in a stress run, no work is explained.
        """
        now, uuid = snapshot.monotonic, self.gpu.uuid or ""
        card_uuid = self.gpu.card_uuid or ""
        whole = sample = snapshot.samples.get(card_uuid)
        if whole and self.gpu.parent_uuid:
            sample = _of_slice(whole, snapshot.samples.get(uuid), self._fields)
        if self._first == math.inf:
            self._first, self.start = now, min(self.start, now)
            self._opening = frozenset(sample.values if sample else ())
        self._last, self._closing = max(self._last, now), sample.values if sample else {}
        if (card := snapshot.map.find(card_uuid)) and self._state != "lost":
            self._state = card.state
        self._xids.add(snapshot, self.gpu)
        if whole is None or sample is None or sample.monotonic <= self._taken:
            return

        late = now > ended + LATE_SECONDS
        elapsed = now - self._sampled
        elapsed = elapsed if elapsed <= self._max_gap and not late else 0.0
        joules, timed = self._energy.joules, self._energy.seconds
        restarted = self._energy.counter.time < self._first and self._energy.counter.counted.rows
        if not late:
            self._add_gauges(now, sample, elapsed)
            self._health.add(snapshot.problems.get(card_uuid, ()))
            if whole.processes is not None and sample.processes is not None:
                self._processes.add(sample.processes, whole.processes, claims, elapsed)
            self._shared_by_allocation |= share < 1 and not self.gpu.parent_uuid
            self._share = share
            plotted = {n: v for n, v in sample.values.items() if self._fields[n].plotted}
            self._timeline.add(now - elapsed - self.start, now - self.start, plotted)
            if host is not None:
                self.work.add(now - self.start, elapsed, sample.values, host)
            self._samples.add(Stretch(self._sampled if elapsed else now, now, 1))
            self._sources.update(sample.sources.values())
        self._add_counters(now, sample, late)
        self._sampled, self._taken = now, sample.monotonic

        # Over a gap nobody saw who used the card, so its energy is divided as it is at one end.
        joules = (self._energy.joules - joules) * self._share
        self._share_joules += joules
        if restarted and self._energy.counter.counted.seconds:
            self._restart_share_joules, self._share_estimated = joules, True
        self._share_estimated |= self._energy.seconds - timed > self._max_gap
        # The power may have been too high, and a series cannot take that back.
        if not self.awaits_energy_counter:
            measured = self._share_joules - self._restart_share_joules
            self._highest_share_joules = max(self._highest_share_joules, measured)

    def _add_gauges(self, now: float, sample: Sample, elapsed: float) -> None:
        values = sample.values
        _, peak = sample.extremes.get("memory_used_bytes", (None, None))
        self._recent_memory = values.get("memory_used_bytes") if peak is None else peak
        for name in self._missing.keys() - values.keys():
            self._missing[name] += elapsed
        for name in values.keys() - self._missing.keys():
            self._missing[name] = self._samples.seconds
        for name, value in values.items():
            row = self._fields[name]
            if (how := row.totalling) == "growth":
                continue
            if how == "highest":
                self._levels[name] = max(self._levels.get(name, value), value)
            elif name not in sample.fresh:
                # A slow reading's last value serves a job that is over before its next.
                if how == "range" and name not in self._gauges and name not in RANGES:
                    self._gauges[name].add(now, value, 0)
            elif how == "bits":
                bits = int(value)
                if name == "clock_event_reasons":
                    # The bare hardware bit also shows for a moment at a change of clocks.
                    bits &= ~SLOWDOWN_BITS["hardware"] | self._last_events
                    self._last_events = int(value)
                self._levels[name] = int(self._levels.get(name, 0)) | bits
            elif how == "range":
                gauge = self._gauges[name]
                before, seconds = gauge.time, gauge.seconds
                area = gauge.add(now, value, self._max_gap + row.cadence, is_mean=row.cadence > 0)
                if name == "power_watts" and gauge.seconds > seconds:
                    self._energy.integrate(before, now, area)
                # The first sample's extremes date from before the job.
                if self._samples.rows and name in sample.extremes:
                    gauge.widen(*sample.extremes[name])
        if (events := values.get("clock_event_reasons")) is not None:
            for reason, mask in _SLOWDOWN_MASKS.items():
                self._time_shares[reason].add(now, bool(int(events) & mask), self._max_gap)
        # Under MIG there is no plain utilization.
        busy = values.get("utilization_ratio", values.get("graphics_activity_ratio"))
        if busy is not None:
            self._time_shares["idle"].add(now, busy < IDLE_BELOW, self._max_gap, is_mean=True)
            self.busy_seconds += busy * elapsed
            self.measured_seconds += elapsed

    def _add_counters(self, now: float, sample: Sample, late: bool) -> None:
        self._energy_was_spared = ENERGY in sample.values and ENERGY not in sample.fresh
        for name in sample.fresh & sample.values.keys():
            if (row := self._fields[name]).totalling == "growth":
                counter, reading = (
                    self._counter(name),
                    (sample.values[name], sample.sources.get(name)),
                )
                counter.max_gap = 0 if late else self._max_gap + row.cadence * (name != ENERGY)
                if name == ENERGY:
                    counter.max_rate = most_watts(self._levels.get("power_limit_watts"))
                    self._energy.count(now, *reading)
                else:
                    counter.add(now, *reading)

    def _counter(self, name: str) -> Counter:
        if name == ENERGY:
            return self._energy.counter
        if name not in self._counters:
            self._counters[name] = Counter(self._fields[name].max_rate, self._max_gap)
        return self._counters[name]

    @property
    def _follows_energy_counter(self) -> bool:
        """True if the counter has been seen to grow, and nothing says that it has stopped."""
        return self._energy.follows_counter and ENERGY in self._closing

    @property
    def awaits_energy_counter(self) -> bool:
        """True if the power stood in for the counter in the latest round."""
        return self._follows_energy_counter and self._energy_was_spared

    @property
    def _silent_while_spared(self) -> bool:
        """True if the card stopped answering before the counter could replace the power."""
        return self._energy.follows_counter and self._energy_was_spared and not self._closing

    @property
    def can_skip_energy(self) -> bool:
        """True if the power may stand in for the counter in the next round."""
        unread = self._sampled - self._energy.counter.time
        in_time = unread + self._interval / 2 <= _STAND_IN_SECONDS
        return self._follows_energy_counter and self._interval <= SLACK_SECONDS / 2 and in_time

    @property
    def energy_share(self) -> float | None:
        """The share so far, without a restart's gap. It never falls, so it can be a counter."""
        known = self._granted or self._processes.all_attributed
        return self._highest_share_joules if known and self._energy.seconds else None

    def report(
        self,
        host: str,
        clock: float,
        ended: float = math.inf,
        *,
        running: bool = False,
        complete: bool = False,
    ) -> GpuReport:
        """``clock``: the wall clock less the monotonic one."""
        gpu, levels = self.gpu, dict(self._levels)
        end = max(self._last if ended == math.inf else ended, self.start)
        figures: dict[str, Any] = {"seconds": 0.0}
        stretches: dict[str, list[Stretch]] = {}
        estimated: set[str] = set()
        xids, exact = self._xids.events(self.start, end)
        if self._first < math.inf:
            # Rounded first, so that the end less the start is the duration, as a merge takes it.
            start, seconds = round(self.start + clock, 3), round(end - self.start, 3)
            figures["seconds"], figures["start_timestamp_seconds"] = seconds, start
            figures["end_timestamp_seconds"] = round(start + seconds, 3)
            if self._samples.rows:
                figures["last_sample_timestamp_seconds"] = round(min(self._sampled, end) + clock, 3)
            stretches, estimated = self._stretches(end)
        estimated |= set() if exact else {XIDS}
        growth = {name: sum(row.growth for row in rows) for name, rows in stretches.items()}
        if joules := growth.get(ENERGY):
            spared = (running and self._follows_energy_counter) or self._silent_while_spared
            figures["energy_source"] = self._energy.source(self._interval, only_spared=spared)
            if ENERGY in estimated and figures["energy_source"] == "counter":
                figures["energy_source"] = "mixed"
        if joules is not None and self.energy_share is not None:
            ratio = self._share_joules / self._energy.joules if joules else 0
            figures[SHARE] = round(joules * min(max(ratio, 0), 1), 3)
            estimated |= {SHARE} if self._share_estimated or ENERGY in estimated else set()

        health = self._health.over(self._state, levels, growth, self._xids.kinds(end))
        installed = int(levels.pop("memory_total_bytes", 0)) or gpu.memory_total_bytes
        figures["power_limit_watts"] = levels.pop("power_limit_watts", None)
        readings = {
            name: {"bits" if self._fields[name].totalling == "bits" else "max": value}
            for name, value in levels.items()
        }
        for name, gauge in self._gauges.items():
            if name in RANGES:
                figures[name] = gauge.range()
            else:
                readings[name] = asdict(gauge.range())
        if "memory_used_bytes" in self._gauges:
            figures["max_memory_used_bytes"] = int(self._gauges["memory_used_bytes"].high)
        report = GpuReport(
            *(host, gpu.uuid, gpu.bus_id and str(gpu.bus_id), gpu.name, gpu.index, gpu.parent_uuid),
            state=self._state,
            recorders=tuple(sorted(self._sources)),
            process_count=self._processes.count,
            slowed_ratio={reason: self._slowed(reason) for reason in SLOWDOWNS},
            idle_ratio=self._share_of_time("idle"),
            health=health,
            estimated=tuple(sorted(estimated)),
            unseen_seconds=self._unseen_gauges(figures["seconds"]),
            shared=self._shared_by_allocation or self._processes.shared,
            memory_total_bytes=installed,
            readings=readings,
            processes=self._processes.report(),
            other_pids=tuple(sorted(self._processes.other_pids)),
            work=self.work.report(complete=complete),
            series=self._timeline.series(),
            **figures,
        )
        report = counts.with_marks(counts.with_counts(report, stretches, xids))
        # A restarted daemon counts on from these.
        read_once = {n: c.value for n, c in self._counters.items() if n not in stretches}
        counters = {**read_once, **report.last_counters}
        return replace(report, last_counters=counters, estimated_flops_per_second=flops_of(report))

    def _stretches(self, end: float) -> tuple[dict[str, list[Stretch]], set[str]]:
        """When each counted figure was observed up to ``end``, and which are estimates."""
        rows = {SAMPLES: self._samples.rows}
        if self._energy.seconds or ENERGY in self._missing:
            rows[ENERGY] = self._energy.rows(to_last_count=self._silent_while_spared)
        if self._xids.supported:
            rows[XIDS] = _closed(self._xids.heard.rows, -math.inf, end)
        for name in self._missing:
            if name != ENERGY and self._fields[name].totalling == "growth":
                own = self._counters[name].counted.rows if name in self._counters else []
                opened, closed = name in self._opening, name in self._closing
                if opened and closed and not counts.duration(own) and len(own) < 2:
                    continue  # The job was over before this slow counter's second reading.
                # A slow counter is up to date for as long as no reading that was due has failed.
                if own and opened:
                    # A counter that still reads 0 did not grow before a late first reading.
                    unused = own[0].last == own[0].growth and not self._continued
                    start = min(own[0].start_seconds, self.start if unused else self._first)
                    own = [replace(own[0], start_seconds=start), *own[1:]]
                rows[name] = _closed(own, self._last if closed else -math.inf, end)
        stretches, estimated = {}, set()
        for name, own in rows.items():
            steady = name == SAMPLES or (name != XIDS and self._fields[name].max_rate < math.inf)
            stretches[name], exact = cut(own, self.start, end, steady=steady)
            estimated |= set() if exact or name == SAMPLES else {name}
        return stretches, estimated

    def _unseen_gauges(self, seconds: float) -> dict[str, float]:
        """A gauge is sampled, so only more than a gap between two samples counts as unseen."""
        unsampled = max(seconds - self._samples.seconds, 0)
        return {
            name: round(min(unsampled + missing, seconds), 3)
            for name, missing in self._missing.items()
            if (row := self._fields[name]).totalling != "growth"
            and unsampled + missing > self._max_gap + row.cadence * (missing > 0)
        }

    def _share_of_time(self, name: str) -> float | None:
        gauge = self._time_shares.get(name)
        return tidy(gauge.mean) if gauge and gauge.seconds else None

    def _slowed(self, reason: str) -> float | None:
        counter = self._counters.get(f"slowed_{reason}_seconds")
        sampled = self._share_of_time(reason)
        if not counter or not counter.counted.seconds:
            return sampled
        counted = round(min(counter.counted.growth / counter.counted.seconds, 1.0), 6)
        # On an H100 with driver 580 the thermal counter stayed at 0 through a software slowdown.
        return max(counted, sampled or 0.0) if reason == "thermal" else counted


def _closed(rows: Sequence[Stretch], until: float, end: float) -> list[Stretch]:
    """The last stretch runs on ``until`` then, and from there to the ``end`` if that is near."""
    if not rows:
        return []
    until = max(until, rows[-1].end_seconds)
    until = end if 0 < end - until <= LATE_SECONDS else until
    return [*rows, Stretch(rows[-1].end_seconds, until, 0, rows[-1].last)]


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

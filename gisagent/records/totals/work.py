"""Divides a GPU's time into start-up, work and stalls, in memory that does not grow.

Each part keeps the means of the readings that tell one bottleneck from another. So a sawtooth of
seconds still shows in a job of days, whose plots have long since averaged it away.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from gisagent.model.explanation import HUNG_SECONDS, TIME_PARTS, Pause, Work
from gisagent.model.health import SLOWDOWN_BITS
from gisagent.records.flops import estimate_flops
from gisagent.records.totals.running import tidy

IDLE_BELOW = 0.015
# A shorter gap is part of the work.
STALL_SECONDS = 0.9
MAX_PAUSES = 4
# Loading a model and compiling it make brief bursts, long before the work begins.
_EARLY_BURSTS, _EARLY_BURST_SECONDS, _EARLY_BURST_SHARE = 8, 10, 0.25
_PIPES = tuple(f"{pipe}_activity_ratio" for pipe in ("tensor", "fp16", "fp32", "fp64"))
_PCIE = ("pcie_rx_bytes_per_second", "pcie_tx_bytes_per_second")
_KEPT = (
    *("utilization_ratio", "memory_utilization_ratio", "sm_activity_ratio", "dram_activity_ratio"),
    *("sm_clock_hertz", "power_watts", "power_limit_watts", *_PCIE, *_PIPES),
)
_SLOWDOWNS = {
    "power_capped_ratio": SLOWDOWN_BITS["power"],
    "overheated_ratio": SLOWDOWN_BITS["software_thermal"] | SLOWDOWN_BITS["hardware_thermal"],
    "braked_ratio": SLOWDOWN_BITS["hardware"] | SLOWDOWN_BITS["power_brake"],
}
# More than this is data on its way: to or from the card, or between the job and its files.
_TRAFFIC_BYTES_PER_SECOND = 20e6


def can_tell_spinning(values: Mapping[str, float]) -> bool:
    return {"sm_activity_ratio", "dram_activity_ratio", *_PCIE, *_PIPES[:1]} <= values.keys()


def _spins(values: Mapping[str, float]) -> bool:
    """True if the card is busy with a kernel that only waits, as in a collective."""
    if not can_tell_spinning(values):
        return False
    sms = values["sm_activity_ratio"]
    traffic = sum(values[name] for name in _PCIE)
    # Integer work shows in no pipe that we read, but it fills the SMs and draws power.
    cool = values.get("power_watts", 1) < 0.3 * values.get("power_limit_watts", 0)
    return (
        values.get("utilization_ratio", values.get("graphics_activity_ratio", 0)) >= 0.9
        and max(values.get(pipe, 0) for pipe in _PIPES) <= min(0.001, 0.02 * sms)
        and values["dram_activity_ratio"] < 0.005
        and traffic < _TRAFFIC_BYTES_PER_SECOND
        and (sms < 0.3 or cool)
    )


class _Sums:
    """The readings of some stretches of time."""

    __slots__ = ("areas", "count", "seconds", "spun_seconds", "times")

    def __init__(self, parts: Iterable["_Sums"] = ()) -> None:
        self.seconds = self.spun_seconds = 0.0
        self.count = 0
        self.areas: defaultdict[str, float] = defaultdict(float)
        self.times: defaultdict[str, float] = defaultdict(float)
        for part in parts:
            self.absorb(part)

    def add(self, seconds: float, values: Mapping[str, float]) -> None:
        self.seconds += seconds
        self.count = 1
        for name, value in values.items():
            self.areas[name] += value * seconds
            self.times[name] += seconds

    def absorb(self, other: "_Sums") -> None:
        self.seconds += other.seconds
        self.count += other.count
        for name, area in other.areas.items():
            self.areas[name] += area
            self.times[name] += other.times[name]

    @property
    def busy_seconds(self) -> float:
        return self.areas.get("busy_ratio", 0.0)

    def means(self) -> dict[str, float]:
        """Only of the readings that were there for most of the time."""
        times = sorted(self.times.items())
        return {n: tidy(self.areas[n] / time, 4) for n, time in times if 2 * time >= self.seconds}


class WorkTotals:
    """Times are in seconds from the GPU's start. ``whole``: it is a card, and not a slice."""

    def __init__(self, *, whole: bool) -> None:
        self._whole = whole
        self._startup = _Sums()
        # Each with the gap after it. Only later work shows whether they are still the start-up.
        self._early: list[tuple[_Sums, _Sums]] = []
        self._working, self._stalled = _Sums(), _Sums()
        self._burst, self._gap = _Sums(), _Sums()
        self._pauses: list[Pause] = []
        self.pause: Pause | None = None

    def add(
        self, end: float, seconds: float, card: Mapping[str, float], host: Mapping[str, float]
    ) -> None:
        """These readings hold for the ``seconds`` before ``end``. With 0, that time is unseen."""
        # The engine's activity covers the whole interval, and utilization only its last part.
        either = [card[n] for n in ("graphics_activity_ratio", "utilization_ratio") if n in card]
        if not either or not seconds:
            self._end_pause()
            return
        values = {name: card[name] for name in _KEPT if name in card} | dict(host)
        values["busy_ratio"] = either[0]
        if (reasons := card.get("clock_event_reasons")) is not None:
            values |= {name: bool(int(reasons) & mask) for name, mask in _SLOWDOWNS.items()}
        if self._whole and (flops := estimate_flops(card)) is not None:
            values["flops_per_second"] = flops
        spinning = _spins(card)
        if max(either) >= IDLE_BELOW and not spinning:
            self._end_pause()
            self._end_gap()
            self._burst.add(seconds, values)
            return
        self._gap.add(seconds, values | {"busy_ratio": 0} if spinning else values)
        self._gap.spun_seconds += seconds * spinning
        traffic = sum(host.get(f"{way}_bytes_per_second", 0) for way in ("read", "write"))
        if traffic >= _TRAFFIC_BYTES_PER_SECOND:  # As when one rank writes a checkpoint.
            self._end_pause()
        else:
            pause = self.pause or Pause(end - seconds, end, 0)
            self.pause = Pause(pause.start_seconds, end, pause.busy_seconds + seconds * spinning)

    def _end_pause(self) -> None:
        if self.pause:
            self._pauses, self.pause = longest_pauses([*self._pauses, self.pause]), None

    def _end_gap(self) -> None:
        burst, gap = self._burst, self._gap
        if not gap.seconds:
            return
        self._gap = _Sums()
        if not burst.seconds:
            self._startup = gap
        elif gap.seconds < STALL_SECONDS:
            gap.count = 0
            burst.absorb(gap)
        else:
            self._burst = _Sums()
            brief = burst.seconds <= _EARLY_BURST_SECONDS and len(self._early) < _EARLY_BURSTS
            if brief and not self._working.seconds:
                self._early.append((burst, gap))
            else:
                self._working.absorb(burst)
                self._stalled.absorb(gap)

    def _parts(self) -> dict[str, list[_Sums]]:
        bursts = [*(burst for burst, _ in self._early), self._working, self._burst]
        gaps = [*(gap for _, gap in self._early), self._stalled]
        early = 0
        while early < len(self._early) and gaps[early].spun_seconds < HUNG_SECONDS:
            later = bursts[early + 1 :]
            usual = sum(each.busy_seconds for each in later) / sum(each.count for each in later)
            if bursts[early].busy_seconds >= _EARLY_BURST_SHARE * usual:
                break
            early += 1
        parts: dict[str, list[_Sums]] = {name: [] for name in TIME_PARTS}
        parts["startup"] += [*bursts[:early], *gaps[:early]]
        parts["working"] += bursts[early:]
        parts["stalled"] += gaps[early:]
        last = "idle_at_end" if self._burst.seconds else "never_used"
        for gap, name in ((self._startup, "startup"), (self._gap, last)):
            parts["stalled" if gap.spun_seconds >= HUNG_SECONDS else name].append(gap)
        return parts

    def seconds(self) -> dict[str, float]:
        parts = self._parts().items()
        return {name: round(sum(each.seconds for each in part), 3) for name, part in parts}

    def report(self) -> Work | None:
        if not any((seconds := self.seconds()).values()):
            return None
        parts = self._parts()
        working, stalled = _Sums(parts["working"]), _Sums(parts["stalled"])
        pauses = longest_pauses([*self._pauses, *filter(None, [self.pause])])
        counts, rounded = (working.count, stalled.count), tuple(pause.later(0) for pause in pauses)
        return Work(seconds, *counts, working.means(), stalled.means(), rounded)


def longest_pauses(pauses: Iterable[Pause]) -> list[Pause]:
    """The latest, and the longest of the others, busy ones first. In the order of time."""
    lasting = {p for p in pauses if p.end_seconds - p.start_seconds >= HUNG_SECONDS}
    ordered = sorted(lasting, key=lambda pause: pause.end_seconds)
    ranked = sorted(ordered[:-1], key=lambda p: (-p.busy_seconds, p.start_seconds - p.end_seconds))
    return sorted([*ranked[: MAX_PAUSES - 1], *ordered[-1:]], key=lambda pause: pause.end_seconds)

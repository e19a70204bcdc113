"""Divides a GPU's time into start-up, work and stalls, in memory that does not grow.

Each part keeps the means of the readings that tell one bottleneck from another. So a sawtooth of
seconds still shows in a job of days, whose plots have long since averaged it away.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gisagent.model.explanation import HUNG_SECONDS, TIME_PARTS, Pause, Work
from gisagent.model.health import SLOWDOWN_BITS, THERMAL_SLOWDOWN
from gisagent.records.flops import estimate_flops
from gisagent.records.totals.running import tidy

IDLE_BELOW = 0.015
# A shorter gap is part of the work.
STALL_SECONDS = 0.9
MAX_PAUSES = 4
# Loading, compiling and saving a model make brief bursts, long before and after the work.
_EARLY_BURSTS, _BRIEF_SECONDS, _BRIEF_SHARE = 8, 10, 0.25
_WORKING_CORES = 0.5
# The work's first or last reading covers some idle time if it is less busy than this, beside the
# others. There must be so many of those to tell.
_PARTLY_BUSY, _INNER_READINGS = 0.9, 3
_PIPES = tuple(f"{pipe}_activity_ratio" for pipe in ("tensor", "fp16", "fp32", "fp64"))
_PCIE = ("pcie_rx_bytes_per_second", "pcie_tx_bytes_per_second")
_KEPT = (
    *("utilization_ratio", "memory_utilization_ratio", "sm_activity_ratio", "dram_activity_ratio"),
    *("sm_clock_hertz", "power_watts", "power_limit_watts", *_PCIE, *_PIPES),
)
_SLOWDOWNS = {
    "power_capped_ratio": SLOWDOWN_BITS["power"],
    "overheated_ratio": THERMAL_SLOWDOWN,
    "braked_ratio": SLOWDOWN_BITS["hardware"] | SLOWDOWN_BITS["power_brake"],
}
# More than this is data on its way: to or from the card, or between the job and its files.
TRAFFIC_BYTES_PER_SECOND = 20e6

_Reading = tuple[float, Mapping[str, float]]
_Parts = Mapping[str, Sequence["_Sums"]]
_Edges = Mapping[str, tuple[float, _Reading]]


def can_tell_spinning(values: Mapping[str, float]) -> bool:
    return {"sm_activity_ratio", "dram_activity_ratio", *_PCIE, *_PIPES[:1]} <= values.keys()


def _spins(values: Mapping[str, float], *, whole: bool) -> bool:
    """True if the GPU is busy with a kernel that only waits, as in a collective."""
    if not can_tell_spinning(values):
        return False
    sms = values["sm_activity_ratio"]
    # A slice has its card's traffic, which may be a neighbour's.
    traffic = sum(values[name] for name in _PCIE) if whole else 0
    # Integer work shows in no pipe that we read, but it fills the SMs and draws power.
    cool = values.get("power_watts", 1) < 0.3 * values.get("power_limit_watts", 0)
    return (
        values.get("utilization_ratio", values.get("graphics_activity_ratio", 0)) >= 0.9
        and max(values.get(pipe, 0) for pipe in _PIPES) <= min(0.001, 0.02 * sms)
        and values["dram_activity_ratio"] < 0.005
        and traffic < TRAFFIC_BYTES_PER_SECOND
        and (sms < 0.2 or cool)
    )


def _host_progresses(host: Mapping[str, float], *, spinning: bool) -> bool:
    """As when one rank saves a checkpoint, or prepares the data, and the others wait for it."""
    traffic = sum(host.get(f"{way}_bytes_per_second", 0) for way in ("read", "write"))
    cores = host.get("gpu_process_cores", host.get("other_cores", 0)) + host.get("worker_cores", 0)
    # A process that waits for its own GPU spins on a core too.
    return traffic >= TRAFFIC_BYTES_PER_SECOND or (cores >= _WORKING_CORES and not spinning)


class _Sums:
    """The readings of some stretches of time."""

    __slots__ = ("areas", "count", "first", "last", "seconds", "times")

    def __init__(self, parts: Iterable["_Sums"] = ()) -> None:
        self.seconds = 0.0
        self.count = 0
        # Each with its seconds.
        self.first: _Reading | None = None
        self.last: _Reading | None = None
        self.areas: defaultdict[str, float] = defaultdict(float)
        self.times: defaultdict[str, float] = defaultdict(float)
        for part in parts:
            self.absorb(part)

    def add(self, seconds: float, values: Mapping[str, float]) -> None:
        self.seconds += seconds
        self.count = 1
        self.last = seconds, values
        self.first = self.first or self.last
        for name, value in values.items():
            self.areas[name] += value * seconds
            self.times[name] += seconds

    def absorb(self, other: "_Sums") -> None:
        self.seconds += other.seconds
        self.count += other.count
        self.first, self.last = self.first or other.first, other.last or self.last
        for name, area in other.areas.items():
            self.areas[name] += area
            self.times[name] += other.times[name]

    @property
    def busy_seconds(self) -> float:
        return self.areas.get("busy_ratio", 0.0)

    def means(self) -> dict[str, float]:
        """Only of the readings that were there for most of the time."""
        times = sorted(self.times.items())
        # Taking a reading out again can leave a trace below 0.
        return {
            name: tidy(max(self.areas[name], 0) / time, 4)
            for name, time in times
            if 2 * time >= self.seconds
        }

    def idle_in(self, edge: _Reading | None) -> float:
        """The seconds of the `first` or `last` reading that came before or after the work."""
        if edge is None or self.first is None or self.last is None:
            return 0.0
        edges = self.first, self.last
        inner = self.seconds - sum(seconds for seconds, _ in edges)
        if inner < (_INNER_READINGS - 0.5) * max(seconds for seconds, _ in edges):
            return 0.0
        usual = (self.busy_seconds - sum(s * values["busy_ratio"] for s, values in edges)) / inner
        seconds, busy = edge[0], edge[1]["busy_ratio"]
        return seconds * (1 - busy / usual) if busy < _PARTLY_BUSY * usual else 0.0


class WorkTotals:
    """Times are in seconds from the GPU's start. ``whole``: it is a card, and not a slice."""

    def __init__(self, *, whole: bool) -> None:
        self._whole = whole
        # A gap comes before each burst, and after the last. Only the first few and the last two
        # stay apart: later work may show that they are the start-up, or came after the work.
        self._bursts: list[_Sums] = []
        self._gaps = [_Sums()]
        # The present stretch of spinning; and those that lasted, which are stalled time anywhere.
        self._spin, self._hung = _Sums(), _Sums()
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
        if not (spinning := _spins(card, whole=self._whole)):
            self._end_spin()
            if max(either) >= IDLE_BELOW:
                self._end_pause()
                self._burst().add(seconds, values)
                return
        (self._spin if spinning else self._gaps[-1]).add(seconds, values | {"busy_ratio": 0})
        if _host_progresses(host, spinning=spinning):
            self._end_pause()
        else:
            pause = self.pause or Pause(end - seconds, end, 0)
            self.pause = Pause(pause.start_seconds, end, pause.busy_seconds + seconds * spinning)

    def _end_pause(self) -> None:
        if self.pause:
            self._pauses, self.pause = longest_pauses([*self._pauses, self.pause]), None

    def _end_spin(self) -> None:
        if self._spin.seconds >= HUNG_SECONDS:
            self._hung.absorb(self._spin)
        elif self._spin.seconds:
            self._gaps[-1].absorb(self._spin)
            self._gaps[-1].count = 1
        else:
            return
        self._spin = _Sums()
        if self.pause and self.pause.busy_seconds >= HUNG_SECONDS:
            self._end_pause()

    def _burst(self) -> _Sums:
        """The one that work now belongs to."""
        bursts, gaps = self._bursts, self._gaps
        if not bursts or gaps[-1].seconds >= STALL_SECONDS:
            bursts.append(_Sums())
            gaps.append(_Sums())
            if len(bursts) > _EARLY_BURSTS + 3:
                bursts[_EARLY_BURSTS].absorb(bursts.pop(_EARLY_BURSTS + 1))
                gaps[_EARLY_BURSTS + 1].absorb(gaps.pop(_EARLY_BURSTS + 2))
        elif gaps[-1].seconds:
            bursts[-1].absorb(gaps[-1])
            gaps[-1] = _Sums()
        return bursts[-1]

    def _parts(self) -> dict[str, list[_Sums]]:
        bursts, gaps = self._bursts, self._gaps
        first, end = 0, len(bursts)
        while first < min(end - 1, _EARLY_BURSTS) and _is_brief(bursts[first], bursts[first + 1 :]):
            first += 1
        if first < end - 1 and _is_brief(bursts[-1], bursts[first:-1], after=gaps[-2]):
            end -= 1
        parts: dict[str, list[_Sums]] = {name: [] for name in TIME_PARTS}
        parts["startup" if bursts else "never_used"] += [*bursts[:first], *gaps[: first + 1]]
        parts["working"] += bursts[first:end]
        parts["stalled"] += [*gaps[first + 1 : end], self._hung]
        parts["idle_at_end"] += [*bursts[end:], *gaps[end:]] if bursts else []
        last = "idle_at_end" if bursts else "never_used"
        parts["stalled" if self._spin.seconds >= HUNG_SECONDS else last].append(self._spin)
        return parts

    def _idle_edges(self, parts: _Parts, complete: bool) -> _Edges:
        """By part: its seconds within the work's first or last reading, and that reading.

        Left in, they would make a short job of full work look like one with gaps. But where
        only the recording begins or ends, as at a restart, the work may well go on.
        """
        bursts, edges = parts["working"], {}
        if bursts and any(each.seconds for each in parts["startup"]):
            edges["startup"] = bursts[0], bursts[0].first
        ended = complete or any(each.seconds for each in parts["idle_at_end"])
        if bursts and ended and max(self._hung.seconds, self._spin.seconds) < HUNG_SECONDS:
            edges["idle_at_end"] = bursts[-1], bursts[-1].last
        return {
            part: (idle, edge)
            for part, (burst, edge) in edges.items()
            if edge and (idle := burst.idle_in(edge))
        }

    def seconds(self) -> dict[str, float]:
        parts = self._parts()
        return _seconds_of(parts, self._idle_edges(parts, complete=False))

    def report(self, *, complete: bool = False) -> Work | None:
        """``complete``: the job has ended."""
        parts = self._parts()
        edges = self._idle_edges(parts, complete)
        if not any((seconds := _seconds_of(parts, edges)).values()):
            return None
        working, stalled = _Sums(parts["working"]), _Sums(parts["stalled"])
        counts = working.count, stalled.count
        for _, (length, values) in edges.values():
            working.add(-length, values)
        pauses = longest_pauses([*self._pauses, *filter(None, [self.pause])])
        rounded = tuple(pause.later(0) for pause in pauses)
        return Work(seconds, *counts, working.means(), stalled.means(), rounded)


def _seconds_of(parts: _Parts, edges: _Edges) -> dict[str, float]:
    seconds = {name: sum(each.seconds for each in part) for name, part in parts.items()}
    for part, (idle, _) in edges.items():
        seconds[part] += idle
        seconds["working"] -= idle
    return {name: round(time, 3) for name, time in seconds.items()}


def _is_brief(burst: _Sums, others: Sequence[_Sums], after: _Sums | None = None) -> bool:
    """Beside the others. ``after``: the gap before a last burst, which may only be cut short."""
    usual = sum(each.busy_seconds for each in others) / sum(each.count for each in others)
    brief = burst.seconds <= _BRIEF_SECONDS and burst.busy_seconds < _BRIEF_SHARE * usual
    return brief and (after is None or after.seconds > _BRIEF_SECONDS)


def longest_pauses(pauses: Iterable[Pause]) -> list[Pause]:
    """The latest, and the longest of the others, busy ones first. In the order of time."""
    lasting = {p for p in pauses if p.end_seconds - p.start_seconds >= HUNG_SECONDS}
    ordered = sorted(lasting, key=lambda pause: pause.end_seconds)
    ranked = sorted(ordered[:-1], key=lambda p: (-p.busy_seconds, p.start_seconds - p.end_seconds))
    return sorted([*ranked[: MAX_PAUSES - 1], *ordered[-1:]], key=lambda pause: pause.end_seconds)

"""What dcgm-exporter's fields need of earlier rounds: rates, and counts in a window."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from gisagent.model.snapshot import Sample

WINDOW_SECONDS = 300
NVLINK_COUNTERS = ("nvlink_tx_bytes", "nvlink_rx_bytes")
# dcgm-exporter's names for the bits of the reading "clock_event_reasons", from the lowest.
_CLOCK_EVENTS = (
    *("gpu_idle", "clocks_setting", "power_cap", "hw_slowdown", "sync_boost", "sw_thermal"),
    *("hw_thermal", "hw_power_brake", "display_clocks"),
)


class NvlinkRates:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], tuple[float, float]] = {}
        # In bytes per second, by UUID and counter.
        self.latest: dict[tuple[str, str], float] = {}

    def add(self, samples: Mapping[str, Sample]) -> None:
        for uuid, sample in samples.items():
            for name in sample.fresh.intersection(NVLINK_COUNTERS):
                total = sample.values[name]
                then, earlier = self._totals.get((uuid, name), (sample.monotonic, total))
                self._totals[uuid, name] = sample.monotonic, total
                if sample.monotonic > then and total >= earlier:
                    self.latest[uuid, name] = (total - earlier) / (sample.monotonic - then)


class ClockEvents:
    """Counts the samples in the window that show each reason, as dcgm-exporter does."""

    def __init__(self) -> None:
        self._samples: defaultdict[str, deque[tuple[float, list[str]]]] = defaultdict(deque)
        # By UUID. A scrape may hold one of the counters, so they are replaced and never changed.
        self.counts: dict[str, Counter[str]] = {}

    def add(self, samples: Mapping[str, Sample]) -> None:
        for uuid, sample in samples.items():
            window, mask = self._samples[uuid], sample.values.get("clock_event_reasons")
            if mask is None or (window and window[-1][0] == sample.monotonic):
                continue
            events = [name for bit, name in enumerate(_CLOCK_EVENTS) if int(mask) >> bit & 1]
            window.append((sample.monotonic, events))
            counts = self.counts.get(uuid, Counter()) + Counter(events)
            while window[0][0] <= sample.monotonic - WINDOW_SECONDS:
                counts -= Counter(window.popleft()[1])
            self.counts[uuid] = counts

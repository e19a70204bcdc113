"""The watch between two samples asks the driver little, and still misses no peak."""

from types import SimpleNamespace

import pytest

from gisagent.model.snapshot import GpuProcess
from gisagent.sources.fields import FIELDS
from gisagent.sources.nvml.peaks import PeakWatch

GIB = 2**30


class Device:
    """A card or a slice with one process, as its reader and as the source of its process list."""

    def __init__(self, **values):
        self.values, self.held, self.asked, self.listings = values, GIB, [], 0
        self.handle = self

    def polled(self, how):
        name = next(name for name, row in FIELDS.items() if row.nvml is how)

        def poll():
            self.asked.append(name)
            return round(self.values[name] / how.scale) if name in self.values else None

        return poll

    def running(self):
        self.listings += 1
        return {7: GpuProcess(7, True, self.held)}

    def hold(self, size):
        self.held = size
        if "memory_used_bytes" in self.values:
            self.values["memory_used_bytes"] = size


def watching(**devices):
    return PeakWatch(SimpleNamespace(running=Device.running), devices, FIELDS)


def test_a_steady_card_has_its_processes_listed_only_for_the_samples():
    card = Device(memory_used_bytes=GIB, power_watts=300, utilization_ratio=1)
    watch = watching(card=card)
    for samples in (1, 2):
        for _ in range(21):
            watch.poll()
        assert watch.take({"card": card.running()})["card"].processes.keys() == {7}
        assert card.listings == 1 + samples
    assert card.asked.count("power_watts") == card.asked.count("memory_used_bytes") == 42
    # Every 150 ms, which is within the driver's shortest sample period.
    assert card.asked.count("utilization_ratio") == 14


@pytest.mark.parametrize("values", [{"memory_used_bytes": GIB}, {}], ids=["own", "unified"])
def test_a_processs_spike_of_one_poll_is_kept_also_where_the_cards_memory_is_unknown(values):
    card = Device(**values)
    watch = watching(card=card)
    for size in (GIB, GIB, 5 * GIB, GIB, GIB):
        card.hold(size)
        watch.poll()
    assert watch.take({})["card"].processes[7].memory_bytes == 5 * GIB


def test_a_spike_on_a_slice_is_kept_where_only_the_slices_give_their_memory():
    card, part = Device(power_watts=300), Device(memory_used_bytes=GIB)
    watch = watching(card=card, part=part)
    for size in (GIB, GIB, 5 * GIB, GIB, GIB):
        part.hold(size)
        watch.poll()
    peaks = watch.take({})["part"]
    assert peaks.processes[7].memory_bytes == 5 * GIB
    assert peaks.extremes == {"memory_used_bytes": (GIB, 5 * GIB)}
    assert (part.listings, set(part.asked)) == (3, {"memory_used_bytes"})


def test_an_impossible_value_is_no_extreme_and_each_sample_has_its_own():
    card = Device()
    watch = watching(card=card)
    for watts in (300, 4_294_967, 100, 200):
        card.values["power_watts"] = watts
        watch.poll()
    assert watch.take({})["card"].extremes == {"power_watts": (100, 300)}
    watch.poll()
    assert watch.take({})["card"].extremes == {"power_watts": (200, 200)}

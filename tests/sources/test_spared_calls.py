"""Driver calls that are left out while their answer cannot tell anything new."""

from types import SimpleNamespace

import pynvml
import pytest

from gisagent.model.snapshot import GpuProcess
from gisagent.sources.nvml import nvlink, processes
from gisagent.sources.nvml.nvlink import NvLinks
from gisagent.sources.nvml.processes import ProcessUse


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1_000, time_ns=lambda: 0, monotonic=lambda: clock.now)
    for module in (nvlink, processes):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def use(clock):
    """``use({pid: percent}, busy)``: each process's SM use, and whether the driver was asked."""
    driver = SimpleNamespace(NVMLError=pynvml.NVMLError)
    watch = ProcessUse(driver, None)

    def read(percents, busy):
        asked, clock.now = [], clock.now + 1
        samples = [SimpleNamespace(pid=pid, smUtil=n, memUtil=0) for pid, n in percents.items()]
        driver.nvmlDeviceGetProcessUtilization = lambda *_: asked.append(1) or samples
        card = {"utilization_ratio": busy, "memory_utilization_ratio": 0}
        found = watch.added_to([GpuProcess(pid) for pid in percents], card)
        return [process.sm_utilization_ratio for process in found], bool(asked)

    return read


def test_a_lone_process_has_its_cards_use_and_the_driver_confirms_that_every_10_s(use):
    assert use({7: 99}, 1) == ([0.99], True)
    assert [use({7: 40}, 0.4) for _ in range(10)] == [([0.4], False)] * 9 + [([0.4], True)]


@pytest.mark.parametrize("others", [{7: 50, 8: 50}, {8: 50}], ids=["a second", "another"])
def test_the_driver_is_asked_at_once_when_the_processes_change(use, others):
    use({7: 100}, 1)
    assert use(others, 1) == ([0.5] * len(others), True)


@pytest.mark.parametrize(("own", "busy"), [(30, 1), (0, 0)], ids=["busy", "idle at first"])
def test_a_process_is_not_given_the_use_of_one_that_a_container_hides(use, own, busy):
    use({7: own}, busy)
    assert use({7: own}, 1) == ([own / 100], True)


def test_a_card_without_links_is_searched_once_a_minute_and_one_with_links_every_time(clock):
    links = []

    def state(_, link):
        if link >= len(links):
            raise pynvml.NVMLError_NotSupported
        return links[link]

    driver = SimpleNamespace(**{**vars(pynvml), "nvmlDeviceGetNvLinkState": state})
    card = NvLinks(driver, None)
    assert card.states() is None
    links += [1, 1]
    assert card.states() is None
    clock.now += 60
    assert card.states().up == 2
    links[0] = 0
    assert card.states().up == 1

"""Driver calls that are left out while their answer cannot tell anything new."""

from types import SimpleNamespace

import pynvml
import pytest

from gisagent.model.snapshot import GpuProcess
from gisagent.sources.fields import FIELDS
from gisagent.sources.nvml import gpm, nvlink
from gisagent.sources.nvml.nvlink import NvLinks
from gisagent.sources.nvml.processes import ProcessUse

MIB, GIB = 2**20, 2**30


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1_000, monotonic=lambda: clock.now)
    monkeypatch.setattr(nvlink, "time", clock)
    monkeypatch.setattr(gpm, "time", clock)
    return clock


@pytest.fixture
def use():
    """``use({pid: percent}, busy)``: each process's SM use, and whether the driver was asked."""
    driver = SimpleNamespace(NVMLError=pynvml.NVMLError)
    watch = ProcessUse(driver, None)

    def read(percents, busy, held=GIB, used=GIB + 9 * MIB):
        asked = []
        samples = [SimpleNamespace(pid=pid, smUtil=n, memUtil=0) for pid, n in percents.items()]
        driver.nvmlDeviceGetProcessUtilization = lambda *_: asked.append(1) or samples
        card = {"utilization_ratio": busy, "memory_utilization_ratio": 0, "memory_used_bytes": used}
        known = {name: value for name, value in card.items() if value is not None}
        found = watch.added_to([GpuProcess(pid, True, held) for pid in percents], known)
        return [process.sm_utilization_ratio for process in found], bool(asked)

    return read


def test_a_process_that_holds_all_the_memory_in_use_has_its_cards_use(use):
    assert [use({7: 70}, busy) for busy in (1, 0.4)] == [([1], False), ([0.4], False)]


def test_the_driver_is_asked_at_once_when_a_second_process_comes(use):
    use({7: 100}, 1)
    assert use({7: 50, 8: 50}, 1) == ([0.5, 0.5], True)


@pytest.mark.parametrize(("own", "busy"), [(30, 1), (0, 0)], ids=["busy", "idle at first"])
def test_a_process_is_not_given_the_use_of_one_that_a_container_hides(use, own, busy):
    use({7: own}, busy, used=GIB + 100 * MIB)
    assert use({7: own}, 1, used=GIB + 100 * MIB) == ([own / 100], True)


@pytest.mark.parametrize(
    "doubt", [{"held": None}, {"used": None}, {"used": 0}, {"busy": None}, {"busy": 42}], ids=str
)
def test_the_driver_is_asked_if_the_card_or_the_process_is_in_doubt(use, doubt):
    assert use({7: 30}, **{"busy": 1, **doubt}) == ([0.3], True)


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


@pytest.fixture
def activity(clock):
    """``activity(engine, sms)``, in percent: the engine's activity as it is read a second later."""
    percents = {}

    def answer(request):
        for slot in request.metrics[: request.numMetrics]:
            value = percents.get(slot.metricId)
            slot.nvmlReturn, slot.value = value is None, value or 0

    calls = {
        "nvmlGpmQueryDeviceSupport": lambda _: SimpleNamespace(isSupportedDevice=1),
        "nvmlGpmSampleAlloc": pynvml.c_nvmlGpmSample_t,
        "nvmlGpmSampleGet": lambda *_: None,
        "nvmlGpmMetricsGet": answer,
    }
    card = gpm.Gpm(SimpleNamespace(**{**vars(pynvml), **calls}), None, None, FIELDS)
    card.read()

    def read(engine, sms):
        clock.now += 1
        percents.update({1: engine, 2: sms})
        return card.read().get("graphics_activity_ratio")

    return read


def test_the_engines_activity_keeps_its_own_cadence_while_the_sms_are_steady(activity):
    assert [activity(engine, 50) for engine in (100, *[75] * 5)] == [*[1] * 5, 0.75]


@pytest.mark.parametrize(
    "sms",
    [(50, 49), (50, 50.3, 50.6), (0, 0), (None, None)],
    ids=["a stall", "a drift", "no SM works", "unknown"],
)
def test_the_engines_activity_is_read_at_once_if_it_may_have_changed(activity, sms):
    for each in sms[:-1]:
        activity(100, each)
    assert activity(75, sms[-1]) == 0.75


def test_the_engines_activity_is_new_in_a_read_at_its_cadence_that_is_a_little_early(
    activity, clock
):
    activity(100, 50)
    clock.now += 3.95
    assert activity(75, 50) == 0.75


def test_the_engines_activity_is_asked_for_again_after_a_failure(activity):
    assert [activity(engine, 50) for engine in (None, 75)] == [None, 0.75]

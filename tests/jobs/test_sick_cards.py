"""Which cards a job is given where a sick one has taken CUDA down."""

import pytest

from gisagent.mapping.select import select, usable
from gisagent.mapping.selector import Selector
from gisagent.model.bus_id import BusId
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.sighting import SourceStatus
from gisagent.util.errors import UnavailableError


def without_cuda(*states, **variables):
    cards = (Gpu(f"GPU-{n}", BusId.of(0, n + 1, 0), None, state=s) for n, s in enumerate(states))
    sources = {"cuda": SourceStatus("down", "the CUDA driver does not answer")}
    return GpuMap(tuple(cards), sources=sources, cuda_environment=variables)


@pytest.mark.parametrize(
    ("states", "given"),
    [
        (("unresponsive", "ok"), []),
        (("lost", "ok"), []),
        (("hidden", "ok"), ["GPU-1"]),
        (("unresponsive", "hidden"), ["GPU-0"]),
    ],
)
def test_cuda_0_is_never_taken_for_the_neighbour_of_a_sick_card(states, given):
    assert [gpu.uuid for gpu in usable(without_cuda(*states, CUDA_VISIBLE_DEVICES="0"))] == given


def test_a_numbering_that_a_hung_card_took_down_names_the_card():
    with pytest.raises(UnavailableError, match=r"0000:02:00\.0 is unresponsive"):
        select(without_cuda("ok", "unresponsive"), Selector((("cuda", 0),)))


def test_a_hung_card_is_in_the_jobs_report(node):
    node.simulation.inject("hang", node.cards[1].uuid)
    node.json("job", "start", "sick", "--dcgm-host", "off")
    report = node.json("job", "stop", "sick")
    assert [gpu["state"] for gpu in report["gpus"]] == ["ok", "unresponsive", "ok"]
    assert report["total"]["health"]["state"] == "failure"

import json
from types import SimpleNamespace

import pytest

from gisagent.jobs.plan import Plan
from gisagent.mapping.selector import Selector
from gisagent.model.job_info import JobInfo
from gisagent.model.report_results import Rate
from gisagent.settings import load_settings
from gisagent.stress.bench import _Card, run_bench
from gisagent.stress.plan import DTYPES
from gisagent.stress.session import Session
from gisagent.stress.worker.protocol import Measured
from tests.stress.support import ONE, THREE, TWO, codes

pytestmark = pytest.mark.torch


def test_bench_measures_every_type_and_link_and_flags_a_narrow_one(simulate):
    node = simulate({"cards": [{"model": "h200"}] * 2})
    wide, narrow = (card.uuid for card in node.cards)
    node.simulation.inject("reading", narrow, name="pcie_link_width", value=8)
    report = node.json("bench")
    first, second = report["gpus"]
    assert list(first["bench"]["flops_per_second"]) == list(DTYPES)
    assert first["bench"]["memory_bytes_per_second"]["value"] > 0
    assert first["bench"]["device_to_host_bytes_per_second"]["value"] > 0
    assert list(first["bench"]["peer_bytes_per_second"]) == [narrow]
    assert list(second["bench"]["peer_bytes_per_second"]) == [wide]
    assert (codes(first, "warnings"), codes(second, "warnings")) == (set(), {"link_width"})


@pytest.mark.parametrize(
    ("engine", "computes", "copies"),
    [("auto", "torch", "simulated"), ("torch", "torch", "torch"), ("builtin", *["simulated"] * 2)],
)
def test_each_rate_names_the_engine_that_gave_it(simulate, engine, computes, copies):
    result = simulate(TWO).json("bench", "--engine", engine)["gpus"][0]["bench"]
    assert {rate["engine"] for rate in result["flops_per_second"].values()} == {computes}
    names = ("memory", "host_to_device", "device_to_host")
    rates = [result[f"{name}_bytes_per_second"] for name in names]
    rates += result["peer_bytes_per_second"].values()
    assert [rate["engine"] for rate in rates] == [copies] * 4


@pytest.mark.parametrize(
    ("error", "status", "found"),
    [
        ("Invalid access of peer GPU memory over nvlink or a hardware error", 1, {"cuda_error"}),
        ("operation not supported on global/shared address space", 1, {"cuda_error"}),
        ("unknown error", 1, {"cuda_error"}),
        ("something that a later CUDA will say", 3, {"worker_error"}),
        ("out of memory", 0, set()),
    ],
)
def test_no_unknown_cuda_error_ends_in_a_pass(simulate, quick_workers, error, status, found):
    done = simulate(ONE).run("bench", "--json", env={"QUICK_WORKER_ERROR": f"CUDA error: {error}"})
    assert (done.returncode, codes(json.loads(done.stdout))) == (status, found)


def test_the_worker_for_peer_copies_is_not_taken_for_a_neighbour(simulate, quick_workers):
    assert simulate(THREE).json("bench")["verdict"]["warnings"] == []


def test_a_measurement_with_wrong_results_is_absent_and_fails_the_card(simulate):
    node = simulate({"cards": [{"model": "h200"}]})
    node.simulation.inject("worker_fault", fault="nan")
    done = node.run("bench", "--json")
    (gpu,) = json.loads(done.stdout)["gpus"]
    assert (done.returncode, codes(gpu)) == (1, {"wrong_result"})
    assert list(gpu["bench"]["flops_per_second"]) == list(DTYPES[1:])


@pytest.mark.parametrize("turn", ["1", "2", "3"])
def test_a_host_copy_that_is_wrong_in_any_turn_is_absent(node, quick_workers, turn):
    done = node.run("bench", "--torch", "0", "--json", env={"QUICK_WORKER_BAD_UPLOAD": turn})
    (gpu,) = json.loads(done.stdout)["gpus"]
    assert (done.returncode, codes(gpu)) == (1, {"wrong_result"})
    assert gpu["bench"]["host_to_device_bytes_per_second"] is None
    assert gpu["bench"]["device_to_host_bytes_per_second"]["value"] > 0


def test_a_link_that_narrows_as_the_card_warms_is_flagged(simulate, quick_workers):
    node = simulate({"cards": [{"model": "h200"}]})

    def narrow_late(step):
        if step == "memory":
            node.simulation.inject("reading", name="pcie_link_width", value=4)

    plan = Plan(load_settings(), JobInfo("b", kind="bench"), Selector())
    with Session(plan, pytest.fail).open() as session:
        (gpu,) = run_bench(session, narrow_late).gpus
    assert (gpu.bench.pcie_link_width, gpu.verdict.warnings[0].code) == (4, "link_width")


def test_a_busy_host_does_not_lower_its_links_figure():
    card = _Card(SimpleNamespace(recent=[]))
    for rates in ([38e9, 41e9, 39e9], [39e9, 52e9, 47e9], [40e9, 38e9, 35e9]):
        card.take("host_to_device", Measured(rates, 0, 1, "builtin"))
    assert card.rates == {"host_to_device": Rate(52e9, 0.25, engine="builtin")}


@pytest.mark.parametrize(
    ("engine", "dtypes"),
    [("auto", ("fp32", "fp16")), ("builtin", ("builtin_fp32", "builtin_tensor_fp16"))],
)
def test_list_benchmark_scores_the_cards_that_it_could_measure(node, engine, dtypes):
    node.simulation.set_load(node.cards[0].uuid, 5_000_001)
    listing = node.json("list", "--benchmark", "--engine", engine)
    busy, best, other = (gpu["benchmark"] for gpu in listing["gpus"])
    assert (busy, best["score"]) == (None, 100)
    ratios = [
        other["flops_per_second"][dtype]["value"] / best["flops_per_second"][dtype]["value"]
        for dtype in dtypes
    ]
    memory = other["memory_bytes_per_second"]["value"] / best["memory_bytes_per_second"]["value"]
    assert other["score"] == pytest.approx(100 * (ratios[0] * ratios[1] * memory) ** (1 / 3))


def test_a_card_that_is_lost_fails_bench_and_is_merely_listed(node, quick_workers):
    node.simulation.inject("lost", node.cards[0].uuid)
    assert node.run("bench").returncode == 1
    assert node.run("list", "--benchmark").returncode == 0


@pytest.mark.parametrize(
    ("trouble", "status", "pair"),
    [
        ("a copy differs from its source", 1, {"peer_copy"}),
        ("CUDA error: an illegal memory access was encountered", 1, {"peer_copy"}),
        ("CUDA error: peer mapping resources exhausted", 0, set()),
    ],
)
def test_a_bad_copy_between_two_gpus_concerns_just_those_two(
    simulate, quick_workers, trouble, status, pair
):
    node = simulate(THREE)
    done = node.run("bench", "--json", env={"QUICK_WORKER_PEER": trouble})
    gpus = json.loads(done.stdout)["gpus"]
    assert (done.returncode, [*map(codes, gpus)]) == (status, [set(), pair, pair])
    assert list(gpus[1]["bench"]["peer_bytes_per_second"]) == [node.cards[0].uuid]

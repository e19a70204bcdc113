import os
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gisagent.health.xids import xid_problem
from gisagent.node.node import Node
from gisagent.simulator.dcgm.engine import HostEngine
from gisagent.sources.fields import FIELDS
from gisagent.sources.optional_fields import ALL_FIELDS
from gisagent.util.threads import in_background
from tests.support import eventually

pytestmark = pytest.mark.slow

FIRST_PID = 5_000_000


@pytest.fixture
def opened():
    nodes = []

    def open_node(simulated, dcgm="off"):
        nodes.append(Node(replace(simulated.settings, dcgm_host=dcgm)))
        nodes[-1].snapshot(wait=30)
        return nodes[-1]

    yield open_node
    for node in nodes:
        node.close()


def states(node):
    return [gpu.state for gpu in node.snapshot(wait=0.5).map]


@pytest.mark.parametrize("dcgm", ["off", "auto"])
@pytest.mark.parametrize("model", ["b200", "h200", "h100", "v100", "rtx4090", "gtx1080ti"])
def test_every_reading_arrives_in_its_own_unit_from_either_source(simulate, opened, model, dcgm):
    simulated = simulate({"cards": [{"model": model}], "dcgm": {}})
    card = simulated.cards[0]
    # A value of its own for each counter, so that two rows that are mixed up cannot pass.
    for number, name in enumerate(n for n in card.readings if ALL_FIELDS[n].kind == "counter"):
        simulated.simulation.inject("reading", name=name, value=(number + 1) * 1024)
    node = opened(simulated, dcgm)
    node.snapshot(costly=True, wait=30)
    time.sleep(0.11)
    truth = {n: v for n, v in simulated.simulation.readings(card).items() if n in FIELDS}
    sample = eventually(
        lambda: (
            (s := node.snapshot(everything=True, wait=30).samples[card.uuid]).sources["power_watts"]
            == ("nvml" if dcgm == "off" else "dcgm")
            and s
        )
    )
    truth.setdefault("memory_reserved_bytes", 0)
    assert {name: sample.values[name] for name in truth} == pytest.approx(truth, rel=0.011)
    assert sample.values.keys() == truth.keys()


@pytest.mark.parametrize("dcgm", ["off", "auto"])
def test_hoppers_nvlink_errors_are_counted_though_its_totals_stay_at_zero(simulate, opened, dcgm):
    simulated = simulate("server")
    uuid, live = simulated.cards[0].uuid, opened(simulated, dcgm)
    simulated.simulation.inject("count", uuid, name="recovery_nvlink_errors", amount=40)
    eventually(lambda: live.snapshot() and live.dcgm.connected == (dcgm == "auto"))
    values = live.snapshot([uuid], everything=True, wait=30).samples[uuid].values
    assert (values["recovery_nvlink_errors"], values["replay_nvlink_errors"]) == (40, 0)


def test_ecc_counts_that_the_driver_leaves_unfilled_are_unknown_and_not_zero(simulate, opened):
    simulated = simulate({"driver_version": "460.1", "cards": [{"model": "gtx1080ti"}]})
    (sample,) = opened(simulated).snapshot(everything=True, wait=30).samples.values()
    assert not [name for name in sample.values if "ecc" in name]


@pytest.mark.case("T2")
def test_an_xid_inside_a_mig_slice_counts_for_its_card(simulate, opened):
    simulated = simulate("mig")
    uuid, live = simulated.cards[1].uuid, opened(simulated)
    simulated.simulation.inject("kernel_xid", uuid, code=94, instance=1)
    assert live.snapshot().xids[uuid] == {94: 1}


@pytest.mark.parametrize("code", [46, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 158])
def test_an_xid_for_which_nvidia_asks_a_reset_is_a_failure(code):
    assert xid_problem(code).severity == "failure"


@pytest.mark.case("T8", "T10")
def test_support_is_found_for_each_card_apart(simulate, opened):
    simulated = simulate({"cards": [{"slices": ["1g.5gb"]}, {"readings": {"power_watts": 9}}]})
    samples = opened(simulated).snapshot(wait=30).samples
    cut, small = simulated.cards
    assert samples[small.uuid].values == {"power_watts": 9}
    assert "utilization_ratio" not in samples[cut.uuid].values
    assert samples[cut.slices[0].uuid].values["memory_total_bytes"] == 5e9


@pytest.mark.case("T10")
@pytest.mark.parametrize("models", [("h200", "gtx1080ti"), ("gtx1080ti", "h200")])
def test_each_card_gives_its_pcie_rate_in_the_way_that_it_can(simulate, opened, models):
    live = opened(simulate({"cards": [{"model": model} for model in models]}))

    def having(name):
        samples = live.snapshot(everything=True, wait=30).samples
        return [name in samples[gpu.uuid].values for gpu in live.map()]

    eventually(lambda: having("sm_activity_ratio") == [model == "h200" for model in models])
    assert having("pcie_tx_bytes_per_second") == [True, True]


@pytest.mark.case("T4")
@pytest.mark.parametrize("percent", [4294967295, 2619])
def test_an_impossible_value_is_dropped_and_counted(node, opened, percent):
    uuid, live = node.cards[0].uuid, opened(node)
    node.simulation.inject("reading", uuid, name="utilization_ratio", value=percent / 100)
    live.snapshot(detail=[uuid], wait=30)
    snapshot = live.snapshot(detail=[uuid], wait=30)
    assert "utilization_ratio" not in snapshot.samples[uuid].values
    assert "utilization_ratio" not in snapshot.samples[uuid].extremes
    assert snapshot.errors == {("nvml", "invalid_value"): 2}


@pytest.mark.parametrize(("watts", "kept"), [(752, None), (130, 130)])
def test_power_far_above_the_cards_limit_is_dropped_and_an_overshoot_is_kept(
    simulate, opened, watts, kept
):
    laptop = {"model": "rtx3090", "readings": {"power_watts": 9, "power_limit_watts": 80}}
    fault = {"kind": "reading", "name": "power_watts", "value": watts}
    simulated = simulate({"cards": [laptop], "faults": [fault]})
    uuid, live = simulated.cards[0].uuid, opened(simulated)
    snapshot = eventually(
        lambda: (s := live.snapshot(detail=[uuid], wait=30)).samples[uuid].extremes and s
    )
    sample = snapshot.samples[uuid]
    assert sample.values.get("power_watts") == sample.extremes.get("power_watts", [None])[0] == kept
    assert bool(snapshot.errors) == (kept is None)


@pytest.mark.case("D2")
@pytest.mark.parametrize("driver", ["430.64", "460.106.00", "510.47", "535.54.03", "580.178.04"])
def test_every_drivers_process_list_is_read_with_its_own_layout(simulate, opened, driver):
    simulated = simulate({"driver_version": driver, "cards": [{"model": "v100"}]})
    uuid = simulated.cards[0].uuid
    expected = {FIRST_PID + n: (n + 1) * 2**27 for n in range(40)}
    for pid, memory in expected.items():
        simulated.simulation.set_load(uuid, pid, 0, memory)
    processes = opened(simulated).snapshot(wait=30).samples[uuid].processes
    assert {process.pid: process.memory_bytes for process in processes} == expected


@pytest.mark.case("J8")
def test_a_process_sample_above_100_percent_is_dropped(node, opened):
    uuid = node.cards[0].uuid
    node.simulation.set_load(uuid, FIRST_PID, 26.19)
    node.simulation.set_load(uuid, FIRST_PID + 1, 0.4)
    processes = opened(node).snapshot(detail=[uuid], wait=30).samples[uuid].processes
    assert [process.sm_utilization_ratio for process in processes] == [None, 0.4]


def test_a_peak_between_two_rounds_is_not_missed(node, opened):
    uuid, live = node.cards[1].uuid, opened(node)

    def peak_seen():
        live.snapshot(detail=[uuid], wait=30)
        node.simulation.set_load(uuid, FIRST_PID, 1, 2**30)
        time.sleep(0.3)
        node.simulation.clear_load(FIRST_PID)
        sample = live.snapshot(detail=[uuid], wait=30).samples[uuid]
        assert sample.values["memory_used_bytes"] == 0
        return sample.extremes.get("memory_used_bytes", (0, 0))[1] == 2**30 and sample

    assert eventually(peak_seen).processes[0].memory_bytes == 2**30


@pytest.mark.case("T1", "T2")
def test_each_xid_counts_once_whoever_tells_of_it(node, opened):
    uuid, live = node.cards[0].uuid, opened(node)
    for kind, code in (("xid", 31), ("xid", 31), ("kernel_xid", 79)):
        node.simulation.inject(kind, uuid, code=code)
    for _ in range(10):
        time.sleep(0.05)
        assert live.snapshot().xids[uuid] == {31: 2, 79: 1}


def test_xids_are_counted_where_the_kernels_log_is_closed(node, opened, monkeypatch):
    def closed(self):
        raise PermissionError

    monkeypatch.setattr("gisagent.simulator.machine.SimulatedMachine.follow_kernel_log", closed)
    uuid, live = node.cards[0].uuid, opened(node)
    node.simulation.inject("xid", uuid, code=48)
    eventually(lambda: live.snapshot().xids[uuid] == {48: 1})


@pytest.mark.case("T6")
def test_a_hung_card_costs_the_others_nothing_and_comes_back(node, opened):
    live = opened(node)
    node.simulation.inject("hang", node.cards[1].uuid)
    eventually(lambda: states(live) == ["ok", "unresponsive", "ok"])
    assert set(live.snapshot(wait=30).samples) == {node.cards[0].uuid, node.cards[2].uuid}
    node.simulation.clear_fault()
    eventually(lambda: states(live) == ["ok"] * 3 and len(live.snapshot().samples) == 3)


@pytest.mark.case("T6")
def test_a_driver_that_never_starts_leaves_our_cards_unresponsive_until_it_does(
    simulate, opened, monkeypatch
):
    node = simulate({"cards": [{"model": "h200"}] * 3, "visible": [0, 2]})
    node.simulation.inject("driver_hang")
    # The probes hang too. Waiting out their deadline, as well as NVML's, would never end here.
    monkeypatch.setattr("gisagent.node.nvml.PROBE_SECONDS", 5)
    for module in ("node.discovery", "simulator.machine"):
        monkeypatch.setattr(f"gisagent.{module}.PROBE_SECONDS", 1e6)
    live = in_background(opened, node).result(120)
    eventually(lambda: states(live) == ["unresponsive", "hidden", "unresponsive"])
    assert {gpu.index.nvml for gpu in live.map()} == {None}
    node.simulation.clear_fault()
    eventually(lambda: [gpu.index.torch for gpu in live.snapshot().map] == [0, None, 1])
    assert states(live) == ["ok", "hidden", "ok"]


@pytest.mark.parametrize(
    ("fault", "state"), [("lost", "lost"), ("vanished", "lost"), ("no_access", "hidden")]
)
def test_the_map_follows_a_card_that_goes_and_returns(node, opened, fault, state):
    live = opened(node)
    node.simulation.inject(fault, node.cards[2].uuid)
    eventually(lambda: states(live) == ["ok", "ok", state])
    node.simulation.clear_fault()
    eventually(lambda: states(live) == ["ok"] * 3 and len(live.snapshot().samples) == 3)


def test_a_card_that_was_missing_at_the_start_is_found_when_it_comes(node, opened):
    node.simulation.inject("vanished", node.cards[0].uuid)
    live = opened(node)
    assert len(live.map()) == 2
    node.simulation.clear_fault()
    eventually(lambda: [gpu.index.torch for gpu in live.snapshot().map] == [2, 0, 1])
    assert [gpu.index.nvml for gpu in live.map()] == [0, 1, 2]


def test_the_map_follows_a_new_mig_layout(simulate, opened):
    simulated = simulate("mig")
    live = opened(simulated)
    simulated.simulation.inject("repartition", simulated.cards[0].uuid, slices=["7g.141gb"])
    eventually(lambda: [part.profile for part in live.snapshot().map[0].mig] == ["7g.141gb"])


def test_a_collector_that_crashes_is_replaced(node, opened):
    live = opened(node)
    node.simulation.inject("crash")
    eventually(lambda: live.snapshot().errors.get(("nvml", "crash")))
    eventually(lambda: len(live.snapshot().samples) == 3)


@pytest.mark.case("D7")
def test_release_leaves_no_child_and_the_next_snapshot_carries_on(node, opened):
    def children():
        found = []
        for thread in os.listdir("/proc/self/task"):
            try:
                with open(f"/proc/self/task/{thread}/children") as file:
                    found += file.read().split()
            except FileNotFoundError:
                continue
        return set(found)

    before = children()
    live = opened(node, "auto")
    assert children() - before
    live.release()
    assert not children() - before
    assert len(live.snapshot(wait=30).samples) == 3


def test_readings_react_to_load_and_a_load_ends_with_its_process(node):
    card, simulation = node.cards[1], node.simulation
    idle = simulation.readings(card)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        simulation.set_load(card.uuid, process.pid)
        busy = simulation.readings(card)
        assert busy["power_watts"] > 0.98 * idle["power_limit_watts"]
        eventually(lambda: simulation.readings(card)["temperature_celsius"] > 38)
    eventually(lambda: simulation.readings(card)["power_watts"] == idle["power_watts"])
    assert simulation.readings(card)["energy_joules"] > busy["energy_joules"]


@pytest.mark.timeout(60)
def test_the_simulated_engine_answers_just_after_a_loaded_process_has_died(node):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        node.simulation.set_load(node.cards[0].uuid, process.pid)
    time.sleep(0.05)
    assert HostEngine(node.simulation).groups() == {}


def test_activity_is_read_less_often_at_rest_and_at_once_when_work_begins(
    simulate, opened, monkeypatch
):
    now = time.monotonic()
    monkeypatch.setattr("gisagent.node.sampler.time", SimpleNamespace(monotonic=lambda: now))
    simulated = simulate({"cards": [{"model": "gtx1080ti"}]})
    uuid, live = simulated.cards[0].uuid, opened(simulated)

    def read_after(seconds):
        nonlocal now
        now += seconds
        return "pcie_tx_bytes_per_second" in live.snapshot(wait=600).samples[uuid].fresh

    read_after(10)
    assert [read_after(5) for _ in range(3)] == [False, True, False]
    simulated.simulation.set_load(uuid, FIRST_PID, 1)
    read_after(0)
    assert [read_after(seconds) for seconds in (0, 1, 4)] == [True, False, True]

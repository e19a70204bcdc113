"""Any of DCGM's fields, by name, through the real adapter."""

from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import pytest

from gisagent.model.dcgm_fields import Entity
from gisagent.node import dcgm_fields
from gisagent.node.dcgm import LOCAL_ENGINE
from gisagent.simulator.dcgm.bindings import SimulatedBindings
from gisagent.simulator.dcgm.engine import HostEngine
from gisagent.sources.dcgm.connection import Connection
from gisagent.sources.dcgm.named_fields import NamedWatch
from tests.support import eventually

SLICES, CLUSTER = "DCGM_FI_DEV_MIG_MAX_SLICES", "DCGM_FI_DEV_FABRIC_CLUSTER_UUID"
LINK_STATUS, SENT = "DCGM_FI_DEV_NVSWITCH_LINK_STATUS", "DCGM_FI_DEV_NVSWITCH_LINK_THROUGHPUT_TX"
DECODER = "DCGM_FI_PROF_NVDEC0_ACTIVE"


@pytest.fixture
def watch(stack):
    def start(node, *names, profiling=False, modules=None):
        modules = modules or SimulatedBindings(node.simulation).load()
        connection = stack.enter_context(closing(Connection(modules, LOCAL_ENGINE)))
        return NamedWatch(connection, names, 10, profiling)

    return start


def test_any_engine_gives_a_number_and_a_text_by_name_and_keeps_no_group(engine, connect):
    link = connect()
    link.require()
    names = SLICES, "DCGM_FI_DEV_PCI_BUSID", "DCGM_FI_DEV_ACCOUNTING_DATA", "DCGM_FI_DEV_NO_SUCH"

    def read():
        answer = link.submit("named", "read_named", names, 1).result(60)
        own = [answer.values.get(Entity("card", uuid), {}) for uuid in engine.ids()]
        return all(len(values) == 2 for values in own) and answer

    answer = eventually(read)
    assert answer.texts == {names[1]}
    assert answer.skipped[names[2]] == "is neither a number nor text."
    assert answer.skipped[names[3]].startswith(f"is not a field of DCGM {engine.version}.")
    assert engine.groups() == {}


@pytest.mark.parametrize("version", ["3.3.9", "4.6.0"])
def test_a_link_is_found_under_either_packing_and_is_still_read_once_down(simulate, watch, version):
    node = simulate({"cards": [{}], "dcgm": {"version": version, "nvswitches": 3}})
    watching, link = watch(node, LINK_STATUS, SENT), Entity("switch_link", "10", 4)
    values = watching.read().values
    assert (len(values), values[link]) == (96, {LINK_STATUS: 2, SENT: 10_004})
    node.simulation.inject("dcgm_link_down", switch=10, link=4)
    assert watching.read().values[link][LINK_STATUS] == 0


def test_what_cannot_be_read_says_why_and_costs_no_other_field(simulate, watch):
    node = simulate({"cards": [{}], "dcgm": {"version": "4.2.3"}})
    node.simulation.inject("dcgm_no_watch", field=172)
    heat = "DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT"
    answer = watch(node, SLICES, CLUSTER, SENT, heat, f"{SLICES}S").read()
    assert answer.values == {Entity("card", node.cards[0].uuid): {SLICES: 0}}
    assert answer.skipped == {
        CLUSTER: "cannot be watched: DCGM gave error -6 (simulated error -6).",
        SENT: "is for single links, which DCGM 4.2.3 mixes up. Use 4.3.",
        heat: "has no values: DCGM finds no switch here.",
        f"{SLICES}S": f"is not a field of DCGM 4.2.3. Did you mean '{SLICES}'?",
    }


@pytest.mark.parametrize(
    ("profiling", "reason"),
    [
        (False, "needs --dcgm-profiling on cards before Hopper."),
        (True, "is not offered by every card here."),
    ],
)
def test_profiling_locks_out_no_profiler_unless_asked_to(simulate, watch, profiling, reason):
    node = simulate({"cards": [{"model": "h200"}, {"model": "v100"}], "dcgm": {}})
    answer = watch(node, DECODER, profiling=profiling).read()
    assert answer.values == {Entity("card", node.cards[0].uuid): {DECODER: 0}}
    assert answer.skipped == {DECODER: reason}
    assert list(HostEngine(node.simulation).groups().values()) == [("gisagent-fields", [0])]


@pytest.mark.parametrize(("version", "keep"), [("4.1.0", 3_600), ("4.1.1", 600)])
def test_many_fields_are_split_and_cut_no_other_users_samples(simulate, watch, version, keep):
    node = simulate({"cards": [{}], "dcgm": {"version": version}})
    agent, structs = SimulatedBindings(node.simulation).load()
    many = {f"DCGM_FI_DEV_EXTRA_{number}": number for number in range(1_600, 1_900)}
    vars(agent.dcgm_fields).update(many)
    node.simulation.inject("dcgm_value", field=1_899, value=7)
    kept, start = [], agent.dcgmWatchFields
    agent.dcgmWatchFields = lambda *arguments: kept.append(arguments[4]) or start(*arguments)
    answer = watch(node, *many, modules=(agent, structs)).read()
    assert list(answer.values.values()) == [{"DCGM_FI_DEV_EXTRA_1899": 7}]
    assert (answer.skipped, kept) == ({}, [keep] * 3)


def test_more_profiling_fields_than_fit_in_one_watch_are_all_read(simulate, watch):
    node = simulate({"cards": [{"model": "h200"}], "dcgm": {}})
    agent, structs = SimulatedBindings(node.simulation).load()
    many = {f"DCGM_FI_PROF_EXTRA_{number}": number for number in range(1_020, 1_097)}
    vars(agent.dcgm_fields).update(many)
    node.simulation.inject("dcgm_value", field=1_096, value=7)
    answer = watch(node, DECODER, *many, modules=(agent, structs)).read()
    assert answer.skipped == {}
    assert list(answer.values.values()) == [{DECODER: 0, "DCGM_FI_PROF_EXTRA_1096": 7}]


def test_a_broken_switch_costs_no_other_its_values_and_is_read_once_it_recovers(simulate, watch):
    node = simulate({"cards": [{}], "dcgm": {"nvswitches": 3}})
    node.simulation.inject("dcgm_bad_switch", switch=9)
    heat = "DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT"
    watching = watch(node, heat)
    answer = watching.read()
    assert {switch.device for switch in answer.values} == {"8", "10"}
    assert answer.skipped == {heat: "is not read for a switch that DCGM refuses to watch."}
    node.simulation.clear_fault("dcgm_bad_switch")
    assert {switch.device for switch in watching.read().values} == {"8", "9", "10"}
    assert HostEngine(node.simulation).groups() == {}


@pytest.mark.parametrize("interval", [10, 30])
def test_with_rounds_far_apart_each_round_has_an_answer_of_its_own(monkeypatch, interval):
    clock = SimpleNamespace(now=0.0)

    def finishes(call, deadline):
        """The engine answers in 0.1 s."""
        asked_at = vars(call).setdefault("asked_at", clock.now)
        if deadline >= asked_at + 0.1:
            call.set_result(asked_at)
        return call.done()

    monkeypatch.setattr(dcgm_fields, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(dcgm_fields, "finishes", finishes)
    client = SimpleNamespace(connected=True, submit=lambda *_: Future())
    source = dcgm_fields.NamedFields(client, [SLICES], interval)
    for clock.now in range(0, 4 * interval, interval):
        assert source.poll() == clock.now

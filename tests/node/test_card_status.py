"""What a card says of its own health, and calls that fail."""

from dataclasses import replace

import pytest

from gisagent.node.node import Node
from gisagent.sources.fields import FIELDS
from tests.support import eventually

SICK = {
    "recovery_action": 2,
    "fabric_state": 3,
    "fabric_status": 999,
    "fabric_health_mask": 0x19A,
    "sram_threshold_exceeded": 1,
    "unrepairable_memory": 1,
    "channel_repair_pending": 0,
    "tpc_repair_pending": 1,
    "inforom_corrupt": 1,
    "thermal_margin_celsius": -3,
    "memory_temperature_limit_celsius": 93,
    "nvlink_links_up": 17,
    "nvlink_links": 18,
    "max_spare_remap_banks": 2550,
    "high_spare_remap_banks": 4,
    "partial_spare_remap_banks": 3,
    "low_spare_remap_banks": 2,
    "none_spare_remap_banks": 1,
    "effective_nvlink_bit_error_ratio": 3e-12,
    "symbol_nvlink_bit_error_ratio": 0,
}


class OneCard:
    def __init__(self, simulated, dcgm):
        self.simulation, self.uuid = simulated.simulation, simulated.cards[0].uuid
        self.node = Node(replace(simulated.settings, dcgm_host=dcgm))

    def sample(self, **options):
        return self.node.snapshot(**{"everything": True, "wait": 30, **options}).samples[self.uuid]


@pytest.fixture
def card(simulate):
    opened = []

    def open_card(model="b200", dcgm="off", **node):
        opened.append(OneCard(simulate({"cards": [{"model": model}], "dcgm": {}, **node}), dcgm))
        if dcgm != "off":
            eventually(lambda: opened[-1].sample().sources["power_watts"] == "dcgm")
        return opened[-1]

    yield open_card
    for each in opened:
        each.node.close()


@pytest.mark.parametrize("dcgm", ["off", "auto"])
def test_a_sick_card_is_read_as_it_describes_itself(card, dcgm):
    sample = card(dcgm=dcgm, readings=SICK).sample(costly=True)
    assert {name: sample.values[name] for name in SICK} == pytest.approx(SICK, abs=0)
    assert sample.sources["recovery_action"] == ("nvml" if dcgm == "off" else "dcgm")
    assert sample.failed == set()


def test_a_card_without_links_or_fabric_has_no_such_readings(card):
    values = card("h100").sample().values
    assert {n: v for n, v in values.items() if "nvlink" in n or "fabric" in n} == {
        "fabric_state": 0
    }


def test_a_registration_that_has_not_completed_has_no_status(card):
    assert "fabric_status" not in card(readings={"fabric_state": 2}).sample().values


def test_what_an_old_driver_lacks_is_unknown_and_has_not_failed(card):
    sample = card(driver_version="535.104.05", readings=SICK).sample()
    assert (sample.values["fabric_state"], sample.values["fabric_status"]) == (3, 999)
    lacking = {"fabric_health_mask", "tpc_repair_pending", "sram_threshold_exceeded"}
    assert (lacking & sample.values.keys(), sample.failed) == (set(), set())


def test_the_inforom_is_checked_only_on_request_and_only_when_due(card):
    live = card()
    assert "inforom_corrupt" not in live.sample().values
    assert "inforom_corrupt" in live.sample(costly=True).fresh
    later = live.sample(costly=True)
    assert (later.values["inforom_corrupt"], "inforom_corrupt" in later.fresh) == (0, False)


@pytest.mark.parametrize("dcgm", ["off", "auto"])
@pytest.mark.parametrize(
    "name", ["pcie_replays", "recovery_action", "unrepairable_memory", "symbol_nvlink_errors"]
)
def test_a_failed_call_is_named_until_it_answers_again(card, name, dcgm):
    live = card(dcgm=dcgm)
    live.simulation.inject("call_fails", name=name, code=10)
    sample = live.sample()
    assert (sample.failed, name in sample.values) == ({name}, False)
    assert live.sample(everything=False).failed == {name}
    live.simulation.clear_fault()
    assert live.sample().failed == set()


@pytest.mark.parametrize("code", [3, 4, 13])
def test_a_call_that_is_unsupported_or_forbidden_has_not_failed(card, code):
    names = ("power_watts", "recovery_action", "inforom_corrupt")
    live = card(faults=[{"kind": "call_fails", "name": name, "code": code} for name in names])
    sample = live.sample(costly=True)
    assert (sample.failed, sample.values.keys() & names) == (set(), set())


def test_a_card_found_lost_by_its_temperature_stays_lost_until_that_answers(card):
    live = card()
    live.sample()
    live.simulation.inject("call_fails", name="temperature_celsius")
    assert live.sample().failed == {"temperature_celsius"}

    def state():
        live.node._in_doubt = True  # Or the next survey is 15 s away.
        return live.node.snapshot(wait=30).map[0].state

    eventually(lambda: state() == "lost")
    assert [state() for _ in range(3)] == ["lost"] * 3
    live.simulation.clear_fault()
    eventually(lambda: state() == "ok")


@pytest.mark.parametrize("dcgm", ["off", "auto"])
@pytest.mark.parametrize(
    ("model", "name"), [("v100", "recovery_nvlink_errors"), ("b200", "symbol_nvlink_errors")]
)
def test_a_link_that_dies_keeps_its_errors_in_the_sum(card, model, name, dcgm):
    live = card(model, dcgm)
    live.simulation.inject("count", name=name, amount=36)
    assert live.sample().values[name] == 36
    live.simulation.inject("dcgm_value", field=FIELDS["recovery_nvlink_errors"].dcgm.id, value=12)
    for up in (2, 0):
        live.simulation.inject("reading", name="nvlink_links_up", value=up)
        values = live.sample().values
        assert (values["nvlink_links_up"], values[name]) == (up, 36)


@pytest.mark.parametrize(("answering", "up"), [(16, 16), (None, 0)])
def test_a_link_that_stops_giving_its_state_is_down(card, answering, up):
    live = card()
    assert live.sample().values["nvlink_links_up"] == 18
    live.simulation.inject("reading", name="nvlink_links", value=answering)
    values = live.sample().values
    assert (values["nvlink_links"], values["nvlink_links_up"]) == (18, up)

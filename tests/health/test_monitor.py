"""When a problem begins and ends."""

from dataclasses import replace

import pytest

from gisagent.health.evidence import Expectations
from gisagent.health.memory_file import MemoryFile
from gisagent.health.monitor import HealthMonitor, NodeMemory
from gisagent.model.health import NodeFacts
from gisagent.model.sighting import SourceStatus
from gisagent.settings import load_settings
from gisagent.util.errors import UsageError
from tests.records.scripted import EPOCH, card, snapshot, steady

NONE = Expectations()


class Watched:
    def __init__(self, cards=1, memory=None):
        self.cards = [card(number) for number in range(cards)]
        self.monitor = HealthMonitor(NONE, memory or NodeMemory())
        self.boot, self.load, self.xids, self.nvml = "boot-1", "load-1", {}, "up"
        self.uptime, self.dcgm = 9_999, None

    def see(self, time, each=None, **changes):
        """The codes of the first card's problems, after a round with these readings."""

        def readings(gpu):
            own = {name: values[gpu.index.nvml] for name, values in (each or {}).items()}
            values = steady(time) | {"uncorrectable_ecc_errors": 0} | changes | own
            return {name: value for name, value in values.items() if value is not None}

        taken = snapshot(time, readings, cards=self.cards)
        gpu_map = replace(taken.map, sources={"nvml": SourceStatus(self.nvml, version="580.1.2")})
        xids = {self.cards[0].uuid: dict(self.xids)}
        taken = replace(taken, map=gpu_map, boot_id=self.boot, xids=xids)
        self.monitor.observe(taken, NodeFacts(self.uptime, self.load, "", self.dcgm))
        return self.codes()

    def problems(self, number=0, expected=NONE):
        return self.monitor.card_problems(self.cards[number], expected)

    def codes(self, number=0, expected=NONE):
        return [problem.code for problem in self.problems(number, expected)]

    def node_codes(self, **expected):
        return [p.code for p in self.monitor.node_problems(Expectations(**expected))]

    def restart(self):
        file = MemoryFile(load_settings(), pytest.fail)
        file.save(self.monitor.memory)
        file.close()
        self.monitor = HealthMonitor(NONE, MemoryFile(load_settings(), pytest.fail).load())
        self.xids = {}


def test_a_state_begins_at_its_first_reading_and_ends_only_when_the_card_says_so():
    node = Watched()
    assert node.see(5, recovery_action=1) == node.see(6, recovery_action=1) == ["reset_required"]
    assert node.see(7, recovery_action=None) == ["reset_required"]
    node.restart()
    node.monitor.reset_done()
    assert node.see(8, recovery_action=1) == ["reset_required"]
    assert node.problems()[0].since_timestamp_seconds == int(EPOCH + 5)
    assert node.see(9, recovery_action=0) == []


def test_a_slowdown_must_last_and_a_restart_does_not_end_it():
    node = Watched()
    assert [node.see(t, clock_event_reasons=8 * (t % 2)) for t in range(6)] == [[]] * 6
    assert node.see(6, clock_event_reasons=8) == []
    assert node.see(7, clock_event_reasons=8) == ["hardware_slowdown"]
    node.restart()
    assert node.see(8, clock_event_reasons=8) == ["hardware_slowdown"]
    assert node.see(9, clock_event_reasons=0) == []


@pytest.mark.parametrize(
    ("xid", "ended_by"),
    [(95, {"reset", "reload", "boot", "clear"}), (79, {"boot", "clear"}), (9_999, {"clear"})],
)
@pytest.mark.parametrize("sign", ["restart", "reset", "reload", "boot", "clear"])
def test_an_xid_ends_with_a_sign_of_its_action(xid, ended_by, sign):
    node = Watched()
    node.see(0)
    node.xids[xid] = 1
    assert node.see(1) == ["xid"]
    node.restart()
    node.load = "load-2" if sign in ("reload", "boot") else node.load
    node.boot = "boot-2" if sign == "boot" else node.boot
    if sign == "reset":
        node.monitor.reset_done()
    if sign == "clear":
        node.monitor.clear(None)
    assert node.see(10 * 86_400) == ([] if sign in ended_by else ["xid"])


def test_an_xid_that_was_cleared_comes_back_only_if_it_happens_again():
    node = Watched()
    node.xids[95] = 1
    node.see(0)
    node.monitor.clear([node.cards[0].uuid])
    assert node.see(1) == []
    node.xids[95] = 2
    assert node.see(2) == ["xid"]
    assert node.monitor.shown() == {}


def test_a_storm_is_growth_and_stands_for_an_hour():
    node = Watched()
    assert node.see(0, correctable_ecc_errors=10**6) == []
    assert node.see(600, correctable_ecc_errors=10**6 + 5_000) == []
    assert node.see(610, correctable_ecc_errors=10**6 + 50_000) == ["ecc_storm"]
    for time in (700, 800, 4_000):
        assert node.see(time, correctable_ecc_errors=10**6 + 50_000) == ["ecc_storm"]
    assert node.monitor.shown() == {}
    node.restart()
    assert node.see(4_100, correctable_ecc_errors=10**6 + 50_000) == ["ecc_storm"]
    node.restart()
    assert node.see(4_400, correctable_ecc_errors=10**6 + 50_000) == []


def test_sensors_that_stay_away_are_a_failure_and_one_missed_round_is_not():
    node, away = Watched(), {"temperature_celsius": None, "power_watts": None}
    assert [node.see(0), node.see(100, **away), node.see(101)] == [[]] * 3
    assert [node.see(t, **away) for t in (102, 104, 105)] == [[], [], ["sensor_errors"]]
    node.restart()
    assert node.see(106, **away) == ["sensor_errors"]
    assert node.see(107) == []


@pytest.mark.parametrize(
    ("links", "few"),
    [([6, 6, 0, 6], [2]), ([12] * 4, []), ([0] * 4, []), ([12, 12, 0, 0], []), ([6, 0], [])],
)
def test_links_are_compared_with_three_or_more_of_the_model(links, few):
    node = Watched(len(links))
    node.see(0, {"nvlink_links_up": links})
    assert [number for number in range(len(links)) if node.codes(number)] == few


@pytest.mark.parametrize("change", [None, "mig", "reload", "boot", "reset"])
def test_a_lost_link_outlives_a_restart_and_not_a_new_baseline(change):
    node = Watched()
    node.see(0, nvlink_links_up=18)
    node.restart()
    if change == "mig":
        node.cards = [card(0, mig_enabled=True)]
    node.load = "load-2" if change == "reload" else node.load
    node.boot = "boot-2" if change == "boot" else node.boot
    if change == "reset":
        node.monitor.reset_done()
    assert node.see(1, nvlink_links_up=0) == ([] if change else ["nvlinks_lost"])


def test_mig_on_one_card_takes_its_neighbours_links_along():
    node = Watched(2)
    node.see(0, nvlink_links_up=12)
    node.cards[1] = card(1, mig_enabled=True)
    # The links are read seldom, so their fall shows some rounds after the change.
    assert node.see(1, nvlink_links_up=12) == node.see(11, nvlink_links_up=0) == []


def test_a_card_that_went_is_a_failure_until_the_next_boot_and_a_hidden_one_is_not():
    node = Watched(2)
    node.see(0)
    node.cards[1] = replace(card(1), state="hidden", uuid=None)
    node.see(1)
    assert node.node_codes() == []
    node.cards.pop()
    node.restart()
    node.see(2)
    assert node.node_codes() == ["gone"]
    node.nvml = "down"
    node.see(3)
    assert node.node_codes() == ["gone"]
    node.boot = "boot-2"
    for time, nvml in ((4, "down"), (5, "up")):
        node.nvml = nvml
        node.see(time)
        assert node.node_codes() == []


@pytest.mark.parametrize("sign", ["boot", "load"])
def test_a_state_whose_reading_never_returns_ends_with_its_action(sign):
    node = Watched()
    node.see(0, uncorrectable_ecc_errors=1, row_remap_failed=1)
    setattr(node, sign, "another")
    assert node.see(1, uncorrectable_ecc_errors=None, row_remap_failed=None) == ["row_remap_failed"]


def test_a_callers_expectations_count_for_that_caller_alone():
    node = Watched(3)
    node.see(0, {"nvlink_links_up": [0, 6, 6]})
    assert node.codes(0, Expectations(nvlinks=6)) == ["expect_nvlinks"]
    assert node.codes(0, Expectations(nvlinks=0)) == []
    assert node.node_codes(gpus=4, driver="58") == ["expect_gpus", "expect_driver"]
    assert node.node_codes(gpus=3, driver="580") == node.node_codes(driver="580.1.2") == []
    assert (node.codes(0), node.node_codes()) == (["nvlinks_few"], [])


@pytest.mark.parametrize("text", ["", "{", "[]", '{"cards": {"a": 3}}', "[" * 100_000])
def test_a_damaged_file_costs_one_warning(text):
    warnings = []
    file = MemoryFile(load_settings(), warnings.append)
    file.path.parent.mkdir(parents=True)
    file.path.write_text(text)
    assert (file.load(), len(warnings)) == (NodeMemory(), 1)
    assert warnings[0].endswith("Look for them in `gisagent history`.")


def test_a_version_without_quotes_keeps_its_digits(tmp_path):
    (tmp_path / "site.toml").write_text("expect_driver = 560.70\nexpect_power_limit = 700.0\n")
    expected = Expectations.of(load_settings({"config": tmp_path / "site.toml"}))
    assert expected == Expectations(driver="560.70", power_limit=700)


@pytest.mark.parametrize(
    ("name", "typed"), [("power_limit", "90%"), ("driver", ""), ("vbios", " ")]
)
def test_an_expectation_that_any_card_would_meet_by_mistake_is_refused(name, typed):
    with pytest.raises(UsageError, match=f"--expect-{name.replace('_', '-')}: "):
        load_settings({f"expect_{name}": typed})


def test_a_number_may_have_its_own_unit():
    settings = load_settings({"expect_power_limit": "700.00 W", "outlier_percent": "5%"})
    assert (settings.expect_power_limit, settings.outlier_percent) == (700, 5)


@pytest.mark.parametrize("fellow", [0, None])
def test_a_card_with_few_links_is_not_excused_when_a_fellow_fails(fellow):
    node = Watched(cards=3)
    assert node.see(0, each={"nvlink_links_up": (0, 6, 6)}) == ["nvlinks_few"]
    assert node.see(1, each={"nvlink_links_up": (0, 6, fellow)}) == ["nvlinks_few"]
    node.restart()
    assert node.see(2, each={"nvlink_links_up": (0, 6, fellow)}) == ["nvlinks_few"]
    node.load = "load-2"
    assert node.see(3, each={"nvlink_links_up": (0, 6, fellow)}) == []

"""DCGM's health check joins in. The messages are those that DCGM 4.6.0 gave."""

import json

import pytest

from gisagent.health.dcgm_incidents import is_normal, problem_of
from gisagent.health.evidence import Expectations
from gisagent.model.health import DcgmCheck, Incident
from gisagent.node import dcgm_health
from gisagent.node.control import request
from gisagent.simulator.dcgm.engine import HostEngine
from tests.health.test_command import health, until
from tests.health.test_monitor import Watched
from tests.support import eventually, gisagent


def link_errors(count, name):
    text = f"Detected {count} {name} NvLink errors on GPU 3's NVLink (should be 0)"
    return Incident("nvlink", True, 71, f"{text} Run a field diagnostic on the GPU.")


def replays(count):
    text = f"Detected more than 3 PCIe replays per minute for GPU 1 : {count}"
    return Incident("pcie", False, 3, f"{text} Reconnect PCIe card.")


def xid(code):
    return Incident("health", True, 101, f"Detected XID {code} for GPU 0 Please consult")


def fabric(state):
    return Incident("nvlink", True, 123, f"GPU 0: Fabric State is {state} (1).")


LINK_DOWN = Incident("nvlink", True, 14, "GPU 0's NvLink link 17 is currently down Check DCGM")
ECC = Incident("memory", True, 4, "Detected 1 volatile double-bit ECC error(s) in GPU 0. Drain it.")
IMEX = Incident("nvlink", True, 122, "IMEX domain status is DOWN (unhealthy) Check IMEX")
UNHEARD_OF = Incident("memory", True, 999, "A later DCGM found something.")


def tell(node, *incidents, of_node=()):
    node.dcgm = DcgmCheck({node.cards[0].uuid: incidents}, of_node)


def graded(node):
    return [(problem.code, problem.severity) for problem in node.problems()]


@pytest.mark.parametrize(
    ("normal", "fault"),
    [
        (Incident("power", False, 12, "power violation"), Incident("power", False, 11, "")),
        (replays(30), replays(31)),
        (link_errors(99, "nvlink_replay_error"), link_errors(100, "nvlink_replay_error")),
        (link_errors(99, "nvlink_effective_errors"), link_errors(1, "nvlink_symbol_err")),
        (
            link_errors(9_000, "datalink layer recovery error counter"),
            link_errors(1, "nvlink_recovery_error_count_total"),
        ),
        (xid(31), xid(48)),
        (fabric("NvmlTooOld"), fabric("Failed")),
    ],
)
def test_what_sound_cards_have_is_told_from_the_fault_next_to_it(normal, fault):
    assert (is_normal(normal), is_normal(fault)) == (True, False)


def test_a_message_loses_dcgms_advice_and_dcgms_number_for_the_card():
    assert [problem_of(item).message for item in (ECC, LINK_DOWN)] == [
        "DCGM's health check: Detected 1 volatile double-bit ECC error(s) in this GPU",
        "DCGM's health check: this GPU's NvLink link 17 is currently down",
    ]


def test_a_fault_that_both_find_is_one_problem_and_the_worse_finding_wins():
    node = Watched()
    tell(node, ECC, Incident("memory", False, 132, "exceeded the row remap limit"))
    node.see(0, uncorrectable_ecc_errors=1, uncorrectable_remapped_rows=512)
    assert graded(node) == [("uncorrectable_ecc", "failure"), ("remapped_rows_limit", "failure")]
    assert not any("DCGM" in problem.message for problem in node.problems())


def test_a_storm_that_dcgm_failed_stays_a_failure_to_its_end():
    node = Watched()
    node.see(0, recovery_nvlink_errors=0)
    node.see(1, recovery_nvlink_errors=1)
    assert graded(node) == [("nvlink_errors", "warning")]
    for time, incidents in ((2, [link_errors(1, "nvlink_recovery")]), (3, []), (200, [])):
        tell(node, *incidents)
        node.see(time, recovery_nvlink_errors=1)
        assert graded(node) == [("nvlink_errors", "failure")]


@pytest.mark.parametrize(
    ("links", "fabric_state", "expected"),
    [
        ([0], 0, []),
        ([12, 12], 0, []),
        ([0, 12, 12], 0, [("nvlinks_few", "warning")]),
        ([0, 18, 18], 3, [("nvlinks_few", "failure")]),
        ([14, 18, 18], 0, [("nvlinks_few", "failure")]),
        ([17], 0, [("nvlinks_few", "failure")]),
    ],
)
def test_a_link_that_is_down_fails_only_a_card_that_should_have_it(links, fabric_state, expected):
    node = Watched(len(links))
    tell(node, LINK_DOWN)
    readings = {"nvlink_links": 18, "fabric_state": fabric_state, "fabric_status": 0}
    node.see(0, {"nvlink_links_up": links}, **readings)
    assert graded(node) == expected


def test_a_dead_link_between_two_of_four_cards_is_found_at_both_ends():
    node = Watched(4)
    tell(node, LINK_DOWN)
    node.see(0, {"nvlink_links_up": [17, 17, 18, 18]}, nvlink_links=18)
    assert graded(node) == [("nvlinks_few", "failure")]
    assert [node.codes(number) for number in (1, 2, 3)] == [["nvlinks_few"], [], []]


def test_a_warning_that_dcgm_failed_stays_a_failure_until_dcgm_answers_again():
    node = Watched()
    links = {"nvlink_links_up": 17, "nvlink_links": 18}
    tell(node, LINK_DOWN)
    node.see(0, **links)
    node.restart()
    node.dcgm = None
    node.see(1, **links)
    assert graded(node) == [("nvlinks_few", "failure")]
    assert node.problems(expected=Expectations(pcie_width=1))[0].severity == "failure"
    tell(node)
    node.see(2, **links)
    assert graded(node) == [("nvlinks_few", "warning")]


def test_what_only_dcgm_finds_stands_while_its_engine_is_away():
    node = Watched()
    tell(node, UNHEARD_OF, of_node=(IMEX,))
    node.see(0)
    node.restart()
    node.dcgm = None
    node.see(1)
    assert (graded(node), node.node_codes()) == ([("dcgm_incident", "failure")], ["dcgm_incident"])
    tell(node)
    assert (node.see(2), node.node_codes()) == ([], [])


def test_the_fabric_and_imex_get_time_to_start():
    node = Watched()
    tell(node, fabric("Not Started"), of_node=(IMEX,))
    node.uptime = 100
    assert (node.see(0), node.node_codes()) == ([], [])
    node.uptime = 301
    assert (node.see(1), node.node_codes()) == (["fabric_not_ready"], ["dcgm_incident"])


def test_links_and_routes_are_not_failed_while_the_fabric_starts():
    node = Watched(3)
    tell(node, LINK_DOWN, Incident("nvlink", True, 33, "Detected 4 Fabric Health: Route Recovery"))
    links = {"nvlink_links_up": [0, 18, 18]}
    node.uptime = 100
    node.see(0, links, fabric_state=2)
    assert graded(node) == [("nvlinks_few", "warning")]
    node.uptime = 301
    node.see(1, links, fabric_state=2)
    assert {("nvlinks_few", "failure"), ("fabric_degraded", "failure")} <= set(graded(node))


@pytest.mark.parametrize("sign", ["clear", "reset", "reload"])
def test_an_xid_that_dcgm_goes_on_naming_ends_as_any_other(sign):
    node = Watched()
    tell(node, xid(48), xid(31))
    node.see(0)
    assert [(problem.xid, problem.action) for problem in node.problems()] == [(48, "reset")]
    if sign == "reload":
        node.load = "load-2"
        assert node.see(0.5) == []
    else:
        node.monitor.clear(None) if sign == "clear" else node.monitor.reset_done()
    node.restart()
    assert node.see(1) == []
    # The engine restarted, and then it happened again.
    tell(node)
    node.see(2)
    tell(node, xid(48))
    assert node.see(3) == ["xid"]


@pytest.mark.slow
def test_the_command_and_the_daemon_ask_dcgm_and_say_so(node, serve):
    node.simulation.inject("dcgm_incident", node.cards[0].uuid, code=999, health=10)
    for card in node.cards[1:]:
        node.simulation.inject("dcgm_incident", card.uuid, code=12, health=10)
    status, cards = health(node, "--strict")
    assert (status, sorted(cards)) == (1, [[], [], ["dcgm_incident"]])
    assert "DCGM's health check joined in." in node.run("health").stdout
    assert "did not run: turned off" in node.run("health", "--dcgm-host", "off").stdout
    serve()
    until(node, 0, cards)
    assert node.json("health")["dcgm_checked"] is True


@pytest.mark.slow
def test_without_a_daemon_an_xid_that_dcgm_remembers_can_be_cleared(node):
    node.simulation.inject("dcgm_incident", code=101, message=xid(48).message)
    assert health(node) == (1, [["xid"]] * 3)
    assert health(node, "--clear") == health(node) == (0, [[]] * 3)
    # The engine restarted, and then it happened again.
    node.simulation.clear_fault()
    assert health(node) == (0, [[]] * 3)
    node.simulation.inject("dcgm_incident", code=101, message=xid(48).message)
    assert health(node) == health(node) == (1, [["xid"]] * 3)


@pytest.mark.slow
def test_an_engine_that_refuses_the_check_is_named_and_fails_no_card(node):
    node.simulation.inject("dcgm_full")
    report = node.json("health", "--strict")
    assert (report["dcgm_checked"], report["health"]["state"]) == (False, "healthy")
    assert "table of groups is full" in report["dcgm_reason"]


@pytest.mark.slow
def test_the_daemons_watch_follows_a_restart_and_ends_with_it(engine, serve):
    def names():
        return [name for name, _ in engine.groups().values()]

    daemon = serve()
    eventually(lambda: names() == ["gisagent-health"])
    engine.kill()
    engine.start()
    eventually(lambda: names() == ["gisagent-health"])
    eventually(lambda: json.loads(gisagent("health", "--json").stdout)["dcgm_checked"])
    daemon.stop()
    eventually(lambda: names() == [])


@pytest.mark.slow
def test_what_dcgm_found_before_a_pause_is_not_judged_after_it(node, serve):
    node.simulation.inject("dcgm_incident", code=125)
    serve()
    until(node, 1, [["reset_required"]] * 3)
    request(node.settings, "pause")
    assert "DCGM's health check did not run: the daemon is paused." in node.run("health").stdout
    node.simulation.clear_fault()
    request(node.settings, "resume")
    until(node, 0, [[]] * 3)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "seconds"), [("4.1.0", 86_400), ("4.1.1", 3_600)])
def test_the_watch_never_cuts_the_samples_of_others(simulate, open_node, version, seconds):
    node = simulate({"cards": [{"model": "v100"}], "dcgm": {"version": version}})
    opened = open_node()
    opened.map()
    check = dcgm_health.DcgmHealth(opened.dcgm, opened.settings.dcgm_max_keep)
    check.ask()
    assert check.latest(60) == DcgmCheck({node.cards[0].uuid: ()})
    with HostEngine(node.simulation).tables() as tables:
        assert [group["health_keep"] for group in tables.groups.values()] == [seconds]


@pytest.mark.dcgm
@pytest.mark.slow
def test_what_a_real_engine_flags_is_a_problem(real_engine, serve):
    """The fault is put into the engine's own samples, so NVML does not show it."""
    engine = real_engine(4)
    serve()

    def report():
        return json.loads(gisagent("health", "--json").stdout)

    eventually(lambda: report()["dcgm_checked"])
    assert report()["health"]["state"] == "healthy"

    def flagged():
        # The engine's next sample of its own takes the place of this one.
        engine.dcgmi("test", "--inject", "--gpuid", 0, "-f", 311, "-v", 2)
        return report()["health"]["problems"]

    [problem] = eventually(flagged)
    assert (problem["code"], problem["severity"]) == ("uncorrectable_ecc", "failure")
    assert "DCGM's health check: Detected 2 " in problem["message"]

"""`gisagent health`, with a daemon and without, and the jobs and tests that read the same rules."""

import json

import pytest

from gisagent.daemon.agent import Agent
from gisagent.health.monitor import NodeMemory
from gisagent.health.watched_node import WatchedNode
from gisagent.node.control import Peer, request
from gisagent.util.errors import UnavailableError
from tests.support import eventually, gisagent

pytestmark = pytest.mark.slow


def health(node, *flags):
    """The exit status, and each card's problems."""
    done = node.run("health", "--json", *flags)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    return done.returncode, [[p["code"] for p in g["health"]["problems"]] for g in report["gpus"]]


def until(node, status, cards):
    eventually(lambda: health(node) == (status, cards))


def reading(gpu, name, value=None):
    return {"kind": "reading", "gpu": gpu, "name": name, "value": value}


@pytest.mark.parametrize("name", ["workstation", "server", "mig", "slurm", "h100", "b200"])
def test_a_sound_node_is_healthy(simulate, name):
    status, cards = health(simulate(name), "--strict")
    assert status == 0
    assert cards == [[]] * len(cards) != []


def test_each_latent_defect_is_named_with_and_without_a_daemon(simulate, serve):
    faults = [
        reading(0, "nvlink_links_up", 0),
        reading(1, "pcie_link_width", 4),
        reading(1, "utilization_ratio", 0.9),
        reading(2, "row_remap_pending", 1),
        reading(3, "uncorrectable_ecc_errors", 37),
        reading(4, "memory_temperature_celsius", 104),
        reading(5, "recovery_action", 2),
        reading(6, "inforom_corrupt", 1),
        reading(7, "clock_event_reasons", 0x40),
    ]
    links = {"nvlink_links": 18, "nvlink_links_up": 18}
    node = simulate({"cards": [{"model": "h200"}] * 9, "readings": links, "faults": faults})
    codes = ["nvlinks_few", "pcie_narrow", "row_remap_pending", "uncorrectable_ecc"]
    codes += ["memory_too_hot", "reboot_required", "inforom_corrupt", "hardware_slowdown"]
    expected = [*([code] for code in codes), []]
    assert health(node) == (1, expected)
    assert health(node, "--nvml", "2") == (0, [["row_remap_pending"]])
    assert health(node, "--nvml", "2", "--strict")[0] == 1
    serve()
    until(node, 1, expected)
    assert health(node, "--nvml", "8") == (0, [[]])


def test_the_text_names_the_card_the_time_and_the_action(simulate):
    node = simulate({"cards": [{"model": "h200"}], "faults": [reading(0, "recovery_action", 1)]})
    [card] = json.loads(node.run("health", "--json").stdout)["gpus"]
    title = f"GPU 0 ({card['bus_id']}, serial {card['serial']})"
    text = node.run("health").stdout
    assert all(part in text for part in (title, "Seen since 2", "Action: reset.", "simulated"))
    assert (
        node.run("health", "--brief").stdout == f"failure: {title}: the driver asks for a reset\n"
    )


def test_cuda_that_cannot_start_is_a_failure_only_some_minutes_after_the_boot(simulate):
    node = simulate({"cards": [{"model": "h200"}], "faults": [{"kind": "cuda_fails", "code": 802}]})
    assert health(node) == (1, [["cuda_cannot_start"]])
    assert node.run("health", env={"CUDA_VISIBLE_DEVICES": ""}).returncode == 1
    node.simulation.put_file("/proc/uptime", "42.0 80.0")
    assert health(node) == (0, [[]])


def test_variables_and_hidden_cards_raise_no_alarm(node):
    hiding = {"CUDA_VISIBLE_DEVICES": "7,x", "GISAGENT_SIMULATE_VISIBLE": "1"}
    report = node.json("health", "--strict", "--expect-gpus", "3", env=hiding)
    assert (report["health"]["state"], len(report["gpus"])) == ("healthy", 1)


def test_without_a_driver_it_cannot_tell(node):
    node.simulation.inject("no_driver")
    done = node.run("health", "--brief")
    assert (done.returncode, done.stdout[:9]) == (3, "unknown: ")


def test_a_sites_expectations_reach_the_daemon(node, serve):
    serve()
    done = node.run("health", "--brief", "--expect-gpus", "4")
    assert (done.returncode, done.stdout) == (1, "failure: 3 of 4 GPUs are present\n")
    assert node.json("health")["answered_by"] == "daemon"


def test_the_daemon_takes_expectations_as_flags(node, serve):
    serve("--expect-gpus", "4")
    assert node.run("health", "--brief").stdout == "failure: 3 of 4 GPUs are present\n"


def test_an_xid_outlives_a_killed_daemon_until_it_is_cleared(node, serve):
    daemon = serve()
    node.simulation.inject("xid", node.cards[0].uuid, code=95)
    eventually(lambda: health(node)[0] == 1)
    sick = health(node)
    eventually(lambda: '"xid"' in (node.settings.state_folder / "health.json").read_text())
    daemon.process.kill()
    daemon.process.wait()
    node.simulation.clear_fault()
    assert health(node) == sick
    serve()
    assert health(node) == sick
    assert health(node, "--clear") == (0, [[], [], []])
    assert "cleared" in node.run("history").stdout


def test_a_paused_daemon_cannot_tell_and_an_error_that_still_shows_stands(simulate, serve):
    node = simulate({"cards": [{"model": "v100"}]})
    daemon = serve()
    request(node.settings, "pause")
    assert health(node) == (3, [[]])
    node.simulation.inject("count", name="uncorrectable_ecc_errors", amount=2)
    for step in ("resume", "pause", "resume", "health_clear"):
        request(node.settings, step)
        assert health(node) == (1, [["uncorrectable_ecc"]])
        assert daemon.scrape().value("gpu_problem", reason="uncorrectable_ecc") == 1


@pytest.mark.parametrize("mig", [True, False])
def test_links_that_fall_are_lost_unless_the_card_has_just_entered_mig_mode(simulate, mig):
    links = {"nvlink_links": 18, "nvlink_links_up": 18}
    node = simulate({"cards": [{"model": "h200"}], "readings": links})
    seen = set()

    def judged():
        [card] = watched.snapshot(everything=True).map
        seen.update(problem.code for problem in watched.health.card_problems(card))
        return seen or card.mig_enabled

    with WatchedNode(node.settings) as watched:
        watched.watch_whole_node(NodeMemory())
        assert not judged()
        if mig:
            node.simulation.inject("repartition", slices=["3g.71gb"])
        node.simulation.inject("reading", name="nvlink_links_up", value=0)
        eventually(judged)
    assert seen == (set() if mig else {"nvlinks_lost"})


def test_a_failed_stress_run_stands_until_a_pass_as_long_and_as_wide(simulate, serve):
    node = simulate({"cards": [{"model": "v100"}]})
    serve()

    def after(result, seconds, dtype="fp64", reasons=(), **more):
        entry = {"result": result, "seconds": seconds, "dtype": dtype, "reasons": list(reasons)}
        entry |= {"memory_tested_bytes": 2**34, **more}
        request(node.settings, "stress_result", gpus={node.cards[0].uuid: entry})
        return health(node)[1]

    assert after("fail", 60, reasons=["max_temp"]) == [[]]
    assert after("fail", 60, reasons=["wrong_result"]) == [["stress_failed"]]
    assert after("inconclusive", 90) == after("pass", 5) == [["stress_failed"]]
    assert after("fail", 90, "fp16", ["hang"]) == after("pass", 90, "fp16") == [["stress_failed"]]
    assert after("pass", 60, memory_tested_bytes=0) == [["stress_failed"]]
    assert after("pass", 60, target_utilization_ratio=0.1) == [["stress_failed"]]
    assert after("pass", 59.5) == [[]]


def test_a_driver_that_nobody_can_use_is_named_beside_a_daemon_too(node, serve):
    node.simulation.inject("version_mismatch")
    # An engine that started before the upgrade still reads the cards.
    assert health(node) == (1, [["cuda_cannot_start"]] * 3)
    daemon = serve("--dcgm-host", "off", ready=False)
    daemon.until_value("source_up", 0, source="nvml")
    done = node.run("health", "--json", "--dcgm-host", "off")
    report = json.loads(done.stdout)
    assert (done.returncode, report["gpus"], report["answered_by"]) == (3, [], "fresh_reading")
    assert "version" in report["reason"]


def test_a_stranger_may_ask_and_may_not_clear(node):
    stranger = Peer(1, 54_321, 54_321)
    with WatchedNode(node.settings) as opened:
        agent = Agent(opened, lambda *_: None)
        agent.take_round()
        assert len(agent.operate("health", {"expected": {}}, stranger)["gpus"]) == 3
        with pytest.raises(UnavailableError, match="may not clear"):
            agent.operate("health_clear", {}, stranger)


def test_a_job_records_what_its_own_card_shows(simulate):
    faults = [reading(0, "uncorrectable_ecc_errors", 37), reading(1, "recovery_action", 1)]
    node = simulate({"cards": [{"model": "h200"}] * 2, "faults": faults})
    node.run("job", "run", "--nvml", "0", "--output", "out", "--", "sleep", "2")
    [job] = node.json("report", "out")["jobs"]
    [problem] = job["total"]["health"]["problems"]
    assert (problem["code"], problem["action"]) == ("uncorrectable_ecc", "reset")


@pytest.mark.torch
def test_stress_fails_the_card_that_asks_for_a_reset_and_no_other(simulate):
    node = simulate(
        {"cards": [{"model": "v100"}] * 2, "faults": [reading(0, "recovery_action", 1)]}
    )
    done = node.run("run-stress", "--duration", "1", "--json")
    verdicts = [gpu["verdict"] for gpu in json.loads(done.stdout)["gpus"]]
    assert sorted([r["code"] for r in v["reasons"]] for v in verdicts) == [[], ["reset_required"]]
    assert done.returncode == 1


@pytest.mark.gpu
def test_a_real_gpu_raises_no_alarm():
    done = gisagent("health", "--strict", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(card["health"]["state"] == "healthy" for card in json.loads(done.stdout)["gpus"])


@pytest.mark.parametrize("variables", [{}, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}])
def test_a_daemon_that_started_with_the_boot_notices_when_cuda_is_overdue(
    simulate, monkeypatch, variables
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    node = simulate({"cards": [{"model": "h200"}], "faults": [{"kind": "cuda_fails", "code": 802}]})
    node.simulation.put_file("/proc/uptime", "42.0 80.0")
    with WatchedNode(node.settings) as opened:
        agent = Agent(opened, lambda *_: None)
        agent.take_round()
        assert agent.state.health[node.cards[0].uuid].problems == ()
        node.simulation.put_file("/proc/uptime", "301.0 600.0")
        agent.take_round()
        [problem] = agent.state.health[node.cards[0].uuid].problems
        assert problem.code == "cuda_cannot_start"

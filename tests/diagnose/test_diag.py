"""`gisagent diag` from the command line, on simulated nodes."""

import json
import os
import pty
import signal
import subprocess
from dataclasses import replace

import pytest

from gisagent.mapping.selector import Selector
from gisagent.settings import load_settings
from gisagent.stress import all_reduce
from gisagent.stress.session import Session, plan_run
from tests.stress.support import ONE, THREE, TWO, Background, codes, stress, workers_of
from tests.support import gisagent

pytestmark = pytest.mark.slow

LINKED = {"nvlink_links": 18, "nvlink_links_up": 18, "crc_data_nvlink_errors": 0}


def diag(node, *words, duration="7", **options):
    done = node.run("diag", "--json", *["--duration", duration] * bool(duration), *words, **options)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)


def having(gpu, result):
    return {check["name"] for check in gpu["checks"] if check["result"] == result}


def failed(report):
    return [having(gpu, "fail") for gpu in report["gpus"]]


def test_a_sound_node_passes_and_leaves_a_page_for_a_vendor(simulate):
    node = simulate({**THREE, "readings": LINKED, "dcgm": {"version": "4.6.0"}})
    done = node.run("diag", "--duration", "7", "--dcgm-group", "--output", "out")
    assert done.returncode == 0, done.stdout
    assert done.stdout.splitlines()[-3].split() == ["Action", "none", "none", "none"]
    (report,) = node.json("report", "out")["jobs"]
    assert (report["job"]["kind"], report["verdict"]["warnings"]) == ("diag", [])
    for gpu in report["gpus"]:
        assert (gpu["level"], having(gpu, "skipped"), bool(gpu["dcgm"])) == (2, {"history"}, True)
        assert gpu["stress"]["memory_tested_bytes"] > 0.99 * gpu["memory_total_bytes"]
    page = next((node.folder / "out").glob("*.html")).read_text()
    for text in (gpu["serial"], "18 NVLinks", "Not tested", "too short to heat", "6016 bits"):
        assert text in page


def test_each_latent_defect_fails_its_card_with_its_action(simulate):
    node = simulate({"cards": [{"model": "h200"}] * 8, "readings": LINKED})
    inject, uuids = node.simulation.inject, [card.uuid for card in node.cards]
    shown = {
        "nvlink_links_up": 0,
        "pcie_link_width": 4,
        "row_remap_pending": 1,
        "uncorrectable_ecc_errors": 37,
        "memory_temperature_celsius": 104,
    }
    for uuid, (name, value) in zip(uuids, shown.items(), strict=False):
        inject("reading", uuid, name=name, value=value)
    # Eight workers on one core leave few rounds of readings, and the healthy card needs one.
    with running(node, "--duration", "20") as run:
        run.wait_for("speeds")
        inject("count", uuids[5], name="pcie_replays", amount=1_000_000)
        inject("count", uuids[6], name="correctable_ecc_errors", amount=1_000_000)
        status, report = run.finish()
    found = "nvlinks_few pcie_narrow row_remap_pending uncorrectable_ecc memory_too_hot"
    found += " pcie_replays ecc_storm"
    assert (status, [*map(codes, report["gpus"])]) == (1, [*({c} for c in found.split()), set()])
    actions = ["inspect"] * 2 + ["reset"] * 2 + ["inspect"] * 3 + ["none"]
    assert [gpu["action"] for gpu in report["gpus"]] == actions


def running(node, *words):
    return Background.of(node, "diag", "--json", *words)


def test_cards_that_are_all_slow_each_fail_for_their_clock(simulate):
    node = simulate(THREE)
    node.simulation.inject("reading", name="sm_clock_hertz", value=600e6)
    status, report = diag(node)
    assert (status, failed(report)) == (1, [{"clock"}] * 3)
    assert "600 MHz, and should be 1.39 GHz" in report["verdict"]["reasons"][0]["message"]


def test_a_card_whose_limit_was_lowered_on_purpose_is_compared_at_that_limit(simulate):
    node = simulate(
        {"cards": [{"readings": {"power_limit_watts": 400}, "model": "h200"}, *THREE["cards"]]}
    )
    node.simulation.inject("reading", node.cards[0].uuid, name="sm_clock_hertz", value=1.1e9)
    assert diag(node)[0] == stress(node, "--engine", "builtin")[0] == 0


def test_slow_memory_a_slow_host_link_and_a_wrong_result_each_fail_their_own_check(simulate):
    node = simulate({"cards": [{"model": model} for model in ("h200", "h100", "b200")]})
    memory, link, wrong = (card.uuid for card in node.cards)
    node.simulation.inject("worker_slow", memory, name="memory", ratio=0.7)
    node.simulation.inject("reading", link, name="pcie_link_generation", value=3)
    node.simulation.inject("worker_fault", wrong, fault="sm:9:shuffle")
    status, report = diag(node)
    assert (status, failed(report)) == (1, [{"memory_speed"}, {"host_link"}, {"units"}])
    assert [gpu["action"] for gpu in report["gpus"]] == ["inspect", "inspect", "replace"]


def test_one_bad_pair_fails_those_two_cards(simulate):
    node = simulate({"cards": [{"model": "h200"}] * 4, "readings": LINKED})
    one, other = (card.uuid for card in node.cards[1:3])
    node.simulation.inject("worker_slow", one, name="peer", to=other, ratio=0.6)
    status, report = diag(node, duration="0.2")
    assert (status, failed(report)) == (1, [set(), {"peers"}, {"peers"}, set()])


def test_level_1_starts_no_worker_and_judges_a_card_that_is_in_use(simulate):
    node = simulate(TWO)
    busy, broken = (card.uuid for card in node.cards)
    node.simulation.set_load(busy, 5_000_001)
    node.simulation.inject("reading", broken, name="recovery_action", value=2)
    status, report = diag(node, "-r", "1", duration="", env={"GISAGENT_PYTHON": "/bin/false"})
    assert (status, [gpu["action"] for gpu in report["gpus"]]) == (1, ["none", "reboot"])
    assert [(gpu["stress"], gpu["bench"]) for gpu in report["gpus"]] == [(None, None)] * 2


def test_level_1_does_not_pass_another_jobs_card_that_only_dcgm_reads(simulate):
    status, report = diag(simulate("slurm"), "-r", "1", "--minor", "0", duration="")
    assert (status, codes(report)) == (3, {"skipped"})
    assert "health" in having(report["gpus"][0], "skipped")


def test_a_missing_card_fails_the_node_unless_cards_are_selected(simulate):
    node, words = simulate(ONE), ("-r", "1", "--expect-gpus", "2")
    assert failed(diag(node, *words, duration="")[1]) == [{"node"}]
    assert diag(node, *words, "--nvml", "0", duration="")[0] == 0


def test_a_card_in_use_is_not_loaded_and_does_not_pass(simulate):
    node = simulate(TWO)
    node.simulation.set_load(node.cards[0].uuid, 5_000_001)
    status, report = diag(node)
    busy, idle = report["gpus"]
    assert (status, codes(busy), busy["stress"], codes(idle)) == (3, {"skipped"}, None, set())
    assert {"units", "memory", "memory_speed"} <= having(busy, "skipped")
    assert (busy["action"], idle["action"]) == (None, "none")


def test_a_named_card_in_use_is_loaded_and_does_not_pass_without_its_speeds(simulate):
    node = simulate(ONE)
    node.simulation.set_load(node.cards[0].uuid, 5_000_001)
    status, report = diag(node, "--nvml", "0", duration="0.2")
    (gpu,) = report["gpus"]
    assert (status, codes(gpu)) == (3, {"untested"})
    assert {"units", "memory"} <= having(gpu, "pass")


def test_a_card_on_which_a_job_starts_gets_no_further_load(simulate):
    node = simulate(ONE)
    with running(node) as run:
        run.wait_for("speeds")
        node.simulation.set_load(node.cards[0].uuid, 5_000_001)
        status, report = run.finish()
    assert (status, codes(report), report["gpus"][0]["stress"]) == (3, {"skipped"}, None)


def test_a_load_too_short_to_show_the_clock_is_no_pass(simulate, serve):
    node = simulate(ONE)
    daemon = serve()
    status, report = diag(node, duration="0.2")
    (reason,) = report["verdict"]["reasons"]
    assert (status, reason["code"]) == (3, "untested")
    assert reason["message"].endswith("power, clock")
    assert daemon.scrape().labels("diag_action")["action"] == "test_again"


def test_a_workstations_desktop_and_persistence_mode_are_notes_and_said_once(simulate):
    cards = [{"model": "rtx4090"}, {"model": "rtx3090", "readings": {"pcie_link_width": 8}}]
    node = simulate({"cards": cards, "readings": {"persistence_mode": 0}})
    node.simulation.set_load(node.cards[0].uuid, 5_000_001, 0.05, compute=False)
    done = node.run("diag")
    assert (done.returncode, "Reasons" in done.stdout) == (0, False)
    for note in (
        "persistence mode is off",
        "used for graphics",
        "The readings came from NVML",
        "Skipped history: it has no earlier pass",
    ):
        assert done.stdout.count(note) == 1


def test_the_advice_names_no_option_that_diag_lacks(simulate):
    node = simulate(ONE)
    node.simulation.inject("reading", name="power_watts", value=200)
    (warning,) = diag(node)[1]["verdict"]["warnings"]
    assert (warning["code"], "--" in warning["next_step"]) == ("low_power", False)


def test_an_interrupted_diagnosis_is_inconclusive(simulate):
    with running(simulate(ONE), "-r", "4") as run:
        run.wait_for("speeds")
        run.process.send_signal(signal.SIGTERM)
        status, report = run.finish()
    assert (status, workers_of(run.process.pid)) == (3, [])
    assert codes(report) <= {"interrupted", "no_work"}


def test_a_load_that_is_interrupted_passes_none_of_its_checks(simulate, serve):
    node = simulate(ONE)
    daemon = serve()
    with running(node, "-r", "4") as run:
        daemon.until(lambda scrape: scrape.value("stress_progress_ratio"))
        run.process.send_signal(signal.SIGINT)
        status, report = run.finish()
    (reason,) = report["verdict"]["reasons"]
    assert (status, reason["code"], reason["next_step"]) == (3, "interrupted", "Run it again.")
    assert {"units", "memory", "load", "same_model"} <= having(report["gpus"][0], "skipped")


def test_the_daemon_exports_it_drains_the_card_and_remembers_its_speed(simulate, serve):
    node = simulate(ONE)
    daemon = serve()
    assert diag(node)[0] == 0
    node.simulation.inject("worker_fault", fault="memory")
    assert diag(node, duration="0.2")[0] == node.run("health").returncode == 1
    assert diag(node, "-r", "1", duration="")[0] == 1
    scrape = daemon.scrape()
    assert (scrape.value("diag_level"), scrape.value("diag_result", result="fail")) == (2, 1)
    assert scrape.labels("diag_check", result="fail")["check"] == "memory"
    assert scrape.labels("diag_action")["action"] == "replace"

    node.simulation.clear_fault()
    node.simulation.inject("worker_slow", name="memory", ratio=0.93)
    status, report = diag(node)
    assert (status, having(report["gpus"][0], "warning")) == (0, {"history"})
    assert "7% lower than in" in report["verdict"]["warnings"][0]["message"]
    assert node.run("health").returncode == 0
    events = node.json("history")["gpus"][0]["events"]
    assert [e["code"] for e in events if e["kind"] == "diag"] == ["pass", "fail", "fail", "pass"]


def test_many_nodes_merge_with_the_bad_ones_first(simulate):
    for host in "abc":
        node = simulate({**ONE, "readings": {"row_remap_failed": int(host == "c")}})
        words = ("-r", "1", "--id", "x", "--output", "out")
        diag(node, *words, duration="", env={"GISAGENT_NODE_NAME": host})
    rows = node.run("report", "out").stdout.splitlines()[-3:]
    assert [(row.split()[0], row.split()[-1]) for row in rows] == [
        ("c", "replace"),
        ("a", "none"),
        ("b", "none"),
    ]


def test_a_terminal_gets_a_progress_bar(simulate):
    ours, theirs = pty.openpty()
    terminal = {"stdout": theirs, "stderr": theirs, "stdin": subprocess.DEVNULL}
    with simulate(ONE).start("diag", "-r", "4", env={"TERM": "xterm"}, **terminal) as process:
        os.close(theirs)
        try:
            screen = b""
            while b"full load" not in screen:
                screen += os.read(ours, 4096)
        finally:
            process.kill()
            os.close(ours)
    assert "━".encode() in screen


@pytest.mark.torch
def test_level_4_adds_hot_speeds_products_every_pattern_an_all_reduce_and_swings(simulate):
    node = simulate({**TWO, "readings": LINKED})
    status, report = diag(node, "-r", "4", "--pulse", duration="12")
    assert (status, report["verdict"]["warnings"]) == (0, [])
    for gpu in report["gpus"]:
        assert {"clock", "memory_speed_hot", "all_reduce", "peers"} <= having(gpu, "pass")
        assert (gpu["stress"]["memory_passes"], gpu["stress"]["pulsed"]) == (56, False)
        assert gpu["stress"]["products_checked"] > 0
        assert gpu["bench"]["all_reduce_bytes_per_second"]["engine"] == "torch"


@pytest.mark.torch
def test_a_card_that_has_failed_is_left_out_of_the_all_reduce(simulate):
    node = simulate(THREE)
    node.simulation.inject("worker_fault", node.cards[0].uuid, fault="flip")
    bad, *sound = diag(node, "-r", "3")[1]["gpus"]
    assert "all_reduce" in having(bad, "skipped")
    assert ["all_reduce" in having(gpu, "pass") for gpu in sound] == [True, True]


def reduced(settings):
    plan = plan_run("diag", replace(settings, engine="auto"), Selector())
    with Session(plan, print).open() as session:
        return all_reduce.all_reduce(session, session.gpu_runs)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("fault", "result", "said"),
    [
        ("wrong-sum", "fail", "wrong sum in 1 of"),
        ("rank-hang", "fail", "did not finish within 5 s"),
        ("no-cuda", "inconclusive", "could not run"),
        ("killed", "inconclusive", "could not run"),
    ],
)
def test_one_bad_rank_of_an_all_reduce_decides_for_all(simulate, monkeypatch, fault, result, said):
    node = simulate(TWO)
    node.simulation.inject("worker_fault", node.cards[1].uuid, fault=fault)
    if fault == "rank-hang":
        monkeypatch.setattr(all_reduce, "DEADLINE_SECONDS", 5)
    verdicts = [outcome.findings for outcome in reduced(node.settings)]
    assert [verdict.result for verdict in verdicts] == [result] * 2
    assert said in verdicts[0].reasons[0].message


@pytest.mark.gpu
def test_nccl_starts_on_a_real_gpu():
    assert {outcome.findings.result for outcome in reduced(load_settings())} == {"pass"}


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["1", "2"])
def test_a_real_gpu_passes(level):
    done = gisagent("diag", "--torch", "0", "--level", level)
    assert done.returncode == 0, done.stdout

"""Nodes that were once misjudged, from their description to the command's answer."""

import json

import pytest

from gisagent.node.control import request
from tests.health.test_command import health, reading, until
from tests.health.test_xids import FATAL, NONFATAL
from tests.support import eventually

pytestmark = pytest.mark.slow

GB10 = {
    "model": "rtx4090",
    "name": "NVIDIA GB10",
    "readings": {
        **dict.fromkeys(("memory_total_bytes", "memory_reserved_bytes", "power_limit_watts")),
        **dict.fromkeys(("pcie_link_generation", "pcie_link_max_generation", "pcie_link_width"), 1),
        "pcie_link_max_width": 16,
    },
}
WEDGED = (
    "temperature_celsius",
    "power_watts",
    "energy_joules",
    "sm_clock_hertz",
    "utilization_ratio",
)


def test_a_busy_gb10_and_a_card_on_8_of_16_lanes_are_sound_and_one_on_4_is_not(simulate, serve):
    slotted = [{"model": "rtx4090", "readings": {"pcie_link_width": lanes}} for lanes in (8, 4)]
    busy = [reading(gpu, "utilization_ratio", 0.8) for gpu in range(3)]
    node = simulate({"cards": [GB10, *slotted], "faults": busy})
    expected = [[], [], ["pcie_narrow"]]
    assert health(node) == (0, expected)
    daemon = serve()
    until(node, 0, expected)
    assert daemon.scrape().labels("gpu_problem")["uuid"] == node.cards[2].uuid


def test_a_card_that_came_up_with_no_link_and_one_that_loses_its_own(simulate, serve):
    cards = [{"model": "v100", "readings": {"nvlink_links_up": up}} for up in (6, 6, 0, 6)]
    node = simulate({"cards": cards})
    serve()
    until(node, 0, [[], [], ["nvlinks_few"], []])
    node.simulation.inject("reading", node.cards[0].uuid, name="nvlink_links_up", value=0)
    until(node, 1, [["nvlinks_lost"], [], ["nvlinks_few"], []])


def test_storms_of_corrected_errors_and_of_replays_are_warnings(simulate, serve):
    node = simulate({"cards": [{"model": "h200"}] * 3})
    serve()
    until(node, 0, [[]] * 3)
    first, second, third = (card.uuid for card in node.cards)
    node.simulation.inject("count", third, name="correctable_ecc_errors", amount=5)
    node.simulation.inject("count", first, name="correctable_ecc_errors", amount=52_000)
    node.simulation.inject("count", second, name="pcie_replays", amount=10**6)
    until(node, 0, [["ecc_storm"], ["pcie_replays"], []])


@pytest.mark.parametrize("kind", ["reading", "call_fails"])
def test_a_wedged_card_is_a_failure(simulate, serve, kind):
    node = simulate({"cards": [{"model": "rtx3090"}] * 2})
    serve()
    until(node, 0, [[], []])
    for name in WEDGED:
        node.simulation.inject(kind, node.cards[1].uuid, name=name)
    until(node, 1, [[], ["sensor_errors"]])


def test_what_a_card_shows_from_the_start_is_named_beside_an_engine(simulate):
    shown = {
        "reset_required": {"recovery_action": 1},
        "fabric_not_ready": {"fabric_status": 999},
        "nvlinks_few": {"nvlink_links_up": 17},
        "uncorrectable_ecc": {"uncorrectable_ecc_errors": 2},
        "unrepairable_memory": {"unrepairable_memory": 1},
        "inforom_corrupt": {"inforom_corrupt": 1},
    }
    cards = [{"model": "b200", "readings": readings} for readings in shown.values()]
    unbridged = {"model": "v100", "readings": {"nvlink_links_up": 0}}
    capped = reading(6, "clock_event_reasons", 0x4)
    node = simulate({"cards": [*cards, unbridged], "dcgm": {}, "faults": [capped]})
    expected = (1, [*([code] for code in shown), []])
    assert health(node) == health(node, "--dcgm-host", "off") == expected


def test_the_daemon_gives_each_xid_the_catalogues_action(simulate, serve):
    actions = {
        (11, 25, 69, 80, 137): [],
        (94,): [("warning", "restart_program")],
        (169, 171, 172, 175): [("failure", "reset")] * 4,
        (79, 167, 173): [("failure", "reboot")] * 3,
    }
    node = simulate({"cards": [{"model": "h200"}] * len(actions)})
    daemon = serve()
    for card, codes in zip(node.cards, actions, strict=True):
        for code in codes:
            node.simulation.inject("xid", card.uuid, code=code)
    daemon.until(lambda scrape: sum(s.value for s in scrape.all("gpu_xid_causes_total")) == 13)
    gpus = json.loads(node.run("health", "--json").stdout)["gpus"]
    found = [[(p["severity"], p["action"]) for p in gpu["health"]["problems"]] for gpu in gpus]
    assert found == list(actions.values())


@pytest.mark.torch
def test_stress_fails_for_a_fatal_line_and_warns_of_a_storm(simulate, serve):
    node = simulate({"cards": [{"model": "h200"}] * 3})
    fatal, harmless, stormy = (card.uuid for card in node.cards)
    with (node.folder / "verdict.json").open("w") as output:
        run = node.start("run-stress", "--duration", "12", "--json", stdout=output)
    try:
        eventually(lambda: all(map(node.simulation.processes, node.cards)), 120)
        for uuid, line, action in (
            (fatal, FATAL, "0x4 (Drain and Reset)"),
            (harmless, NONFATAL, "0x0 (None)"),
        ):
            change = f"GPU recovery action changed from 0x0 (None) to {action}"
            node.simulation.inject("kernel_xid", uuid, code=149, text=line)
            node.simulation.inject("kernel_xid", uuid, code=154, text=change)
        node.simulation.inject("count", stormy, name="correctable_ecc_errors", amount=52_000)
        assert run.wait(120) == 1
    finally:
        run.kill()
        run.wait()
    gpus = {g["uuid"]: g for g in json.loads((node.folder / "verdict.json").read_text())["gpus"]}
    verdicts = [gpus[card.uuid]["verdict"] for card in node.cards]
    assert [verdict["result"] for verdict in verdicts] == ["fail", "pass", "pass"]
    assert [any("ECC" in str(w) for w in v["warnings"]) for v in verdicts] == [False, False, True]


def test_an_uncorrectable_error_that_still_shows_outlives_a_restart(simulate, serve):
    node = simulate({"cards": [{"model": "v100"}]})
    daemon = serve()
    assert health(node) == (0, [[]])
    node.simulation.inject("count", name="uncorrectable_ecc_errors", amount=2)
    until(node, 1, [["uncorrectable_ecc"]])
    daemon.stop()
    serve()
    assert health(node) == (1, [["uncorrectable_ecc"]])


def test_a_failed_stress_run_outlives_an_interrupted_one_and_a_restart(simulate, serve):
    node = simulate({"cards": [{"model": "v100"}]})
    daemon = serve()
    for result, reasons in (("fail", ["wrong_result"]), ("inconclusive", [])):
        entry = {"result": result, "seconds": 60, "dtype": "fp64", "reasons": reasons}
        request(node.settings, "stress_result", gpus={node.cards[0].uuid: entry})
    until(node, 1, [["stress_failed"]])
    daemon.stop()
    serve()
    assert health(node) == (1, [["stress_failed"]])


def test_blackwells_link_errors_stand_when_the_link_dies(simulate, serve):
    node = simulate({"cards": [{"model": "b200"}]})
    daemon = serve()
    daemon.until_value("gpu_nvlink_errors_total", 0, type="symbol")
    node.simulation.inject("count", name="symbol_nvlink_errors", amount=36)
    # The links' counters are read once a minute.
    eventually(lambda: health(node) == (0, [["nvlink_errors"]]), 150)
    node.simulation.inject("reading", name="nvlink_links_up", value=2)
    eventually(lambda: sorted(health(node)[1][0]) == ["nvlink_errors", "nvlinks_lost"])
    assert daemon.scrape().value("gpu_nvlink_errors_total", type="symbol") == 36

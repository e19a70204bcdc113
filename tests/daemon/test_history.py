"""What the daemon and the stress runs write in a card's history."""

import json
import time
from contextlib import closing
from dataclasses import replace

import pytest

from gisagent.daemon.history import SETTLE_SECONDS, HistoryWriter
from gisagent.daemon.state import NodeState
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.health import Health, Problem
from gisagent.model.snapshot import Sample
from gisagent.node.control import request
from gisagent.settings import load_settings
from tests.support import eventually

UUID = "GPU-aaaaaaaa-0000-0000-0000-000000000000"
MAP = GpuMap((Gpu(UUID, None, "card"),), host="node1")
HOT = Problem("thermal_slowdown", "warning", "too hot", "Cool it.")
LOST = Problem("lost", "failure", "the card is lost", "Reboot.")


def saved(settings, uuid, kind=""):
    path = settings.state_folder / "history" / f"{uuid}.json"
    events = json.loads(path.read_text())["events"] if path.exists() else []
    return [event for event in events if event["kind"].startswith(kind)]


def state(*problems, at=0, read=True):
    health = Health("warning" if problems else "healthy" if read else "unknown", problems)
    samples = {UUID: Sample(at, {"power_watts": 1})} if read else {}
    return NodeState(MAP, at, samples=samples, health={UUID: health})


def daemon_sees(*states):
    """One life of a daemon. Returns the history's problems after it."""
    writer = HistoryWriter(load_settings(), lambda _, text: pytest.fail(text))
    with closing(writer.store):
        for each in states:
            writer.observe(each, time.time() + each.monotonic)
    events = saved(load_settings(), UUID, "problem")
    return [(e["kind"].removeprefix("problem_"), e["code"], e["count"]) for e in events]


def test_a_problem_begins_and_ends_once_whatever_its_message_says():
    hotter = replace(HOT, message="hotter")
    seen = daemon_sees(state(), state(HOT), state(hotter), state(), state())
    assert seen == [("began", HOT.code, 1), ("ended", HOT.code, 1)]


def test_a_restart_neither_ends_a_problem_nor_begins_it_again():
    daemon_sees(state(HOT))
    slow_to_show = (state(read=False), state(at=1), state(HOT, at=30))
    assert daemon_sees(*slow_to_show, state(HOT, at=9_999)) == [("began", HOT.code, 1)]


def test_a_problem_that_went_away_while_no_daemon_ran_ends():
    daemon_sees(state(HOT))
    assert daemon_sees(state(), state(at=SETTLE_SECONDS))[-1] == ("ended", HOT.code, 1)


def test_losing_a_card_ends_none_of_its_problems():
    seen = daemon_sees(state(HOT), state(LOST, read=False), state(LOST, at=9_999, read=False))
    assert seen == [("began", HOT.code, 1), ("began", "lost", 1)]


def test_nothing_is_written_while_nothing_changes(monkeypatch):
    writer = HistoryWriter(load_settings(), lambda _, text: pytest.fail(text))
    with closing(writer.store):
        writer.observe(state(HOT), time.time())
        changes = []
        monkeypatch.setattr(writer.store, "change", lambda *change: changes.append(change))
        writer.observe(replace(state(HOT, at=1), map=replace(MAP)), time.time())
    assert changes == []


@pytest.mark.slow
def test_xids_survive_a_kill_and_are_not_counted_again(node, serve):
    daemon, uuid = serve(), node.cards[1].uuid
    for _ in range(3):
        node.simulation.inject("xid", uuid, code=48)
    eventually(lambda: [e["count"] for e in saved(node.settings, uuid, "xid")] == [3])
    eventually(lambda: saved(node.settings, uuid, "problem_began"))
    daemon.process.kill()
    daemon.process.wait()
    before = saved(node.settings, uuid)
    serve().stop()
    assert saved(node.settings, uuid) == before
    assert [e["kind"] for e in saved(node.settings, node.cards[0].uuid)] == ["first_seen"]


@pytest.mark.slow
def test_an_unwritable_history_costs_the_daemon_one_warning(node, serve):
    node.settings.state_folder.mkdir(parents=True, exist_ok=True)
    (node.settings.state_folder / "history").write_text("in the way")
    daemon = serve()
    node.simulation.inject("xid", node.cards[1].uuid, code=48)
    eventually(lambda: "XID 48" in daemon.log)
    assert daemon.scrape().all("gpu_up")
    assert daemon.stop() == 0
    assert daemon.log.count("cannot write the history") == 1


@pytest.mark.slow
def test_a_new_driver_vbios_and_slot_are_events_after_a_restart(simulate, serve):
    card = {"model": "h200", "uuid": UUID, "serial": "1650", "part_number": "2335"}
    for driver, vbios, slot in (("570.86.15", "96.00.01", 1), ("580.65.06", "96.00.02", 2)):
        placed = {**card, "vbios": vbios, "module_id": slot, "bus_id": f"0000:0{slot}:00.0"}
        path = load_settings().state_dir.parent / "moved.json"
        description = {"format_version": 1, "driver_version": driver, "cards": [placed]}
        path.write_text(json.dumps(description))
        node = simulate(path)
        serve().stop()
    (shown,) = node.json("history", "--state-dir", node.settings.state_dir)["gpus"]
    assert (shown["serial"], shown["part_number"], shown["vbios"]) == ("1650", "2335", "96.00.02")
    assert [event["message"] for event in shown["events"][1:]] == [
        "bus ID changed from 0000:01:00.0 to 0000:02:00.0",
        "module changed from 1 to 2",
        "driver changed from 570.86.15 to 580.65.06",
        "VBIOS changed from 96.00.01 to 96.00.02",
    ]


@pytest.mark.slow
def test_a_slices_result_goes_to_its_card(simulate, serve):
    node = simulate("mig")
    serve()
    card = next(card for card in node.cards if card.slices)
    result = {"result": "fail", "reasons": ["wrong_result"], "time": 1e20}
    request(node.settings, "stress_result", gpus={card.slices[0].uuid: result})
    (event,) = eventually(lambda: saved(node.settings, card.uuid, "stress"))
    assert event["message"] == f"fail (wrong_result) on the slice {card.slices[0].uuid}"
    assert event["timestamp_seconds"] <= time.time()


@pytest.mark.slow
@pytest.mark.torch
def test_results_are_kept_once_with_or_without_a_daemon_and_an_injected_fault_never(
    node, serve, short_tmp
):
    uuid = node.cards[1].uuid
    stress = ("run-stress", "--uuid", uuid, "--duration", "1", "--id", "secret")
    assert node.run(*stress, "--inject-fault", "flip").returncode == 1
    assert saved(node.settings, uuid) == []
    assert node.run(*stress).returncode == 0
    daemons = replace(node.settings, state_dir=short_tmp / "daemon")
    serve("--state-dir", daemons.state_dir)
    bench = node.run("bench", "--uuid", uuid)
    assert (bench.returncode, "daemon" in bench.stderr) == (0, False), bench.stderr
    (card,) = node.json("history", "--uuid", uuid)["gpus"]
    assert [(e["kind"], e["code"]) for e in card["events"]] == [
        ("first_seen", "first_seen"),
        ("stress", "pass"),
        ("bench", "pass"),
    ]
    assert card["events"][2]["figures"]["fp32_flops_per_second"] > 0
    assert saved(node.settings, uuid, "bench") == []
    assert "secret" not in json.dumps(card)

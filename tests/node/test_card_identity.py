"""What a card is known by: its serial, part number, VBIOS and slot."""

import json

from gisagent.node.node import Node
from tests.node.test_card_status import SICK
from tests.support import eventually

IDENTITY = {"serial": "0324917052", "part_number": "692-X", "vbios": "96.00.1A", "module_id": 0}


def test_list_gives_each_cards_identity_or_null(simulate):
    node = simulate({"cards": [IDENTITY, {"model": "gtx1080ti", "serial": "0000000000000"}]})
    found = [{key: gpu[key] for key in IDENTITY} for gpu in node.json("list")["gpus"]]
    assert found == [IDENTITY, dict.fromkeys(IDENTITY)]


def test_a_card_that_the_driver_drops_keeps_its_serial(simulate):
    simulated = simulate({"cards": [IDENTITY]})
    with Node(simulated.settings) as node:
        node.snapshot(wait=30)
        simulated.simulation.inject("vanished")
        node.release()
        (card,) = eventually(lambda: (found := node.snapshot().map)[0].state == "lost" and found)
    assert card.identity == IDENTITY


def test_a_capture_replays_the_cards_status_and_identity_but_not_its_serial(simulate):
    captured = simulate({"cards": [{"model": "b200", **IDENTITY, "readings": SICK}]}).json(
        "capture"
    )
    assert IDENTITY["serial"] not in json.dumps(captured)
    with Node(simulate(captured).settings) as node:
        snapshot = node.snapshot(costly=True, wait=30)
    (card,) = snapshot.map
    assert card.identity == {**IDENTITY, "serial": card.serial}
    assert {name: snapshot.samples[card.uuid].values[name] for name in SICK} == SICK


def test_a_jetson_is_one_gpu_with_both_numbers(simulate):
    node = simulate({"cards": [{"model": "rtx3090", "integrated": True, "bus_id": "0000:00:00.0"}]})
    listing = node.json("list")
    (gpu,) = listing["gpus"]
    assert (gpu["uuid"], gpu["state"], listing["conflicts"]) == (node.cards[0].uuid, "ok", [])
    assert [gpu["index"][name] for name in ("nvml", "nvidia_smi", "torch")] == [0, 0, 0]
    assert node.json("resolve", "--torch", "0", "--to", "nvml")["values"] in ([0], ["0"])
    assert node.json("capture")["cards"][0]["readings"]["power_watts"] > 0

import contextlib
import json
import random
import threading

import pytest

from tests.support import gisagent

pytestmark = pytest.mark.torch


def verified(node, **options):
    done = node.run("list", "--verify", "--json", **options)
    return done.returncode, [gpu["verification"] for gpu in json.loads(done.stdout)["gpus"]]


@contextlib.contextmanager
def restless_neighbour(node):
    stop, draw = threading.Event(), random.Random(0)

    def churn():
        while not stop.wait(0.01):
            for pid, card in enumerate(node.cards, 5_000_001):
                node.simulation.set_load(card.uuid, pid, 1.0, draw.randrange(2_000) << 21)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_old_torch_is_proven_by_allocation_beside_a_busy_neighbour(node):
    node.simulation.inject("worker_fault", fault="old-torch")
    with restless_neighbour(node):
        status, found = verified(node)
    assert status == 0
    assert [(each["result"], each["torch_uuid"]) for each in found] == [("confirmed", None)] * 3
    assert [each["allocation_seen_on"] for each in found] == [card.uuid for card in node.cards]


@pytest.mark.parametrize("faults", [["other-order"], ["other-order", "old-torch"]])
def test_a_torch_that_numbers_the_cards_otherwise_is_found_out(node, faults):
    for fault in faults:
        node.simulation.inject("worker_fault", fault=fault)
    status, found = verified(node)
    assert (status, [each["result"] for each in found]) == (
        1,
        ["mismatch", "mismatch", "confirmed"],
    )
    assert found[0]["allocation_seen_on"] == node.cards[1].uuid


def test_only_what_this_process_may_use_is_verified(node):
    done = node.run("list", "--verify", env={"CUDA_VISIBLE_DEVICES": "2"})
    (line,) = [line for line in done.stdout.splitlines() if "confirmed" in line]
    assert done.returncode == 0
    assert line.startswith("cuda:0 is")
    assert "0000:01:00.0" in line


def test_a_mig_slice_is_verified(simulate):
    gpus = simulate("mig").json("list", "--verify")["gpus"]
    (part,) = [part for gpu in gpus for part in gpu["mig"] if part["index"]["torch"] is not None]
    assert part["verification"]["allocation_seen_on"] == part["uuid"]


@pytest.mark.gpu
def test_torch_confirms_the_map_on_a_real_gpu():
    done = gisagent("list", "--verify")
    assert (done.returncode, "confirmed by" in done.stdout) == (0, True), done.stdout + done.stderr

"""`gisagent health` gives its answer when a card, the driver, DCGM or the daemon does not."""

import os
import signal

import pytest

from tests.health.test_command import health, until

pytestmark = pytest.mark.slow

NODE = {"cards": [{"model": "h200"}] * 2, "dcgm": {}}


def test_a_card_that_hangs_fails_and_its_neighbour_does_not(simulate, serve):
    node = simulate(NODE)
    node.simulation.inject("hang", node.cards[1].uuid)
    assert health(node) == (1, [[], ["unresponsive"]])
    # DCGM hangs with the card, so the fixture must not wait for it to come up.
    daemon = serve(ready=False)
    daemon.until_value("gpu_problem", 1, uuid=node.cards[1].uuid, reason="unresponsive")
    assert daemon.get("/ready").status == 200
    until(node, 1, [[], ["unresponsive"]])


def test_a_frozen_host_engine_is_no_fault_of_the_cards(simulate):
    node = simulate(NODE)
    node.simulation.inject("dcgm_frozen")
    assert health(node) == (0, [[], []])


def test_a_hung_driver_is_found_though_the_daemon_hangs_too(simulate, serve):
    node = simulate(NODE)
    daemon = serve()
    os.kill(daemon.process.pid, signal.SIGSTOP)
    try:
        node.simulation.inject("driver_hang")
        done = node.run("health", "--brief")
    finally:
        os.kill(daemon.process.pid, signal.SIGCONT)
    assert done.returncode == 1
    assert "driver calls for the card do not return" in done.stdout
    assert "the daemon did not answer" in done.stderr

"""A card that answers slowly is healthy, and is read."""

import threading
import time
from concurrent.futures import Future
from dataclasses import replace

import pytest

from gisagent.node.node import Node
from gisagent.node.nvml import NvmlClient


@pytest.fixture
def replies():
    return []


@pytest.fixture
def slow_node(simulate, monkeypatch, replies):
    """The test lets the first reply go. Each later one misses an ordinary round's deadline."""
    read = NvmlClient.read

    def read_slowly(*arguments):
        late = Future()
        reply = threading.Timer(0.3, late.set_result, [read(*arguments).result()])
        if replies:
            reply.start()
        replies.append(reply)
        return late

    monkeypatch.setattr(NvmlClient, "read", read_slowly)
    monkeypatch.setattr("gisagent.node.node.ROUND_SECONDS", 0)
    for limit in ("_SLOW_CARD_SECONDS", "UNRESPONSIVE_SECONDS"):
        monkeypatch.setattr(f"gisagent.node.sampler.{limit}", 60)
    with Node(replace(simulate("h100").settings, dcgm_host="off")) as node:
        node.map()
        yield node


def test_a_card_whose_reply_came_late_gets_more_time_in_the_next_round(slow_node, replies):
    slow_node.snapshot()
    replies[0].start()
    replies[0].join()
    (sample,) = slow_node.snapshot().samples.values()
    assert {"power_watts", "correctable_ecc_errors"} <= sample.fresh


def test_a_jobs_last_reading_waits_for_a_card_that_is_still_answering(slow_node, replies):
    slow_node.snapshot()
    replies[0].start()
    asked = time.monotonic()
    (sample,) = slow_node.snapshot(everything=True, wait=60).samples.values()
    assert sample.monotonic >= asked and "energy_joules" in sample.fresh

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
    """Each reply comes after the deadline of an ordinary round."""
    read = NvmlClient.read

    def read_slowly(*arguments):
        late = Future()
        threading.Timer(0.3, late.set_result, [read(*arguments).result()]).start()
        replies.append(late)
        return late

    monkeypatch.setattr(NvmlClient, "read", read_slowly)
    monkeypatch.setattr("gisagent.node.node.ROUND_SECONDS", 0)
    with Node(replace(simulate("h100").settings, dcgm_host="off")) as node:
        node.map()
        yield node


def test_a_card_whose_reply_came_late_gets_more_time_in_the_next_round(slow_node, replies):
    slow_node.snapshot()
    replies[-1].result()
    (sample,) = slow_node.snapshot().samples.values()
    assert {"power_watts", "correctable_ecc_errors"} <= sample.fresh


def test_a_jobs_last_reading_waits_for_a_card_that_is_still_answering(slow_node):
    slow_node.snapshot()
    asked = time.monotonic()
    (sample,) = slow_node.snapshot(everything=True, wait=60).samples.values()
    assert sample.monotonic >= asked and "energy_joules" in sample.fresh

from concurrent.futures import Future
from dataclasses import replace

import pytest

from gisagent.node.control import Peer
from gisagent.node.node import Node
from gisagent.tracking.tracker import JobTracker
from tests.tracking.scene import PID


class Tracking:
    """The daemon's tracker without its loop, so that a test decides when each round is."""

    def __init__(self, settings):
        self.warnings = []
        self.node = Node(settings)
        self.tracker = JobTracker(settings, self.node, self.warnings.append)
        self.round()

    def round(self):
        self.snapshot = self.node.snapshot(detail=self.tracker.detail, everything=True, wait=60)
        self.tracker.observe(self.snapshot, full=True)
        return self.jobs

    @property
    def jobs(self):
        return {row.job_id: row for row in self.tracker.view.jobs}

    def ask(self, caller, op, pid=PID + 999, **arguments):
        reply = self.tracker.handle(op, arguments, Peer(pid, caller, caller))
        return reply.result(60) if isinstance(reply, Future) else reply

    def close(self):
        self.tracker.close()
        self.node.close()


@pytest.fixture
def tracking(monkeypatch):
    # As patient as a round: the next one would pass over a card that still owes an answer.
    monkeypatch.setattr("gisagent.tracking.tracker.HOOK_READING_SECONDS", 60)
    monkeypatch.setattr("gisagent.node.node.ROUND_SECONDS", 60)
    started = []

    def start(node, **settings):
        started.append(Tracking(replace(node.settings, **settings)))
        return started[-1]

    yield start
    for each in started:
        each.close()

"""A collector that was stopped blames no card, and can still be released."""

import os
import signal
from dataclasses import replace

from gisagent.node import sampler
from gisagent.node.node import Node
from tests.jobs.jobs_support import state
from tests.support import eventually


def test_a_call_that_waited_for_a_stopped_collector_is_not_a_hang(node, monkeypatch):
    monkeypatch.setattr(sampler, "UNRESPONSIVE_SECONDS", 0)
    with Node(replace(node.settings, dcgm_host="off")) as opened:
        opened.snapshot(wait=60)
        os.kill(collector := opened._nvml._child.pid, signal.SIGSTOP)
        eventually(lambda: state(collector) == "T")
        seen = set()

        def noticed():
            gpu_map = opened.snapshot(wait=0.05).map
            seen.update(gpu.state for gpu in gpu_map)
            return gpu_map.sources["nvml"].reason

        assert "is stopped" in eventually(noticed)
        assert seen == {"ok"}
        assert opened.release()
        assert len(opened.snapshot(wait=60).samples) == 3

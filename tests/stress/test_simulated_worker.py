"""The speeds that a simulated card gives its worker."""

import sys

import pytest

from gisagent.simulator.state import is_running
from gisagent.stress.simulated_worker import SimulatedWorker
from gisagent.stress.worker.protocol import Duty, Totals, WorkerPlan
from tests.support import eventually

pytestmark = pytest.mark.slow


def test_totals_that_are_read_after_the_workers_exit_have_the_speed_of_its_load(simulate):
    node = simulate("server")
    plan = WorkerPlan("load", duration=1)
    worker = SimulatedWorker(sys.executable, plan, [node.cards[0].uuid], node.simulation)
    try:
        worker.order(Duty(1))
        hertz = node.simulation.readings(node.cards[0])["sm_clock_hertz"]
        eventually(lambda: not is_running(worker.pid))
        eventually(lambda: node.simulation.process(worker.pid) is None)
        worker.order(Duty(1))
        done = eventually(
            lambda: (
                isinstance(reply := worker.receive(1), Totals) and reply.state == "done" and reply
            )
        )
    finally:
        worker.kill()
    assert hertz > node.simulation.readings(node.cards[0])["sm_clock_hertz"]
    assert done.units.flops_per_second == pytest.approx(550e12 * hertz / 1.98e9)

"""A stress run is recorded, kept and cleaned up as any job is."""

import pytest

from gisagent.simulator.dcgm.engine import HostEngine
from tests.stress.support import ONE, stress, under_load

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_workers")]


def test_its_records_are_kept_within_the_retention(simulate):
    node = simulate(ONE)
    for name in "abc":
        stress(node, "--id", name, duration="0.2", env={"GISAGENT_MAX_JOB_RECORDS": "2"})
    assert [job["job"]["id"] for job in node.json("job", "list")["jobs"]] == ["b", "c"]


def test_behind_a_slow_engine_it_leaves_no_dcgm_job(simulate):
    node = simulate({**ONE, "dcgm": {"version": "4.6.0", "host_engine": True}})
    engine = HostEngine(node.simulation)
    with under_load(node, "--dcgm-group") as run:
        assert engine.jobs()
        node.simulation.inject("dcgm_frozen")
        run.process.terminate()
        run.wait_for("for DCGM to remove")
        node.simulation.clear_fault("dcgm_frozen")
        run.finish()
    assert (engine.groups(), engine.jobs()) == ({}, [])

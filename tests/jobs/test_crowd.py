"""A crowd of jobs on one node. It takes every core for minutes, so nothing runs beside it."""

import pytest

from gisagent.simulator.dcgm.engine import HostEngine
from tests.jobs.jobs_support import PIPES, processes, records
from tests.support import eventually

pytestmark = [
    pytest.mark.rig,
    pytest.mark.alone,
    pytest.mark.usefixtures("tidy"),
]


def test_a_hundred_jobs_at_once_each_keep_their_record(node):
    options = ["--dcgm-group", "--uuid", node.cards[0].uuid, "--interval", "5"]
    jobs = [
        node.start("job", "run", "--id", n, *options, "sh", "-c", f"cat; exit {n}", **PIPES)
        for n in range(100)
    ]
    eventually(lambda: len(list(node.folder.glob("gisagent-*.json"))) == 100, 600)
    for job in jobs:
        job.stdin.close()
    assert [job.wait() for job in jobs] == list(range(100))
    eventually(lambda: not processes(), 240)
    ended = {record["job"]["id"]: record["job"]["exit_code"] for record in records(node.folder)}
    assert ended == {str(n): n for n in range(100)}
    engine = HostEngine(node.simulation)
    assert (engine.groups(), engine.jobs()) == ({}, [])

"""Under a job, the daemon reads the costly energy counter only where a record depends on it."""

import time
from types import SimpleNamespace

import pytest

from gisagent.records.store import RecordStore
from gisagent.tracking import registry
from tests.support import eventually
from tests.tracking.scene import PID, slurm

pytestmark = pytest.mark.slow


@pytest.fixture
def node(simulate):
    return simulate("server")


def plain_round(daemon, uuid):
    """As the daemon's loop takes it. True if the counter was read."""
    tracker = daemon.tracker
    spared = tracker.plan_round()
    daemon.snapshot = daemon.node.snapshot(detail=tracker.detail, spare_energy=spared, wait=60)
    tracker.observe(daemon.snapshot)
    return "energy_joules" in daemon.snapshot.samples[uuid].fresh


def test_the_counter_is_read_for_each_record_that_is_written_and_not_between(
    node, tracking, monkeypatch
):
    uuid, now, written = node.cards[0].uuid, 0, []
    monkeypatch.setattr(registry, "time", SimpleNamespace(monotonic=lambda: now, time=time.time))
    monkeypatch.setattr(RecordStore, "keep", lambda _, report: written.append(now))
    # However slow this machine is, the counter's own cadence does not come up.
    frozen = time.monotonic()
    monkeypatch.setattr("gisagent.node.sampler.time", SimpleNamespace(monotonic=lambda: frozen))
    node.simulation.set_load(uuid, PID, 1, cgroup=slurm(1))
    daemon, read = tracking(node), []
    for now in range(1, 25):
        read += [now] * plain_round(daemon, uuid)
    assert read == written[1:] == [8, 16, 24]


def test_the_counter_of_a_card_that_processes_divide_is_read_in_every_round(node, tracking):
    uuid = node.cards[0].uuid
    for job in (1, 2):
        node.simulation.set_load(uuid, PID + job, 0.5, cgroup=slurm(job))
    daemon = tracking(node)
    assert all(plain_round(daemon, uuid) for _ in range(5))


def test_a_jobs_energy_is_the_counters_while_it_runs_and_at_its_end(node, tracking):
    uuid = node.cards[0].uuid
    node.simulation.set_load(uuid, PID, 1, cgroup=slurm(1))
    daemon = tracking(node)
    first = daemon.snapshot.samples[uuid].values["energy_joules"]

    def so_far():
        plain_round(daemon, uuid)
        (gpu,) = daemon.tracker.report("1").gpus
        return gpu.seconds > 3 and gpu

    running = eventually(so_far)
    assert (running.energy_source, running.estimated, running.unseen_seconds) == ("counter", (), {})
    node.simulation.clear_load(PID)
    daemon.round()
    (ended,) = eventually(lambda: (r := daemon.tracker.report("1")).job.complete and r).gpus
    counted = daemon.snapshot.samples[uuid].values["energy_joules"] - first
    assert (ended.energy_joules, ended.estimated) == (pytest.approx(counted, abs=0.01), ())
    assert ended.energy_share_joules == pytest.approx(counted, abs=0.01)

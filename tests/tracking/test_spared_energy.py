"""Under a job, the daemon reads the costly energy counter only every few seconds."""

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
    return was_read(daemon, uuid)


def was_read(daemon, uuid):
    return "energy_joules" in daemon.snapshot.samples[uuid].fresh


def until_spared(daemon, uuid):
    eventually(lambda: not plain_round(daemon, uuid))


def test_the_counters_of_a_jobs_cards_are_read_together_in_every_fourth_round(
    node, tracking, monkeypatch
):
    # However slow this machine is, the counter's own cadence does not come up.
    monkeypatch.setattr("gisagent.node.sampler._EARLY", 1e6)
    # Nor does a record's turn.
    monkeypatch.setattr(registry, "time", SimpleNamespace(monotonic=lambda: 0, time=time.time))
    first, second = (card.uuid for card in node.cards[:2])
    node.simulation.set_load(first, PID, 1, cgroup=slurm(1))
    daemon = tracking(node)
    until_spared(daemon, first)
    node.simulation.set_load(second, PID + 1, 1, cgroup=slurm(1))
    plain_round(daemon, second)
    until_spared(daemon, second)
    clock = SimpleNamespace(now=time.monotonic(), time=time.time)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr("gisagent.node.node.time", clock)

    def a_second_later():
        clock.now += 1
        time.sleep(0.11)  # The counter must move.
        return plain_round(daemon, first), was_read(daemon, second)

    eventually(lambda: all(a_second_later()))
    assert [a_second_later() for _ in range(8)] == ([(False, False)] * 3 + [(True, True)]) * 2


def test_with_a_long_interval_the_counter_is_read_in_every_round(node, tracking):
    uuid = node.cards[0].uuid
    node.simulation.set_load(uuid, PID, 1, cgroup=slurm(1))
    daemon = tracking(node, interval=2)
    eventually(lambda: plain_round(daemon, uuid) and daemon.tracker.report("1").gpus[0].seconds > 1)
    assert all(plain_round(daemon, uuid) for _ in range(4))


def test_a_record_whose_turn_has_come_waits_for_the_counter(node, tracking, monkeypatch):
    uuid, now, written = node.cards[0].uuid, 0, []
    monkeypatch.setattr(registry, "time", SimpleNamespace(monotonic=lambda: now, time=time.time))
    monkeypatch.setattr(RecordStore, "keep", lambda _, report: written.append(report))
    node.simulation.set_load(uuid, PID, 1, cgroup=slurm(1))
    daemon = tracking(node)
    until_spared(daemon, uuid)
    now = 8
    daemon.tracker.observe(daemon.snapshot)
    assert len(written) == 1
    assert plain_round(daemon, uuid)
    assert len(written) == 2


def test_the_counter_is_read_until_it_has_grown_on_a_card_that_the_job_opens_later(node, tracking):
    first, second = (card.uuid for card in node.cards[:2])
    node.simulation.set_load(first, PID, 1, cgroup=slurm(1))
    daemon = tracking(node)
    node.simulation.set_load(second, PID + 1, 1, cgroup=slurm(1))
    plain_round(daemon, second)
    assert plain_round(daemon, second)
    until_spared(daemon, second)
    assert daemon.tracker.report("1").gpus[1].energy_source == "counter"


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


def test_the_power_that_stands_in_does_not_raise_a_jobs_series(node, tracking):
    uuid = node.cards[0].uuid
    node.simulation.set_load(uuid, PID, 1, cgroup=slurm(1))
    daemon = tracking(node)
    until_spared(daemon, uuid)

    def growth_in_a_spared_round():
        (before,) = daemon.tracker.view.jobs[0].gpus
        time.sleep(0.11)
        spared = not plain_round(daemon, uuid)
        return spared and [daemon.tracker.view.jobs[0].gpus[0].energy_joules - before.energy_joules]

    assert eventually(growth_in_a_spared_round) == [0]

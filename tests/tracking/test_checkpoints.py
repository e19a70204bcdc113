"""When the daemon writes its running jobs, and what it clears away of a killed daemon's writes."""

import os
import random
import threading
import time
from collections import Counter, defaultdict
from itertools import pairwise
from types import SimpleNamespace

import pytest

from gisagent.records.store import RecordStore
from gisagent.simulator.spec import Load
from gisagent.tracking import registry
from gisagent.tracking.checkpoints import CheckpointSchedule
from gisagent.util.files import replace_file
from tests.tracking.scene import PID, slurm

pytestmark = pytest.mark.slow


@pytest.fixture
def checkpoints(node, tracking, monkeypatch):
    """When each of some jobs that begin together is written, given the times of the rounds."""

    def run(jobs, rounds, **settings):
        now, written = 0, defaultdict(list)
        monkeypatch.setattr(
            registry, "time", SimpleNamespace(monotonic=lambda: now, time=time.time)
        )
        monkeypatch.setattr(
            RecordStore, "keep", lambda _, report: written[report.job.id].append(now)
        )
        uuid = node.cards[0].uuid
        node.simulation.set_loads(
            Load(uuid, PID + n, 0.01, cgroup=slurm(n + 1)) for n in range(jobs)
        )
        daemon = tracking(node, **settings)
        for now in rounds:  # noqa: B007 (the clock reads it)
            daemon.round()
        assert len(written) == jobs
        return [*map(list, written.values())]

    return run


def test_jobs_that_begin_together_are_written_in_turns_and_each_every_8_s(checkpoints):
    written = checkpoints(32, range(1, 25))
    for times in written:
        assert max(b - a for a, b in pairwise([0, *times, 24])) <= 8
    assert set(Counter(second for times in written for second in times if second).values()) == {4}


def test_the_turns_outlast_rounds_that_jitter_and_a_pause(checkpoints):
    jitter = random.Random(1)
    written = checkpoints(16, (n + jitter.random() / 100 for n in (*range(1, 30), *range(50, 150))))
    # Two have each turn, and those of the turn before may be a round late.
    assert max(Counter(time for times in written for time in times if time > 51).values()) <= 4


@pytest.mark.parametrize("interval", [2, 3, 5, 7, 9])
def test_no_interval_under_10_s_leaves_a_record_10_s_short(checkpoints, interval):
    jitter = random.Random(interval)
    rounds = [n * interval + jitter.random() / 100 for n in range(1, 16)]
    for times in checkpoints(8, rounds, interval=interval):
        assert max(b - a for a, b in pairwise([*times, rounds[-1]])) < 10


def test_a_record_that_can_be_written_only_in_every_second_round_is_never_10_s_short():
    jitter, schedule, job = random.Random(1), CheckpointSchedule(1), threading.Event()
    rounds = (n + jitter.random() / 40 for n in range(0, 2_000, 2))
    written = [now for now in rounds if schedule.is_due(job, now)]
    assert max(b - a for a, b in pairwise(written)) < 9.5


def test_the_drafts_of_a_killed_daemon_are_removed_and_nothing_else(node, tmp_path, monkeypatch):
    folder = node.settings.state_folder / "daemon-jobs"
    places = (folder, folder / "41-0", folder / "42-0", tmp_path / "elsewhere")
    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", lambda *_: None)
        for place in places:
            place.mkdir(parents=True)
            replace_file(place / "gisagent-41.json", "{")
    (folder / "42-0/.notes.tmp").touch()
    (folder / "link").symlink_to(places[-1])
    store = RecordStore(folder, pytest.fail, of_daemon=True)
    store.apply_retention(node.settings)
    store.flush(60)
    assert sorted(os.listdir(folder)) == ["42-0", "link"]
    assert os.listdir(folder / "42-0") == [".notes.tmp"]
    assert len(os.listdir(places[-1])) == 1

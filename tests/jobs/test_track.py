"""`gisagent.track` in a program."""

import os
import subprocess
import sys
import threading

import pytest

import gisagent
from gisagent.jobs import track
from gisagent.jobs.recorder import Recorder
from gisagent.records import store
from tests.jobs.jobs_support import processes, records
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("tidy")


def test_a_block_is_recorded_with_its_own_process_and_writes_no_file(node, monkeypatch):
    monkeypatch.chdir(node.folder)
    card = gisagent.resolve(torch=0).uuid
    with gisagent.track("epoch-1", torch=0, interval=0.05) as job:
        node.simulation.set_load(card, os.getpid(), memory_bytes=2**30)
        eventually(lambda: job.report.gpus[0].processes)
        assert not job.report.job.complete
    (gpu,) = job.report.gpus
    assert (job.report.job.id, job.report.job.complete, gpu.uuid) == ("epoch-1", True, card)
    assert [process.pid for process in gpu.processes] == [os.getpid()]
    assert job.report.total.energy_joules > 0
    assert list(node.folder.iterdir()) == []
    eventually(lambda: not processes())


def test_blocks_nest_and_overlap(node):
    first, second = (gisagent.track("same", cuda=[0, 1], output=node.folder) for _ in range(2))
    with gisagent.track("all") as outer:
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
    assert [len(job.report.gpus) for job in (outer, first, second)] == [3, 2, 2]
    assert outer.report.job.seconds > max(first.report.job.seconds, second.report.job.seconds)
    assert [record["job"]["complete"] for record in records(node.folder)] == [True, True]


def test_an_exception_passes_through_and_the_report_stands(node):
    with pytest.raises(KeyError), gisagent.track() as job:
        raise KeyError
    assert job.report.job.complete
    assert "The block was ended by KeyError." in job.report.notes


def test_with_no_driver_the_block_runs_and_the_energy_is_unknown(node, caplog):
    node.simulation.inject("no_driver")
    with gisagent.track() as job:
        pass
    assert job.report.total.energy_joules is None
    assert "no GPU to record" in job.report.notes[0]
    assert "no GPU to record" in caplog.text


@pytest.mark.parametrize(
    "usage",
    [
        {"torch": 9},
        {"torhc": 0},
        {"torch": []},
        {"interval": "x"},
        {"torch": None},
        {"cuda": 0.5},
        {"output": 3},
    ],
)
def test_bad_usage_raises_before_the_block(node, monkeypatch, usage):
    # Only the map can refuse a number, and a block begins without one that is slow to come.
    monkeypatch.setattr(track, "_patience", lambda: 60)
    with pytest.raises(gisagent.GisagentError), gisagent.track(**usage):
        pytest.fail("the block ran")
    eventually(lambda: not processes())


def test_a_block_waits_for_neither_a_hung_driver_nor_a_hung_disk(node, monkeypatch):
    driver, disk, start = threading.Event(), threading.Event(), Recorder.start
    monkeypatch.setattr(Recorder, "start", lambda self: driver.wait() and start(self))
    monkeypatch.setattr(store, "replace_file", lambda *_, **__: disk.wait())
    monkeypatch.setattr("gisagent.jobs.recorder.LAST_WRITE_SECONDS", None)
    monkeypatch.setattr(track, "LONGEST_SECONDS", 0.1)
    with gisagent.track(output=node.folder) as job:
        driver.set()
        eventually(lambda: job.report.total.energy_joules)
    disk.set()
    assert job.report.job.complete
    eventually(lambda: not processes())


def test_a_forked_worker_that_leaves_the_block_ends_nothing(node):
    program = """
import os, sys, time, gisagent, gisagent.jobs.track
# A first reading that the block did not wait for would be noted.
gisagent.jobs.track._patience = lambda: 60
with gisagent.track(interval=0.05) as job:
    if os.fork() == 0:
        sys.exit()
    os.wait()
    samples = job.report.total.samples
    while job.report.total.samples < samples + 9:
        time.sleep(0.05)
print(job.report.job.complete, job.report.notes)
"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    assert said == "True ()\n"

"""A program that uses `track()` never meets our processes among its children."""

import os
import signal
import subprocess
import sys

import pytest

from gisagent.sources import machine
from gisagent.util import processes as helpers
from tests.jobs.jobs_support import processes, send, state
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("tidy")

PROGRAM = """
import os, signal, sys, time, gisagent, gisagent.jobs.track
from gisagent.settings import load_settings
from gisagent.simulator.simulation import Simulation
gisagent.jobs.track._patience = lambda: 60
signal.alarm(60)

def strangers():
    if (own := os.fork()) == 0:
        os._exit(0)
    reaped = set()
    try:
        while True:
            reaped.add(os.wait()[0])
    except ChildProcessError:
        return reaped ^ {own}

with gisagent.track(interval=0.05, dcgm_group=True) as job:
    print(strangers())
    simulation = Simulation.open(load_settings())
    simulation.inject("crash")
    simulation.set_load(job.report.gpus[0].uuid, os.getpid())
    while not job.report.gpus[0].processes:
        time.sleep(0.05)
    with gisagent.track():
        print(strangers())
print(job.report.job.complete, strangers())
"""


def test_waiting_for_every_child_ends_also_after_a_collector_was_replaced(node):
    said = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=120)
    assert said == "set()\nset()\nTrue set()\n"
    eventually(lambda: not processes())


def test_a_program_that_adopts_orphans_is_left_no_zombie(node):
    program = """
import ctypes, os, threading, gisagent
ctypes.CDLL(None).prctl(36, 1)
with gisagent.track() as job:
    pass
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
print(job.report.total.samples > 0, flush=True)
os.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert done.stdout == b"True\n"
    assert b"No child processes" in done.stderr


def test_a_detached_probe_gives_its_output_and_status_and_is_killed_when_late(monkeypatch):
    with helpers.detached():
        script = "echo $PPID $WORD; ls /proc/self/fd >&2; exit 4"
        status, output = machine._run(["/bin/sh", "-c", script], {"WORD": "given"})
        parent, *rest = output.split()
        assert (status, rest) == (4, ["given", "0", "1", "2", "3"])  # The last is that of ls.
        assert int(parent) != os.getpid()
        with pytest.raises(FileNotFoundError, match="/nowhere"):
            machine._run(["/nowhere"], {})
        monkeypatch.setattr(machine, "PROBE_SECONDS", 0.05)
        with pytest.raises(TimeoutError):
            machine._run(["/bin/sleep", "1000"], os.environ)
        eventually(lambda: not machine.Machine().probing)
    eventually(lambda: not processes())


def test_a_detached_process_can_be_killed_after_the_block():
    with helpers.detached():
        process = helpers.start(["/bin/sleep", "1000"], os.environ)
    assert process.poll() is None
    process.kill()
    assert (eventually(process.poll), state(process.pid)) == (-signal.SIGKILL, None)
    eventually(lambda: not processes())


def test_a_launcher_that_was_killed_is_replaced():
    with helpers.detached():
        send(processes())
        eventually(lambda: not processes())
        assert machine._run(["/bin/echo", "again"], {}) == (0, "again\n")

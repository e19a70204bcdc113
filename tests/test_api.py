"""gisagent.gpus() runs inside other people's programs."""

import ctypes
import os
import subprocess
import sys

import pytest

import gisagent
from gisagent.settings import load_settings
from gisagent.simulator.cuda import SimulatedCuda
from gisagent.sources.machine import Machine


@pytest.mark.parametrize(
    "habit",
    [
        "import socket; socket.setdefaulttimeout(0)",
        "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
        "import timeit; sys.argv[0] = timeit.__file__",
        "import pynvml; sys.argv[0] = pynvml.__file__",
        "sys.path.insert(0, './'); open('pynvml.py', 'x').close()",
    ],
)
def test_a_programs_habits_cost_no_source(node, tmp_path, habit):
    program = f"import os, sys, gisagent\n{habit}\n"
    program += "print(*{source.state for source in gisagent.gpus().sources.values()})"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"up\n"


def test_it_leaves_no_child_descriptor_or_warning():
    program = """
import gc, os, threading, gisagent
before = os.listdir("/proc/self/fd")
gisagent.gpus()
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
gc.collect()
assert os.listdir("/proc/self/fd") == before
try:
    os.wait()
except ChildProcessError:
    print("no child")
"""
    done = subprocess.run([sys.executable, "-X", "dev", "-c", program], capture_output=True)
    assert (done.stdout, done.stderr) == (b"no child\n", b"")


def test_a_collector_that_cannot_start_says_why(node, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    assert "/nowhere/python" in gisagent.gpus().sources["nvml"].reason


def test_a_user_without_a_home_gets_no_folder_called_tilde(monkeypatch):
    for name in ("GISAGENT_STATE_DIR", "XDG_STATE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("getuid", "geteuid"):
        monkeypatch.setattr(os, name, lambda: 1_987_654)
    assert load_settings().state_folder.is_absolute()


@pytest.mark.case("I8")
def test_a_started_cuda_is_asked_without_loading_or_starting_anything(node, monkeypatch):
    cuda, modes = SimulatedCuda(node.simulation, {"CUDA_VISIBLE_DEVICES": "2"}), []
    cuda.cuInit(0)
    cuda.cuInit = None
    monkeypatch.setattr(ctypes, "CDLL", lambda name, mode: modes.append(mode) or cuda)
    assert [d["bus_id"] for d in Machine().ask_started_cuda()["devices"]] == ["0000:01:00.0"]
    assert modes == [os.RTLD_NOLOAD]

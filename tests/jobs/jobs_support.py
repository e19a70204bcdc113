"""What the tests of the ways into a recording share."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from gisagent.node.control import request
from gisagent.util.errors import UnavailableError
from tests.support import eventually

LOAD = [sys.executable, str(Path(__file__).with_name("load.py"))]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def records(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("gisagent-*.json"))]


def finished(folder, count=1):
    """The folder's records, once so many are complete."""
    eventually(lambda: sum(record["job"]["complete"] for record in records(folder)) >= count, 240)
    return records(folder)


def answers(settings):
    """Whether the daemon is ready."""
    try:
        return request(settings, "status")["ready"]
    except UnavailableError:
        return False


def uuids(report):
    return {gpu["uuid"] for gpu in report["gpus"]}


def state(pid):
    """As ps shows it; None for a process that has ended."""
    with contextlib.suppress(OSError):
        letter = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0].decode()
        return None if letter in "ZX" else letter
    return None


def processes():
    """The command line of each live process that this test has started, however far removed.

    They are told by the state folder in their environment, which is this test's alone.
    """
    mark = f"GISAGENT_STATE_DIR={os.environ['GISAGENT_STATE_DIR']}".encode()
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (folder / "environ").read_bytes().split(b"\0") and state(folder.name):
                words = (folder / "cmdline").read_bytes().decode(errors="replace")
                found[int(folder.name)] = words.replace("\0", " ").strip()
    found.pop(os.getpid(), None)
    return found


def titled(title):
    return [pid for pid, words in processes().items() if words.startswith(title)]


def send(pids, number=signal.SIGKILL):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

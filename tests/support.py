"""What tests drive: the real command line, on a simulated node."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from gisagent.jobs.launch.reservations import Reservations, _libc
from gisagent.settings import load_settings

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
GISAGENT = [sys.executable, "-m", "gisagent"]
IPC_RMID = 0


def gisagent(*arguments, env=None, timeout=180, **options):
    """Run a command to its end. Whatever its status, it must not have crashed."""
    done = subprocess.run(
        [*GISAGENT, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert "Traceback (most recent call last)" not in done.stderr, done.stderr
    return done


def eventually(condition, seconds=60):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


class SimulatedNode:
    """Sets the variables that put this process, and all it starts, on one simulated node."""

    def __init__(self, node, monkeypatch, folder, state):
        from gisagent.simulator.simulation import Simulation

        if isinstance(node, dict):
            path = state / f"node-{len(list(state.glob('node-*')))}.json"
            path.write_text(json.dumps({"format_version": 1, **node}))
            node = path
        monkeypatch.setenv("GISAGENT_SIMULATE_NODE", str(node))
        monkeypatch.delenv("GISAGENT_DCGM_HOST", raising=False)
        self.folder = folder
        self.settings = load_settings()
        self.simulation = Simulation.open(self.settings)
        self.cards = self.simulation.spec.cards

    def run(self, *arguments, **options):
        return gisagent(*arguments, **{"cwd": self.folder, **options})

    def json(self, *arguments, **options):
        done = self.run(*arguments, "--json", **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def start(self, *arguments, env=None, **options):
        """Start a command in the background; the test must end it."""
        return subprocess.Popen(
            [*GISAGENT, *map(str, arguments)],
            env={**os.environ, **(env or {})},
            **{"cwd": self.folder, "text": True, **options},
        )


def remove_reservations(settings, uuids):
    """The kernel would keep a simulated node's semaphores until a reboot."""
    reservations = Reservations(settings)
    for name in ("lock", *uuids):
        if (found := _libc.semget(reservations.key(name), 0, 0)) >= 0:
            _libc.semctl(found, 0, IPC_RMID)


def check_golden(path, text):
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text(), "if the change is meant, run this test with UPDATE_GOLDEN=1"

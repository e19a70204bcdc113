import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import SimulatedNode, remove_reservations
from tests.turns import Turns

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

pytest_plugins = ["tests.daemon.fixtures", "tests.sources.dcgm_fixtures"]

_STEERING = ("GISAGENT_", "SLURM", "CUDA_VISIBLE", "CUDA_DEVICE", "DCGM_EXPORTER_", "NODE_NAME")


def pytest_addoption(parser):
    parser.addoption("--rigs", action="store_true", help="also run the tests marked 'rig'")
    parser.addoption("--quick", action="store_true", help="only fast tests that need no torch")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # Each worker's temporary folder lies in that of the run.
        folder, given = Path(config.option.basetemp).parent, config.workerinput
        worker = int(given["workerid"].removeprefix("gw"))
        config.pluginmanager.register(Turns(folder, worker, given["workercount"]))


def pytest_ignore_collect(collection_path, config):
    """This file imports torch, so its marker would be read too late."""
    return (config.getoption("--quick") and collection_path.match("stress/test_worker.py")) or None


def pytest_collection_modifyitems(config, items):
    left_out = set() if config.getoption("--rigs") else {"rig"}
    if config.getoption("--quick"):
        left_out |= {"torch", "slow", "gpu", "dcgm"}
    marked = [item for item in items if left_out & {mark.name for mark in item.iter_markers()}]
    config.hook.pytest_deselected(items=marked)
    items[:] = [item for item in items if item not in marked]
    if not os.path.exists("/dev/nvidiactl"):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """``./test &`` and nohup ignore these. A program inherits that, but not a handler."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def short_tmp():
    """A folder whose path is short enough for Unix sockets."""
    folder = Path(tempfile.mkdtemp(prefix="gis"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, short_tmp):
    """No test meets the machine's own state, daemon or host engine."""
    for name in [name for name in os.environ if name.startswith(_STEERING)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GISAGENT_STATE_DIR", str(short_tmp / "state"))
    monkeypatch.setenv("GISAGENT_SOCKET", str(short_tmp / "control.sock"))
    monkeypatch.setenv("GISAGENT_DCGM_HOST", "off")
    monkeypatch.setenv("GISAGENT_NODE_NAME", "node1")


@pytest.fixture
def simulate(monkeypatch, tmp_path, short_tmp):
    """``simulate("server")`` or ``simulate({...})`` puts this test on a simulated node."""
    nodes = []

    def start(node="workstation"):
        nodes.append(SimulatedNode(node, monkeypatch, tmp_path, short_tmp))
        return nodes[-1]

    yield start
    for each in nodes:
        gpus = (gpu for card in each.cards for gpu in (card, *card.slices))
        remove_reservations(each.settings, [gpu.uuid for gpu in gpus])


@pytest.fixture
def node(simulate):
    return simulate()

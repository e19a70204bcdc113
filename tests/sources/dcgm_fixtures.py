import contextlib
import subprocess

import pytest

from gisagent.node.dcgm import DcgmClient
from gisagent.node.node import Node
from gisagent.settings import load_settings
from gisagent.simulator.simulation import Simulation
from tests.sources.engines import RealEngine, SimulatedEngine
from tests.support import GISAGENT

SIMULATED = {"simulated3": "slurm", "simulated4": "workstation"}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as undo:
        yield undo


@pytest.fixture
def real_engine(monkeypatch, stack):
    def start(major, **options):
        return stack.enter_context(contextlib.closing(RealEngine(major, monkeypatch, **options)))

    return start


@pytest.fixture(
    params=[*SIMULATED, *(pytest.param(n, marks=pytest.mark.dcgm, id=f"dcgm{n}") for n in (3, 4))]
)
def engine(request, simulate, real_engine, monkeypatch):
    """A test that takes this is a contract: the simulator and real DCGM must both keep it."""
    if request.param in SIMULATED:
        return SimulatedEngine(simulate(SIMULATED[request.param]), monkeypatch)
    return real_engine(request.param)


@pytest.fixture
def connect(stack):
    def open_client(embed_if_absent=False, **flags):
        settings = load_settings(flags)
        simulation = Simulation.open(settings) if settings.simulated else None
        link = DcgmClient(settings, simulation, embed_if_absent=embed_if_absent)
        return stack.enter_context(contextlib.closing(link))

    return open_client


@pytest.fixture
def open_node(stack):
    return lambda **flags: stack.enter_context(Node(load_settings(flags)))


@pytest.fixture
def background(stack):
    def start(*arguments):
        process = stack.enter_context(
            subprocess.Popen([*GISAGENT, *arguments], stdout=subprocess.DEVNULL)
        )
        stack.callback(process.terminate)
        return process

    return start

"""Chooses the engines for a run, and starts its workers with them."""

import importlib.util
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gisagent.settings import Settings
from gisagent.simulator.simulation import Simulation
from gisagent.stress.plan import LoadPlan
from gisagent.stress.process import Worker
from gisagent.stress.simulated_worker import SimulatedWorker
from gisagent.stress.worker.protocol import TorchUse, WorkerPlan
from gisagent.util.advice import install_command
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import quoted


@dataclass(frozen=True)
class Engines:
    python: str
    builtin: bool
    torch: TorchUse
    simulation: Simulation | None = None

    def start(self, plan: WorkerPlan, uuids: Sequence[str]) -> Worker:
        plan = replace(plan, builtin=self.builtin, torch=self.torch)
        if self.simulation:
            return SimulatedWorker(self.python, plan, uuids, self.simulation)
        return Worker(self.python, plan, uuids)

    def only_torch(self) -> "Engines":
        return replace(self, builtin=False, torch="required")

    def without_torch(self) -> "Engines":
        """torch is slow to start, and stays only if it is the one engine."""
        return replace(self, torch="unused") if self.builtin else self


def choose_engines(settings: Settings, load: LoadPlan, simulation: Simulation | None) -> Engines:
    engine = settings.engine
    if engine == "builtin" and load.torch_option:
        raise UsageError(
            f"{load.torch_option} needs torch, and not --engine builtin. Leave one out."
        )
    if engine == "torch" and load.builtin_option:
        option = load.builtin_option
        raise UsageError(
            f"{option} needs the builtin engine, and not --engine torch. Leave one out."
        )
    torch: TorchUse = "optional" if _has_torch() else "unused"
    if engine == "builtin" or (load.units and not load.torch_option):
        torch = "unused"
    elif engine == "torch" or load.torch_option or settings.python:
        torch = "required"
    named = settings.python or torch == "required"
    python = find_python(settings, load.torch_option) if named else sys.executable
    return Engines(python, engine != "torch", torch, simulation)


def torch_advice(python: str) -> str:
    command = install_command("torch", python)
    return f"Install it with `{command}`, or name a Python that has it with --python."


def find_python(settings: Settings, needed_by: str | None = None) -> str:
    """A Python with torch. One named by --python is checked for torch only at start."""
    if settings.python is None:
        if not _has_torch():
            message = f"{needed_by or 'this'} needs torch, which is not installed."
            raise UnavailableError(f"{message}\n{torch_advice(sys.executable)}")
        return sys.executable
    # A path loses its leading "./" when it is parsed.
    found = shutil.which(settings.python) or shutil.which(settings.python.absolute())
    if found is None:
        raise UsageError(
            f"--python: {quoted(settings.python)} is not a program. Name an interpreter with torch."
        )
    return found


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None

"""What the tasks ask of an engine, and how the engines that a plan names are started."""

from __future__ import annotations

import gc
import importlib
import random
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import ModuleType
from typing import Callable, Protocol

from .errors import StartError, as_failure, starting
from .faults import Fault
from .protocol import Failed, Measure, Measured, MemoryTotals, ProductTotals, WorkerPlan

# The builtin engine feeds the card while torch is imported, and must not wait long for its turn.
SWITCH_SECONDS = 0.0002
# How long a run that can do without torch waits for it.
IMPORT_SECONDS = 60.0


class ComputeTest(Protocol):
    @property
    def step_seconds(self) -> float:
        """The least work that it can do."""

    def work(self, seconds: float, *, goes_on: bool = False) -> float:
        """Do checked work for about this long. Returns the time that the card took.

        If it `goes_on` at once, it may leave its last work queued, so that the card never idles.
        """

    def prove(self) -> None:
        """Check the known answers again."""


class ProductTest(ComputeTest, Protocol):
    def totals(self, seconds: float) -> ProductTotals: ...


class MemoryTest(Protocol):
    size: int

    @property
    def passes(self) -> int: ...

    def step(self) -> float:
        """Check one block and give it its next pattern. Returns the time that the card took."""

    def finish(self) -> None:
        """Check all of it, and use the patterns for which there was no time."""

    def corrupt(self, draw: random.Random) -> None: ...

    def totals(self) -> MemoryTotals: ...


class Engine(Protocol):
    name: str
    shares_host_memory: bool

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The types whose speed it can be asked to measure."""

    def free_bytes(self) -> int: ...

    def needed_bytes(self) -> int:
        """Free memory that its work takes at times, which the memory test must leave."""

    def memory_test(self, size: int) -> MemoryTest: ...

    def measure(self, order: Measure) -> Measured: ...

    def host_copy(self) -> Callable[[], object]:
        """Work that loads the host link for a moment."""


class TorchEngine(Engine, Protocol):
    def product_test(self) -> ProductTest: ...


class Engines:
    """The builtin engine starts at once. torch takes seconds to import, and joins later."""

    def __init__(self, plan: WorkerPlan) -> None:
        self._plan = plan
        self.torch: TorchEngine | None = None
        self.torch_failure: Failed | None = None
        self.torch_pending = plan.torch != "unused"
        self._import: Future[ModuleType] | None = None
        self.builtin = None
        with starting("start"):
            self.fault = Fault(plan.fault, plan.seed)
            if plan.builtin:
                from .builtin.engine import open_engine

                self.builtin = open_engine(plan, self.fault)

    @property
    def main(self) -> Engine:
        """The engine for the memory test and for copies."""
        engine = self.builtin or self.torch
        assert engine
        return engine

    def import_torch(self) -> Future[ModuleType]:
        """In the background, from the first call."""
        if self._import is None:
            sys.setswitchinterval(SWITCH_SECONDS)
            self._import = ThreadPoolExecutor(1).submit(_import_torch, self._plan)
        return self._import

    def start_torch(self, then: Callable[[TorchEngine], object] = lambda _: None) -> None:
        """Wait for it. If it is optional and fails, also in `then`, `torch_failure` says why."""
        if not self.torch_pending:
            return
        optional = self._plan.torch == "optional"
        try:
            if not wait([self.import_torch()], IMPORT_SECONDS if optional else None).done:
                raise StartError(Failed("late", f"it was not imported after {IMPORT_SECONDS:g} s"))
            module = self.import_torch().result()
            with starting("start"):
                engine = module.Engine(self._plan, self.fault)
            then(engine)
            self.torch = engine
        except Exception as error:
            if not optional:
                raise
            self.torch_failure = as_failure(error)
        self.torch_pending = False


def _import_torch(plan: WorkerPlan) -> ModuleType:
    if not plan.builtin and not plan.simulated:
        from .pytorch.context import make_early

        make_early()
    gc.disable()  # Importing torch creates many objects, but almost no garbage.
    try:
        with starting("import"):
            return importlib.import_module(".pytorch.engine", __package__)
    finally:
        gc.freeze()
        gc.enable()

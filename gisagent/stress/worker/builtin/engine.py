"""The builtin engine's tests and measurements, on real cards or on simulated ones."""

from __future__ import annotations

import time
from typing import Callable, Sequence

from ..errors import WrongResultError
from ..faults import Fault
from ..protocol import Measure, Measured, WorkerPlan
from ..sampling import (
    HOST_COPIES,
    LINK_BYTES,
    MARGIN_BYTES,
    PIECE_BYTES,
    SAMPLES,
    WARM_UP_SHARE,
    copy_size,
)
from . import copies
from .gpu import Gpu
from .memory import MemoryTest
from .unit_test import UnitTest, dtype_of

_MEASURED = {dtype_of(unit): unit for unit in ("fp64", "fp32", "tensor_fp16")}


def open_engine(plan: WorkerPlan, fault: Fault) -> BuiltinEngine:
    if plan.simulated:
        from .simulated_gpu import SimulatedGpu

        gpus = [SimulatedGpu(plan.simulated) for _ in range(plan.devices)]
        return BuiltinEngine("simulated", gpus, plan, fault)
    from .cuda_gpu import CudaGpu
    from .driver import Driver

    driver = Driver()
    return BuiltinEngine("builtin", [CudaGpu(driver, n) for n in range(plan.devices)], plan, fault)


class BuiltinEngine:
    dtypes = tuple(_MEASURED)

    def __init__(self, name: str, gpus: Sequence[Gpu], plan: WorkerPlan, fault: Fault) -> None:
        self.name, self._plan, self._fault = name, plan, fault
        self._gpus, self.gpu = gpus, gpus[0]
        self.shares_host_memory = self.gpu.shares_host_memory
        self._pinned: int | None = None
        self._piece: int | None = None

    def free_bytes(self) -> int:
        return self.gpu.free_bytes()

    def needed_bytes(self) -> int:
        return MARGIN_BYTES

    def unit_test(self) -> UnitTest:
        plan = self._plan
        return UnitTest(self.gpu, plan.units, plan.seed, self._fault)

    def memory_test(self, size: int) -> MemoryTest:
        return MemoryTest(self.gpu, size, self._plan.seed)

    def measure(self, order: Measure) -> Measured:
        if order.name in _MEASURED:
            return self._compute(_MEASURED[order.name], order.seconds)
        gpu, other = self._gpus[order.source], self._gpus[order.target]
        size = copy_size(order.name, min(gpu.free_bytes(), other.free_bytes()))
        if order.name in HOST_COPIES:
            to_device = order.name == "host_to_device"
            return copies.over_host_link(gpu, self._host_buffer(), size, to_device, order.seconds)
        if other is not gpu:
            gpu.reach(order.target)
            other.reach(order.source)
        return copies.between_cards(gpu, other, size, order.seconds)

    def host_copy(self) -> Callable[[], object]:
        gpu, host = self.gpu, self._host_buffer()
        self._piece = piece = self._piece or gpu.allocate(PIECE_BYTES)
        return lambda: gpu.timed(lambda: gpu.copy(piece, host, PIECE_BYTES))

    def _host_buffer(self) -> int:
        """Pinning is slow, so one buffer serves every measurement."""
        self._pinned = self._pinned or self.gpu.allocate_on_host(LINK_BYTES)
        return self._pinned

    def _compute(self, unit: str, seconds: float) -> Measured:
        test = UnitTest(self.gpu, [unit], self._plan.seed, self._fault)
        began, rates = time.monotonic(), []
        self._fault.strike()
        test.work(seconds * WARM_UP_SHARE)
        for _ in range(SAMPLES):
            test.rates.clear()
            test.work(seconds * (1 - WARM_UP_SHARE) / SAMPLES)
            rates.append(sum(test.rates) / len(test.rates))
        found = test.findings
        if found.faults or found.unproven:
            raise WrongResultError(found.unproven or found.faults[0].describe())
        # Another process can only add cycles, so the best launch shows what the SMs can do.
        best = max(test.per_sm_clock, default=None)
        return Measured(tuple(rates), began, time.monotonic(), per_sm_clock=best)

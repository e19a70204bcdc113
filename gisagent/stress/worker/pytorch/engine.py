"""The torch engine's tests and measurements."""

from __future__ import annotations

from functools import partial
from typing import Callable

import torch

from ..errors import WrongResultError
from ..faults import Fault
from ..protocol import Measure, Measured, ProductTotals, WorkerPlan
from ..sampling import HOST_COPIES, PIECE_BYTES, copy_size, sample_rates
from . import copies, formats
from .device import Device
from .faults import tamper
from .memory import MemoryTest
from .products import Products


class ProductTest:
    def __init__(self, device: Device, products: Products, dtype: str) -> None:
        self._device, self._products, self._dtype = device, products, dtype
        self._unproven = products.prove()
        self.step_seconds = device.timed(lambda: products.run(2)) / 2
        self._done_before = products.done

    def work(self, seconds: float, *, goes_on: bool = False) -> float:
        count = max(1, round(seconds / self.step_seconds))
        spent = self._device.timed(lambda: self._products.run(count))
        # A burst in which the process was suspended must not look like a slow card.
        self.step_seconds = min(max(spent / count, 1e-6), 2 * self.step_seconds)
        return spent

    def prove(self) -> None:
        self._unproven = self._products.prove() or self._unproven

    def totals(self, seconds: float) -> ProductTotals:
        shape, count = self._products.shape, self._products.done - self._done_before
        work = count, count * shape.flops, seconds
        return ProductTotals(self._dtype, shape, *work, self._products.wrong(), self._unproven)


class Engine:
    name = "torch"
    dtypes = tuple(formats.FORMATS)

    def __init__(self, plan: WorkerPlan, fault: Fault) -> None:
        self._plan, self._fault = plan, fault
        self._devices = [Device(bool(plan.simulated), n, plan.sharers) for n in range(plan.devices)]
        self._device = self._devices[0]
        self.shares_host_memory = self._device.shares_host_memory
        torch.manual_seed(plan.seed)

    def free_bytes(self) -> int:
        return self._device.free_bytes()

    def needed_bytes(self) -> int:
        return self._device.needed_bytes()

    def product_test(self) -> ProductTest:
        plan = self._plan
        dtype = plan.dtype or formats.hardest(self._device)
        return ProductTest(self._device, self._products(dtype, plan.size, plan.paced), dtype)

    def memory_test(self, size: int) -> MemoryTest:
        return MemoryTest(self._device, size, self._plan.seed)

    def measure(self, order: Measure) -> Measured:
        if order.name in formats.FORMATS:
            return self._compute(order.name, order.seconds)
        device, other = self._devices[order.source], self._devices[order.target]
        size = copy_size(order.name, device.free_bytes())
        if order.name in HOST_COPIES:
            to_device = order.name == "host_to_device"
            return copies.over_host_link(device, size, to_device, order.seconds)
        return copies.between_cards(device, other, size, order.seconds)

    def host_copy(self) -> Callable[[], object]:
        source = torch.ones(PIECE_BYTES, dtype=torch.uint8)
        return partial(source.to(self._device.where, copy=True).copy_, source)

    def _products(self, dtype: str, size: int | None = None, paced: bool = False) -> Products:
        row = formats.supported(dtype, self._device)
        shape = formats.choose_shape(row, self._device, size, paced)
        return Products(self._device, row, shape, partial(tamper, self._fault))

    def _compute(self, dtype: str, seconds: float) -> Measured:
        products = self._products(dtype)
        problem = products.prove()
        self._fault.strike()
        rates = sample_rates(self._device, lambda: products.run(1), products.shape.flops, seconds)
        if problem or products.wrong():
            raise WrongResultError(
                problem or f"{products.wrong()} products differed from the reference"
            )
        return rates

"""A worker on a simulated card: the card shows its load, and gives it its speeds and faults."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Card
from gisagent.stress.process import Worker
from gisagent.stress.worker.protocol import (
    Duty,
    Inject,
    KeepCopying,
    Measure,
    Measured,
    Order,
    Reply,
    SimulatedCard,
    Totals,
    WorkerPlan,
)

# Speeds are computed from the simulated clock and card size. Real speeds on a shared CPU would make
# cards outliers by chance.
_FULL_SIZE_RATES = {
    "fp64": 50e12,
    "fp32": 50e12,
    "tf32": 350e12,
    "fp16": 650e12,
    "bf16": 650e12,
    "fp8": 1200e12,
    "builtin_fp64": 25e12,
    "builtin_tensor_fp16": 550e12,
    "memory": 4e12,
}
_FULL_SIZE_HERTZ, _FULL_SIZE_WATTS = 1.98e9, 700.0
# Shares of the wire rate.
_MEMORY_SHARE, _NVLINK_SHARE = 0.88, 0.83
_FP32_PER_SM_CLOCK = 134.0
_BYTES_PER_LANE = 0.1e9  # Doubles with each PCIe generation.
_UNKNOWN_MEMORY_BYTES = 8 * 2**30
# The card shows the full duty cycle and needs no warm-up, so the CPU can do less work.
_CPU_DUTY, _BENCH_SPEED_UP = 0.1, 5


class SimulatedWorker(Worker):
    def __init__(
        self, python: str, plan: WorkerPlan, uuids: Sequence[str], simulation: Simulation
    ) -> None:
        self._simulation, self._uuid, self._uuids = simulation, uuids[0], uuids
        self._card = self._card_of(self._uuid)
        self._values = simulation.readings(self._card)
        self._pulsed = plan.pulse
        self._faults_given: set[str] = set()
        self._measuring: Measure | None = None
        self._duty, self._memory_bytes = 0.0, 0
        self._shown: tuple[float, int] | None = None
        self._product_seconds = self._flops = 0.0
        fault = plan.fault or self._new_fault()
        plan = replace(plan, simulated=self._as_cuda_sees_it(), fault=fault)
        super().__init__(python, plan, ())

    def order(self, order: Order) -> None:
        if fault := self._new_fault():
            super().order(Inject(fault))
        if isinstance(order, Duty):
            self._show_load(order.share / 2 if self._pulsed else order.share)
            order = Duty(order.share * _CPU_DUTY)
        elif isinstance(order, Measure):
            self._show_load(1)
            self._measuring, order = order, replace(order, seconds=order.seconds / _BENCH_SPEED_UP)
        elif isinstance(order, KeepCopying):
            self._show_load(1)
        super().order(order)

    def receive(self, timeout: float = 0) -> Reply | None:
        reply = super().receive(timeout)
        if isinstance(reply, Totals):
            return self._at_the_cards_speed(reply)
        if reply and self._measuring:
            if isinstance(reply, Measured):
                name, ends = self._measuring.name, (self._measuring.source, self._measuring.target)
                rates = (self._peer_rate(*ends) if name == "peer" else self._rate(name),)
                # A simulated power reading has no lag to wait out.
                cycle = reply.per_sm_clock and _FP32_PER_SM_CLOCK * self._slowed(name)
                reply = replace(reply, rates=rates, settled=reply.began, per_sm_clock=cycle)
            self._measuring = None
            self._show_load(0)
        return reply

    def kill(self) -> None:
        super().kill()
        self._simulation.clear_load(self.pid)

    def _at_the_cards_speed(self, totals: Totals) -> Totals:
        units, products, memory = totals.units, totals.products, totals.memory
        if units and units.dtype and units.flops_per_second:
            units = replace(units, flops_per_second=self._rate(units.dtype))
        if products:
            seconds, self._product_seconds = (
                products.seconds - self._product_seconds,
                products.seconds,
            )
            self._flops += seconds * self._duty * self._rate(products.dtype)
            products = replace(products, flops=self._flops)
        if memory:
            self._memory_bytes = memory.size
            memory = replace(memory, seconds=memory.moved_bytes / self._rate("memory"))
        return replace(totals, units=units, products=products, memory=memory)

    def _show_load(self, duty: float) -> None:
        self._duty = duty
        if self._shown != (duty, self._memory_bytes):
            self._shown = duty, self._memory_bytes
            self._simulation.set_load(self._uuid, self.pid, *self._shown)
        # The load sets the clocks. Totals that come after it are of the work done under it, also
        # those that are read once the worker has exited and left the card idle.
        if duty:
            values = self._simulation.readings(self._card)
            if self._simulation.process(self.pid):
                self._values = values

    def _as_cuda_sees_it(self) -> SimulatedCard:
        card, values, sms = self._card, self._values, self._card.sms
        for part in card.slices:
            if part.uuid == self._uuid:
                values, sms = self._simulation.slice_readings(card, part), sms // len(card.slices)
        taken = values.get("memory_used_bytes", 0) + values.get("memory_reserved_bytes", 0)
        free = max(0, int(values.get("memory_total_bytes", _UNKNOWN_MEMORY_BYTES) - taken))
        return SimulatedCard(card.name, card.compute_capability, max(sms, 1), free)

    def _new_fault(self) -> str | None:
        """The next simulated fault for this worker. Each is returned once."""
        faults = self._simulation.faults("worker_fault", self._uuid)
        kinds = [str(fault.details.get("fault")) for fault in faults]
        if self._simulation.faults("cuda_fails", self._uuid):
            kinds.insert(0, "no-cuda")
        kind = next((kind for kind in kinds if kind not in self._faults_given), None)
        if kind:
            self._faults_given.add(kind)
        return kind

    def _card_of(self, uuid: str) -> Card:
        cards = self._simulation.spec.cards
        return next(c for c in cards if uuid in (c.uuid, *(part.uuid for part in c.slices)))

    def _slowed(self, name: str, uuid: str | None = None, to: str | None = None) -> float:
        """The share of its speed that `worker_slow` faults leave."""
        faults = (
            fault.details for fault in self._simulation.faults("worker_slow", uuid or self._uuid)
        )
        return math.prod(
            float(fault.get("ratio", 0.5))
            for fault in faults
            if fault.get("name") in (None, name) and fault.get("to") in (None, to)
        )

    def _peer_rate(self, source: int, target: int) -> float:
        sender, receiver = self._uuids[source], self._uuids[target]
        ends = [self._simulation.readings(self._card_of(uuid)) for uuid in (sender, receiver)]
        rate = min(map(_nvlink_rate, ends)) or min(map(_pcie_rate, ends))
        return rate * self._slowed("peer", sender, receiver)

    def _rate(self, name: str) -> float:
        return self._sound_rate(name) * self._slowed(name)

    def _sound_rate(self, name: str) -> float:
        values, slices = self._values, max(len(self._card.slices), 1)
        hertz = values.get("sm_clock_hertz", _FULL_SIZE_HERTZ)
        if name == "builtin_fp32":
            return _FP32_PER_SM_CLOCK * self._card.sms * hertz / slices
        if name == "memory" and {"memory_bus_width_bytes", "memory_clock_hertz"} <= values.keys():
            wire = 2 * values["memory_bus_width_bytes"] * values["memory_clock_hertz"]
            return _MEMORY_SHARE * wire / slices
        if name not in _FULL_SIZE_RATES:
            return (name == "all_reduce" and _nvlink_rate(values)) or _pcie_rate(values)
        size = values.get("power_limit_watts", _FULL_SIZE_WATTS) / _FULL_SIZE_WATTS
        return _FULL_SIZE_RATES[name] * hertz / _FULL_SIZE_HERTZ * size / slices


def _pcie_rate(values: Mapping[str, float]) -> float:
    lanes = values.get("pcie_link_width", 16)
    return float(_BYTES_PER_LANE * lanes * 2 ** values.get("pcie_link_generation", 3))


def _nvlink_rate(values: Mapping[str, float]) -> float:
    links = values.get("nvlink_links_up", 0)
    return _NVLINK_SHARE * links * values.get("nvlink_speed_bytes_per_second", 25e9)

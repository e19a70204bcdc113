"""The stress task: the unit test, torch's products and the memory test, taking turns."""

from __future__ import annotations

import math
import threading
import time
from typing import Callable

from . import pulse
from .channel import Channel
from .engines import ComputeTest, Engine, Engines, MemoryTest, ProductTest, TorchEngine
from .errors import UnsupportedError
from .protocol import Alive, Duty, Inject, LoadState, Totals, WorkerPlan
from .sampling import MIB
from .stopwatch import Stopwatch

BURST_SECONDS = 0.2  # At full load, orders are read and progress is sent once in this time.
# The power sensor takes short samples. Pauses must be shorter still, or each sample sees either
# full load or idle, and the mean varies by 10%.
REST_SECONDS = 0.0005
LONGEST_REST_SECONDS = 3.0
PROGRESS_SECONDS = 0.15
PROOF_SECONDS = 300.0  # How often to renew the operands and repeat the known-answer test.
# Pause if the parent is silent this long (Ctrl-Z): nothing is monitoring the temperature.
UNWATCHED_SECONDS = 10.0
# Each round begins with the unit test, so every unit runs in any 20 s.
ROUND_SECONDS, UNITS_SHARE = 12.0, 1 / 3
# If torch is late, the unit test stops this long before the end and waits for it.
LEAST_PRODUCT_SECONDS = 5.0
# Allocating leaves the card idle, so it waits until the card has reached its power.
MEMORY_DELAY_SECONDS = 2.0
# At full load the memory test waits until it is owed this much: each turn leaves the card a gap.
MEMORY_TURN_SECONDS = 0.01
SHARED_MEMORY_SHARE = 0.25  # Where the card's memory is the host's, 90% would starve the host.


class Load:
    def __init__(self, plan: WorkerPlan, clock: Callable[[], float] = time.monotonic) -> None:
        self._plan, self._clock = plan, clock
        self._duration = plan.duration or math.inf
        self._engines = engines = Engines(plan)
        self.fault = engines.fault
        self._units = engines.builtin.unit_test() if engines.builtin else None
        self._products: ProductTest | None = None
        self._memory: MemoryTest | None = None
        self.seconds = self._product_seconds = 0.0
        self._memory_debt = self._idle_debt = self._proven_at = 0.0
        self._kept = min(LEAST_PRODUCT_SECONDS, self._duration * (1 - UNITS_SHARE))
        if not engines.builtin:
            engines.start_torch()
        self._memory_wanted = _memory_to_test(plan, engines.main)
        if engines.torch:
            self._add_products(engines.torch)

    @property
    def over(self) -> bool:
        """However short the run, the products get their turn."""
        owed = self._engines.torch_pending or (self._products and not self._product_seconds)
        return self.seconds >= self._duration and not owed

    def needs_products(self) -> bool:
        """True if torch is there to be started, or if the load cannot go on without it.

        The import holds up the host, so it begins only once the card has had its first burst.
        """
        if not self._engines.torch_pending or not self.seconds:
            return False
        return self._engines.import_torch().done() or self.seconds >= self._duration - self._kept

    def start_products(self) -> None:
        self._engines.start_torch(self._add_products)

    def _add_products(self, engine: TorchEngine) -> None:
        self._products = engine.product_test()

    def totals(self, state: LoadState) -> Totals:
        return Totals(
            self.seconds,
            max(test.step_seconds for test in self._compute_tests()),
            state,
            self._units.totals() if self._units else None,
            self._products.totals(self._product_seconds) if self._products else None,
            self._memory.totals() if self._memory else None,
            self._engines.torch_failure,
            self._engines.torch_pending,
        )

    def cycle(self, duty: float) -> None:
        """Do one burst of work, then pause so that work takes the fraction `duty` of the time."""
        if not self._engines.torch_pending and self.seconds >= MEMORY_DELAY_SECONDS:
            self._start_memory_test()
        began, (test, turn_left) = self._clock(), self._turn()
        self.fault.strike()
        on, phase_left = pulse.phase(time.monotonic()) if self._plan.pulse else (True, math.inf)
        if on:
            burst = min(BURST_SECONDS, REST_SECONDS * duty / max(1 - duty, 1e-9))
            unbroken = duty >= 1 and burst < turn_left and not self._plan.pulse
            spent = self._work(test, min(burst, turn_left, phase_left), unbroken)
            # The card's own clock also counts the time for which this process was suspended.
            self._rest(min(spent, self._clock() - began), duty, began)
        else:
            time.sleep(min(phase_left, BURST_SECONDS))
        elapsed = self._clock() - began
        self.seconds += elapsed
        if on and test is self._products:
            self._product_seconds += elapsed

    def finish(self) -> None:
        """Check all memory, and repeat the known-answer tests while the card is hot."""
        self.fault.strike()
        self._prove()
        if memory := self._start_memory_test():
            while memory.passes < self._plan.memory_passes - 1:
                memory.step()
            memory.finish()

    def _compute_tests(self) -> list[ComputeTest]:
        return [test for test in (self._units, self._products) if test]

    def _turn(self) -> tuple[ComputeTest, float]:
        """The test whose turn it is, and the seconds that are left of that."""
        tests, length = self._compute_tests(), min(ROUND_SECONDS, self._duration)
        into, run_left = self.seconds % length, self._duration - self.seconds
        to_spare = run_left - max(0.0, self._kept - self._product_seconds) * bool(self._products)
        if into < length * UNITS_SHARE and to_spare > 0:
            return tests[0], min(length * UNITS_SHARE - into, to_spare)
        return tests[-1], min(length - into, run_left)

    def _work(self, test: ComputeTest, seconds: float, unbroken: bool) -> float:
        """`unbroken`: the same test has the next burst too, with no rest before it."""
        memory = self._start_memory_test() if self._memory else None
        share = self._plan.memory_time if memory else 0.0
        passes_due = int(self._plan.memory_passes * self.seconds / self._duration)
        owed = self._memory_debt + seconds * share >= MEMORY_TURN_SECONDS
        goes_on = unbroken and not (memory and (owed or memory.passes < passes_due))
        began = self._clock()
        spent = min(test.work(seconds * (1 - share), goes_on=goes_on), self._clock() - began)
        self._memory_debt += spent * share / (1 - share)
        while memory and not goes_on and (self._memory_debt > 0 or memory.passes < passes_due):
            step = memory.step()
            self._memory_debt -= step
            spent += step
        if self.seconds - self._proven_at > PROOF_SECONDS:
            self._prove()
        return spent

    def _rest(self, spent: float, duty: float, began: float) -> None:
        # Sleeps overshoot and the host adds delays, so carry the idle time owed to the next cycle.
        self._idle_debt += spent / duty
        rest = self._idle_debt - (self._clock() - began)
        if rest > 0 and duty < 1:
            time.sleep(min(rest, LONGEST_REST_SECONDS))
        owed = self._idle_debt - (self._clock() - began)
        self._idle_debt = min(max(owed, -0.02), LONGEST_REST_SECONDS)

    def _prove(self) -> None:
        for test in self._compute_tests():
            test.prove()
        self._proven_at = self.seconds

    def _start_memory_test(self) -> MemoryTest | None:
        """It starts after the products, and takes what they leave. None if that is nothing."""
        engines = self._engines
        if self._memory is None:
            needed = max(each.needed_bytes() for each in (engines.main, engines.torch) if each)
            spare = engines.main.free_bytes() - needed * self._plan.sharers
            self._memory = engines.main.memory_test(max(0, min(self._memory_wanted, spare)))
        if self._memory.size and self.fault.take("memory"):
            self._memory.corrupt(self.fault.draw())
        return self._memory if self._memory.size else None


def _memory_to_test(plan: WorkerPlan, engine: Engine) -> int:
    free = engine.free_bytes() // plan.sharers
    if plan.memory_size is not None:
        if plan.memory_size > free:
            raise UnsupportedError(
                f"--memory asks for {plan.memory_size // MIB} MiB, and {free // MIB} MiB are free"
            )
        return plan.memory_size
    careful = engine.shares_host_memory or plan.memory_unknown
    default = SHARED_MEMORY_SHARE if careful else plan.usual_memory_share
    return int(free * (default if plan.memory_share is None else plan.memory_share))


def _show_life(channel: Channel) -> None:
    while True:
        time.sleep(1)
        channel.send(Alive())


def run(plan: WorkerPlan, channel: Channel) -> None:
    load = Load(plan, Stopwatch())
    channel.send(load.totals("loading"))
    threading.Thread(target=_show_life, args=(channel,), daemon=True).start()
    duty = heard = reported = 0.0
    while not load.over:
        working = duty > 0 and time.monotonic() - heard < UNWATCHED_SECONDS
        order = channel.receive(0 if working else None)
        if isinstance(order, Duty):
            duty, heard = order.share, time.monotonic()
        elif isinstance(order, Inject):
            load.fault.arm(order.fault)
        elif order:
            break
        elif load.needs_products():
            channel.send(load.totals("waiting_for_torch"))
            load.start_products()
            channel.send(load.totals("loading"))
        else:
            load.cycle(duty)
            if time.monotonic() - reported >= PROGRESS_SECONDS:
                reported = time.monotonic()
                channel.send(load.totals("loading"))
    channel.send(load.totals("finishing"))
    load.finish()
    channel.send(load.totals("done"))

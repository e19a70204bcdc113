"""The stress task: verified matrix products and a memory test, at the parent's duty cycle.

Orders: `{"duty": 0..1}`, repeated as a heartbeat, `{"fault": KIND}`, `{"stop": true}`.
Replies: `ready`, then `progress` several times a second, then `done`.
"""

from __future__ import annotations

import time
from typing import Any

import torch

from . import formats
from .channel import Channel
from .device import MIB, Device
from .faults import Fault
from .memory import MemoryTest
from .products import Products

BURST_SECONDS = 0.2  # At full load the device waits for the host once in this time.
# The power sensor takes short samples. Pauses must be shorter still, or each sample sees either
# full load or idle, and the mean varies by 10%.
REST_SECONDS = 0.0005
LONGEST_REST_SECONDS = 3.0
PROGRESS_SECONDS = 0.15
PROOF_SECONDS = 300.0  # How often to renew the operands and repeat the known-answer test.
# Pause if the parent is silent this long (Ctrl-Z): nothing is monitoring the temperature.
UNWATCHED_SECONDS = 10.0
DEFAULT_MEMORY_SHARE = 0.9
SHARED_MEMORY_SHARE = 0.25  # Where the card's memory is the host's, 90% would starve the host.


class Load:
    def __init__(self, plan: dict[str, Any]) -> None:
        self.fault = Fault(plan.get("fault"), plan["seed"])
        self._device = device = Device(plan["simulated"], sharers=plan.get("sharers", 1))
        torch.manual_seed(plan["seed"])
        row = formats.supported(plan.get("dtype") or formats.hardest(device), device)
        free = device.free_bytes()
        shape = formats.choose_shape(row, device, plan.get("size"), plan.get("paced", False))
        self._products = Products(device, row, shape, self.fault)
        self._unproven = self._products.prove()
        self._product_seconds = device.timed(lambda: self._products.run(2)) / 2
        self._memory = MemoryTest(device, _memory_to_test(plan, device, free), plan["seed"])
        self._memory.sweep()  # A pattern and its inverse, however short the run.
        self._memory.sweep()

        self._memory_time: float = plan.get("memory_time", 0.0) if self._memory.blocks else 0.0
        self._memory_debt = self._idle_debt = self._proven_at = self.seconds = 0.0
        self._products_before = self._products.done
        self.description = {
            "dtype": row.name,
            "shape": list(shape),
            "memory_bytes": self._memory.size,
            "product_seconds": self._product_seconds,
        }

    def totals(self) -> dict[str, Any]:
        products = self._products.done - self._products_before
        return {
            "seconds": self.seconds,
            "products": products,
            "flops": products * self._products.shape.flops,
            "wrong_products": self._products.wrong(),
            "unproven": self._unproven,
            "memory_passes": self._memory.passes,
            "memory_moved_bytes": self._memory.moved_bytes,
            "memory_seconds": self._memory.seconds,
            "wrong_words": self._memory.wrong_words,
            "first_wrong_word": self._memory.first_fault,
        }

    def cycle(self, duty: float) -> None:
        """Do one burst of work, then pause so that work takes the fraction `duty` of the time."""
        began = time.monotonic()
        self.fault.strike(block.words for block in self._memory.blocks)
        burst = min(BURST_SECONDS, REST_SECONDS * duty / max(1 - duty, 1e-9))
        count = max(1, round(burst * (1 - self._memory_time) / self._product_seconds))
        spent = self._device.timed(lambda: self._products.run(count))
        self._product_seconds = max(spent / count, 1e-6)

        self._memory_debt += spent * self._memory_time / (1 - self._memory_time)
        while self._memory_debt > 0:
            step = self._memory.step()
            self._memory_debt -= step
            spent += step
        if self.seconds - self._proven_at > PROOF_SECONDS:
            self._prove_again()

        # Sleeps overshoot and the host adds delays, so carry the idle time owed to the next cycle.
        self._idle_debt += spent / duty
        rest = self._idle_debt - (time.monotonic() - began)
        if rest > 0 and duty < 1:
            time.sleep(min(rest, LONGEST_REST_SECONDS))
        elapsed = time.monotonic() - began
        self._idle_debt = min(max(self._idle_debt - elapsed, -0.02), LONGEST_REST_SECONDS)
        self.seconds += elapsed

    def finish(self) -> None:
        """Check all memory, and repeat the known-answer test while the card is hot."""
        self._memory.sweep()
        self._prove_again()

    def _prove_again(self) -> None:
        self._unproven = self._products.prove() or self._unproven
        self._proven_at = self.seconds


def _memory_to_test(plan: dict[str, Any], device: Device, free: int) -> int:
    asked = plan.get("memory", {})
    wanted: int | None = asked.get("size")
    if wanted is not None and wanted > free and not device.simulated:
        raise formats.UnsupportedError(
            f"--memory asks for {wanted // MIB} MiB, and {free // MIB} MiB are free"
        )
    if wanted is None:
        share = asked.get("share")
        if share is None:
            careful = device.shares_host_memory or plan.get("memory_unknown")
            share = SHARED_MEMORY_SHARE if careful else DEFAULT_MEMORY_SHARE
        wanted = int(free * share)
    return max(0, min(wanted, device.spare_bytes()))


def run(plan: dict[str, Any], channel: Channel) -> None:
    load = Load(plan)
    channel.send("ready", **load.description, **load.totals())
    duty = heard = reported = 0.0
    while not 0 < plan["duration"] <= load.seconds:
        working = duty > 0 and time.monotonic() - heard < UNWATCHED_SECONDS
        order = channel.receive(0 if working else None)
        if order is None:
            load.cycle(duty)
            if time.monotonic() - reported >= PROGRESS_SECONDS:
                reported = time.monotonic()
                channel.send("progress", **load.totals())
        elif order.get("stop"):
            break
        elif "fault" in order:
            load.fault.arm(order["fault"])
        else:
            duty, heard = order["duty"], time.monotonic()
    channel.send("progress", **load.totals())
    load.finish()
    channel.send("done", **load.totals())

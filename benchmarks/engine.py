"""The builtin engine on a real GPU, beside gpu-burn. It needs no torch.

    python benchmarks/engine.py --gpu-burn PATH/gpu_burn [--parts start,pipes]

It loads torch's GPU 0. Power is read from NVML's energy counter, and each pipe's activity from GPM
(Hopper and later). Exits 1 if a target is missed.
"""

import argparse
import itertools
import math
import os
import random
import threading
import time
from statistics import fmean

from stress import Benchmark, main

from gisagent.model.field import GAUGE, Field, NvmlGpm
from gisagent.sources.nvml.gpm import Gpm
from gisagent.stress.worker.builtin.engine import open_engine
from gisagent.stress.worker.builtin.layout import LANES
from gisagent.stress.worker.builtin.unit_test import UnitTest
from gisagent.stress.worker.builtin.units import UNITS
from gisagent.stress.worker.faults import Fault
from gisagent.stress.worker.protocol import SimulatedCard, WorkerPlan

# The last keeps a context on the card, so later runs would have a neighbour.
PARTS = ("start", "power", "pipes", "memory", "hold", "soak", "faults")
# By unit: GPM's ID for its pipe, and the activity that the unit must reach alone.
PIPES = {
    "int32": (4, 0.6),
    "fp16": (13, 0.6),
    "fp32": (12, 0.6),
    "fp64": (11, 0.6),
    "tensor_fp16": (7, 0.45),
    "tensor_fp64": (6, 0.45),
    "tensor_int8": (9, 0.45),
}
IN_USE = 0.005


class Pipes:
    """Samples GPM until it is closed."""

    def __init__(self, meter):
        fields = {
            unit: Field(unit, GAUGE, "", None, NvmlGpm(number, 0.01))
            for unit, (number, _) in PIPES.items()
        }
        self._gpm = meter.card and Gpm(meter.nvml, meter.card, None, fields)
        self._samples, self._closed = [], threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        while self._gpm and not self._closed.wait(0.2):
            self._samples.append((time.monotonic(), self._gpm.read()))

    def close(self):
        self._closed.set()

    def mean(self, unit, start, end):
        within = [values for when, values in self._samples if start <= when <= end]
        return fmean([values[unit] for values in within if unit in values] or [math.nan])


class EngineBenchmark(Benchmark):
    engine = "builtin"

    def start(self):
        for cache, target in (("cold", 1.5), ("warm", 1.2)):
            self.environment["CUDA_CACHE_PATH"] = os.path.join(self.folder, "jit")
            time.sleep(1)
            launched = time.monotonic()
            _, began = self.stress(2, "--memory", 0)
            full = self.meter.reached(0.9 * self.meter.limit, launched) - launched
            text = f"90% of the limit after {full:.2f} s; loading after {began - launched:.2f} s"
            self.check(full <= target, f"{cache} JIT cache: {text}")

    def pipes(self):
        pipes = Pipes(self.meter)
        for unit, (_, target) in PIPES.items():
            # The line that gives `began` comes with a reading, up to 0.25 s into the load.
            _, began = self.stress(1.5, "--units", unit, "--memory", 0)
            active = pipes.mean(unit, began + 0.3, began + 1)
            watts = self.meter.watts(began + 0.2, began + 1)
            self.check(
                active >= target, f"{unit} alone: its pipe {active:.1%} active, {watts:.0f} W"
            )
        # A lap is far shorter than a second, so each second stands for any 20.
        _, began = self.stress(4, "--memory", 0)
        for unit in PIPES:
            least = min(pipes.mean(unit, began + n, began + n + 1) for n in range(3))
            self.check(least >= IN_USE, f"{unit} in the default run: at least {least:.1%} active")
        pipes.close()

    def faults(self):
        os.environ["CUDA_VISIBLE_DEVICES"] = self.uuid
        plan = WorkerPlan("load", simulated=SimulatedCard() if self.options.simulate else None)
        gpu, draw, named = open_engine(plan, Fault(None, 0)).gpu, random.Random(), []
        injections, launch = [], gpu.launch
        gpu.launch = lambda each: (injections.append(each.injection), launch(each))

        began = time.monotonic()
        counts = [c for c in UnitTest(gpu, (), 0, Fault(None, 0)).totals().counts if c.checks]
        text = (
            f"{len(counts)} of {len(UNITS)} units on every SM in {time.monotonic() - began:.2f} s"
        )
        self.check(all(c.sms_tested == c.sms_total and not c.wrong for c in counts), text)
        for count, _ in itertools.product(counts, range(self.options.fault_rounds)):
            fault = Fault(None, draw.getrandbits(32))
            test = UnitTest(gpu, (), draw.getrandbits(32), fault)
            sm = draw.choice(sorted(test.findings.visited[count.unit] - {None}))
            fault.arm(f"sm:{sm}:{count.unit}")
            fault.strike()
            test.work(0)
            lane = next(each.thread for each in reversed(injections) if each.flip) % LANES
            found = [(f.unit, f.sm, f.lane) for f in test.totals().faults]
            named.append(found == [(count.unit, sm, lane)])
            if not named[-1]:
                print(f"       injected {count.unit, sm, lane}, and found {found}")
        self.check(all(named), f"{sum(named)} of {len(named)} faults named by unit, SM and lane")

    def memory(self):
        ours, _ = self.stress(4, "--memory-time", 90)
        rate, peak = ours["memory_bytes_per_second"], self.meter.memory_bandwidth()
        text = f"memory test: {rate / 1e9:.0f} GB/s, {rate / peak:.1%} of the theoretical"
        self.check(rate >= 0.85 * peak, text)
        if self.options.with_torch:
            theirs, _ = self.stress(4, "--memory-time", 90, "--engine", "torch")
            # A pattern costs the builtin engine two transfers of each byte, and torch four.
            ratio = 2 * rate / theirs["memory_bytes_per_second"]
            self.check(ratio >= 2, f"{ratio:.2f} times the torch engine's patterns a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--with-torch", action="store_true", help="compare the memory tests")
    main(EngineBenchmark, PARTS, parser)

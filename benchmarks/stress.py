"""run-stress and bench on a real GPU, beside unchecked torch.mm, gpu-burn and gis.py.

    python benchmarks/stress.py --gpu-burn PATH/gpu_burn [--gis-py PATH/gis.py] [--parts rate,hold]

It loads torch's GPU 0. Power and utilization are read here, from NVML's energy counter and
utilization, in the same way for every tool. Exits 1 if a target is missed.
"""

import argparse
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean, linear_regression

SOURCE = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(SOURCE))

from gisagent.stress.plan import DTYPES, INJECTABLE  # noqa: E402

PARTS = ("power", "hold", "bench", "rate", "faults", "soak")
WARM_UP_SECONDS, SETTLE_SECONDS = 1.5, 5


class Meter:
    def __init__(self, uuid):
        import pynvml

        pynvml.nvmlInit()
        self.nvml, self.card = pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self.limit = pynvml.nvmlDeviceGetEnforcedPowerLimit(self.card) / 1000
        self._energy, self._busy = [], []
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        while True:
            joules = self.nvml.nvmlDeviceGetTotalEnergyConsumption(self.card) / 1000
            now = time.monotonic()
            if not self._energy or joules != self._energy[-1][1]:
                self._energy.append((now, joules))
            self._busy.append((now, self.nvml.nvmlDeviceGetUtilizationRates(self.card).gpu))
            time.sleep(0.02)

    def watts(self, start, end):
        # The counter moves in steps, so a fitted slope is finer than a difference.
        steps = [step for step in self._energy if start <= step[0] <= end]
        return linear_regression(*zip(*steps, strict=True)).slope

    def reached(self, watts, start):
        """When the first 0.35 s at this power began, from ``start`` on."""
        times = [when for when, _ in self._energy[:-5] if when >= start]
        return next((when for when in times if self.watts(when, when + 0.35) >= watts), math.nan)

    def busy(self, start, end):
        return fmean(percent for when, percent in self._busy if start <= when <= end)

    def memory_bandwidth(self):
        megahertz = self.nvml.nvmlDeviceGetMaxClockInfo(self.card, self.nvml.NVML_CLOCK_MEM)
        return self.nvml.nvmlDeviceGetMemoryBusWidth(self.card) / 8 * megahertz * 2e6


class NoMeter:
    limit, card = 100.0, None

    def watts(self, *_):
        return math.nan

    busy = reached = memory_bandwidth = watts


class Benchmark:
    engine = "auto"

    def __init__(self, options, folder):
        self.options, self.folder, self.missed = options, folder, False
        self.seconds = options.seconds
        self.environment = {**os.environ, "PYTHONUNBUFFERED": "1", "GISAGENT_STATE_DIR": folder}
        self.environment["PYTHONPATH"] = os.pathsep.join([str(SOURCE), *sys.path[1:]])
        self.environment["GISAGENT_ENGINE"] = self.engine
        gpus = self.gisagent("list")[0]["gpus"]
        gpu = next(gpu for gpu in gpus if gpu["index"]["torch"] == 0)
        self.uuid = gpu["uuid"]
        self.meter = NoMeter() if options.simulate else Meter(self.uuid)
        self._burnt = {}
        print(f"{gpu['name']}, limit {self.meter.limit:.0f} W, {self.seconds:g} s a measurement")

    def check(self, met, text):
        self.missed |= not met
        print(f"{'met   ' if met else 'MISSED'} {text}", flush=True)

    def gisagent(self, *words):
        """The JSON, the status, and when the load began."""
        command = [sys.executable, "-m", "gisagent", *map(str, words), "--json", "--dcgm-host=off"]
        command += ["--simulate"] * self.options.simulate
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                command, stdout=output, stderr=subprocess.PIPE, text=True, env=self.environment
            )
            said = [(time.monotonic(), line) for line in process.stderr]
            status = process.wait()
            if not output.tell():
                raise RuntimeError("".join(line for _, line in said))
            output.seek(0)
            began = next((when for when, line in said if ": loading" in line), None)
            return json.load(output), status, began

    def stress(self, seconds, *words):
        report, status, began = self.gisagent(
            "run-stress", "--uuid", self.uuid, "--duration", seconds, *words
        )
        gpu = report["gpus"][0]
        if status:
            raise RuntimeError(f"run-stress did not pass: {gpu['verdict']}")
        return gpu["stress"], began

    def peer(self, command, folder, marker, seconds):
        """What a peer prints in ``seconds`` from its first ``marker``, and when that came."""
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**self.environment, "CUDA_VISIBLE_DEVICES": self.uuid},
            start_new_session=True,
        )
        text, began = "", math.inf
        watchdog = threading.Timer(seconds + 60, os.killpg, (process.pid, signal.SIGKILL))
        watchdog.start()
        with process:
            while time.monotonic() < began + seconds and (chunk := process.stdout.read1()):
                text += chunk.decode(errors="replace")
                began = min(began, time.monotonic()) if marker in text else began
            watchdog.cancel()
            os.killpg(process.pid, signal.SIGKILL)
        if marker not in text:
            raise RuntimeError(f"{command[0]} did not start: {text[-500:]}")
        time.sleep(1)  # Its children let go of the card.
        return text, began

    def gpu_burn(self, *flags):
        """Its own FLOP/s, and its power. With less memory it reports often enough."""
        if flags not in self._burnt:
            program = self.options.gpu_burn.resolve()
            command = [program, *flags, "-m", "10%", "3600"]
            text, began = self.peer(command, program.parent, "Gflop/s", self.seconds)
            # It repeats a figure until it has a new one, and the first includes its start.
            rates = list(dict.fromkeys(re.findall(r"proc'd: (\d+) \((\d+) Gflop", text)))[1:]
            watts = self.meter.watts(began + WARM_UP_SECONDS, began + self.seconds)
            self._burnt[flags] = fmean(float(rate) * 1e9 for _, rate in rates), watts
        return self._burnt[flags]

    def power(self):
        launched = time.monotonic()
        result, began = self.stress(self.seconds + 1)
        watts = self.meter.watts(began + WARM_UP_SECONDS, began + self.seconds)
        share = watts / self.meter.limit
        text = f"default load ({result['dtype'] or 'no torch'}): {watts:.1f} W"
        self.check(share >= 0.98, f"{text}, {share:.1%} of the limit")
        full = self.meter.reached(0.9 * watts, launched) - launched
        print(
            f"       the load began after {began - launched:.2f} s; 90% of its power {full:.2f} s"
        )
        if self.options.gpu_burn:
            theirs = self.gpu_burn("-tc")[1]
            self.check(watts >= theirs, f"{text}, gpu-burn -tc {theirs:.1f} W")

    def hold(self):
        seconds = SETTLE_SECONDS + self.seconds
        for percent in (20, 50, 80):
            _, began = self.stress(seconds, "--util", percent)
            busy = self.meter.busy(began + SETTLE_SECONDS, began + seconds - 0.3)
            self.check(abs(busy - percent) <= 1, f"--util {percent}: {busy:.2f}%")
        for share in (0.4, 0.75):
            target = round(share * self.meter.limit)
            _, began = self.stress(seconds, "--power", target)
            watts = self.meter.watts(began + SETTLE_SECONDS, began + seconds - 0.3)
            self.check(abs(watts / target - 1) <= 0.02, f"--power {target}: {watts:.1f} W")
        if self.options.gis_py:
            command = [sys.executable, self.options.gis_py.resolve(), "--fp16", "--util", "50"]
            _, began = self.peer(command, self.folder, "(Util:", seconds)
            busy = self.meter.busy(began + SETTLE_SECONDS, began + seconds)
            print(f"       gis.py --fp16 --util 50: {busy:.2f}%")

    def bench(self):
        runs = []
        for _ in range(2):
            began = time.monotonic()
            result = self.gisagent("bench", "--uuid", self.uuid)[0]["gpus"][0]["bench"]
            seconds = time.monotonic() - began
            self.check(seconds < 20, f"bench took {seconds:.1f} s")
            copies = ("memory", "host_to_device", "device_to_host")
            rates = {name: result[f"{name}_bytes_per_second"] for name in copies}
            runs.append({**result["flops_per_second"], **rates})
        for name in runs[0]:
            first, second = (run[name]["value"] for run in runs)
            gap = abs(first / second - 1)
            self.check(gap <= 0.02, f"bench {name}: {first:.4g}, {second:.4g} ({gap:.1%})")
        result, _ = self.stress(1)
        rate, copy = result["memory_bytes_per_second"], runs[0]["memory"]["value"]
        text = f"{result['memory_tested_bytes'] / 1e9:.0f} GB at {rate / 1e9:.0f} GB/s"
        self.check(rate >= 0.7 * copy, f"memory test: {text}, {rate / copy:.0%} of a copy")

    def rate(self):
        for dtype in self.options.dtypes:
            result, _ = self.stress(1.5 * self.seconds, "--dtype", dtype)  # A third is builtin.
            ours = result["flops_per_second"]
            best, how = best_unchecked(dtype, result["shape"], self.seconds, self.options.simulate)
            text = f"{dtype}: {ours / 1e12:.1f} TFLOP/s checked"
            against = f"{ours / best:.1%} of torch.mm's {best / 1e12:.1f} {how}"
            self.check(ours >= 0.98 * best, f"{text}, {against}")
            if self.options.gpu_burn and dtype in ("fp32", "tf32"):
                theirs = self.gpu_burn(*["-tc"] * (dtype == "tf32"))[0]
                self.check(ours >= theirs, f"{text}, gpu-burn {theirs / 1e12:.1f}")

    def faults(self):
        from gisagent.stress.totals import check_work
        from gisagent.stress.worker.load import Load
        from gisagent.stress.worker.protocol import SimulatedCard, WorkerPlan

        card = SimulatedCard() if self.options.simulate else None
        size = 2**20 if card else 2**31
        plan = WorkerPlan("load", builtin=False, torch="required", simulated=card, memory_size=size)

        def result(seed, dtype, kind):
            at_start = kind if kind == "repeat" else None
            load = Load(replace(plan, seed=seed, dtype=dtype, fault=at_start))
            load.fault.arm(kind)
            load.cycle(0.5)
            load.finish()
            return check_work(load.totals("done")).result

        cases = [(dtype, kind) for dtype in self.options.dtypes for kind in INJECTABLE]
        cases *= self.options.fault_rounds
        caught = sum(result(seed, *case) == "fail" for seed, case in enumerate(cases))
        self.check(caught == len(cases), f"{caught} of {len(cases)} full-size faults caught")
        sound = {result(0, dtype, None) for dtype in self.options.dtypes}
        self.check(sound == {"pass"}, "the same loads pass without a fault")
        release_memory()
        words = ("--uuid", self.uuid, "--duration", 1, "--inject-fault", "flip")
        status = self.gisagent("run-stress", *words)[1]
        self.check(status == 1, f"run-stress with one flipped bit exits {status}")

    def soak(self):
        result, began = self.stress(self.options.soak)
        watts = self.meter.watts(began + WARM_UP_SECONDS, began + self.options.soak - 0.3)
        work = f"{sum(unit['checks'] for unit in result['units']):,} checksums, "
        work += (
            f"{result['products_checked'] or 0:,} products, {result['memory_passes']} memory passes"
        )
        text = f"no alarm in {result['load_seconds']:.0f} s at {watts:.1f} W: {work}"
        self.check(result["load_seconds"] >= 300, text)


def release_memory():
    import torch

    torch.cuda.empty_cache()


def best_unchecked(dtype, own_shape, seconds, simulated):
    """The fastest of several shapes and layouts, on the same kind of operands as ours."""
    import torch

    from gisagent.stress.worker.pytorch.device import Device
    from gisagent.stress.worker.pytorch.formats import FORMATS
    from gisagent.stress.worker.pytorch.products import random_operand

    device, row = Device(simulated), FORMATS["fp32" if simulated else dtype]
    torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
    one = torch.ones((), device=device.where)

    def rate(shape, layout, seconds, warm_up):
        m, k, n = shape
        a = random_operand(row, (m, k) if layout[0] == "N" else (k, m), device)
        b = random_operand(row, (k, n) if layout[1] == "N" else (n, k), device)
        a, b = a if layout[0] == "N" else a.t(), b if layout[1] == "N" else b.t()
        out = torch.empty(m, n, dtype=getattr(torch, row.result), device=device.where)

        def burst(count):
            for _ in range(count):
                if row.name == "fp8":
                    torch._scaled_mm(a, b, one, one, out_dtype=out.dtype, out=out)
                else:
                    torch.mm(a, b, out=out)

        burst(1)
        count = max(1, round(0.1 / device.timed(lambda: burst(1))))
        for span in (warm_up, seconds):
            done = spent = 0
            while spent < span:
                spent += device.timed(lambda: burst(count))
                done += count
        return 2 * m * k * n * done / spent

    shapes = [tuple(own_shape), *([] if simulated else [(8192,) * 3, (4096, 65536, 4096)])]
    layouts = ["NT"] if dtype == "fp8" else ["NN", "NT", "TN"]
    candidates = [(shape, layout) for shape in shapes for layout in layouts]
    rate(*candidates[0], 0.5, 0)  # Or the first would have the advantage of a cool card.
    best = max(candidates, key=lambda candidate: rate(*candidate, seconds / 12, 0.1))
    time.sleep(1)  # Ours, too, starts on a card at rest.
    fastest = rate(*best, seconds, 0)
    release_memory()
    return fastest, f"({'x'.join(map(str, best[0]))} {best[1]})"


def main(kind, parts, parser):
    def some_of(known):
        def parse(text):
            if not set(text.split(",")) <= set(known):
                raise argparse.ArgumentTypeError(f"choose from {','.join(known)}")
            return text.split(",")

        return parse

    parser.add_argument("--gpu-burn", type=Path, help="a built gpu_burn, beside its kernel file")
    parser.add_argument("--gis-py", type=Path)
    parser.add_argument("--parts", type=some_of(parts), default=parts, help=",".join(parts))
    parser.add_argument("--dtypes", type=some_of(DTYPES), default=DTYPES)
    parser.add_argument("--seconds", type=float, default=8, help="for each measurement")
    parser.add_argument("--fault-rounds", type=int, default=4)
    parser.add_argument("--soak", type=float, default=300, metavar="SECONDS")
    parser.add_argument("--simulate", action="store_true", help="a rehearsal: no figure counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmark = kind(options, folder)
        if not options.gpu_burn:
            print("No --gpu-burn: the comparisons with it are left out.")
        for part in options.parts:
            began = time.monotonic()
            try:
                getattr(benchmark, part)()
            except Exception as error:  # The other parts still count.
                benchmark.check(False, f"{part}: {type(error).__name__}: {error}")
            print(f"       ({part}: {time.monotonic() - began:.0f} s)", flush=True)
    sys.exit(benchmark.missed)


if __name__ == "__main__":
    main(Benchmark, PARTS, argparse.ArgumentParser(description=__doc__.splitlines()[0]))

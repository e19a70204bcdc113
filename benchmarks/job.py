"""`gisagent job run` on a real GPU: is its record true, and what does it cost the job?

    python benchmarks/job.py [--parts short,long,throughput,wall]
                             [--dcgm-host unix://PATH --dcgm-bindings DIR]

It trains on torch's GPU 0, for about 5 minutes in all. The truth is read here, straight from NVML.
The part "long" may share the card with another load; the others want it idle. With an engine, a
second recorder with a DCGM group runs around the first. Exits 1 if a target is missed.
"""

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median, stdev

SOURCE = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(SOURCE))

PARTS = ("short", "throughput", "wall", "long")
JOB_RUN = [sys.executable, "-m", "gisagent", "job", "run"]
MIB = 2**20
# Held for less than one interval, so that a plain poll would usually miss it.
SPIKE_BYTES, SPIKE_SECONDS = 4 * 2**30, 0.3


class Training:
    """The job, which runs in a process of its own."""

    def __init__(self, uuid):
        import torch

        self.torch, self.uuid = torch, uuid
        self.simulation = open_simulation()
        self.device = "cpu" if self.simulation else "cuda"
        width, dtype = (64, torch.float32) if self.simulation else (4096, torch.bfloat16)
        layers = [m for _ in range(6) for m in (torch.nn.Linear(width, width), torch.nn.GELU())]
        self.model = torch.nn.Sequential(*layers).to(self.device, dtype)
        self.batch = torch.randn(width, width, device=self.device, dtype=dtype)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4, momentum=0.9)
        if self.simulation:
            torch.set_num_threads(1)
            self.simulation.set_load(uuid, os.getpid(), memory_bytes=2**30)

    def steps_per_second(self, seconds):
        began, steps = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            self.optimizer.zero_grad()
            loss = (self.model(self.batch) - self.batch).square().mean()
            loss.backward()
            self.optimizer.step()
            loss.item()  # A loop that waits for each step feels every delay in the driver.
            steps += 1
        return steps / (time.monotonic() - began)

    def spike(self):
        if self.simulation:
            self.simulation.set_load(self.uuid, os.getpid(), memory_bytes=2**30 + SPIKE_BYTES)
        else:
            held = self.torch.empty(SPIKE_BYTES, dtype=self.torch.uint8, device="cuda")
        print("spike", os.getpid(), flush=True)
        time.sleep(SPIKE_SECONDS)
        if self.simulation:
            self.simulation.set_load(self.uuid, os.getpid(), memory_bytes=2**30)
        else:
            del held
            self.torch.cuda.empty_cache()


def train(uuid, seconds=None):
    """For so long with a spike of memory halfway; or else for each time that stdin gives."""
    training = Training(uuid)
    if seconds is None:
        for line in sys.stdin:
            print(training.steps_per_second(float(line)), flush=True)
    else:
        training.steps_per_second(float(seconds) / 2)
        training.spike()
        training.steps_per_second(float(seconds) / 2)


def open_simulation():
    from gisagent.settings import load_settings

    if not (settings := load_settings()).simulated:
        return None
    from gisagent.simulator.simulation import Simulation

    return Simulation.open(settings)


class Card:
    """The independent readings."""

    def __init__(self, index):
        if simulation := open_simulation():
            from gisagent.simulator.machine import SimulatedMachine

            self.nvml = SimulatedMachine(simulation).load_nvml()
        else:
            import pynvml

            self.nvml = pynvml
        self.nvml.nvmlInit()
        self.handle = self.nvml.nvmlDeviceGetHandleByIndex(index)

    def joules(self):
        return self.nvml.nvmlDeviceGetTotalEnergyConsumption(self.handle) / 1000

    def memory(self):
        return self.nvml.nvmlDeviceGetMemoryInfo(self.handle, self.nvml.nvmlMemory_v2).used

    def processes(self):
        listed = self.nvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
        return {process.pid: process.usedGpuMemory for process in listed}


class Benchmark:
    def __init__(self, options, folder):
        self.options, self.folder, self.missed = options, Path(folder), False
        os.environ.update(
            PYTHONPATH=os.pathsep.join(filter(None, [str(SOURCE), os.environ.get("PYTHONPATH")])),
            GISAGENT_STATE_DIR=f"{folder}/state",
            GISAGENT_DCGM_HOST="off",
            GISAGENT_SIMULATE=str(options.simulate),
        )
        # An installed package has its bytecode compiled, and a checkout may not.
        subprocess.run([sys.executable, "-m", "compileall", "-q", SOURCE])
        import gisagent

        gpu = gisagent.resolve(torch=0)
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid
        self.card = Card(gpu.index.nvml)
        self.trainer = [sys.executable, __file__, "train", gpu.uuid]
        print(f"{gpu.name}{', SIMULATED: no figure counts' if options.simulate else ''}")

    def check(self, met, text):
        self.missed |= not met
        print(f"{'ok    ' if met else 'MISSED'} {text}", flush=True)

    def short(self):
        self.record("short", self.options.short)

    def long(self):
        self.record("long", self.options.long)

    def record(self, part, seconds):
        recorders = {"nvml": []}
        if self.options.dcgm_host:
            recorders["dcgm"] = ["--dcgm-group", "--dcgm-host", self.options.dcgm_host]
        command = [*self.trainer, str(seconds)]
        for name, flags in recorders.items():
            marked = f"echo begin {name}; {shlex.join(command)}; s=$?; echo end {name}; exit $s"
            # As in a new Slurm job, the map is not cached.
            fresh = f"GISAGENT_MAPPING_FILE={self.folder}/{part}-{name}.cache"
            flags = [*flags, "-o", f"{self.folder}/{part}-{name}"]
            command = ["env", fresh, *JOB_RUN, *flags, "sh", "-c", marked]
        joules, earlier = {}, self.card.processes()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            for event, word in map(str.split, job.stdout):
                if event == "spike":
                    pid, peak, listed = int(word), self.card.memory(), self.card.processes()
                else:
                    joules[event, word] = self.card.joules()
        if job.returncode:
            raise RuntimeError(f"the job ended with status {job.returncode}")
        for name in recorders:
            (path,) = (self.folder / f"{part}-{name}").glob("*.json")
            record = json.loads(path.read_text())
            (gpu,) = record["gpus"]
            title, truth = f"{seconds:g} s, {name}:", joules["end", name] - joules["begin", name]
            error = gpu["energy_joules"] / truth - 1
            self.check(
                abs(error) <= 0.005,
                f"{title} energy {gpu['energy_joules']:.0f} J, the counter {truth:.0f} J "
                f"({error:+.3%}; within 0.5%); {gpu['samples']} samples in {gpu['seconds']:.1f} s",
            )
            self.check_memory(title, gpu, peak, shared=len(listed) > 1 or bool(earlier))
            self.check_process(title, gpu, pid, listed, earlier)
            if name == "dcgm":
                self.show_dcgm(title, gpu, truth)
            for note in record["notes"]:
                print(f"       {title} note: {note}")

    def check_memory(self, title, gpu, peak, shared):
        ours = gpu["max_memory_used_bytes"]
        self.check(
            ours >= peak * 0.99 and (shared or ours <= peak * 1.01),
            f"{title} peak memory {ours / MIB:.0f} MiB, a {SPIKE_SECONDS} s spike to "
            f"{peak / MIB:.0f} MiB{' (the card is shared, so at least)' if shared else ''}",
        )

    def check_process(self, title, gpu, pid, listed, earlier):
        found = {p["pid"]: p for p in gpu["processes"]}
        claimed = [number for number, p in found.items() if p["attributed"]]
        if pid in listed:
            peak = found.get(pid, {}).get("max_memory_used_bytes") or 0
            self.check(
                claimed == [pid] and abs(peak - listed[pid]) <= listed[pid] * 0.01,
                f"{title} processes {claimed}, the trainer {pid}; "
                f"its peak {peak / MIB:.0f} of {listed[pid] / MIB:.0f} MiB",
            )
        else:
            new = sorted(listed.keys() - earlier.keys())
            self.check(
                not claimed and set(new) <= found.keys(),
                f"{title} the driver calls the trainer ({pid}) one of {new}, as in a container, so "
                f"attribution is NOT tested: listed {sorted(found)}, attributed {claimed}",
            )

    def show_dcgm(self, title, gpu, truth):
        dcgm = gpu["dcgm"] or {}
        energy = dcgm.get("energy_joules")
        said = "none" if energy is None else f"{energy:.0f} J ({energy / truth - 1:+.3%})"
        self.check(bool(dcgm), f"{title} DCGM's own energy: {said}")
        for key in ("power_watts", "utilization_ratio", "max_memory_used_bytes", "process_count"):
            print(f"       {key}: ours {gpu[key]}, DCGM's {dcgm.get(key)}")
        print(f"       dropped {dcgm.get('dropped')}; disagreements {dcgm.get('disagreements')}")

    def throughput(self):
        """One trainer runs throughout, and a recorder of its card comes and goes: A B B A."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(self.trainer, **pipes) as trainer:

            def rate(seconds):
                print(seconds, file=trainer.stdin, flush=True)
                return float(trainer.stdout.readline())

            rate(2 * self.options.window)
            losses = []
            for turn in range(self.options.rounds):
                plain = rate(self.options.window)
                folder = self.folder / f"throughput-{turn}"
                with subprocess.Popen([*JOB_RUN, "-o", folder, "cat"], **pipes) as recorder:
                    # The card must not cool while the recorder starts or ends.
                    while recorder.poll() is None and not any(folder.glob("*.json")):
                        rate(0.1)
                    recorded = [rate(self.options.window) for _ in range(2)]
                    if recorder.poll() is not None:
                        raise RuntimeError("the recorder ended early")
                    recorder.stdin.close()
                    while recorder.poll() is None:
                        rate(0.1)
                plain = fmean([plain, rate(self.options.window)])
                losses.append(1 - fmean(recorded) / plain)
        loss, noise = fmean(losses), stdev(losses) / math.sqrt(len(losses))
        self.check(
            loss <= 0.005 and noise <= 0.005,
            f"throughput lost: {loss:+.3%} of {plain:.1f} steps/s, with a standard error of "
            f"{noise:.3%} over {len(losses)} rounds (each at most 0.5%)",
        )

    def wall(self):
        def seconds(*command):
            began = time.monotonic()
            subprocess.run(command, check=True)
            return time.monotonic() - began

        job = ["sleep", "0.5"]
        plain = seconds(*job)
        for case, states in (("cached map", "0000"), ("no cached map", "1234")):
            wrappers = (
                [*JOB_RUN, "--state-dir", f"{self.folder}/wall{n}", "-o", self.folder / "wall"]
                for n in states
            )
            added = [seconds(*wrapper, *job) - plain for wrapper in wrappers][1:]
            self.check(
                median(added) <= 0.5,
                f"wall time added, {case}: {median(added):.3f} s, at worst {max(added):.3f} s "
                "(at most 0.5 s)",
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", default=",".join(PARTS), help=",".join(PARTS))
    parser.add_argument("--dcgm-host", help="a running host engine, such as unix://PATH")
    parser.add_argument("--dcgm-bindings", help="the folder that holds its pydcgm.py")
    parser.add_argument("--short", type=float, default=20, metavar="SECONDS")
    parser.add_argument("--long", type=float, default=180, metavar="SECONDS")
    parser.add_argument("--window", type=float, default=3, help="seconds of each throughput run")
    parser.add_argument("--rounds", type=int, default=4, help="of four throughput runs; 2 or more")
    parser.add_argument("--simulate", action="store_true", help="a rehearsal: no figure counts")
    options = parser.parse_args()
    if not set(options.parts.split(",")) <= set(PARTS):
        parser.error(f"--parts: choose from {','.join(PARTS)}")
    if options.dcgm_bindings:
        os.environ["GISAGENT_DCGM_BINDINGS"] = options.dcgm_bindings
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(options, folder)
        for part in options.parts.split(","):
            began = time.monotonic()
            try:
                getattr(benchmark, part)()
            except Exception as error:  # The other parts still count.
                benchmark.check(False, f"{part}: {type(error).__name__}: {error}")
            print(f"       ({part}: {time.monotonic() - began:.0f} s)", flush=True)
    sys.exit(benchmark.missed)


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1:2] == ["train"] else main()

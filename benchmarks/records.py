"""A 30-day job's memory and record, and the time to report many nodes or jobs. It needs no GPU.

    python benchmarks/records.py [--parts long,merge,table,phase] [--nodes 1000] [--jobs 10000]

The snapshots are scripted; the totals, the store and `gisagent report` are the real ones. Each
figure comes from a fresh process. Beside the merge stands the time that Python's json takes
merely to parse the same files. Exits 1 if a target is missed.
"""

import argparse
import csv
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT)]

import gisagent  # noqa: E402
from gisagent.model.report import ERROR_COUNTS  # noqa: E402
from gisagent.model.snapshot import GpuProcess  # noqa: E402
from gisagent.records.store import write_record  # noqa: E402
from tests.records.scripted import GIB, card, owning, recording, snapshot, steady  # noqa: E402

HOUR, MONTH = 3_600, 30 * 86_400
COUNTERS = [
    name for name in steady(0) if name.startswith(("energy", "slowed")) or name in ERROR_COUNTS
]
PARSE = "import json,pathlib,sys\nfor p in pathlib.Path(sys.argv[1]).iterdir(): json.load(p.open())"


def record_job(folder, seconds, interval, gpus=8, **job):
    """GPUs under a load that never repeats, with a new process every minute."""
    cards = [card(number, "HOST") for number in range(gpus)]
    running = recording(cards, interval=interval, identify=lambda p: owning(*p)(p), **job)
    for now in range(0, seconds + 1, interval):
        wave = 0.7 + 0.3 * math.sin(math.sqrt(now))
        readings = steady(now) | {"power_watts": 700 * wave, "memory_used_bytes": 70 * GIB * wave}
        readings |= {"utilization_ratio": wave, "sm_activity_ratio": wave * 0.9}
        processes = [GpuProcess(100 + now // 60, True, GIB, wave, 0.2)]
        running.add(snapshot(now, readings, cards=cards, host="HOST", processes=processes))
    return write_record(folder, running.report(complete=True, exit_code=0))


def measure(*arguments, stdout=subprocess.DEVNULL):
    """Wall seconds, CPU seconds and peak resident MB of a Python process."""
    started = time.monotonic()
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, env=environment, stdout=stdout)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"{command} failed")
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def long_job(scratch, interval):
    figures = []
    for name, seconds, step in (("1 hour", HOUR, 1), ("30 days", MONTH, interval)):
        folder = scratch / name
        _, cpu, megabytes = measure(__file__, "--child", folder, seconds, step)
        [path] = folder.iterdir()
        rounds, size = seconds // step + 1, path.stat().st_size
        right = json.loads(path.read_text())["total"]["energy_joules"] == 8 * 300 * seconds
        print(
            f"{name:>8}: {rounds:>9,} rounds of 8 GPUs, {cpu / rounds * 1e3:.2f} ms each, "
            f"peak {megabytes:.1f} MB, record {size / 1e3:.0f} kB, "
            f"energy {'exact' if right else 'WRONG'}"
        )
        figures.append((megabytes, size, right))
    (hour, _, _), (month, size, right) = figures
    return {
        "memory within 2% of an hour's": month <= hour * 1.02,
        "record under 1 MB": size < 1e6,
        "energy": right,
    }


def many_nodes(scratch, nodes):
    seconds, right = [], True
    for count in (nodes, 10 * nodes):
        folder = scratch / str(count)
        path = record_job(folder, HOUR, 15, nodes=(f"node[1-{count}]",))
        template = path.read_text()
        [run_id] = json.loads(template)["run_ids"]
        path.unlink()
        for number in range(1, count + 1):
            text = template.replace("HOST", f"node{number}").replace(run_id, f"{number:012}")
            (folder / f"gisagent-{number}.json").write_text(text)
        with open(scratch / "shown.txt", "w") as shown:
            wall, cpu, megabytes = measure("-m", "gisagent", "report", folder, stdout=shown)
        text = (scratch / "shown.txt").read_text()
        right &= f" {8 * count:,}: NVIDIA" in text and "Missing" not in text
        floor = measure("-c", PARSE, folder)[1]
        print(
            f"{count:>6,} nodes of 8 GPUs ({count * len(template) / 1e6:,.0f} MB): {wall:.1f} s, "
            f"{cpu:.1f} s of CPU, peak {megabytes:,.0f} MB; parsing alone {floor:.1f} s of CPU"
        )
        seconds.append(cpu)
    print(f"Ten times the nodes: {seconds[1] / seconds[0]:.1f} times the CPU time")
    return {
        "every GPU merged": right,
        "in seconds": seconds[0] < 20,
        "linear": seconds[1] < 13 * seconds[0],
    }


def write_jobs(folder, count):
    """Ten-minute jobs of 50 users on 100 cards. Each begins half a minute before the last on its
    card ends, so that the total must take out an overlap for every job.

    Returns the GPU-seconds that they hold, and the size of a record.
    """
    labels = {"scheduler": "slurm", "slurm_job_id": "JOB", "account": "lab", "lr": "RATE"}
    path = record_job(folder, 600, 1, gpus=1, id="JOB", name="train", user="USER", labels=labels)
    template = path.read_text()
    [run_id] = json.loads(template)["run_ids"]
    path.unlink()
    for number in range(count):
        turn, host = divmod(number, 100)
        # The times, and the counters that a steady load has reached by then.
        shift = 570 * turn
        text = re.sub(
            r'(?<=_timestamp_seconds":)[0-9.]+',
            lambda found, shift=shift: str(float(found[0]) + shift),
            template,
        )
        counters = json.dumps({name: steady(shift + 600)[name] for name in COUNTERS})
        text = re.sub(r'"last_counters":\{[^}]*\}', f'"last_counters":{counters}', text)
        names = {"HOST": f"node{host}", "JOB": number, "USER": f"user{number % 50}"}
        for word, value in (names | {"RATE": number % 7, run_id: f"{number:012}"}).items():
            text = text.replace(word, str(value))
        (folder / f"gisagent-{number}.json").write_text(text)
    return 570 * count + 30 * min(count, 100), len(template)


def many_jobs(scratch, jobs):
    seconds, right = {}, True
    for count in (jobs, 10 * jobs):
        folder = scratch / "jobs"
        held, size = write_jobs(folder, count)
        print(f"{count:,} one-GPU jobs ({count * size / 1e6:,.0f} MB)")
        for by, format in (("user", "csv"), ("job", "text"), ("user", "json")):
            with open(scratch / "shown", "w") as shown:
                arguments = ("report", folder, "--by", by, "--format", format)
                wall, cpu, megabytes = measure("-m", "gisagent", *arguments, stdout=shown)
            if format == "csv":
                *_, total = csv.DictReader((scratch / "shown").read_text().splitlines())
                figures = float(total["gpu_seconds"]), float(total["energy_joules"])
                right &= figures == (held, 300 * held)
            seconds.setdefault((by, format), []).append(cpu)
            print(
                f"  --by {by} as {format}: {wall:.1f} s, "
                f"{cpu:.1f} s of CPU, peak {megabytes:,.0f} MB"
            )
        print(f"  parsing alone: {measure('-c', PARSE, folder)[1]:.1f} s of CPU")
        shutil.rmtree(folder)
    ratios = [large / small for small, large in seconds.values()]
    print(f"Ten times the jobs: {min(ratios):.1f} to {max(ratios):.1f} times the CPU time")
    return {
        "every card's time and energy once": right,
        "a table in under 10 s": all(small < 10 for small, _ in seconds.values()),
        "a table in linear time": max(ratios) < 13,
    }


def phases(scratch):
    """An empty phase in a real `track()` on a simulated node, with its recorder at work."""
    settings = {"SIMULATE": "true", "STATE_DIR": str(scratch), "DCGM_HOST": "off"}
    os.environ.update({f"GISAGENT_{name}": value for name, value in settings.items()})
    took = []
    with gisagent.track(output=scratch / "phases") as job:
        for number in range(20_000):
            started = time.perf_counter()
            with job.phase(f"step-{number % 100}"):
                pass
            took.append(time.perf_counter() - started)
            time.sleep(0.0005)
    took.sort()
    median, rare = took[len(took) // 2], took[-len(took) // 1_000]
    print(f"A phase: median {median * 1e6:.0f} us, 99.9th percentile {rare * 1e6:.0f} us")
    counted = sum(phase.count for phase in job.report.phases)
    return {"every phase counted": counted == len(took), "a phase under 1 ms": rare < 1e-3}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", default="long,merge,table,phase")
    parser.add_argument("--interval", type=int, default=30, help="seconds, for the 30-day job")
    parser.add_argument("--nodes", type=int, default=1_000)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        folder, seconds, interval = options.child
        record_job(Path(folder), int(seconds), int(interval))
        return 0
    targets = {}
    with tempfile.TemporaryDirectory() as scratch:
        if "long" in options.parts:
            targets |= long_job(Path(scratch), options.interval)
        if "merge" in options.parts:
            targets |= many_nodes(Path(scratch), options.nodes)
        if "table" in options.parts:
            targets |= many_jobs(Path(scratch), options.jobs)
        if "phase" in options.parts:
            targets |= phases(Path(scratch))
    missed = [name for name, met in targets.items() if not met]
    print(f"Missed: {', '.join(missed)}" if missed else "All targets met")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())

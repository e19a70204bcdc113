"""What the daemon costs beside nvitop-exporter, and how it bears a large or a sick node.

    python benchmarks/daemon.py peer --peer DIR [--dcgm PREFIX] [--modes idle dcgm job]
    python benchmarks/daemon.py scale [--size PROCESSES JOBS] [--changing]
    python benchmarks/daemon.py churn | sick | flood

``peer`` needs a GPU, and root for a private network namespace. DIR holds nvitop-exporter's wheels
(pip download nvitop-exporter); PREFIX holds DCGM's bin/ and bindings/, unless DCGM is installed.
The others run on the simulator.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from daemon_peer import compare
from daemon_probe import Exporter, cpu_seconds, memory_mb, wait_for

from gisagent.settings import load_settings
from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Load

LARGE = {"cards": [{"model": "h200", "slices": ["1g.18gb"] * 7}] * 8}
FIRST_PID = 5_000_000


@contextlib.contextmanager
def simulated(node, *flags):
    with tempfile.TemporaryDirectory(prefix="gis") as folder:
        if isinstance(node, dict):
            Path(folder, "node.yaml").write_text(json.dumps(node))
            node = f"{folder}/node.yaml"
        simulation = Simulation.open(load_settings({"simulate_node": node, "state_dir": folder}))
        with Exporter.gisagent(Path(folder), "--simulate-node", node, *flags) as daemon:
            yield simulation, daemon


def loads(simulation, count, jobs, first=0):
    """``count`` processes in ``jobs`` Slurm jobs, spread over the slices."""
    slices = [part.uuid for card in simulation.spec.cards for part in card.slices]
    for number in range(count):
        job = first + number % jobs
        cgroup = f"0::/system.slice/slurmstepd.scope/job_{job + 1}/step_0/user/task_0"
        uuid = slices[job % len(slices)]
        yield Load(uuid, FIRST_PID + first + number, 0.001, 2**20, cgroup=cgroup)


def change_loads(simulation, count, jobs):
    """Give every process new figures and replace one, so that all their metrics change."""
    *rest, last = (
        replace(load, utilization=random.uniform(0.001, 0.01), memory_bytes=random.randrange(2**24))
        for load in loads(simulation, count, jobs)
    )
    other = replace(last, pid=last.pid + 1)
    gone, new = random.sample([last, other], 2)
    simulation.set_loads([*rest, new])
    simulation.clear_load(gone.pid)


def scrape_times(daemon, count, before=None):
    """Milliseconds, far enough apart that no rendering is used twice."""
    times = []
    for _ in range(count):
        if before:
            before()
        time.sleep(0.27)
        times.append(daemon.timed_scrape() * 1_000)
    return times


def scrape_cpu_seconds(pid):
    """The CPU time of all threads but the main one, which takes the rounds."""
    fields = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()
    return cpu_seconds([pid]) - sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def spread(times):
    p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
    return f"median {statistics.median(times):.1f} ms, p99 {p99:.1f} ms"


def scale(arguments):
    print("8 GPUs, 56 slices; every process exported; gzip; CPU is the main process's")
    flags = ("--process-metrics", "--max-process-series", "10000")
    for processes, jobs in arguments.size or ((500, 56), (5_000, 56), (500, 500)):
        with simulated(LARGE, *flags) as (simulation, daemon):
            simulation.set_loads(loads(simulation, processes, jobs))
            wait_for(lambda daemon=daemon, jobs=jobs: daemon.value("gisagent_jobs") == jobs)
            time.sleep(3)
            before = cpu_seconds([daemon.pid])
            time.sleep(10)
            cpu = (cpu_seconds([daemon.pid]) - before) / 10
            before = scrape_cpu_seconds(daemon.pid)
            change = partial(change_loads, simulation, processes, jobs)
            times = scrape_times(daemon, arguments.scrapes, change if arguments.changing else None)
            extra = scrape_cpu_seconds(daemon.pid) - before
            print(
                f"{processes} processes in {jobs} jobs: {daemon.series()} series, {spread(times)}, "
                f"{extra / len(times) * 1_000:.1f} ms of CPU a scrape and {cpu * 1_000:.1f} ms "
                f"a second between scrapes, {memory_mb([daemon.pid])['Rss']:.1f} MB resident",
                flush=True,
            )


def churn(arguments):
    """Short jobs, 400 at a time, through the whole daemon and on to the disk."""
    batch = 400
    with simulated(LARGE, "--interval", "50ms") as (simulation, daemon):
        for first in range(0, arguments.jobs, batch):
            simulation.clear_load(None)
            simulation.set_loads(loads(simulation, batch, batch, first))
            last = f'gisagent_job_running{{job_id="{first + batch}"}}'
            wait_for(lambda last=last: daemon.value(last) == 1)
            if (done := first + batch) % max(batch, arguments.jobs // 10 // batch * batch) == 0:
                print(f"{done} jobs: {memory_mb([daemon.pid])['Rss']:.1f} MB resident", flush=True)


def sick(_):
    with simulated("server") as (simulation, daemon):
        hung, other = (card.uuid for card in simulation.spec.cards[:2])
        times, ages = [], []

        def up_is(value):
            times.append(daemon.timed_scrape())
            ages.append(daemon.value(f'gisagent_gpu_sample_age_seconds{{uuid="{other}"}}'))
            return daemon.value(f'gisagent_gpu_up{{uuid="{hung}"}}') == value

        simulation.inject("hang", hung)
        down = wait_for(lambda: up_is(0))
        until = time.monotonic() + 30
        wait_for(lambda: up_is(0) and time.monotonic() > until)
        simulation.clear_fault()
        back = wait_for(lambda: up_is(1))
        print(
            f"one of 8 GPUs hung: down after {down:.1f} s, back {back:.1f} s after it recovered; "
            f"slowest scrape {max(times) * 1_000:.0f} ms; a neighbour's oldest sample "
            f"{max(ages):.1f} s"
        )


def flood(_):
    with simulated("server") as (_, daemon):
        print(f"quiet: {spread(scrape_times(daemon, 20))}")
        for wave in range(1, 6):
            with contextlib.ExitStack() as held:
                for family, address in daemon.sockets():
                    for number in range(200):
                        connection = held.enter_context(socket.socket(family))
                        connection.connect(address)
                        with contextlib.suppress(OSError):
                            connection.sendall((b"", b"GET /m", os.urandom(70_000))[number % 3])
                times = scrape_times(daemon, 10)
                resident = memory_mb([daemon.pid])["Rss"]
            print(f"wave {wave}, 200 on each socket: {spread(times)}, {resident:.1f} MB resident")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    runs = {"peer": compare, "scale": scale, "churn": churn, "sick": sick, "flood": flood}
    parser.add_argument("what", choices=runs)
    parser.add_argument("--peer", type=Path, help="folder of nvitop-exporter's wheels")
    parser.add_argument("--dcgm", type=Path, help="DCGM's prefix")
    modes = ["idle", "dcgm", "job"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--seconds", type=int, default=60, help="length of each comparison")
    parser.add_argument("--scrapes", type=int, default=100)
    parser.add_argument("--size", nargs=2, type=int, action="append", metavar=("PROCESSES", "JOBS"))
    parser.add_argument("--changing", action="store_true", help="scale: processes keep changing")
    parser.add_argument("--jobs", type=int, default=100_000)
    arguments = parser.parse_args()
    if arguments.what == "peer" and not arguments.peer:
        parser.error("peer needs --peer DIR")
    runs[arguments.what](arguments)


if __name__ == "__main__":
    main()

"""What a job of many processes costs its recorder, beside psutil reading the same figures.

    python benchmarks/many_processes.py [--processes 200] [--seconds 30]

It needs no GPU: the card is simulated, which costs the recorder more than a real one. Every process
wakes ten times a second. psutil is measured if it is installed. Exits 1 over 3% of a core.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
MOST = 0.03
JOB = """
import os, sys, time
for _ in range(int(sys.argv[1]) - 1):
    if os.fork() == 0:
        break
while True:
    sum(range(5_000))
    time.sleep(0.1)
"""


def cpu_seconds(pid):
    values = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(values[11]) + int(values[12])) / os.sysconf("SC_CLK_TCK")


def psutil_share(root):
    import psutil

    job, rounds, began = psutil.Process(root), 10, time.process_time()
    for _ in range(rounds):
        for process in (job, *job.children(recursive=True)):
            process.as_dict(["cpu_times", "memory_info", "status", "io_counters", "ppid", "name"])
    return (time.process_time() - began) / rounds


def measure(count, seconds):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "gisagent", "job", "run", "--simulate-node", "h100"]
        command += ["--output", folder, "--", sys.executable, "-c", JOB, str(count)]
        environment = {**os.environ, "GISAGENT_STATE_DIR": f"{folder}/state"}
        job = subprocess.Popen(command, cwd=SOURCE, env=environment, start_new_session=True)
        try:
            time.sleep(10)
            (path,) = Path(folder).glob("gisagent-*.json")
            recorder = json.loads(path.read_text())["recorder_process"].split()[1]
            before = cpu_seconds(recorder)
            time.sleep(seconds)
            share, record = (cpu_seconds(recorder) - before) / seconds, json.loads(path.read_text())
            seen = record["host_usage"]["max_process_count"]
            print(f"{count} processes ({seen} seen): the recorder takes {share:.2%} of a core")
            with contextlib.suppress(ImportError):
                peer = psutil_share(record["lineage_pids"][0])
                print(f"  psutil alone, once a second: {peer:.2%}")
        finally:
            os.killpg(job.pid, signal.SIGTERM)
            job.wait()
    return share


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    measure(1, options.seconds)
    return measure(options.processes, options.seconds) > MOST


if __name__ == "__main__":
    sys.exit(main())

"""For daemon.py: gisagent and nvitop-exporter side by side, at 1 s, scraped every 15 s."""

import compileall
import contextlib
import ctypes
import fcntl
import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from daemon_probe import Exporter, cpu_seconds, family, free_port, memory_mb, wait_for

import gisagent
from gisagent.daemon.metrics.dcgm_exporter.counters import KNOWN
from gisagent.owners.host_sampler import HostSampler, Scope
from gisagent.sources.fields import FIELDS
from gisagent.sources.machine import Machine

SCRAPE_SECONDS, SETTLE_SECONDS = 15, 3
NOBODY = 65534
CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
LOAD = """
import torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
print("loaded", flush=True)
while True:
    torch.mm(a, a)
    torch.cuda.synchronize()
"""


def compare(arguments):
    leave_the_network()
    with tempfile.TemporaryDirectory(prefix="gis") as name:
        peer = Path(name, "peer")
        for wheel in arguments.peer.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(peer)
        # As after an install: compiling at start would count against either one's memory.
        for package in (peer, Path(gisagent.__file__).parent):
            compileall.compile_dir(package, quiet=2)
        for mode in arguments.modes:
            folder = Path(name, mode)
            folder.mkdir()
            with contextlib.ExitStack() as stack:
                run(mode, arguments, folder, peer, stack)


def leave_the_network():
    """nvitop-exporter looks for a route to an outside address as it starts."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        cause = os.strerror(ctypes.get_errno())
        raise SystemExit(f"no private network namespace: {cause}. Run this as root.")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def run(mode, arguments, folder, peer, stack):
    others, host = {}, "off"
    if mode == "dcgm":
        others["nv-hostengine"], host = start_engine(arguments.dcgm, stack)
    # Every reading that NVML can give, the optional ones too.
    (counters := folder / "counters.csv").write_text("\n".join(KNOWN))
    ours = stack.enter_context(Exporter.gisagent(folder, "--dcgm-host", host, "-f", counters))
    port = free_port()
    command = [sys.executable, "-m", "nvitop_exporter", "--bind-address", "127.0.0.1"]
    command += ["--port", str(port), "--interval", "1", "--hostname", "node"]
    env = {**os.environ, "PYTHONPATH": str(peer)}
    exporters = {"gisagent": ours}
    exporters["nvitop-exporter"] = stack.enter_context(Exporter(command, port, folder, env))
    scopes = {"job": Scope(frozenset([start_job(folder, stack)]))} if mode == "job" else {}
    time.sleep(SETTLE_SECONDS)
    assert ours.value('gisagent_source_up{source="dcgm"}') == (mode == "dcgm")
    assert mode != "job" or ours.value("gisagent_jobs") >= 1

    pids = {name: family(e.pid) for name, e in exporters.items()} | others
    before, start = {name: cpu_seconds(pids[name]) for name in pids}, time.monotonic()
    own_before = {pid: cpu_seconds([pid]) for pid in pids["gisagent"]}
    times = {name: [] for name in exporters}
    host_sampler, host_cpu = HostSampler(Machine()), 0
    for _ in range(max(1, arguments.seconds // SCRAPE_SECONDS)):
        host_cpu += wait_and_read_host(host_sampler, scopes)
        for name, exporter in exporters.items():
            times[name].append(exporter.timed_scrape())
    pids |= {name: family(exporter.pid) for name, exporter in exporters.items()}
    elapsed = time.monotonic() - start
    cpu = {name: (cpu_seconds(pids[name]) - before[name]) / elapsed for name in pids}
    memory = {name: memory_mb(pids[name]) for name in pids}

    print(f"{mode}, {elapsed:.0f} s:")
    for name in pids:
        sizes = memory[name]
        print(f"  {name}: {cpu[name]:.3%} of a core, {sizes['Pss']:.1f} MB PSS, ", end="")
        print(f"{sizes['Rss']:.1f} MB resident, {len(pids[name])} processes")
    for pid in pids["gisagent"]:
        share = (cpu_seconds([pid]) - own_before.get(pid, 0)) / elapsed
        print(f"    gisagent's process {pid}: {share:.3%}, {memory_mb([pid])['Pss']:.1f} MB PSS")
    readings = {
        "gisagent": sum(ours.series(m + "{") for m in {f.metric for f in FIELDS.values()}),
        "nvitop-exporter": exporters["nvitop-exporter"].series("gpu_"),
    }
    for name, exporter in exporters.items():
        print(f"  {name}: {readings[name]} GPU readings, {exporter.series()} series, ", end="")
        print(f"{statistics.median(times[name]) * 1_000:.1f} ms a scrape")
    pss = memory["gisagent"]["Pss"] / memory["nvitop-exporter"]["Pss"]
    print(f"  CPU {cpu['gisagent'] / cpu['nvitop-exporter']:.2f} times the peer's, PSS {pss:.2f}")
    if scopes:
        rest = (cpu["gisagent"] - host_cpu / elapsed) / cpu["nvitop-exporter"]
        print(f"  without the job's host figures ({host_cpu / elapsed:.3%}): {rest:.2f} times")
    sys.stdout.flush()


def wait_and_read_host(sampler, scopes):
    """Read the job's processes as the daemon does, and return the CPU time that this took."""
    seconds = 0
    for _ in range(SCRAPE_SECONDS):
        time.sleep(1)
        before = time.process_time()
        sampler.sample(scopes)
        seconds += time.process_time() - before
    return seconds


def start(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.kill)
    return process


def start_engine(prefix, stack):
    program = prefix.absolute() / "bin" / "nv-hostengine" if prefix else "nv-hostengine"
    if prefix:
        os.environ["GISAGENT_DCGM_BINDINGS"] = str(prefix.absolute() / "bindings")
    # We are root for the network namespace. An engine without root can change no GPU setting.
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gis")))
    os.chown(folder, NOBODY, NOBODY)
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    files = ["-d", folder / "dcgm", "--pid", folder / "pid", "-f", folder / "dcgm.log"]
    engine = start(stack, [program, "-n", *files], stdout=subprocess.DEVNULL, cwd=folder, **user)
    wait_for((folder / "dcgm").exists, 30)
    return [engine.pid], f"unix://{folder}/dcgm"


def start_job(folder, stack):
    load = start(stack, [sys.executable, "-c", LOAD], stdout=subprocess.PIPE)
    if not load.stdout.readline():
        raise SystemExit("the load did not start: it needs torch with CUDA")
    command = [sys.executable, "-m", "gisagent", "job", "start", "benchmark", "--dcgm-host", "off"]
    subprocess.run(
        [*command, "--state-dir", folder, "--socket", folder / "control.sock"], check=True
    )
    return load.pid

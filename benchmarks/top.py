"""What `gisagent top` costs beside nvitop: both at once, each in a terminal of its own.

    python benchmarks/top.py peer --peer DIR [--modes idle job dcgm] [--dcgm PREFIX]
    python benchmarks/top.py simulated [--profile]

``peer`` needs a GPU. DIR holds nvitop's wheels (pip download nvitop). The mode ``job`` needs torch.
The mode ``dcgm`` needs root, and DCGM's bin/ and bindings/ in PREFIX unless DCGM is installed.
``simulated`` runs our side alone, on one card, eight cards, and eight cards with 56 slices.
"""

import argparse
import compileall
import contextlib
import cProfile
import fcntl
import json
import os
import pstats
import pty
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
import zipfile
from pathlib import Path

from daemon import LARGE
from daemon_peer import LOAD, start, start_engine
from daemon_probe import cpu_seconds, family, memory_mb, wait_for

import gisagent
from gisagent.settings import load_settings
from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Load
from gisagent.top.frame import Viewport, live_frame
from gisagent.top.look import Look
from gisagent.top.reader import Reader

COLUMNS, LINES = 120, 40
SETTLE_SECONDS = 5
FIRST_PID = 5_000_000


class Program(contextlib.AbstractContextManager):
    """A full-screen program in a pseudo-terminal. It has drawn its cards once it shows ``sign``."""

    def __init__(self, command, sign, **variables):
        self._screen, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HH4x", LINES, COLUMNS))
        env = {**os.environ, "TERM": "xterm-256color", "LC_ALL": "C.UTF-8", **variables}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self._process = subprocess.Popen(command, env=env, start_new_session=True, **streams)
        os.close(theirs)
        self.pid, self.output = self._process.pid, bytearray()
        threading.Thread(target=self._read, daemon=True).start()
        try:
            self.first_frame_seconds = wait_for(lambda: self.running() and sign in self.output, 60)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait()

    def running(self):
        if self._process.poll() is not None:
            raise SystemExit(f"{self._process.args} ended: {bytes(self.output[-1_000:])}")
        return True

    def _read(self):
        with contextlib.suppress(OSError), open(self._screen, "rb", buffering=0) as screen:
            while data := screen.read(65_536):
                self.output += data


def ours(folder, *flags):
    command = [sys.executable, "-m", "gisagent", "top", "--state-dir", folder, *flags]
    return Program([*command, "--socket", Path(folder, "no-daemon.sock")], b"Readings from")


def measure(title, programs, seconds):
    """Prints each program's cost, with all its processes, and returns its share of a core."""
    time.sleep(SETTLE_SECONDS)
    before = {name: (cpu_seconds(family(p.pid)), len(p.output)) for name, p in programs.items()}
    began = time.monotonic()
    time.sleep(seconds)
    print(f"{title}, {seconds} s:")
    shares = {}
    for name, program in programs.items():
        program.running()
        pids, (cpu, written), elapsed = family(program.pid), before[name], time.monotonic() - began
        shares[name] = (cpu_seconds(pids) - cpu) / elapsed
        print(
            f"  {name}: {shares[name]:.2%} of a core, {memory_mb(pids)['Pss']:.1f} MB PSS in "
            f"{len(pids)} processes, {(len(program.output) - written) / elapsed:,.0f} bytes/s to "
            f"the terminal, first frame after {program.first_frame_seconds:.2f} s",
            flush=True,
        )
    return shares


def peer(arguments):
    with tempfile.TemporaryDirectory(prefix="gis") as folder:
        unpacked = Path(folder, "peer")
        for wheel in arguments.peer.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(unpacked)
        # As after an install.
        for package in (unpacked, Path(gisagent.__file__).parent):
            compileall.compile_dir(package, quiet=2)
        for mode in arguments.modes:
            with contextlib.ExitStack() as stack:
                host = start_engine(arguments.dcgm, stack)[1] if mode == "dcgm" else "off"
                if mode == "job":
                    load = start(stack, [sys.executable, "-c", LOAD], stdout=subprocess.PIPE)
                    if not load.stdout.readline():
                        raise SystemExit("the load did not start: it needs torch with CUDA")
                programs = {"gisagent top": stack.enter_context(ours(folder, "--dcgm-host", host))}
                # Each with its defaults: nvitop then reads processes every 2 s, and we every 1 s.
                command = [sys.executable, "-m", "nvitop", "--monitor", "--readonly"]
                nvitop = Program(command, b"Driver Version", PYTHONPATH=str(unpacked))
                programs["nvitop"] = stack.enter_context(nvitop)
                shares = measure(mode, programs, arguments.seconds)
                print(f"  CPU {shares['gisagent top'] / shares['nvitop']:.2f} times the peer's")


def simulated(arguments):
    print("The simulated driver is written in Python, and its time counts as ours.")
    for title, node in (("1 card", "h100"), ("8 cards", "server"), ("56 slices", LARGE)):
        with tempfile.TemporaryDirectory(prefix="gis") as folder:
            if isinstance(node, dict):
                Path(folder, "node.yaml").write_text(json.dumps(node))
                node = f"{folder}/node.yaml"
            flags = {"simulate_node": node, "state_dir": folder, "dcgm_host": "off"}
            simulation = Simulation.open(settings := load_settings(flags))
            gpus = [gpu.uuid for card in simulation.spec.cards for gpu in card.slices or [card]]
            simulation.set_loads(
                Load(uuid, FIRST_PID + number, 0.9, 2**30, environ={"CUDA_VISIBLE_DEVICES": uuid})
                for number, uuid in enumerate(gpus)
            )
            if arguments.profile:
                profile(title, settings, arguments.seconds)
                continue
            with ours(folder, "--simulate-node", node, "--dcgm-host", "off") as program:
                measure(f"{title}, a process on each", {"gisagent top": program}, arguments.seconds)


def profile(title, settings, rounds):
    """The main process's work for each frame, without the driver's."""
    profiler, spent = cProfile.Profile(time.thread_time), {"reading": 0, "drawing": 0}
    with contextlib.closing(Reader(settings)) as reader:

        def one_round():
            began, view, read = time.thread_time(), reader.read(), time.thread_time()
            live_frame(view, (COLUMNS, LINES), Look(colour=True), Viewport())
            spent["reading"] += read - began
            spent["drawing"] += time.thread_time() - read

        reader.read_settled()
        for _ in range(rounds):
            one_round()
        times = ", ".join(f"{name} {total / rounds * 1e3:.2f} ms" for name, total in spent.items())
        print(f"{title}, each frame: {times}")
        for _ in range(rounds):
            profiler.runcall(one_round)
    pstats.Stats(profiler).strip_dirs().sort_stats("cumulative").print_stats(20)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    runs = {"peer": peer, "simulated": simulated}
    parser.add_argument("what", choices=runs)
    parser.add_argument("--peer", type=Path, help="folder of nvitop's wheels")
    parser.add_argument("--dcgm", type=Path, help="DCGM's prefix")
    parser.add_argument(
        "--modes", nargs="+", choices=["idle", "job", "dcgm"], default=["idle", "job"]
    )
    parser.add_argument("--seconds", type=int, default=60, help="length of each measurement")
    parser.add_argument("--profile", action="store_true", help="simulated: profile the frames")
    arguments = parser.parse_args()
    if arguments.what == "peer" and not arguments.peer:
        parser.error("peer needs --peer DIR")
    runs[arguments.what](arguments)


if __name__ == "__main__":
    main()

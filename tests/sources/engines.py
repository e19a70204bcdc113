"""Host engines that a test starts, stops and inspects: a simulated one, and NVIDIA's own.

An installed DCGM is found by itself. DCGM_TEST_PREFIXES names further copies, apart by colons, each
with bin/ and bindings/. Where there is no GPU, DCGM_TEST_NVML names a folder with a stand-in
libnvidia-ml.so.1 of several cards, which shows a process only those in STUB_NVML_CARDS ("20").
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from gisagent.simulator.dcgm.engine import HostEngine
from gisagent.sources.dcgm.install import Bindings, find_bindings
from tests.support import eventually

STUB_NVML = os.environ.get("DCGM_TEST_NVML")
NOBODY = 65534
_ASK_FOR_JOB = """
import sys
from pathlib import Path
from gisagent.sources.dcgm.connection import Connection, DcgmError
from gisagent.sources.dcgm.install import Bindings
try:
    Connection(Bindings(Path(sys.argv[1])).load(), sys.argv[2]).call("JobGetStats", sys.argv[3])
    print(0)
except DcgmError as error:
    print(error.code)
"""


@dataclass(frozen=True)
class Copy:
    programs: Path
    bindings: Path

    @property
    def version(self):
        output = subprocess.check_output([self.programs / "nv-hostengine", "--version"], text=True)
        return re.search(r"\d+\.\d+\.\d+", output)[0]


def _copies():
    prefixes = filter(None, os.environ.get("DCGM_TEST_PREFIXES", "").split(":"))
    found = [Copy(Path(prefix, "bin"), Path(prefix, "bindings")) for prefix in prefixes]
    if (program := shutil.which("nv-hostengine")) and (bindings := find_bindings(None)):
        found.append(Copy(Path(program).parent, bindings.folder))
    return {int(copy.version[0]): copy for copy in reversed(found)}


COPIES = _copies()


def installed(major):
    if major not in COPIES:
        pytest.skip(f"needs NVIDIA's DCGM {major}")
    return COPIES[major]


class RealEngine:
    """Unprivileged, on a private socket or port. The test's processes are pointed at it."""

    simulation = None

    def __init__(self, major, monkeypatch, *, stub=STUB_NVML, tcp=False):
        self.copy, self._monkeypatch, self._stub = installed(major), monkeypatch, stub
        if not stub and not os.path.exists("/dev/nvidiactl"):
            pytest.skip("DCGM needs an NVIDIA GPU, or DCGM_TEST_NVML")
        if stub:
            monkeypatch.setenv("LD_LIBRARY_PATH", stub, prepend=":")
        self.version = self.copy.version
        self._folder = Path(tempfile.mkdtemp(prefix="gis"))
        if tcp:
            with socket.create_server(("127.0.0.1", 0)) as spare:
                port = spare.getsockname()[1]
            self.address, self._listen = f"127.0.0.1:{port}", ["-b", "127.0.0.1", "-p", str(port)]
        else:
            self.address, self._listen = f"unix://{self._folder}/s", ["-d", f"{self._folder}/s"]
        monkeypatch.setenv("GISAGENT_DCGM_HOST", self.address)
        monkeypatch.setenv("GISAGENT_DCGM_BINDINGS", str(self.copy.bindings))
        self._environment = dict(os.environ)
        self.start()

    def start(self, **variables):
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        if user:
            os.chown(self._folder, NOBODY, NOBODY)
        files = ["--pid", self._folder / "pid", "-f", self._folder / "log"]
        self._process = subprocess.Popen(
            [self.copy.programs / "nv-hostengine", "-n", *self._listen, *files],
            env={**self._environment, **variables},
            cwd=self._folder,
            stdout=subprocess.DEVNULL,
            **user,
        )
        bindings = Bindings(self.copy.bindings)
        eventually(lambda: self._process.poll() is not None or not bindings.refusal(self.address))
        assert self._process.poll() is None, "nv-hostengine did not start"

    def kill(self):
        self._process.kill()
        self._process.wait()
        (self._folder / "pid").unlink(missing_ok=True)

    def restart_reversed(self):
        self._need_stub()
        order = "".join(map(str, reversed(range(len(self.ids())))))
        self.kill()
        self.start(STUB_NVML_CARDS=order)

    def restart_without_gpus(self):
        self._need_stub()
        self.kill()
        self.start(STUB_NVML_CARDS="")

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        self.kill()
        shutil.rmtree(self._folder)

    def dcgmi(self, command, *arguments, check=True):
        line = [self.copy.programs / "dcgmi", command, "--host", self.address, *map(str, arguments)]
        done = subprocess.run(line, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout

    def ids(self):
        rows = re.findall(r"\| (\d+) +\| Name:.*?UUID: (\S+)", self.dcgmi("discovery", "-l"), re.S)
        return {uuid: int(gpu_id) for gpu_id, uuid in rows}

    def groups(self):
        pattern = r"Group ID +\| (\d+).*?Group Name +\| ([^\n]*?) *\|\n.*?Entities +\|([^\n]*)"
        # dcgmi fails if a group goes while it lists them.
        rows = eventually(lambda: re.findall(pattern, self.dcgmi("group", "-l", check=False), re.S))
        assert rows[0][1] == "DCGM_ALL_SUPPORTED_GPUS"
        return {
            int(number): (name, [int(n) for n in re.findall(r"GPU (\d+)", members)])
            for number, name, members in rows[2:]
        }

    def add_group(self, name, gpu_ids):
        members = ["-a", ",".join(map(str, gpu_ids))] if gpu_ids else []
        return int(re.search(r"group ID of (\d+)", self.dcgmi("group", "-c", name, *members))[1])

    def has_job(self, job_id):
        line = [sys.executable, "-c", _ASK_FOR_JOB, self.copy.bindings, self.address, job_id]
        code = int(subprocess.check_output(line))
        # A job whose group has gone gives -5; an unknown one, -14.
        assert code in (0, -5, -14)
        return code != -14

    def confine_to_second_card(self):
        self._need_stub()
        self._monkeypatch.setenv("STUB_NVML_CARDS", "1")
        return next(uuid for uuid, gpu_id in self.ids().items() if gpu_id == 1)

    def _need_stub(self):
        if not self._stub:
            pytest.skip("needs DCGM over the cards of DCGM_TEST_NVML")


class SimulatedEngine(HostEngine):
    """The same handles on a simulated node's engine."""

    address = "localhost"

    def __init__(self, node, monkeypatch):
        super().__init__(node.simulation)
        self._monkeypatch = monkeypatch
        monkeypatch.setenv("GISAGENT_SIMULATE_VISIBLE", "all")
        monkeypatch.setenv("GISAGENT_DCGM_HOST", self.address)

    def start(self):
        self.simulation.clear_fault("dcgm_stopped")
        self.simulation.clear_fault("dcgm_no_gpus")
        self.simulation.inject("dcgm_restart")

    def kill(self):
        self.simulation.inject("dcgm_stopped")

    def restart_reversed(self):
        last = len(self.cards()) - 1
        self.simulation.inject("dcgm_restart", ids=[last - gpu_id for gpu_id in self.cards()])

    def restart_without_gpus(self):
        self.start()
        self.simulation.inject("dcgm_no_gpus")

    def freeze(self):
        self.simulation.inject("dcgm_frozen")

    def thaw(self):
        self.simulation.clear_fault("dcgm_frozen")

    def ids(self):
        return {card.uuid: gpu_id for gpu_id, card in self.cards().items()}

    def has_job(self, job_id):
        return job_id in self.jobs()

    def confine_to_second_card(self):
        card = self.cards()[1]
        self._monkeypatch.setenv("GISAGENT_SIMULATE_VISIBLE", str(card.minor))
        return card.uuid

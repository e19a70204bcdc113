"""The simulated node as a `Machine`: its libraries, nvidia-smi, /proc and the kernel's log."""

import errno
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Card, Fault, Load
from gisagent.simulator.state import FIRST_MADE_UP_PID
from gisagent.sources import cuda_probe
from gisagent.sources.machine import PROBE_SECONDS, Machine

_DRIVER = "/proc/driver/nvidia"
_PCI_DRIVERS = "/sys/bus/pci/drivers"
_PROCESS_FILE = re.compile(r"/proc/([0-9]+)/(.+)")


class SimulatedMachine(Machine):
    simulated = True

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation

    def load_nvml(self) -> Any:
        from gisagent.simulator.nvml import SimulatedNvml

        # Run the real pynvml on our simulated library. Only the collector child calls this.
        binding = super().load_nvml()
        binding.nvmlLib = SimulatedNvml(self.simulation)
        return binding

    def ask_cuda(self, variables: Mapping[str, str]) -> dict[str, Any]:
        from gisagent.simulator.cuda import SimulatedCuda

        if self.simulation.faults("no_driver") and not self.simulation.faults("cuda_fails"):
            return {"missing": "libcuda.so.1: cannot open shared object file"}
        self._wait_as_a_probe()
        return cuda_probe.start_and_list(SimulatedCuda(self.simulation, variables))

    def ask_started_cuda(self) -> dict[str, Any] | None:
        return None

    def run_nvidia_smi(self, arguments: Sequence[str]) -> tuple[int, str]:
        simulation = self.simulation
        if simulation.faults("no_driver"):
            raise FileNotFoundError("nvidia-smi is not on PATH")
        if simulation.faults("version_mismatch"):
            return 18, "Failed to initialize NVML: Driver/library version mismatch\n"
        self._wait_as_a_probe()
        lines = []
        for index, card in enumerate(simulation.visible_cards()):
            bus = card.bus_id.upper()
            if simulation.faults("lost", card.uuid):
                lines.append(
                    f"Unable to determine the device handle for GPU{index}: {bus}: Unknown Error"
                )
            else:
                name = card.name.encode(errors="surrogateescape").decode(errors="replace")
                address = "[N/A]" if card.integrated else bus.zfill(16)
                lines.append(f"{index}, {card.nvml_uuid}, {address}, {name}")
        return (0, "\n".join(lines) + "\n") if lines else (6, "No devices were found\n")

    def read(self, path: str) -> bytes:
        text = self.simulation.files().get(path)
        if text is None and path.startswith(_DRIVER):
            text = self._driver_files().get(path)
        elif text is None and (found := _simulated_process_path(path)):
            load = self.simulation.process(int(found[1]))
            text = _process_files(load).get(found[2]) if load else None
        elif text is None:
            return super().read(path)
        if text is None:
            raise _missing(path)
        return text.encode(errors="surrogateescape")

    def uptime_seconds(self) -> float | None:
        """A day, whatever the real machine's, unless the simulation has that file."""
        return super().uptime_seconds() if "/proc/uptime" in self.simulation.files() else 86_400

    def driver_load(self) -> str | None:
        return None

    def listdir(self, path: str) -> list[str]:
        inside = path.rstrip("/") + "/"
        files = {**self._driver_files(), **self.simulation.files()}
        names = {file[len(inside) :].split("/")[0] for file in files if file.startswith(inside)}
        if not names and path.startswith(_DRIVER):
            raise _missing(path)
        if path.startswith(_PCI_DRIVERS):
            # The real machine's drivers are not those of this node.
            return sorted(names)
        return sorted(names) or super().listdir(path)

    def subfolders(self, path: str) -> list[str]:
        inside = path.rstrip("/") + "/"
        below = [file[len(inside) :] for file in self.simulation.files() if file.startswith(inside)]
        names = {name.split("/")[0] for name in below if "/" in name}
        return sorted(names) if below else super().subfolders(path)

    def cpu_affinity(self, pid: int) -> set[int]:
        return set(range(8)) if pid >= FIRST_MADE_UP_PID else super().cpu_affinity(pid)

    def readlink(self, path: str) -> str:
        if path in self.simulation.files():
            return self.simulation.files()[path]
        found = _simulated_process_path(path)
        known = found is None or self.simulation.process(int(found[1])) is not None
        if known and path.endswith("/ns/pid"):
            # The simulated driver reports our PIDs, so pretend to be in the host's namespace.
            return "pid:[4026531836]"
        return super().readlink(path)

    def may_open(self, device: str) -> bool:
        if device == "/dev/nvidiactl":
            faults = (*self.simulation.faults("no_access"), *self.simulation.faults("no_driver"))
            return all(fault.uuid is not None for fault in faults)
        return any(device == f"/dev/nvidia{c.minor}" for c in self.simulation.visible_cards())

    def read_kernel_log(self) -> list[tuple[float, str]]:
        if self.simulation.faults("no_kernel_log"):
            raise PermissionError("/dev/kmsg")
        faults = self.simulation.follow("xid", "kernel_xid", "kernel_line", since=0)()
        cards = self.simulation.spec.cards
        return sorted((f.start, line) for f in faults for line in _kernel_lines(f, cards))

    def follow_kernel_log(self) -> Callable[[], list[str]]:
        if self.simulation.faults("no_kernel_log"):
            raise PermissionError("/dev/kmsg")
        kinds = ("xid", "kernel_xid", "kernel_line")
        feed = self.simulation.follow(*kinds, since=self.simulation.started)
        cards = self.simulation.spec.cards
        return lambda: [
            line
            for fault in sorted(feed(), key=lambda fault: fault.start)
            for line in _kernel_lines(fault, cards)
        ]

    def _wait_as_a_probe(self) -> None:
        """Block while any card hangs, and time out as a real probe does."""
        deadline = time.monotonic() + PROBE_SECONDS
        while self.simulation.hangs():
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer within {PROBE_SECONDS} s")
            time.sleep(0.1)

    def _driver_files(self) -> dict[str, str]:
        if self.simulation.faults("no_driver"):
            return {}
        version = self.simulation.spec.driver_version
        cards = [card for card in self.simulation.present_cards() if not card.integrated]
        return {
            f"{_DRIVER}/version": f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  \n",
            **{f"{_DRIVER}/gpus/{c.bus_id}/information": _information(c) for c in cards},
        }


def _simulated_process_path(path: str) -> re.Match[str] | None:
    found = _PROCESS_FILE.fullmatch(path)
    return found if found and int(found[1]) >= FIRST_MADE_UP_PID else None


def _missing(path: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, "No such file or directory", path)


def _kernel_lines(fault: Fault, cards: tuple[Card, ...]) -> list[str]:
    text = fault.details.get("text") or "pid=1, name=app"
    if fault.kind == "kernel_line":
        return [text]
    instance = fault.details.get("instance")
    part = "" if instance is None else f" GPU-I:{instance:02}"
    return [
        f"NVRM: Xid (PCI:{card.bus_id[:-2]}{part}): {fault.details['code']}, {text}"
        for card in cards
        if fault.uuid in (None, card.uuid)
    ]


def _information(card: Card) -> str:
    return (
        f"Model: \t\t {card.name}\nGPU UUID: \t {card.uuid}\nBus Location: \t {card.bus_id}\n"
        f"Device Minor: \t {card.minor}\nGPU Excluded:\t No\n"
    )


def _process_files(load: Load) -> dict[str, str]:
    name = load.name or "python"
    uid = "\t".join([str(1_000 if load.uid is None else load.uid)] * 4)
    shown = name.replace("\n", "\\n")
    return {
        "comm": f"{name}\n",
        "cmdline": f"{name}\0",
        "cgroup": (load.cgroup or "0::/user.slice").rstrip("\n") + "\n",
        "status": f"Name:\t{shown}\nPid:\t{load.pid}\nPPid:\t1\nUid:\t{uid}\nNSpid:\t{load.pid}\n",
        "stat": f"{load.pid} ({name}) S 1 {load.pid} {load.pid} {'0 ' * 15}100{' 0' * 30}\n",
        "environ": "".join(f"{key}={value}\0" for key, value in (load.environ or {}).items()),
        "maps": "0-1000 rw-s 00000000 00:05 1 /dev/nvidiactl\n",
    }

"""The software checks of `diag`: those of DCGM's level 1 that no health rule covers.

They read the map, the snapshot and a few files, and never open a card.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from gisagent.model.bus_id import BusId
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.health import Action
from gisagent.model.report_results import CheckResult
from gisagent.model.snapshot import Sample, Snapshot
from gisagent.node.node import Node
from gisagent.sources.cuda import failure_code
from gisagent.sources.machine import Machine

_PCI = "/sys/bus/pci"
_DENYLISTED_DRIVER = "nouveau"
# Each makes CUDA load a tool, wait for a debugger, write dumps or change its clocks.
DEBUG_VARIABLES = (
    "COMPUTE_PROFILE",
    "CUDA_AUTO_BOOST",
    "CUDA_COREDUMP_FILE",
    "CUDA_DEVICE_WAITS_ON_EXCEPTION",
    "CUDA_ENABLE_COREDUMP_ON_EXCEPTION",
    "CUDA_INJECTION32_PATH",
    "CUDA_INJECTION64_PATH",
    "CUDA_PROFILE",
    "NSIGHT_CUDA_DEBUGGER",
    "OPENCL_PROFILE",
)


class _CannotTell(Exception):
    """The check is skipped. The message says why."""


@dataclass(frozen=True)
class _Evidence:
    machine: Machine
    map: GpuMap
    # For a slice, the card that holds it.
    card: Gpu
    sample: Sample | None

    def read_sample(self) -> Sample:
        if self.sample is None:
            raise _CannotTell(self.card.reason or "the card gave no reading")
        return self.sample


@dataclass(frozen=True)
class _Finding:
    basis: str
    # What is wrong, or a false value.
    problem: object = None
    value: float | None = None
    expected: float | None = None
    # A row that fails only warns of this one.
    mild: bool = False


@dataclass(frozen=True)
class SoftwareCheck:
    name: str
    help: str
    # The worst result that it gives.
    severity: Literal["warning", "fail"]
    next_step: str
    test: Callable[[_Evidence], _Finding]

    def run(self, evidence: _Evidence) -> CheckResult:
        try:
            found = self.test(evidence)
        except _CannotTell as reason:
            return CheckResult(self.name, "skipped", basis=str(reason))
        if not found.problem:
            return CheckResult(self.name, "pass", found.value, found.expected, basis=found.basis)
        result = "warning" if found.mild else self.severity
        # A warning with an action would reject the card, and these say nothing against it.
        action: Action = "inspect" if result == "fail" else "none"
        return CheckResult(
            self.name,
            result,
            found.value,
            found.expected,
            basis=found.basis,
            message=str(found.problem),
            next_step=self.next_step,
            action=action,
        )


def _device_permissions(seen: _Evidence) -> _Finding:
    card = seen.card
    if card.index.minor is None or seen.map.sources["minor"].state != "up":
        raise _CannotTell("the driver does not name the card's device file")
    # Slurm and containers hide a card by denying its file, and NVML then leaves it out.
    others_usable = any(other.state == "ok" for other in seen.map)
    if card.state == "hidden" and card.index.nvml is None and others_usable:
        raise _CannotTell(f"the card is hidden: {card.reason}")
    files = ("/dev/nvidiactl", f"/dev/nvidia{card.index.minor}")
    denied = [file for file in files if not seen.machine.may_open(file)]
    return _Finding(
        f"permission to read and write {' and '.join(files)}",
        denied and f"this process may not open {' or '.join(denied)}",
    )


def _device_count(seen: _Evidence) -> _Finding:
    if (nvml := seen.map.sources["nvml"]).state != "up":
        raise _CannotTell(f"NVML does not count the cards: {nvml.reason}")
    minors = [card.index.minor for card in seen.map if card.index.nvml is not None]
    if not minors or None in minors or seen.map.sources["minor"].state != "up":
        raise _CannotTell("the driver does not name every card's device file")
    usable = sum(seen.machine.may_open(f"/dev/nvidia{minor}") for minor in minors)
    return _Finding(
        "the device files that this process may open, against the cards that NVML counts",
        usable < len(minors)
        and f"NVML counts {len(minors)} cards, and this process may open {usable}",
        usable,
        len(minors),
    )


def _denylisted_driver(seen: _Evidence) -> _Finding:
    machine, folder = seen.machine, f"{_PCI}/drivers"
    try:
        loaded = _DENYLISTED_DRIVER in machine.listdir(folder)
        names = machine.listdir(f"{folder}/{_DENYLISTED_DRIVER}") if loaded else []
    except OSError as error:
        raise _CannotTell(f"cannot read {folder}: {error.strerror}") from None
    held = sorted(name for name in names if BusId.parse(name))
    return _Finding(
        f"the drivers in {folder}",
        held and f"the driver {_DENYLISTED_DRIVER} holds {', '.join(held)}",
        # A workstation may leave its display card to nouveau on purpose.
        mild=all(_is_boot_display(machine, name) for name in held),
    )


def _is_boot_display(machine: Machine, bus_id: str) -> bool:
    try:
        return machine.read(f"{_PCI}/devices/{bus_id}/boot_vga").strip() == b"1"
    except OSError:
        return False


def _nvml_library(seen: _Evidence) -> _Finding:
    nvml = seen.map.sources["nvml"]
    # A hung card or a denied device also stops NVML, and says nothing about the library.
    if nvml.state == "down" and "differ in version" not in (nvml.reason or ""):
        raise _CannotTell(nvml.reason)
    return _Finding("starting libnvidia-ml.so.1", nvml.state != "up" and nvml.reason)


def _cuda_library(seen: _Evidence) -> _Finding:
    cuda = seen.map.sources["cuda"]
    # An error code comes from the library. The rule `cuda_cannot_start` judges the code.
    if cuda.state == "down" and failure_code(cuda) is None:
        raise _CannotTell(cuda.reason)
    return _Finding("loading libcuda.so.1", cuda.state == "absent" and cuda.reason)


def _persistence_mode(seen: _Evidence) -> _Finding:
    mode = seen.read_sample().values.get("persistence_mode")
    if mode is None:
        raise _CannotTell("the driver does not report persistence mode")
    return _Finding(
        "the mode that the driver reports",
        not mode and "persistence mode is off, so a program on an idle card starts slowly",
        mode,
        1,
    )


def _debug_variables(seen: _Evidence) -> _Finding:
    found = [name for name in DEBUG_VARIABLES if name in os.environ]
    return _Finding(
        f"{len(DEBUG_VARIABLES)} debugger and profiler variables, in this process's environment",
        found and f"the environment sets {', '.join(found)}, which can slow or stop CUDA programs",
        len(found),
        0,
    )


def _graphics_processes(seen: _Evidence) -> _Finding:
    processes = seen.read_sample().processes
    if processes is None:
        raise _CannotTell("the driver does not list the card's processes")
    pids = sorted(process.pid for process in processes if not process.compute)
    return _Finding(
        "the processes that the driver lists",
        pids and f"the card is also used for graphics, by PID {', '.join(map(str, pids))}",
        len(pids),
        0,
    )


# fmt: off
SOFTWARE_CHECKS = (
    SoftwareCheck(
        "device_permissions", "This process may open the card's device file and `/dev/nvidiactl`.",
        "warning", "Check `ls -l /dev/nvidia*`, and which devices the job or container was given.",
        _device_permissions),
    SoftwareCheck(
        "device_count", "Every card that NVML counts has a device file that this process may open.",
        "warning", "Check `ls -l /dev/nvidia*`. Restart a container that has lost its devices.",
        _device_count),
    SoftwareCheck(
        "denylisted_driver", "nouveau holds no card. If it holds just the display card, it warns.",
        "fail", "Blacklist nouveau in /etc/modprobe.d, rebuild the initramfs, and reboot.",
        _denylisted_driver),
    SoftwareCheck(
        "nvml_library", "NVML is installed, and is of the same version as the loaded driver.",
        "fail", "Run `gisagent doctor`, and mend the driver's installation.",
        _nvml_library),
    SoftwareCheck(
        "cuda_library", "The driver's CUDA library loads, and is not the toolkit's stub.",
        "warning", "Install the driver's libcuda, and check LD_LIBRARY_PATH.",
        _cuda_library),
    SoftwareCheck(
        "persistence_mode", "Persistence mode is on.",
        "warning", "Start nvidia-persistenced, or run `sudo nvidia-smi -pm 1`.",
        _persistence_mode),
    SoftwareCheck(
        "debug_variables", "No CUDA debugger or profiler variable is set.",
        "warning", "Unset them before you measure speed.",
        _debug_variables),
    SoftwareCheck(
        "graphics_processes", "No graphics process, such as a desktop, uses the card.",
        "warning", "Stop them before you measure speed.",
        _graphics_processes),
)
# fmt: on


def software_checks(
    node: Node, gpus: Sequence[Gpu], snapshot: Snapshot
) -> dict[str, list[CheckResult]]:
    """Every row's result, by UUID. A slice gets the results of its card."""
    results = {}
    for gpu in gpus:
        if gpu.uuid:
            card = snapshot.map.card_of(snapshot.map.find(gpu.uuid) or gpu)
            sample = snapshot.samples.get(card.uuid or "")
            evidence = _Evidence(node.machine, snapshot.map, card, sample)
            results[gpu.uuid] = [check.run(evidence) for check in SOFTWARE_CHECKS]
    return results

"""The software checks of `diag`: those of DCGM's level 1 that no health rule covers.

They read the map, the snapshot and a few files, and never open a card.
"""

import os
from dataclasses import replace

from gisagent.diagnose.facts import Host, Skip
from gisagent.model.bus_id import BusId
from gisagent.model.report_results import CheckResult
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


def _found(
    basis: str,
    problem: object,
    next_step: str,
    value: float | None = None,
    expected: float | None = None,
    *,
    fails: bool = False,
) -> CheckResult:
    """``problem`` says what is wrong, or is false."""
    found = CheckResult("", "pass", value, expected, basis=basis)
    if not problem:
        return found
    return replace(
        found, result="fail" if fails else "warning", message=str(problem), next_step=next_step
    )


def device_permissions(host: Host) -> CheckResult:
    card = host.card
    if card.index.minor is None or host.map.sources["minor"].state != "up":
        raise Skip("the driver does not name the card's device file")
    # Slurm and containers hide a card by denying its file, and NVML then leaves it out.
    others_usable = any(other.state == "ok" for other in host.map)
    if card.state == "hidden" and card.index.nvml is None and others_usable:
        raise Skip(f"the card is hidden: {card.reason}")
    files = ("/dev/nvidiactl", f"/dev/nvidia{card.index.minor}")
    denied = [file for file in files if not host.machine.may_open(file)]
    return _found(
        f"access to {' and '.join(files)}",
        denied and f"this process may not open {' or '.join(denied)}",
        "Check `ls -l /dev/nvidia*`, and which devices the job or container was given.",
    )


def device_count(host: Host) -> CheckResult:
    if (nvml := host.map.sources["nvml"]).state != "up":
        raise Skip(f"NVML does not count the cards: {nvml.reason}")
    minors = [card.index.minor for card in host.map if card.index.nvml is not None]
    if not minors or None in minors or host.map.sources["minor"].state != "up":
        raise Skip("the driver does not name every card's device file")
    usable = sum(host.machine.may_open(f"/dev/nvidia{minor}") for minor in minors)
    return _found(
        "usable device files, against NVML's count",
        usable < len(minors)
        and f"NVML counts {len(minors)} cards, and this process may open {usable}",
        "Check `ls -l /dev/nvidia*`. Restart a container that has lost its devices.",
        usable,
        len(minors),
    )


def denylisted_driver(host: Host) -> CheckResult:
    machine, folder = host.machine, f"{_PCI}/drivers"
    try:
        loaded = _DENYLISTED_DRIVER in machine.listdir(folder)
        names = machine.listdir(f"{folder}/{_DENYLISTED_DRIVER}") if loaded else []
    except OSError as error:
        raise Skip(f"cannot read {folder}: {error.strerror}") from None
    held = sorted(name for name in names if BusId.parse(name))
    return _found(
        f"the drivers in {folder}",
        held and f"the driver {_DENYLISTED_DRIVER} holds {', '.join(held)}",
        "Blacklist nouveau in /etc/modprobe.d, rebuild the initramfs, and reboot.",
        # A workstation may leave its display card to nouveau on purpose.
        fails=not all(_is_boot_display(machine, name) for name in held),
    )


def _is_boot_display(machine: Machine, bus_id: str) -> bool:
    try:
        return machine.read(f"{_PCI}/devices/{bus_id}/boot_vga").strip() == b"1"
    except OSError:
        return False


def nvml_library(host: Host) -> CheckResult:
    nvml = host.map.sources["nvml"]
    # A hung card or a denied device also stops NVML, and says nothing about the library.
    if nvml.state == "down" and "differ in version" not in (nvml.reason or ""):
        raise Skip(nvml.reason)
    return _found(
        "starting libnvidia-ml.so.1",
        nvml.state != "up" and nvml.reason,
        "Run `gisagent doctor`, and fix the driver's installation.",
        fails=True,
    )


def cuda_library(host: Host) -> CheckResult:
    cuda = host.map.sources["cuda"]
    # An error code comes from the library. The rule `cuda_cannot_start` judges the code.
    if cuda.state == "down" and failure_code(cuda) is None:
        raise Skip(cuda.reason)
    return _found(
        "loading libcuda.so.1",
        cuda.state == "absent" and cuda.reason,
        "Install the driver's libcuda, and check LD_LIBRARY_PATH.",
    )


def persistence_mode(host: Host) -> CheckResult:
    mode = host.sample.values.get("persistence_mode")
    if mode is None:
        raise Skip("the driver does not report persistence mode")
    return _found(
        "the mode that the driver reports",
        not mode and "persistence mode is off, so a program on an idle card starts slowly",
        "Start nvidia-persistenced, or run `sudo nvidia-smi -pm 1`.",
        mode,
        1,
    )


def debug_variables(_: Host) -> CheckResult:
    found = [name for name in DEBUG_VARIABLES if name in os.environ]
    return _found(
        f"{len(DEBUG_VARIABLES)} debugger and profiler variables",
        found and f"the environment sets {', '.join(found)}, which can slow or stop CUDA programs",
        "Unset them before you measure speed.",
        len(found),
        0,
    )


def graphics_processes(host: Host) -> CheckResult:
    processes = host.sample.processes
    if processes is None:
        raise Skip("the driver does not list the card's processes")
    pids = sorted(process.pid for process in processes if not process.compute)
    return _found(
        "the processes that the driver lists",
        pids and f"the card is also used for graphics, by PID {', '.join(map(str, pids))}",
        "If a speed falls short, close them and test again.",
        len(pids),
        0,
    )

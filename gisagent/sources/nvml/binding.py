"""Loads pynvml and initializes NVML, or explains the failure."""

import ctypes
from typing import Any

from gisagent.model.sighting import SourceStatus
from gisagent.sources.machine import Machine
from gisagent.sources.minors import kernel_driver_version

NOT_SUPPORTED, NOT_FOUND, TOO_SMALL, DRIVER_NOT_LOADED, CORRUPTED_INFOROM = 3, 6, 7, 9, 14
# No permission, and "blocked by the operating system", which is a cgroup.
DENIED = (4, 17)
LIBRARY_NOT_FOUND, VERSION_MISMATCH, UNKNOWN = 12, 18, 999
# Answers that are no fault of the card's. Drivers also say "not supported" with: invalid argument,
# function not found, no data, wrong struct version, deprecated, and not ready.
UNSUPPORTED = (NOT_SUPPORTED, NOT_FOUND, *DENIED, 2, 13, 21, 25, 26, 27)
LOST = {
    8: "its power cables are not properly attached",
    15: "it has fallen off the bus",
    16: "it needs a reset",
    28: "the driver no longer finds it",
}

_NEEDED = ("_nvmlGetFunctionPointer", "nvmlDeviceGetFieldValues", "nvmlDeviceGetMigMode")
_FIX = "Run: pip uninstall pynvml nvidia-ml-py3; pip install --force-reinstall nvidia-ml-py"


class NotStartedError(Exception):
    def __init__(self, status: SourceStatus) -> None:
        self.status = status


def start(machine: Machine) -> Any:
    """Return the pynvml module, initialized."""
    try:
        nvml = machine.load_nvml()
    except Exception as error:
        reason = f"importing pynvml failed ({type(error).__name__}: {error}). {_FIX}"
        raise NotStartedError(SourceStatus("down", reason)) from None
    if not all(hasattr(nvml, name) for name in _NEEDED):
        file = getattr(nvml, "__file__", None) or "a folder called pynvml"
        reason = f"{file} was imported as pynvml, and is not a current nvidia-ml-py. {_FIX}"
        raise NotStartedError(SourceStatus("down", reason))
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise NotStartedError(_explain(error.value, machine)) from None
    return nvml


def read_string(nvml: Any, function: str, *handle: Any) -> str:
    """Read a string directly: pynvml raises on invalid UTF-8, and old versions return bytes."""
    buffer = ctypes.create_string_buffer(96)
    status = nvml._nvmlGetFunctionPointer(function)(*handle, buffer, ctypes.c_uint(len(buffer)))
    if status:
        raise nvml.NVMLError(status)
    return buffer.value.decode(errors="replace")


def _explain(code: int, machine: Machine) -> SourceStatus:
    loaded = kernel_driver_version(machine)
    if code == LIBRARY_NOT_FOUND:
        fix = "start the container with its GPUs" if loaded else "install the NVIDIA driver"
        return SourceStatus("absent", f"libnvidia-ml.so.1 was not found: {fix}")
    if code == DRIVER_NOT_LOADED and not loaded:
        return SourceStatus("absent", "the NVIDIA driver is not loaded: run `modprobe nvidia`")
    if code == VERSION_MISMATCH:
        return SourceStatus(
            "down",
            f"the loaded driver ({loaded or 'version unknown'}) and its library differ in version, "
            "as after a package upgrade: reboot, or reload the driver",
        )
    if not machine.may_open("/dev/nvidiactl"):
        return SourceStatus(
            "down",
            "this process may not open /dev/nvidiactl: check its permissions, or restart a "
            "container that has lost access to its GPUs",
        )
    return SourceStatus("down", f"NVML did not start (error {code}): look for NVRM lines in dmesg")

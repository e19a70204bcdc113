"""Readings that are polled many times a second, straight from NVML's library.

After a sleep the CPU's caches are cold, and pynvml's wrappers then cost more than the driver does.
"""

from collections.abc import Callable
from ctypes import byref, c_uint, c_ulonglong
from typing import Any

from gisagent.model.field import NvmlCall

# The driver's own number, not yet scaled; or None if the call failed.
Poll = Callable[[], int | None]


def polled(nvml: Any, handle: Any, how: NvmlCall) -> Poll:
    """For a call that gives one number, or the utilization or the memory in a struct."""
    name = f"nvmlDeviceGet{how.function}"
    number: Any = c_uint
    if how.function == "MemoryInfo":
        reply, number = nvml.c_nvmlMemory_t(), c_ulonglong
        # Only v2, from driver 510, excludes the driver's reserved memory from "used".
        if hasattr(nvml, "nvmlMemory_v2") and _function(nvml, f"{name}_v2"):
            name, reply = f"{name}_v2", nvml.c_nvmlMemory_v2_t(version=nvml.nvmlMemory_v2)
    else:
        reply = nvml.c_nvmlUtilization_t() if how.function == "UtilizationRates" else c_uint()
    offset = getattr(type(reply), str(how.pick)).offset if how.pick else 0
    value, call = number.from_buffer(reply, offset), _function(nvml, name)
    arguments = handle, *map(c_uint, how.arguments), byref(reply)
    return lambda: None if not call or call(*arguments) else value.value


def _function(nvml: Any, name: str) -> Any:
    try:
        return nvml._nvmlGetFunctionPointer(name)
    except nvml.NVMLError:
        return None

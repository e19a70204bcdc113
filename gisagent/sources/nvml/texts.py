"""Reads the rows whose values are text, spelt as DCGM spells them."""

import ctypes
from typing import Any

from gisagent.model.field import NvmlText
from gisagent.sources.nvml.binding import read_string

# By nvmlBrandType_t.
BRANDS = (
    *("Unknown", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan"),
    *("NVIDIA Virtual Applications", "NVIDIA Virtual PC", "NVIDIA Virtual Compute Server"),
    *("NVIDIA RTX Virtual Workstation", "NVIDIA vGaming", "Quadro RTX", "NVIDIA RTX", "NVIDIA"),
    *("GeForce RTX", "Titan RTX"),
)


def read_text(nvml: Any, handle: Any, how: NvmlText) -> str:
    if how.function == "DeviceGetBrand":
        brand: int = nvml.nvmlDeviceGetBrand(handle)
        return BRANDS[brand if brand < len(BRANDS) else 0]
    device = () if how.function.startswith("System") else (handle,)
    return read_string(nvml, f"nvml{how.function}", *device, *map(ctypes.c_uint, how.arguments))

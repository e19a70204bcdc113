"""NVML's calls for what a card says of its own health.

They go straight to the library: most versions of nvidia-ml-py in use lack some of them.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

from gisagent.sources.nvml.binding import CORRUPTED_INFOROM, UNSUPPORTED

_FABRIC_COMPLETED = 3
_VERSION = ("version", ctypes.c_uint)
_FABRIC = (
    ("cluster", ctypes.c_ubyte * 16),
    ("status", ctypes.c_uint),
    ("clique", ctypes.c_uint),
    ("state", ctypes.c_ubyte),
)


def _struct(*members: tuple[str, Any]) -> Any:
    return type("Reply", (ctypes.Structure,), {"_fields_": members})


_FABRIC_V1 = _struct(*_FABRIC)
_FABRIC_V2 = _struct(_VERSION, *_FABRIC, ("health_mask", ctypes.c_uint))
# By function, without its "nvmlDeviceGet": version 1 of its reply.
REPLIES = {
    "MarginTemperature": _struct(_VERSION, ("margin", ctypes.c_int)),
    "RepairStatus": _struct(_VERSION, ("channel", ctypes.c_uint), ("tpc", ctypes.c_uint)),
    "SramEccErrorStatus": _struct(
        _VERSION, ("counts", ctypes.c_ulonglong * 11), ("exceeded", ctypes.c_uint)
    ),
    "UnrepairableMemoryFlag_v1": _struct(_VERSION, ("unrepairable", ctypes.c_uint)),
}


def read_status(nvml: Any, handle: Any, function: str) -> Any:
    """The reply of one of the functions in `REPLIES`."""
    return _fill(nvml, handle, function, REPLIES[function], version=1)


def read_fabric(nvml: Any, handle: Any) -> SimpleNamespace:
    """The card's place in an NVLink fabric. A part that has no meaning in its state is None."""
    try:
        reply = _fill(nvml, handle, "GpuFabricInfoV", _FABRIC_V2, version=2)
    except nvml.NVMLError as error:
        if error.value not in UNSUPPORTED:
            raise
        # Drivers before 550 have only the call without a health mask.
        reply = _fill(nvml, handle, "GpuFabricInfo", _FABRIC_V1, version=None)
    return SimpleNamespace(
        state=reply.state,
        status=reply.status if reply.state == _FABRIC_COMPLETED else None,
        health_mask=getattr(reply, "health_mask", None) if reply.state else None,
    )


def inforom_is_corrupt(nvml: Any, handle: Any) -> bool:
    code = nvml._nvmlGetFunctionPointer("nvmlDeviceValidateInforom")(handle)
    if code not in (0, CORRUPTED_INFOROM):
        raise nvml.NVMLError(code)
    return bool(code)


def _fill(nvml: Any, handle: Any, function: str, struct: Any, version: int | None) -> Any:
    reply = struct()
    if version:
        reply.version = ctypes.sizeof(reply) | version << 24
    code = nvml._nvmlGetFunctionPointer(f"nvmlDeviceGet{function}")(handle, ctypes.byref(reply))
    if code:
        raise nvml.NVMLError(code)
    return reply

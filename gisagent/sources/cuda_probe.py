"""Lists the CUDA driver's devices without creating a context.

It also runs as a standalone script, so it must not import gisagent.
"""

from __future__ import annotations

import ctypes
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LIBRARY = "libcuda.so.1"


def start_and_list(cuda: Any) -> dict[str, Any]:
    status = cuda.cuInit(0)
    return {"error": status} if status else _list(cuda)


def list_if_started() -> dict[str, Any] | None:
    try:
        cuda = ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    answer = _list(cuda)
    return None if "error" in answer else answer


def _list(cuda: Any) -> dict[str, Any]:
    count, version = ctypes.c_int(), ctypes.c_int()
    status = cuda.cuDeviceGetCount(ctypes.byref(count))
    if status:
        return {"error": status}
    cuda.cuDriverGetVersion(ctypes.byref(version))
    return {"version": version.value, "devices": [_describe(cuda, n) for n in range(count.value)]}


def _describe(cuda: Any, ordinal: int) -> dict[str, str] | None:
    device = ctypes.c_int()
    bus, name, uuid = (ctypes.create_string_buffer(size) for size in (32, 256, 16))
    # Only the second version, from driver 470, gives a MIG slice's own UUID.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(uuid, device.value):
        return None
    cuda.cuDeviceGetPCIBusId(bus, len(bus), device.value)
    cuda.cuDeviceGetName(name, len(name), device.value)
    return {
        "bus_id": bus.value.decode(errors="replace"),
        "uuid": uuid.raw.hex(),
        "name": name.value.decode(errors="replace"),
    }


if __name__ == "__main__":
    import json

    try:
        result = start_and_list(ctypes.CDLL(LIBRARY))
    except OSError as error:
        result = {"missing": str(error)}
    print(f"\n{json.dumps(result)}", flush=True)
    # Skip the driver's teardown, which takes longer than the query.
    os._exit(0)

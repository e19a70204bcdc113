"""Identifies the card at an NVML index, and its MIG slices."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gisagent.model.bus_id import BusId
from gisagent.model.sighting import Sighting, prefixed_uuid
from gisagent.sources.nvml.binding import DENIED, LOST, UNKNOWN, UNSUPPORTED, read_string

_TEXTS = {"serial": "Serial", "part_number": "BoardPartNumber", "vbios": "VbiosVersion"}
# By a card's UUID, the parts of its identity that the driver has answered for.
Identities = dict[str, dict[str, Any]]


def identify(nvml: Any, index: int, known: Identities) -> list[tuple[Sighting, Any]]:
    """The card and then its slices, each with its handle. Empty if access is denied."""
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        return _describe(nvml, index, handle, known)
    except nvml.NVMLError as error:
        if error.value in DENIED:
            return []
        reason = LOST.get(error.value, f"NVML cannot reach it (error {error.value})")
        return [(Sighting("nvml", index, None, None, None, "lost", reason), None)]


def _describe(nvml: Any, index: int, handle: Any, known: Identities) -> list[tuple[Sighting, Any]]:
    def optional(call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except nvml.NVMLError as error:
            if error.value in LOST:
                raise
            return None

    def sighting(device: Any, **more: Any) -> Sighting:
        return Sighting(
            "nvml",
            bus_id=bus_id,
            uuid=prefixed_uuid(read_string(nvml, "nvmlDeviceGetUUID", device)),
            name=optional(read_string, nvml, "nvmlDeviceGetName", device),
            memory_total_bytes=getattr(
                optional(nvml.nvmlDeviceGetMemoryInfo, device), "total", None
            ),
            **more,
        )

    address = getattr(optional(nvml.nvmlDeviceGetPciInfo, handle), "busId", "")
    bus_id = BusId.parse(address.decode() if isinstance(address, bytes) else address)
    # NVML caches a card's identity, so only a live reading shows that the card still responds.
    try:
        nvml.nvmlDeviceGetTemperature(handle, 0)
    except nvml.NVMLError as error:
        if error.value in (*LOST, UNKNOWN):
            raise
    mig_enabled = bool((optional(nvml.nvmlDeviceGetMigMode, handle) or [0])[0])
    minor = optional(nvml.nvmlDeviceGetMinorNumber, handle)
    card = sighting(handle, index=index, minor=minor, mig_enabled=mig_enabled)
    identity = known.setdefault(str(card.uuid), {})
    _complete(identity, nvml, handle)
    found = [(replace(card, **identity), handle)]
    slots = optional(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) if mig_enabled else 0
    for position in range(slots or 0):
        try:
            part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, position)
            instances = {
                "gpu_instance_id": nvml.nvmlDeviceGetGpuInstanceId(part),
                "compute_instance_id": nvml.nvmlDeviceGetComputeInstanceId(part),
            }
            found.append((sighting(part, index=None, **instances), part))
        except nvml.NVMLError:
            continue  # An empty slot, another job's slice, or a slice that was just destroyed.
    return found


def _complete(identity: dict[str, Any], nvml: Any, handle: Any) -> None:
    """Read what is missing. None of it changes while the driver is loaded."""
    for key in {*_TEXTS, "module_id"} - identity.keys():
        try:
            identity[key] = _text(nvml, handle, key) if key in _TEXTS else _module_id(nvml, handle)
        except nvml.NVMLError as error:
            if error.value in UNSUPPORTED:
                identity[key] = None


def _text(nvml: Any, handle: Any, key: str) -> str | None:
    text = read_string(nvml, f"nvmlDeviceGet{_TEXTS[key]}", handle).strip()
    # A board that has none may answer with zeros.
    return text if text.strip("0.") and text != "N/A" else None


def _module_id(nvml: Any, handle: Any) -> int:
    # Directly: versions of pynvml differ in this function's arguments.
    number = ctypes.c_uint()
    if code := nvml._nvmlGetFunctionPointer("nvmlDeviceGetModuleId")(handle, ctypes.byref(number)):
        raise nvml.NVMLError(code)
    return number.value

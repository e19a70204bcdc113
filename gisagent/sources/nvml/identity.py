"""Identifies the card at an NVML index, and its MIG slices."""

from collections.abc import Callable
from typing import Any

from gisagent.model.bus_id import BusId
from gisagent.model.sighting import Sighting
from gisagent.sources.nvml.binding import DENIED, LOST, UNKNOWN, read_string


def identify(nvml: Any, index: int) -> list[tuple[Sighting, Any]]:
    """The card and then its slices, each with its handle. Empty if access is denied."""
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        return _describe(nvml, index, handle)
    except nvml.NVMLError as error:
        if error.value in DENIED:
            return []
        reason = LOST.get(error.value, f"NVML cannot reach it (error {error.value})")
        return [(Sighting("nvml", index, None, None, None, "lost", reason), None)]


def _describe(nvml: Any, index: int, handle: Any) -> list[tuple[Sighting, Any]]:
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
            uuid=read_string(nvml, "nvmlDeviceGetUUID", device),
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
    found = [(sighting(handle, index=index, minor=minor, mig_enabled=mig_enabled), handle)]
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

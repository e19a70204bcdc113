"""How two cards are connected, as `nvidia-smi topo -m` works it out."""

from typing import Any

from gisagent.model.bus_id import BusId
from gisagent.model.connection import Connection, Path
from gisagent.sources.nvml.nvlink import NvLinks

_OVER_NVLINK, _OK = 2, 0
# By nvmlGpuTopologyLevel_t, the nearest thing that both hang from.
_PCIE_PATHS: dict[int, Path] = {
    0: "pcie_switch",
    10: "pcie_switch",
    20: "pcie_switch",
    30: "host_bridge",
    40: "host_bridge",
    50: "between_cpus",
}


def connection(nvml: Any, handle: Any, other: Any) -> Connection | None:
    """None if the driver does not say."""
    try:
        if nvlinks := _nvlinks(nvml, handle, other):
            return Connection("nvlink", nvlinks)
        path = _PCIE_PATHS.get(nvml.nvmlDeviceGetTopologyCommonAncestor(handle, other))
    except nvml.NVMLError:
        return None
    return Connection(path) if path else None


def _nvlinks(nvml: Any, handle: Any, other: Any) -> int:
    up = NvLinks(nvml, handle).up()
    if not up or nvml.nvmlDeviceGetP2PStatus(handle, other, _OVER_NVLINK) != _OK:
        return 0
    wanted = _bus_id(nvml.nvmlDeviceGetPciInfo(other))
    direct = sum(_far_end(nvml, handle, link) == wanted for link in up)
    # Through NVSwitches, each link reaches every card.
    return direct or min(len(up), len(NvLinks(nvml, other).up()))


def _far_end(nvml: Any, handle: Any, link: int) -> BusId | None:
    try:
        return _bus_id(nvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link))
    except nvml.NVMLError_NotSupported:
        return None


def _bus_id(info: Any) -> BusId:
    return BusId.of(info.domain, info.bus, info.device)

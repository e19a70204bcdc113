"""The way from one card to another."""

from dataclasses import dataclass
from typing import Literal

Path = Literal["nvlink", "pcie_switch", "host_bridge", "between_cpus"]


@dataclass(frozen=True)
class Connection:
    path: Path
    nvlinks: int = 0

    def __str__(self) -> str:
        return {
            "nvlink": f"{self.nvlinks} NVLinks",
            "pcie_switch": "PCIe, through a switch",
            "host_bridge": "PCIe, through a CPU",
            "between_cpus": "PCIe, through two CPUs",
        }[self.path]

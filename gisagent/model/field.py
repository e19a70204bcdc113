"""A reading's description. The table itself is `gisagent.sources.fields`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Kind = Literal["gauge", "counter"]
GAUGE: Kind = "gauge"
COUNTER: Kind = "counter"
# How a job totals a reading: mean and extremes, a counter's growth, its highest value, or all
# the bits that were ever set.
Totalling = Literal["range", "growth", "highest", "bits"]


def scaled(value: float, scale: float) -> float:
    """A vendor's value in our unit. Dividing keeps 57% from becoming 0.5700000000000001."""
    return value / round(1 / scale) if scale < 1 else float(value * scale)


@dataclass(frozen=True)
class Dcgm:
    """A DCGM field: its number, dcgm-exporter's name for it, and the factor to our unit."""

    id: int
    name: str
    scale: float = 1
    # It needs DCGM's profiling module, which locks out profilers such as Nsight.
    profiling: bool = False


@dataclass(frozen=True)
class NvmlCall:
    """``nvmlDeviceGet<function>(handle, *arguments)``, then one attribute or item of its reply."""

    function: str
    arguments: tuple[int, ...] = ()
    pick: str | int | None = None
    scale: float = 1


@dataclass(frozen=True)
class NvmlText:
    """A string from the library's ``nvml<function>``. ``arguments`` follow a device's handle."""

    function: str
    arguments: tuple[int, ...] = ()


@dataclass(frozen=True)
class NvmlValue:
    """One of the values that ``nvmlDeviceGetFieldValues`` reads in a single call."""

    id: int
    scale: float = 1
    scope: int = 0


@dataclass(frozen=True)
class NvmlGpm:
    """A GPM metric (Hopper and later); ``otherwise`` serves the cards before that."""

    id: int
    scale: float = 1
    otherwise: NvmlCall | None = None


@dataclass(frozen=True)
class Field:
    """One reading. Its name ends in its unit, which is a base unit."""

    name: str
    kind: Kind
    help: str
    dcgm: Dcgm | None
    nvml: NvmlCall | NvmlValue | NvmlGpm | NvmlText | None
    valid: tuple[float, float] = (0, 2**63)
    # Seconds between reads, for what is costly or seldom changes; 0 is every snapshot.
    cadence: float = 0
    # Rows of one family share a metric and differ in one label: (family, label, value).
    family: tuple[str, str, str] | None = None
    # Worth watching between snapshots, so that a short peak is not missed.
    peaks: bool = False
    # A MIG slice has a value of its own.
    per_slice: bool = False
    # By default, a gauge's range or a counter's growth.
    total: Totalling | None = None
    # A job's record keeps it over time.
    plotted: bool = False
    # The most that a counter can grow in a second. A counter of events has no limit.
    max_rate: float = math.inf
    # The reading that limits this one: a value far above it is impossible.
    limited_by: str | None = None
    # So slow that a snapshot reads it only on request, and never ahead of its cadence.
    costly: bool = False
    # NVML's value is the better one, so DCGM's serves only where NVML gives none.
    prefers_nvml: bool = False
    # Read only for a counters file that names it, and kept apart from what jobs and rules see.
    optional: bool = False
    # The driver keeps each value for at least this long, so a watch for peaks can read it less.
    renewed_seconds: float = 0

    @cached_property
    def totalling(self) -> Totalling:
        return self.total or ("growth" if self.kind == COUNTER else "range")

    @property
    def metric(self) -> str:
        stem = self.family[0] if self.family else self.name
        return f"gisagent_gpu_{stem}{'_total' if self.kind == COUNTER else ''}"

    def accepts(self, value: float) -> bool:
        return self.valid[0] <= value <= self.valid[1]


# By name.
Fields = Mapping[str, Field]

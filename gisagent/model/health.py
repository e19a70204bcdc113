"""A card's health, as a value. The rules are in `gisagent.health`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

# The bits of the reading "clock_event_reasons" that mean a slowdown.
SLOWDOWN_BITS = {
    "power": 0x4,
    "hardware": 0x8,
    "sync_boost": 0x10,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
}
THERMAL_SLOWDOWN = SLOWDOWN_BITS["software_thermal"] | SLOWDOWN_BITS["hardware_thermal"]
HARDWARE_SLOWDOWN = 0x8 | 0x40 | 0x80


Severity = Literal["warning", "failure"]
Action = Literal["none", "restart_program", "reset", "reboot", "inspect", "replace"]


@dataclass(frozen=True)
class Problem:
    code: str
    severity: Severity
    message: str
    next_step: str
    # None in a record from before actions were kept.
    action: Action | None = None
    # When it was first seen. It may have begun earlier.
    since_timestamp_seconds: float | None = None
    # The XID's code, if an XID is the problem.
    xid: int | None = None

    def worse(self, fails: bool) -> "Problem":
        return replace(self, severity="failure") if fails else self


@dataclass(frozen=True)
class Health:
    state: Literal["healthy", "warning", "failure", "unknown"]
    problems: tuple[Problem, ...] = ()


@dataclass(frozen=True)
class Incident:
    """One finding of DCGM's health check, with DCGM's code and words."""

    system: str
    # Else it is a warning.
    fails: bool
    code: int
    message: str


@dataclass(frozen=True)
class DcgmCheck:
    # By UUID, for every card that was checked.
    cards: Mapping[str, tuple[Incident, ...]]
    # Those that belong to no card, as for the IMEX service.
    node: tuple[Incident, ...] = ()


@dataclass(frozen=True)
class NodeFacts:
    """What a snapshot does not say of the node. None is unknown."""

    uptime_seconds: float | None = None
    # Changes whenever the driver is loaded again.
    driver_load: str | None = None
    cuda_failure: str | None = None
    dcgm: DcgmCheck | None = None


def health_of(problems: Iterable[Problem], *, known: bool) -> Health:
    """The worst problem sets the state. ``known``: whether to have none means healthy."""
    found = tuple(problems)
    if any(problem.severity == "failure" for problem in found):
        return Health("failure", found)
    return Health("warning" if found else "healthy" if known else "unknown", found)

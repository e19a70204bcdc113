"""A card's health, as a value. The rules are in `gisagent.health`."""

from dataclasses import dataclass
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
HARDWARE_SLOWDOWN = 0x8 | 0x40 | 0x80


@dataclass(frozen=True)
class Problem:
    code: str
    severity: Literal["warning", "failure"]
    message: str
    next_step: str


@dataclass(frozen=True)
class Health:
    state: Literal["healthy", "warning", "failure", "unknown"]
    problems: tuple[Problem, ...] = ()

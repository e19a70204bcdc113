"""How a card's readings follow its load."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gisagent.simulator.spec import Card

_HEAT_CELSIUS, _HEAT_SECONDS = 32, 8
_BOOST_HERTZ = 1.755e9
_CAPPED_FROM = 0.95
_IDLE, _POWER_CAP = 0x1, 0x4
_ACTIVITY = {
    "graphics_activity_ratio": 1.0,
    "sm_activity_ratio": 0.9,
    "sm_occupancy_ratio": 0.2,
    "tensor_activity_ratio": 0.8,
    "tensor_fp64_activity_ratio": 0.0,
    "dram_activity_ratio": 0.23,
    "fp64_activity_ratio": 0.0,
    "fp32_activity_ratio": 0.02,
    "fp16_activity_ratio": 0.0,
    "tensor_imma_activity_ratio": 0.01,
    "tensor_hmma_activity_ratio": 0.79,
    "tensor_dfma_activity_ratio": 0.0,
    "integer_activity_ratio": 0.05,
}


@dataclass(frozen=True)
class History:
    """A card's accumulated load, up to the monotonic time ``at``."""

    at: float = 0
    busy_seconds: float = 0
    capped_seconds: float = 0
    warmth: float = 0

    def after(self, now: float, busy: float) -> "History":
        elapsed = max(0, now - self.at)
        return History(
            now,
            self.busy_seconds + busy * elapsed,
            self.capped_seconds + (elapsed if busy >= _CAPPED_FROM else 0),
            busy + (self.warmth - busy) * math.exp(-elapsed / _HEAT_SECONDS),
        )


def activity(busy: float) -> dict[str, float]:
    return {name: share * busy for name, share in _ACTIVITY.items()}


def card_readings(card: Card, history: History, busy: float, allocated: int) -> dict[str, float]:
    idle = card.readings
    idle_watts = idle.get("power_watts", 0)
    load_watts = max(0, 0.99 * idle.get("power_limit_watts", idle_watts + 100) - idle_watts)
    added = {
        "power_watts": load_watts * busy,
        "instant_power_watts": load_watts * busy,
        "energy_joules": idle_watts * history.at + load_watts * history.busy_seconds,
        "temperature_celsius": round(_HEAT_CELSIUS * history.warmth),
        "memory_temperature_celsius": round(_HEAT_CELSIUS * history.warmth),
        "thermal_margin_celsius": -round(_HEAT_CELSIUS * history.warmth),
        "fan_speed_ratio": round(0.5 * history.warmth, 2),
        "slowed_power_seconds": history.capped_seconds,
        "pcie_rx_bytes_per_second": 2e8 * busy,
        "pcie_tx_bytes_per_second": 4e7 * busy,
        "nvlink_rx_bytes": 2**30 * history.busy_seconds,
        "nvlink_tx_bytes": 2**30 * history.busy_seconds,
    }
    replaced = {
        "utilization_ratio": round(busy, 2),
        "memory_utilization_ratio": round(0.23 * busy, 2),
        "clock_event_reasons": _POWER_CAP if busy >= _CAPPED_FROM else 0 if busy else _IDLE,
    }
    if busy:
        replaced["sm_clock_hertz"] = min(_BOOST_HERTZ, idle.get("max_sm_clock_hertz", math.inf))
    if busy and "max_memory_clock_hertz" in idle:
        replaced["memory_clock_hertz"] = idle["max_memory_clock_hertz"]
    values = dict(idle)
    values.update((name, idle[name] + more) for name, more in added.items() if name in idle)
    values.update((name, value) for name, value in replaced.items() if name in idle)
    values.update(_memory(idle, allocated))
    if not values.get("nvlink_links_up"):
        values.pop("nvlink_speed_bytes_per_second", None)
    if card.slices:
        for name in ("utilization", "memory_utilization", "encoder_utilization"):
            values.pop(f"{name}_ratio", None)
        values.pop("decoder_utilization_ratio", None)
    if card.gpm and "nvlink_tx_bytes" in values:
        values |= {f"nvlink_{way}_bytes_per_second": 2**30 * busy for way in ("tx", "rx")}
    return {**values, **activity(busy)} if card.gpm else values


def _memory(idle: Mapping[str, float], allocated: int) -> dict[str, float]:
    if "memory_total_bytes" not in idle:
        return {}
    usable = max(0, idle["memory_total_bytes"] - idle.get("memory_reserved_bytes", 0))
    used = min(usable, idle.get("memory_used_bytes", 0) + allocated)
    return {"memory_used_bytes": used, "memory_free_bytes": usable - used}

"""Splits a simulated card's NVLink readings over its links."""

import math
from collections.abc import Mapping

from gisagent.simulator.spec import Card

# Every simulated link ends at an NVSwitch, on this bus.
SWITCH_BUS = 0xFF
P2P_UNSUPPORTED = 5


def link_errors(card: Card, values: Mapping[str, float], total: float, link: int) -> int | None:
    """One link's share of a count. A link that dies takes its share with it."""
    up = int(values.get("nvlink_links_up", 0))
    links = max(up, int(card.readings.get("nvlink_links_up", 0)))
    return round(total) // links + (link < round(total) % links) if link < up else None


def packed_rate(rate: float) -> int:
    """A bit error rate as NVML packs it: a mantissa and a negative power of ten."""
    if rate <= 0:
        return 15 << 8 | 255
    exponent = min(254, max(0, -math.floor(math.log10(rate))))
    return min(15, round(rate * 10**exponent)) << 8 | exponent

"""Formats quantities and lists for display."""

import re
import signal
import time
from collections.abc import Sequence

UNKNOWN = "-"


def scaled(value: float | None, unit: str, base: int = 1000) -> str:
    """Format with three or four digits and a unit prefix: ``7.78 kJ``, ``1.02 GiB``."""
    if value is None:
        return UNKNOWN
    power = 0
    while abs(value) >= base - 0.5 and power < 6:
        value, power = value / base, power + 1
    prefix = " kMGTPE"[power].strip()
    if base == 1024 and power:
        prefix = f"{prefix.upper()}i"
    places = 0 if abs(value) >= 99.95 or not value else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{places}f} {prefix}{unit}"


def quantity(value: float | None, unit: str | None) -> str:
    """A figure of a check. A count has no unit."""
    if value is None or unit in ("B/s", "FLOP/s", "Hz"):
        return scaled(value, unit or "")
    if unit in ("W", "s", "FLOP/clock"):
        return f"{value:,.0f} {unit}"
    return f"Gen{value:.0f}" if unit == "generation" else f"{value:,.0f}"


def size(value: float | None) -> str:
    return scaled(value, "B", 1024)


def percent(ratio: float | None) -> str:
    """Format a ratio. Values near the ends show as <1% and >99%, not as 0% and 100%."""
    if ratio is None:
        return UNKNOWN
    return "<1%" if 0 < ratio <= 0.005 else ">99%" if 0.995 <= ratio < 0.9995 else f"{ratio:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24:,} d {hours % 24} h"
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {rest:02} s"


def local_time(
    timestamp: float | None, layout: str = "%Y-%m-%d %H:%M:%S %Z", *, unknown: str = UNKNOWN
) -> str:
    try:
        return unknown if timestamp is None else time.strftime(layout, time.localtime(timestamp))
    except (OverflowError, OSError, ValueError):
        return unknown


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def natural(name: str) -> str:
    """A sort key by which node2 stands before node10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def some(names: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest

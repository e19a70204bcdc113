"""Parses durations typed by users."""

import re

from gisagent.util.errors import UsageError
from gisagent.util.text import quoted

MAX_SECONDS = 10 * 365 * 86_400

_SECONDS = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3_600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86_400),
}
# A comma is a decimal mark only where it cannot be a thousands separator.
_NUMBER = r"[0-9]+(?:\.[0-9]*|,[0-9]{1,2}(?![0-9]))?|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_CLOCK = re.compile(r"([0-9]+):([0-5][0-9]):([0-5][0-9])")


def parse_duration(text: str) -> float:
    """Seconds in ``90``, ``90s``, ``10m``, ``1.5h``, ``1h30m`` or ``01:30:00``."""
    seconds = _seconds(text.strip().lower()) if len(text) <= 64 else None
    if seconds is None:
        raise UsageError(f"{quoted(text)} is not a duration. Write it as 90, 90s, 10m or 1.5h.")
    if seconds > MAX_SECONDS:
        raise UsageError(f"{quoted(text)} is over the limit of ten years. Give a shorter time.")
    return seconds


def _seconds(text: str) -> float | None:
    if clock := _CLOCK.fullmatch(text):
        return float(int(clock[1]) * 3_600 + int(clock[2]) * 60 + int(clock[3]))
    if re.fullmatch(_NUMBER, text):
        text += "s"
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        return None
    return sum(float(number.replace(",", ".")) * _SECONDS[unit] for number, unit in parts)

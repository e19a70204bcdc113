"""When a pulsed load is on. It follows the system's clock, so all cards swing together."""

from __future__ import annotations

PERIODS = (0.02, 0.1, 0.5, 2.0)
SECONDS_AT_EACH = 4.0


def phase(now: float) -> tuple[bool, float]:
    """Whether the load is on at this monotonic time, and the seconds until that changes."""
    half = PERIODS[int(now / SECONDS_AT_EACH) % len(PERIODS)] / 2
    number, into = divmod(now, half)
    return number % 2 == 0, half - into

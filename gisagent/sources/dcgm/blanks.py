"""Detects DCGM's blank values: the huge numbers and special strings that mean "no value"."""

import math

INT32_BLANK = 0x7FFF_FFF0
INT64_BLANK = 0x7FFF_FFFF_FFFF_FFF0
FLOAT_BLANK = float(2**47)


def number(value: float) -> float | None:
    """``value``, or None for a blank.

    The 32-bit blanks also appear in wider fields. A real 64-bit count, such as energy in
    millijoules, may be larger than they are, so only those sixteen values are rejected.
    """
    if not math.isfinite(value) or INT32_BLANK <= value <= INT32_BLANK + 15:
        return None
    return value if value < (FLOAT_BLANK if isinstance(value, float) else INT64_BLANK) else None


def text(value: str) -> str | None:
    """``value``, or None for a blank such as ``<<<NULL>>>`` or ``<<<NOT_SUPPORTED>>>``."""
    return None if not value or value.startswith("<<<") else value

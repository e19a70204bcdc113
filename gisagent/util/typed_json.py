"""Frozen values to JSON and back, by their type hints: a new key is one line of a class."""

import json
import math
import re
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

# No figure comes near it, and sums and products of such numbers stay finite.
MAX_NUMBER = 1e30
# A number nearer to 0 is read as 0, so that quotients stay finite too.
MIN_NUMBER = 1e-99
MAX_SERIES_POINTS = 4_096

T = TypeVar("T")
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789+E}] \n\t", b"0000000000e,,,,,")

# A long list of numbers, with NaN for null. It is decoded as an array, a quarter of a tuple's size.
if TYPE_CHECKING:
    Points = Sequence[float]
else:
    Points = array


class ShapeError(ValueError):
    """JSON that is not of the type asked for."""


class NumberOutOfRange:
    """Replaces such a number. It fits no field, so msgspec's error names it and its place."""


def encode(value: Any, skipped: Collection[str] = ()) -> Any:
    """Plain JSON values, without the ``skipped`` attributes. NaN becomes null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, array):
        return [item if math.isfinite(item) else None for item in value]
    if isinstance(value, Mapping):
        return {str(key): encode(item, skipped) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [encode(item, skipped) for item in value]
    keys = value.__dataclass_fields__
    return {key: encode(getattr(value, key), skipped) for key in keys if key not in skipped}


def attributes(value: Any, skipped: Collection[str] = ()) -> dict[str, Any]:
    return {key: getattr(value, key) for key in value.__dataclass_fields__ if key not in skipped}


def encoded_text(value: object, skipped: Collection[str] = (), indent: int | None = None) -> str:
    """The JSON text of ``encode(value, skipped)``, without building all of that first."""
    try:
        return json.dumps(
            value,
            indent=indent,
            allow_nan=False,
            check_circular=False,
            default=lambda each: attributes(each, skipped),
        )
    except (ValueError, AttributeError):  # NaN, or a series.
        return json.dumps(encode(value, skipped), indent=indent, allow_nan=False)


def decode(kind: type[T], data: object) -> T:
    """Raises `ShapeError`. Unknown keys are ignored: later releases may add some."""
    # Imported late: it takes 8 ms, and many commands decode nothing.
    import msgspec

    try:
        return msgspec.convert(_bounded(data), kind, str_keys=True, dec_hook=_points)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ShapeError(str(error)) from None


def decode_quickly(kind: type[T], text: str) -> T | None:
    """Decode JSON text several times faster than ``json.loads`` and `decode`.

    Returns None for what needs those two: an error, an extreme number, or a lone surrogate.
    """
    import msgspec

    data = text.encode()
    # msgspec checks no number's range, so look for one that is long or has an exponent.
    zeros = data.translate(_DIGITS_AS_ZEROS)
    # Two searches that each begin with fixed bytes are faster than one for both.
    if b"0" * 30 in zeros or re.search(rb"e00*,", zeros) or re.search(rb"e-0000*,", zeros):
        return None
    try:
        return msgspec.json.decode(data, type=kind, dec_hook=_points)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def _bounded(data: Any) -> Any:
    """Mark the numbers that are out of range, and let 5.0 stand for 5."""
    if isinstance(data, dict):
        return {key: _bounded(item) for key, item in data.items()}
    if isinstance(data, list):
        return [_bounded(item) for item in data]
    if type(data) in (int, float):
        if not -MAX_NUMBER < data < MAX_NUMBER:
            return NumberOutOfRange()
        return int(data) if data == int(data) or abs(data) < MIN_NUMBER else data
    return data


def _points(_: type, data: Any) -> Points:
    if type(data) is not list or len(data) > MAX_SERIES_POINTS:
        raise ShapeError(f"Expected a list of at most {MAX_SERIES_POINTS:,} numbers")
    return array("d", [math.nan if item is None else item for item in data])

"""Reads NVML's field values, many in one call."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gisagent.sources.nvml.binding import NOT_SUPPORTED

# The member of a field value's union, by its valueType.
_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class Answer(NamedTuple):
    """NVML's return code, and the value if that is 0."""

    code: int
    value: float = 0


def read_values(nvml: Any, handle: Any, asked: Iterable[tuple[int, int]]) -> list[Answer]:
    """An answer for each pair of a field's ID and its scope."""
    ids = [(number, scope) if scope else number for number, scope in asked]
    return [_answer(row) for row in nvml.nvmlDeviceGetFieldValues(handle, ids)]


def _answer(row: Any) -> Answer:
    if row.nvmlReturn:
        return Answer(row.nvmlReturn)
    # With ECC off, some drivers leave a row unfilled, which looks like a valid 0.
    if not (row.timestamp or row.valueType) or row.valueType >= len(_MEMBERS):
        return Answer(NOT_SUPPORTED)
    return Answer(0, getattr(row.value, _MEMBERS[row.valueType]))

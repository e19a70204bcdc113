"""Looks up a field's name in DCGM's own bindings, which know the fields of their version."""

import ctypes
import difflib
import warnings
from dataclasses import dataclass
from typing import Any

PROFILING_IDS = frozenset((*range(1001, 1100), 1532, 1533))
_GLOBAL_SCOPE = 0


class FieldMeta(ctypes.Structure):
    """The start of ``dcgm_field_meta_t``. DCGM 3's bindings copy the last two, but name neither."""

    _fields_ = (
        ("id", ctypes.c_ushort),
        ("type", ctypes.c_char),
        ("size", ctypes.c_ubyte),
        ("tag", ctypes.c_char * 48),
        ("scope", ctypes.c_int),
        ("nvml_id", ctypes.c_int),
        ("level", ctypes.c_uint),
    )


@dataclass(frozen=True)
class DcgmField:
    id: int
    # DCGM's letter: "i" or "d" for a number, "t" for a time, "s" for text, "b" for a struct.
    type: str
    # The smallest kind of entity that has a value of its own; 0 for the node.
    level: int


def look_up(dcgm_fields: Any, name: str) -> DcgmField | None:
    """``dcgm_fields``: the bindings' module of that name."""
    with warnings.catch_warnings():
        # From 4.6, most of the names in use are deprecated aliases.
        warnings.simplefilter("ignore", DeprecationWarning)
        number = getattr(dcgm_fields, name, None)
    found = dcgm_fields.DcgmFieldGetById(number) if isinstance(number, int) else None
    if found is None:
        return None
    meta = FieldMeta.from_buffer_copy(found)
    return DcgmField(meta.id, meta.type.decode(), 0 if meta.scope == _GLOBAL_SCOPE else meta.level)


def closest_name(dcgm_fields: Any, name: str) -> str | None:
    names = [*vars(dcgm_fields), *getattr(dcgm_fields, "_DEPRECATED_ALIASES", ())]
    # All the names start alike, so a loose match would offer ENC_UTIL for SERIAL.
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.95)
    # Some names, such as DCGM_FI_MAX_FIELDS, are there and stand for no field.
    return close[0] if close and close[0] != name else None

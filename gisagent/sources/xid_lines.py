"""Reads the XIDs of GPUs and the SXids of NVSwitches from the kernel's lines."""

import re

from gisagent.model.bus_id import BusId
from gisagent.model.xid import XidKind

_XID = re.compile(
    r"NVRM: Xid \((?:PCI:)?(?P<bus>[0-9a-fA-F:.]+)"
    r"(?: GPU-I:(?P<gpu>[0-9]{1,4}))?(?: GPU-CI:(?P<compute>[0-9]{1,4}))?(?: [^)]*)?\): "
    r"(?P<code>[0-9]{1,4})\b,? ?"
    # A user chooses the program's name, of up to 15 characters, so nothing is read from it.
    r"(?:pid=[^,]*(?:, )?)?(?:name=(?:.{0,15}, |[^,]*))?(?P<rest>.*)"
)
# Further lines of one SXid repeat its code, without this word.
_SXID = re.compile(r"SXid \(PCI:([0-9a-fA-F:.]+)\): ([0-9]{1,6}), ((?i:non-?)?)(?i:fatal)\b")
_FATAL = re.compile(r"\b(non[- ]?)?fatal\b", re.IGNORECASE)
_RECOVERY = re.compile(r"recovery action changed from .* to 0x([0-9a-fA-F]{1,2})\b")


def parse_xid_line(line: str) -> tuple[BusId, XidKind] | None:
    """The device's address and its error. None for any other line."""
    if found := _XID.search(line):
        fatal, recovery = _FATAL.search(found["rest"]), _RECOVERY.search(found["rest"])
        kind = XidKind(
            int(found["code"]),
            int(found["gpu"]) if found["gpu"] else None,
            int(found["compute"]) if found["compute"] else None,
            not fatal[1] if fatal else None,
            int(recovery[1], 16) if recovery else None,
        )
        return (bus, kind) if (bus := BusId.parse(found["bus"])) else None
    if (found := _SXID.search(line)) and (bus := BusId.parse(found[1])):
        return bus, XidKind(int(found[2]), fatal=not found[3], switch=str(bus))
    return None

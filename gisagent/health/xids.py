"""The driver's XID error codes, with their meanings and usual causes."""

from dataclasses import dataclass
from typing import Literal

Cause = Literal["hardware", "application", "other"]

# Every code for which NVIDIA's catalogue asks for a reset is here.
_HARDWARE = {
    46: "the GPU stopped processing",
    48: "double-bit ECC error",
    54: "auxiliary power is not connected",
    62: "an internal microcontroller halted",
    64: "a memory page or row could not be retired",
    74: "NVLink error",
    79: "the GPU fell off the bus",
    94: "contained ECC error",
    95: "uncontained ECC error",
    109: "a context switch timed out",
    110: "security fault",
    119: "the GSP firmware timed out",
    120: "GSP firmware error",
    136: "a link failed to train",
    140: "unrecovered ECC error",
    143: "the GPU failed to initialise",
    155: "an NVLink went down",
    156: "a part of the GPU was retired",
    158: "fatal GPU timeout",
}
_APPLICATION = {
    13: "graphics engine exception",
    31: "memory page fault",
    32: "corrupt command stream",
    43: "the GPU stopped a faulting program",
    45: "a program's channels were cleaned up",
}
_OTHER = {
    38: "driver firmware error",
    61: "internal microcontroller warning",
    63: "a memory page or row was marked for retirement",
    68: "video decoder exception",
    92: "high rate of single-bit ECC errors",
    121: "corrected C2C link error",
    **dict.fromkeys(range(144, 151), "NVLink error, which may be fatal"),
    154: "the GPU needs a recovery action",
}
_NEXT_STEP = {
    "hardware": "Drain the node, save nvidia-bug-report.sh's output, and reset the GPU.",
    "application": "Run the program under compute-sanitizer; the card is probably healthy.",
    "other": "Read the XID's line in dmesg, and look the code up in NVIDIA's XID catalogue.",
}


@dataclass(frozen=True)
class Xid:
    code: int
    cause: Cause
    meaning: str

    @property
    def next_step(self) -> str:
        return _NEXT_STEP[self.cause]


def describe_xid(code: int) -> Xid:
    if code in _HARDWARE:
        return Xid(code, "hardware", _HARDWARE[code])
    if code in _APPLICATION:
        return Xid(code, "application", _APPLICATION[code])
    return Xid(code, "other", _OTHER.get(code, "not a code that gisagent knows"))

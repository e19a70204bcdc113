"""Every XID code of NVIDIA's catalogue and of the driver's nverror.h, grouped by what to do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from gisagent.model.health import Action, Severity

Cause = Literal["hardware", "application", "other", "harmless"]


@dataclass(frozen=True)
class Remedy:
    cause: Cause
    action: Action
    next_step: str

    @property
    def severity(self) -> Severity | None:
        """None if the card is not at fault."""
        return _SEVERITIES.get(self.cause)


_SEVERITIES: Mapping[Cause, Severity] = {"hardware": "failure", "other": "warning"}
_DRAIN = "Drain the node, save nvidia-bug-report.sh's output, and"
_DEBUG = "Run the program under compute-sanitizer; the card is probably healthy."

RESET = Remedy("hardware", "reset", f"{_DRAIN} reset the GPU.")
REBOOT = Remedy("hardware", "reboot", f"{_DRAIN} reboot.")
CABLES = Remedy("hardware", "inspect", "Drain the node, and check the card's power cables.")
RESET_SOON = Remedy("other", "reset", "Reset the GPU when it is idle.")
RERUN = Remedy(
    "other", "restart_program", "Restart the program that was hit; the others are not affected."
)
STOP_PEERS = Remedy(
    "other", "restart_program", "Stop the programs that use this GPU together with other GPUs."
)
UPDATE = Remedy("other", "inspect", "Install vGPU drivers that match in the host and the guest.")
LOOK_UP = Remedy(
    "other",
    "inspect",
    "Read the XID's line in dmesg, and look the code up in NVIDIA's XID catalogue.",
)
PROGRAM = Remedy("application", "restart_program", _DEBUG)
ENGINE = Remedy(
    "application",
    "restart_program",
    "Restart the program. If different programs fail on this card alone, tell its vendor.",
)
AFTERMATH = Remedy("application", "none", _DEBUG)
IGNORE = Remedy("harmless", "none", "Nothing needs to be done.")

# Their lines say whether they are fatal.
NVLINK_CODES = frozenset({74, *range(144, 151)})
RECOVERY_CODE = 154


def _all(codes: Iterable[int], meaning: str) -> dict[int, str]:
    return dict.fromkeys(codes, meaning)


MEANINGS: Mapping[Remedy, Mapping[int, str]] = {
    RESET: {
        46: "the GPU stopped processing",
        48: "double-bit ECC error",
        62: "an internal microcontroller halted",
        64: "a memory page or row could not be retired",
        74: "NVLink error",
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
        # From here on the catalogue gives no action, so it follows from the kind of error.
        169: "the security microcontroller halted",
        171: "uncorrectable error in DRAM",
        172: "uncorrectable error in SRAM",
        175: "memory subsystem error",
    },
    REBOOT: {
        79: "the GPU fell off the bus",
        151: "an encryption key could not be rotated",
        167: "fatal PCIe timeout",
        173: "the C2C link to the CPU failed",
    },
    CABLES: {54: "auxiliary power is not connected"},
    # The catalogue asks for a reset only where unified memory or vGPU is in use.
    RESET_SOON: {159: "a request over the C2C link failed"},
    RERUN: {94: "contained ECC error"},
    UPDATE: {78: "a vGPU could not start"},
    LOOK_UP: {
        **_all(
            (*range(1, 8), 9, 10, 12, 15, 17, 18, 23, 24, 26, 30, *range(49, 54), 55, 87, 91),
            "a code that the catalogue lists as unused",
        ),
        **_all((16, 19, 56, 81, *range(111, 119)), "display error"),
        **_all((20, 21, 22, 27, 28, 29, 33, 34, 35, 36, 42), "error in an older video engine"),
        **_all((47, 65, 73, 142), "video encoder error"),
        **_all((57, 58), "memory interface error"),
        59: "internal microcontroller error",
        61: "internal microcontroller warning",
        90: "L2 cache error",
        **_all((122, 123, 124), "the card's flash memory could not be read or written"),
        125: "InfoROM file system error",
        138: "deep learning accelerator error",
        **_all(range(144, 151), "NVLink error"),
        RECOVERY_CODE: "the GPU's recovery action changed",
        165: "the power smoothing circuit is worn out",
        **_all((166, 170), "error on an encrypted NVLink"),
        168: "the GPU has less usable memory than it should",
        176: "too many corrected PCIe errors",
    },
    PROGRAM: {
        **_all((11, 25, 32), "corrupt command stream"),
        13: "graphics engine exception",
        31: "memory page fault",
        69: "graphics engine class error",
        80: "the GPU received corrupt commands",
    },
    ENGINE: {
        8: "a program's work timed out",
        **_all((39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)), "copy engine exception"),
        60: "security engine exception",
        **_all((68, 83, 84, 88, 89, 96, 97, 98), "video decoder exception"),
        **_all((82, *range(99, 106)), "JPEG decoder exception"),
        **_all((86, 139), "optical flow engine exception"),
    },
    AFTERMATH: {
        43: "the GPU stopped a faulting program",
        45: "a program's channels were cleaned up",
        137: "an illegal access to another GPU over NVLink",
        174: "the driver ended a faulting program",
    },
    IGNORE: {
        **_all((14, 106, 107), "test message"),
        **_all((37, 38), "driver firmware error"),
        44: "graphics fault during a context switch",
        63: "a memory page or row was marked for retirement",
        **_all((66, 67), "an illegal access by the driver"),
        92: "high rate of single-bit ECC errors",
        93: "the InfoROM has been written more often than planned",
        108: "an address on another GPU could not be translated",
        121: "corrected C2C link error",
        141: "error on CUDA's fast path",
        **_all((152, 153), "deep learning accelerator fault"),
        157: "a part of the GPU could not be retired",
        160: "a memory channel was marked for retirement",
        161: "a memory channel could not be retired",
        162: "power smoothing is on again",
        163: "power smoothing was turned off",
        164: "the power smoothing circuit is near the end of its life",
    },
}

# By the number in XID 154's line, which is that of NVML's recovery action.
RECOVERIES: Mapping[int, tuple[Remedy, str]] = {
    0: (IGNORE, "the GPU no longer needs recovery"),
    1: (RESET, "the driver asks for a reset"),
    2: (REBOOT, "the driver asks for a reboot"),
    3: (STOP_PEERS, "the driver asks that traffic between GPUs be stopped"),
    4: (RESET, "the driver asks for a drain and a reset"),
    5: (LOOK_UP, "the driver asks that the IMEX domain be recovered"),
}

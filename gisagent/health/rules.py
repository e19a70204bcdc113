"""A card's health, judged by what changed while we watched: lifetime counts are normal."""

from collections.abc import Iterable, Mapping

from gisagent.health.xids import xid_problems
from gisagent.model.health import HARDWARE_SLOWDOWN, SLOWDOWN_BITS, Health, Problem
from gisagent.model.sighting import GpuState
from gisagent.model.xid import XidKind

_RESET = "Drain the node and reset the GPU (nvidia-smi -r) or reboot"
_BY_STATE = {
    "lost": Problem(
        "lost",
        "failure",
        "the card is lost",
        "Look for XID 79 in dmesg, check its power cables and seating, and reboot.",
    ),
    "unresponsive": Problem(
        "unresponsive", "failure", "driver calls for the card do not return", f"{_RESET}."
    ),
}
_BY_GROWTH = {
    "uncorrectable_ecc_errors": Problem(
        "uncorrectable_ecc",
        "failure",
        "a new uncorrectable ECC error",
        f"{_RESET}; replace the card if it happens again.",
    ),
    "recovery_nvlink_errors": Problem(
        "nvlink_errors",
        "warning",
        "an NVLink had to recover",
        "Check the links with nvidia-smi nvlink -e.",
    ),
}
WATCHED_COUNTERS = tuple(_BY_GROWTH)
_BY_FLAG = {
    "row_remap_failed": Problem(
        "row_remap_failed", "failure", "a memory row could not be remapped", "Replace the card."
    ),
    "row_remap_pending": Problem(
        "row_remap_pending", "warning", "a memory row waits to be remapped", f"{_RESET}."
    ),
    "retired_pages_pending": Problem(
        "retired_pages_pending", "warning", "a memory page waits to be retired", f"{_RESET}."
    ),
}
_BY_CLOCK_EVENT = {
    HARDWARE_SLOWDOWN: Problem(
        "hardware_slowdown",
        "failure",
        "the hardware cut the clocks, for heat or by the power brake",
        "Check the cooling and the power supply.",
    ),
    SLOWDOWN_BITS["software_thermal"]: Problem(
        "thermal_slowdown",
        "warning",
        "the driver lowered the clocks for heat",
        "Check the fans, the airflow and the inlet temperature.",
    ),
}


def assess(
    state: GpuState,
    values: Mapping[str, float],
    growth: Mapping[str, float],
    xids: Iterable[int | XidKind],
) -> Health:
    """Judge a card by its readings, and by its counters' growth and XIDs over some period."""
    events = int(values.get("clock_event_reasons", 0))
    problems = [
        *(problem for name, problem in _BY_STATE.items() if name == state),
        *(problem for name, problem in _BY_GROWTH.items() if growth.get(name)),
        *(problem for name, problem in _BY_FLAG.items() if values.get(name)),
        *(problem for bits, problem in _BY_CLOCK_EVENT.items() if events & bits),
        *xid_problems(xids),
    ]
    if any(problem.severity == "failure" for problem in problems):
        return Health("failure", tuple(problems))
    if problems:
        return Health("warning", tuple(problems))
    return Health("healthy" if values else "unknown")

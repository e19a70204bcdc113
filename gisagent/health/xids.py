"""Judges XIDs and NVSwitch SXids, by their codes and by what their lines say."""

from collections.abc import Iterable
from dataclasses import dataclass

from gisagent.health import xid_table as table
from gisagent.health.xid_table import Cause, Remedy
from gisagent.model.health import Action, Problem
from gisagent.model.xid import XidKind

_KNOWN = {
    code: (remedy, meaning)
    for remedy, meanings in table.MEANINGS.items()
    for code, meaning in meanings.items()
}
_UNKNOWN = table.LOOK_UP, "not a code that gisagent knows"
_RESET_SWITCHES = (
    "Drain the node, save nvidia-bug-report.sh's output, and reset all GPUs and NVSwitches "
    "together (nvidia-smi -r) or reboot."
)


@dataclass(frozen=True)
class Xid:
    code: int
    meaning: str
    remedy: Remedy

    @property
    def cause(self) -> Cause:
        return self.remedy.cause

    @property
    def action(self) -> Action:
        return self.remedy.action

    @property
    def next_step(self) -> str:
        return self.remedy.next_step


def describe_xid(xid: int | XidKind) -> Xid:
    """A GPU's XID. A bare code is judged as if its line had not been read."""
    kind = XidKind(xid) if isinstance(xid, int) else xid
    remedy, meaning = _KNOWN.get(kind.code, _UNKNOWN)
    if kind.code == table.RECOVERY_CODE and kind.recovery is not None:
        remedy, meaning = table.RECOVERIES.get(kind.recovery, (remedy, meaning))
    # What is fatal to a program is not so to the card.
    elif kind.fatal and remedy.cause in ("other", "harmless"):
        remedy, meaning = table.RESET, f"{meaning} (fatal)"
    elif kind.fatal is False and kind.code in table.NVLINK_CODES:
        remedy, meaning = table.IGNORE, f"{meaning} (not fatal)"
    elif kind.fatal is False and remedy.cause == "hardware":
        remedy, meaning = table.LOOK_UP, f"{meaning} (not fatal)"
    return Xid(kind.code, meaning, remedy)


def xid_problem(xid: int | XidKind) -> Problem | None:
    """None for a program's own XID, and for one to ignore."""
    if isinstance(xid, XidKind) and xid.switch:
        message = f"SXid {xid.code}: fatal error in the NVSwitch at {xid.switch}"
        return Problem("sxid", "failure", message, _RESET_SWITCHES, "reset") if xid.fatal else None
    known = describe_xid(xid)
    if (severity := known.remedy.severity) is None:
        return None
    message = f"XID {known.code}: {known.meaning}"
    return Problem("xid", severity, message, known.next_step, known.action, xid=known.code)


def xid_problems(xids: Iterable[int | XidKind]) -> list[Problem]:
    """The problems of a card's XIDs, each once. Give the latest last.

    Only the latest XID 154 whose line was read counts, since each replaces the one before.
    """
    kinds = [XidKind(xid) if isinstance(xid, int) else xid for xid in xids]
    recoveries = [
        kind for kind in kinds if kind.code == table.RECOVERY_CODE and kind.recovery is not None
    ]
    current = (kind for kind in kinds if kind not in recoveries[:-1] or kind == recoveries[-1])
    problems = map(xid_problem, sorted(current, key=lambda kind: kind.code))
    return list(dict.fromkeys(filter(None, problems)))

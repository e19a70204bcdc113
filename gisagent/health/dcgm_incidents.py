"""Joins DCGM's health check with our rules: the worse finding wins, except over what is normal."""

import re
from collections.abc import Collection, Iterable

from gisagent.health.evidence import Evidence
from gisagent.health.rules import BY_CODE, BY_INCIDENT, NVLINK_STORM, finding_of, judge
from gisagent.health.xids import xid_problem
from gisagent.model.health import Incident, Problem

# DCGM's error codes.
_PCIE_REPLAYS, _POWER_CAPPED, _LINK_DOWN, _FABRIC_STATE = 3, 12, 14, 123
_FABRIC_HEALTH = 33
_LINK_ERRORS = (13, 71)
# What PCIe allows a Gen5 x16 link in a minute. DCGM allows an idle link only 3.
_FEW_REPLAYS = 30
# An incident's count, counter and XID stand only in its message.
_REPLAYS = re.compile(r"for GPU [0-9]+ : ([0-9]+)")
_COUNTED = re.compile(r"Detected ([0-9]+) (.*?) NvLink errors")
_CORRECTED = re.compile("crc|replay|effective|ecc", re.IGNORECASE)
_XID = re.compile(r"\bXID ([0-9]{1,4})\b")


def xid_of(incident: Incident) -> int | None:
    """The XID behind an incident. DCGM reports it until its engine restarts."""
    found = _XID.search(incident.message)
    return int(found[1]) if found else None


def is_normal(incident: Incident) -> bool:
    """Whether any healthy card may have this incident."""
    code, message = incident.code, incident.message
    if (xid := xid_of(incident)) is not None:
        return xid_problem(xid) is None
    if code == _PCIE_REPLAYS and (found := _REPLAYS.search(message)):
        return int(found[1]) <= _FEW_REPLAYS
    if code in _LINK_ERRORS and (found := _COUNTED.search(message)):
        # The counts that DCGM calls "... counter" are totals, not those of the last minute.
        total = found[2].endswith(" counter")
        return total or (int(found[1]) < NVLINK_STORM and bool(_CORRECTED.search(found[2])))
    # DCGM fails the fabric of every card whose driver is too old to report on it.
    return code == _POWER_CAPPED or (code == _FABRIC_STATE and "NvmlTooOld" in message)


def says_nothing_of_a_job(earlier: Incident) -> bool:
    """For an incident from before the job: an old XID, or a link that may never have been up."""
    return earlier.code == _LINK_DOWN or xid_of(earlier) is not None


def states_among(incidents: Iterable[Incident]) -> tuple[Incident, ...]:
    """The incidents that say something of the card as it is now."""
    return tuple(item for item in incidents if xid_of(item) is None and not is_normal(item))


def judge_with_dcgm(card: Evidence) -> tuple[list[Problem], set[str]]:
    """As `judge`. A fault that both find is one problem, under our rule's code."""
    found, untold = judge(card)
    problems = {problem.code: problem for problem in found}
    for incident in card.incidents or ():
        if not _explained(incident, card, problems):
            problem = problem_of(incident)
            problems[problem.code] = problems.get(problem.code, problem).worse(incident.fails)
    return list(problems.values()), untold


def problem_of(incident: Incident) -> Problem:
    rule = BY_INCIDENT.get(incident.code, BY_CODE["dcgm_incident"])
    return rule.problem(finding_of(incident)).worse(incident.fails)


def _explained(incident: Incident, card: Evidence, ours: Collection[str]) -> bool:
    if incident.code == _LINK_DOWN:
        # DCGM fails every link that is unused. No link at all may mean no bridge.
        in_fabric = card.values.get("fabric_state")
        unbridged = not card.values.get("nvlink_links_up") and not in_fabric
        starting = in_fabric and not card.booted
        return bool(unbridged or starting) or "nvlinks_few" not in ours
    return incident.code in (_FABRIC_STATE, _FABRIC_HEALTH) and not card.booted

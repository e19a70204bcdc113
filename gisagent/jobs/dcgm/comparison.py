"""DCGM's job statistics, checked against ours: they can be empty or wrong."""

from collections.abc import Iterator
from dataclasses import replace

from gisagent.model.health import Health, health_of
from gisagent.model.report import DcgmFigures, GpuReport, Range

TOLERANCE = 0.05
UTILIZATION_TOLERANCE = 0.10
# DCGM counts from its first sample to its last, so it misses up to a sample at each end.
MISSED_SECONDS = 2.0
BEFORE_THE_JOB = "already before the job"


def with_dcgm(gpu: GpuReport, dcgm: DcgmFigures | None) -> GpuReport:
    if dcgm is None:
        return gpu
    noted = () if dcgm.partial else tuple(_disagreements(gpu, dcgm))
    recorders = tuple(sorted({*gpu.recorders, "dcgm"}))
    dcgm = replace(dcgm, disagreements=noted)
    return replace(gpu, dcgm=dcgm, recorders=recorders, health=_worse(gpu, dcgm))


def _worse(ours: GpuReport, dcgm: DcgmFigures) -> Health:
    """What began in the job counts. Before it, DCGM also flags healthy, unbridged cards."""
    new = [
        problem
        for problem in dcgm.health.problems
        # Of an XID that we heard too, we know more: whether its line says Fatal, for one.
        if BEFORE_THE_JOB not in problem.message and problem.xid not in (ours.xids or ())
    ]
    problems = dict.fromkeys((*ours.health.problems, *new))
    return health_of(problems, known=ours.health.state != "unknown")


def _disagreements(ours: GpuReport, dcgm: DcgmFigures) -> Iterator[str]:
    missed = min(MISSED_SECONDS / (ours.seconds or MISSED_SECONDS), 1.0)
    power, busy = ours.power_watts or Range(), ours.utilization_ratio or Range()
    peak = power.max or 0.0
    # A figure of ours that is partial or an estimate is no reason to doubt DCGM's.
    unsure = {*ours.estimated, *ours.unseen_seconds}
    joules = None if "energy_joules" in unsure else ours.energy_joules
    if _apart(joules, dcgm.energy_joules, TOLERANCE, MISSED_SECONDS * peak):
        yield f"energy: {dcgm.energy_joules:,.0f} J against {ours.energy_joules:,.0f} J"
    if dcgm.power_watts and _apart(power.avg, dcgm.power_watts.avg, TOLERANCE, missed * peak):
        yield f"mean power: {dcgm.power_watts.avg:,.0f} W against {power.avg:,.0f} W"
    theirs = dcgm.utilization_ratio
    if theirs and _apart(busy.avg, theirs.avg, 0, UTILIZATION_TOLERANCE + missed):
        yield f"busy time: {theirs.avg:.0%} against {busy.avg:.0%}"
    if "xid_errors" not in unsure and _apart(ours.xid_errors, dcgm.xid_errors, 0, 0):
        yield f"XID errors: {dcgm.xid_errors} against {ours.xid_errors}"


def _apart(ours: float | None, theirs: float | None, relative: float, absolute: float) -> bool:
    if ours is None or theirs is None:
        return False
    return abs(ours - theirs) > max(relative * ours, absolute)

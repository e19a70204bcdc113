"""Judges each card by what its worker and the recorder saw."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gisagent.insight.outliers import is_crowded, layouts, slow_ones
from gisagent.model.gpu_map import Gpu
from gisagent.model.report import GpuReport, Report
from gisagent.model.report_results import BenchResult, Reason, StressResult, Verdict
from gisagent.records.counts import XIDS
from gisagent.settings import Settings
from gisagent.util.words import duration

# A full load that draws less than this share of the limit has not tested the power supply.
LOW_POWER_RATIO = 0.5
WRONG_STEP = "Take the card out of service. Undo any overclock and run again; else replace it."


@dataclass(frozen=True)
class Outcome:
    """The result of one GPU's worker."""

    gpu: Gpu
    findings: Verdict
    stress: StressResult | None = None
    bench: BenchResult | None = None
    # Whether it had the card to itself and ran to the end, so that its speed means something.
    comparable: bool = False


def joined(steps: Sequence[Outcome]) -> Outcome:
    """One card's outcome of several steps. It has the last speeds, and a load that failed."""
    loads = [step for step in steps if step.stress]
    load = next((step for step in loads if step.stress and step.stress.has_errors), None)
    benches = [step.bench for step in steps if step.bench]
    speeds = next(
        (each for each in reversed(benches) if not each.all_reduce_bytes_per_second), None
    )
    if speeds and benches[-1].all_reduce_bytes_per_second:
        speeds = replace(
            speeds, all_reduce_bytes_per_second=benches[-1].all_reduce_bytes_per_second
        )
    return Outcome(
        steps[0].gpu,
        Verdict.worst(step.findings for step in steps),
        (load or loads[0]).stress if loads else None,
        speeds,
        bool(loads) and all(step.comparable for step in loads),
    )


def wrong_result(message: str) -> Verdict:
    return Verdict("fail", (Reason("wrong_result", message, WRONG_STEP),))


def judge(report: Report, outcomes: Sequence[Outcome], settings: Settings) -> Report:
    crowded = {gpu.uuid for gpu in report.gpus if is_crowded(gpu)}
    limits = {gpu.uuid: gpu.power_limit_watts for gpu in report.gpus}
    alone = [outcome for outcome in outcomes if outcome.gpu.uuid not in crowded]
    slow = _slow(alone, limits, settings.outlier_percent)
    by_place = {_place(outcome.gpu): outcome for outcome in outcomes}
    gpus = []
    for gpu in report.gpus:
        outcome = by_place[gpu.uuid or str(gpu.bus_id)]
        parts = [outcome.findings, *_health(gpu, settings), *slow.get(_place(outcome.gpu), ())]
        parts += _low_power(gpu, outcome.stress)
        verdict = Verdict.worst(parts)
        if verdict.result == "pass":
            verdict = Verdict.worst([verdict, *_unheard(gpu)])
        gpus.append(replace(gpu, verdict=verdict, stress=outcome.stress, bench=outcome.bench))
    return replace(report, gpus=tuple(gpus))


def exit_code(verdict: Verdict | None) -> int:
    return {"pass": 0, "fail": 1, "inconclusive": 3}[verdict.result if verdict else "inconclusive"]


def _place(gpu: Gpu) -> str:
    return gpu.uuid or str(gpu.bus_id)


def _health(gpu: GpuReport, settings: Settings) -> Iterator[Verdict]:
    found = gpu.dcgm.health.problems if gpu.dcgm else ()
    # An XID that we heard too is judged by its line, which DCGM does not read.
    theirs = (problem for problem in found if problem.xid not in (gpu.xids or ()))
    for problem in dict.fromkeys((*gpu.health.problems, *theirs)):
        reason = Reason(problem.code, problem.message, problem.next_step)
        strict = settings.fail_on_thermal_slowdown and problem.code == "thermal_slowdown"
        if problem.severity == "failure" or strict:
            yield Verdict("fail", (reason,))
        else:
            yield Verdict("pass", (), (reason,))


def _unheard(gpu: GpuReport) -> Iterator[Verdict]:
    """The reading after the load is checked by itself, so time after the last sample is free."""
    seconds = gpu.unseen_seconds.get(XIDS, 0)
    last = gpu.last_sample_timestamp_seconds
    after = (gpu.end_timestamp_seconds or 0) - last if last else 0
    heard = gpu.stretches.get(XIDS, ())
    if seconds and (len(heard) > 1 or seconds > after + 0.01):
        message = f"its XIDs could not be monitored for {duration(seconds)} of the run"
        step = "Look in dmesg for an XID, and run it again."
        yield Verdict("inconclusive", (Reason("xids_unheard", message, step),))


def _low_power(gpu: GpuReport, stress: StressResult | None) -> Iterator[Verdict]:
    if stress is None or stress.load_power_watts is None or not gpu.power_limit_watts:
        return
    held = stress.target_power_watts or stress.target_utilization_ratio or stress.pulsed
    ratio = stress.load_power_watts / gpu.power_limit_watts
    if ratio < LOW_POWER_RATIO and not held and not gpu.parent_uuid:
        message = (
            f"the load drew {stress.load_power_watts:.0f} W, "
            f"{ratio:.0%} of the {gpu.power_limit_watts:.0f} W limit"
        )
        step = "Power and cooling were hardly tested. Leave out --units, --size and --dtype."
        yield Verdict("pass", (), (Reason("low_power", message, step),))


def _speeds(outcome: Outcome) -> Iterator[tuple[str, tuple[object, ...], float]]:
    """(what was measured, what else must agree for a comparison, the rate)"""
    # At a given power, healthy chips differ in speed by more than the margin.
    if (stress := outcome.stress) and not stress.target_power_watts and not stress.pulsed:
        dtype, flops = stress.speed()
        if dtype and flops:
            yield dtype, stress.shape, flops
    if bench := outcome.bench:
        for dtype, rate in bench.flops_per_second.items():
            yield dtype, (), rate.value
        if bench.memory_bytes_per_second:
            yield "memory", (), bench.memory_bytes_per_second.value


def _slow(
    outcomes: Sequence[Outcome], limits: Mapping[str | None, float | None], percent: float
) -> dict[str, list[Verdict]]:
    """A card is compared only with cards of its model that have its power limit."""
    layout = layouts(outcome.gpu for outcome in outcomes)
    rates = {
        (_place(o.gpu), what): (
            (o.gpu.name, limits.get(o.gpu.uuid), layout.get(o.gpu.parent_uuid), what, alike),
            rate,
        )
        for o in outcomes
        if o.comparable and o.gpu.name
        for what, alike, rate in _speeds(o)
    }
    found: dict[str, list[Verdict]] = {}
    for (place, what), median in slow_ones(rates, percent).items():
        below = 1 - rates[place, what][1] / median
        message = f"its {what} speed is {below:.0%} below the median of its model"
        step = "Compare its clocks, power limit and temperature with the others' in the report."
        found.setdefault(place, []).append(Verdict("fail", (Reason("slow", message, step),)))
    return found

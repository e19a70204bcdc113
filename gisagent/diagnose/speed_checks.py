"""Judges a card's speed: against what it should reach, its fellows, and its own past."""

from dataclasses import replace
from statistics import median

from gisagent.diagnose import expectations
from gisagent.diagnose.expectations import Expectation
from gisagent.diagnose.facts import Facts, Missed, Skip, had_neighbour
from gisagent.insight.outliers import MIN_GROUP, is_crowded, layouts
from gisagent.model.report import GpuReport
from gisagent.model.report_results import BenchResult, CheckResult
from gisagent.util.words import local_time, quantity

# Speeds at the power limit move by a percent or two with the room's temperature.
SLOWER_THAN_BEFORE = 0.95


def against(
    what: str, value: float, unit: str, expected: Expectation, next_step: str
) -> CheckResult:
    result = expected.judge(value)
    figures = value, expected.value, unit, expected.basis
    if result == "pass":
        return CheckResult("", result, *figures)
    should = quantity(expected.value, unit)
    message = f"{what} is {quantity(value, unit)}, and should be {should} ({expected.basis})"
    return CheckResult("", result, *figures, message, next_step)


def of_a_whole_card(card: Facts, expected: Expectation) -> Expectation:
    """No share was measured on a slice."""
    return replace(expected, calibrated=False) if card.gpu.parent_uuid else expected


def compute(card: Facts) -> CheckResult:
    rate, capability = (
        card.bench.flops_per_second.get("builtin_fp32"),
        card.bench.compute_capability,
    )
    if not rate or not rate.per_sm_clock or not capability:
        raise Missed("it was not measured")
    step = "Reset the GPU and test it again. If it stays slow, replace it."
    expected = expectations.fp32_per_sm_clock(capability)
    return against("its slowest SM's speed", rate.per_sm_clock, "FLOP/clock", expected, step)


def memory(card: Facts) -> CheckResult:
    card.require_whole_card()
    if not (rate := card.bench.memory_bytes_per_second):
        raise Missed("it was not measured")
    step = "Look for a locked memory clock (nvidia-smi -q -d CLOCK), and check the cooling."
    expected = expectations.memory(card.readings, card.bench.compute_capability)
    return against("its memory's speed", rate.value, "B/s", expected, step)


def clock(card: Facts) -> CheckResult:
    card.require_alone()
    card.require_other_slices_idle()
    stress, bench = card.stress, card.gpu.bench or BenchResult()
    hertz = card.under_load("sm_clock_hertz", stress.load_sm_clock_hertz)
    step = "Look for a locked clock (nvidia-smi -q -d CLOCK,PERFORMANCE), and check the cooling."
    expected = expectations.clock(card.readings, bench.compute_capability, stress.load_power_watts)
    return against("its SM clock under load", hertz, "Hz", of_a_whole_card(card, expected), step)


def _compared_speed(bench: BenchResult | None) -> tuple[str, float] | None:
    rates = bench.flops_per_second if bench else {}
    name = next((name for name in ("builtin_tensor_fp16", "builtin_fp32") if name in rates), None)
    return (name, rates[name].value) if name else None


def fellows(card: Facts) -> CheckResult:
    """Shows one speed. The verdict of a benchmark, which compares them all, fails it."""
    card.require_alone()
    card.require_other_slices_idle()
    card.require_whole_load()
    layout = layouts(card.cards)

    def kind(gpu: GpuReport) -> object:
        left_out = gpu.uuid in card.cut_short or had_neighbour(gpu) or is_crowded(gpu)
        return left_out, gpu.power_limit_watts, layout.get(gpu.parent_uuid)

    alike = [each for each in card.fellows if kind(each) == kind(card.gpu)]
    own, others = _compared_speed(card.bench), [_compared_speed(each.bench) for each in alike]
    rates = [speed[1] for speed in (own, *others) if speed]
    if not own or len(rates) < MIN_GROUP:
        raise Skip(f"it needs {MIN_GROUP} idle cards of this model at one power limit")
    basis = f"the median of {len(rates)} cards in {own[0]}"
    return CheckResult("", "pass", own[1], median(rates), "FLOP/s", basis)


def history(card: Facts) -> CheckResult:
    card.require_alone()
    card.require_whole_card()
    speeds = {
        (f"{name}_flops_per_second", "FLOP/s"): rate.value
        for name, rate in card.bench.flops_per_second.items()
    }
    if copy := card.bench.memory_bytes_per_second:
        speeds["memory_bytes_per_second", "B/s"] = copy.value
    # From level 3 the speeds are those of a hot card.
    alike = {"power_limit_watts": card.gpu.power_limit_watts, "level": card.gpu.level}
    passes = (e for e in card.history if (e.kind, e.code) == ("diag", "pass"))
    first = next((e for e in passes if all(e.figures.get(k) == v for k, v in alike.items())), None)
    ratios = {
        key: rate / first.figures[key[0]]
        for key, rate in speeds.items()
        if first and first.figures.get(key[0], 0) > 0
    }
    if not first or not ratios:
        raise Skip("it has no earlier pass at this level and power limit")
    (name, unit), when = (
        min(ratios, key=ratios.__getitem__),
        local_time(first.timestamp_seconds, "%B %Y"),
    )
    what = name.rpartition("_flops" if unit == "FLOP/s" else "_bytes")[0]
    figures = speeds[name, unit], first.figures[name], unit, f"its own {what} speed in {when}"
    if ratios[name, unit] >= SLOWER_THAN_BEFORE:
        return CheckResult("", "pass", *figures)
    message = f"its {what} speed is {1 - ratios[name, unit]:.0%} lower than in {when}"
    step = "Check the cooling, and see `gisagent history` for a new driver or VBIOS."
    return CheckResult("", "warning", *figures, message, step)

"""What a load worker's totals come to: its errors, its verdict and its figures."""

from dataclasses import asdict

from gisagent.model.report_results import (
    MemoryFault,
    Reason,
    StressResult,
    UnitFault,
    UnitResult,
    Verdict,
)
from gisagent.stress.verdict import WRONG_STEP
from gisagent.stress.worker.protocol import Totals, UnitTotals
from gisagent.util.words import plural

# The report's `faults` has the rest.
MAX_NAMED_PARTS = 4
_REPLAY = "run-stress with the same units and --seed {} repeats this work."


def wrong_results(totals: Totals) -> int:
    units, products = totals.units, totals.products
    of_units = sum(count.wrong for count in units.counts) + bool(units.unproven) if units else 0
    return of_units + (products.wrong + bool(products.unproven) if products else 0)


def check_work(totals: Totals) -> Verdict:
    tests = (totals.units, totals.products)
    reasons = [Reason("wrong_reference", t.unproven, WRONG_STEP) for t in tests if t and t.unproven]
    if totals.units:
        reasons += _wrong_parts(totals.units)
    if totals.products and (wrong := totals.products.wrong):
        message = f"{wrong:,} of its products differed from the reference"
        reasons.append(Reason("wrong_result", message, WRONG_STEP))
    if (memory := totals.memory) and memory.wrong_words:
        first = f"offset {memory.faults[0].offset:#x}, bits {memory.faults[0].bits}"
        message = f"{plural(memory.wrong_words, 'word')} of memory read wrong, the first at {first}"
        reasons.append(Reason("memory_error", message, WRONG_STEP))
    if reasons:
        return Verdict("fail", tuple(reasons))
    return _coverage(totals.units) if totals.units else Verdict("pass")


def _wrong_parts(units: UnitTotals) -> list[Reason]:
    first_of_each = {(fault.sm, fault.unit): fault for fault in reversed(units.faults)}
    return [
        Reason("wrong_result", f.describe(), f"{WRONG_STEP} {_REPLAY.format(f.seed)}")
        for f in units.faults
        if first_of_each[f.sm, f.unit] is f
    ][:MAX_NAMED_PARTS]


def _coverage(units: UnitTotals) -> Verdict:
    for count in units.counts:
        if not count.not_tested and count.sms_tested < count.sms_total:
            message = f"{count.unit} ran on only {count.sms_tested} of its {count.sms_total} SMs"
            step = "Run it again on an idle card, with no MPS limit."
            return Verdict("inconclusive", (Reason("sms_untested", message, step),))
    return Verdict("pass")


def figures(totals: Totals) -> StressResult:
    units, products, memory = totals.units, totals.products, totals.memory
    return StressResult(
        dtype=products.dtype if products else None,
        shape=products.shape if products else (),
        flops_per_second=products.flops / products.seconds
        if products and products.seconds
        else None,
        product_seconds=products.seconds if products else None,
        products_checked=products.products if products else None,
        wrong_results=wrong_results(totals),
        memory_tested_bytes=memory.size if memory else 0,
        memory_bytes_per_second=memory.moved_bytes / memory.seconds
        if memory and memory.seconds
        else None,
        memory_errors=memory.wrong_words if memory and memory.passes + memory.wrong_words else None,
        memory_passes=memory.passes if memory else 0,
        memory_faults=tuple(
            MemoryFault(**asdict(each)) for each in (memory.faults if memory else ())
        ),
        load_seconds=totals.seconds,
        units=tuple(UnitResult(**asdict(each)) for each in (units.counts if units else ())),
        faults=tuple(UnitFault(**asdict(each)) for each in (units.faults if units else ())),
        builtin_dtype=units.dtype if units else None,
        builtin_flops_per_second=units.flops_per_second if units else None,
    )

"""Verdicts, stress and benchmark results, and rankings."""

from collections.abc import Iterator, Sequence

from gisagent.model.report import GpuReport, Range, Report
from gisagent.model.report_results import WORST_FIRST, BenchResult, Rate, StressResult
from gisagent.records.labels import gpu_labels
from gisagent.reports.blocks import Block, Remark, Remarks, Table, Tone, without_empty_columns
from gisagent.reports.gpu_blocks import celsius, count, watts
from gisagent.reports.ranking import Ranking
from gisagent.util.words import UNKNOWN, percent, plural, scaled, size

MAX_ROWS = 32
# A long ranking shows this many at each end, and the outliers.
RANKING_ENDS = 5


def verdict_blocks(report: Report) -> Iterator[Block]:
    if report.verdict is None:
        return
    keys = [(gpu.host, gpu.uuid) for gpu in report.gpus]
    labels = dict(zip(keys, gpu_labels(report.gpus), strict=True))
    results = {
        key: g.verdict and g.verdict.result for key, g in zip(keys, report.gpus, strict=True)
    }
    remarks = []
    for reasons, warning in ((report.verdict.reasons, False), (report.verdict.warnings, True)):
        for reason in reasons:
            key = reason.host or "", reason.uuid
            tone: Tone = "bad" if results.get(key) == "fail" and not warning else "warning"
            subject = f"{labels[key]}: " if key in labels else ""
            message = f"{subject}{reason.message}{' (a warning)' if warning else ''}"
            remarks.append(Remark(tone, message, reason.next_step))
    if len(remarks) > MAX_ROWS:
        rest = f"And {len(remarks) - MAX_ROWS:,} more."
        remarks[MAX_ROWS:] = [Remark("plain", rest, "--format json lists them all.")]
    if remarks:
        yield Remarks("Reasons", remarks)


def verdict_line(report: Report) -> str:
    if report.verdict is None:
        return ""
    results = [gpu.verdict.result for gpu in report.gpus if gpu.verdict]
    words = {"fail": "failed", "inconclusive": "inconclusive", "pass": "passed"}
    counts = ", ".join(f"{results.count(r):,} {words[r]}" for r in WORST_FIRST if r in results)
    return report.verdict.result.upper() + (counts and f" ({counts})")


def result_tables(report: Report) -> Iterator[Block]:
    named = list(zip(gpu_labels(report.gpus), report.gpus, strict=True))
    if len(named) > MAX_ROWS:
        named.sort(key=lambda n: WORST_FIRST.index(n[1].verdict.result) if n[1].verdict else 0)
    rest = len(named) - MAX_ROWS
    caption = f"And {rest:,} more: --format csv has them all." if rest > 0 else ""
    named = named[:MAX_ROWS]
    if any(gpu.serial or gpu.vbios or gpu.driver_version for _, gpu in named):
        rows = [
            [label, *(cell or UNKNOWN for cell in (gpu.serial, gpu.vbios, gpu.driver_version))]
            for label, gpu in named
        ]
        yield Table("Tested", ["GPU", "Serial", "VBIOS", "Driver"], rows, 4)
    if (report.job.kind == "stress" or any(gpu.stress for _, gpu in named)) and named:
        header = ["GPU", "Verdict", "Type", "Rate", "Power", "Of limit", "Peak temp", "Memory temp"]
        header.append("Held at")
        rows = [[label, *_load_cells(gpu)] for label, gpu in named]
        yield without_empty_columns(Table("Load", header, rows, 3, caption=caption), UNKNOWN)
        header = [
            "GPU",
            "Units",
            "SMs",
            "Products checked",
            "Wrong",
            "Memory tested",
            "Speed",
            "Memory errors",
        ]
        if rows := [[label, *_check_cells(gpu.stress)] for label, gpu in named if gpu.stress]:
            checks = Table("Checks", header, rows, caption=_not_tested(named))
            yield without_empty_columns(checks, UNKNOWN)
        header = ["GPU", "Unit", "SM", "Lane", "Expected", "Got", "Seed"]
        if rows := [[label, *cells] for label, gpu in named for cells in _fault_cells(gpu.stress)]:
            yield Table("Wrong results", header, rows[:MAX_ROWS], 2)
    peers = {gpu.uuid or "": label for label, gpu in named}
    for label, gpu in named:
        if gpu.bench and (rows := list(_bench_rows(gpu.bench, peers))):
            header = ["Measurement", "Rate", "Spread", "Per joule", "Engine"]
            title = f"Speeds of {label}" + (f", {gpu.name}" if gpu.name else "")
            table = Table(title, header, rows, caption=_link(gpu.bench))
            yield without_empty_columns(table, UNKNOWN)


def _load_cells(gpu: GpuReport) -> list[str]:
    stress, limit = gpu.stress or StressResult(), gpu.power_limit_watts
    power = stress.load_power_watts
    dtype, rate = stress.speed()
    return [
        gpu.verdict.result if gpu.verdict else UNKNOWN,
        dtype or UNKNOWN,
        scaled(rate, "FLOP/s"),
        watts(power),
        percent(power / limit) if power is not None and limit and limit >= 1 else UNKNOWN,
        celsius((gpu.temperature_celsius or Range()).max),
        celsius((gpu.memory_temperature_celsius or Range()).max),
        _held(stress),
    ]


def _held(stress: StressResult) -> str:
    if stress.target_power_watts and stress.held_power_watts is not None:
        return f"{watts(stress.held_power_watts)} (target {watts(stress.target_power_watts)})"
    if stress.target_utilization_ratio and stress.held_utilization_ratio is not None:
        target = stress.target_utilization_ratio
        return f"{stress.held_utilization_ratio:.1%} (target {target:.0%})"
    return UNKNOWN


def _check_cells(stress: StressResult) -> list[str]:
    tested = [each for each in stress.units if not each.not_tested]
    fewest = min(tested, key=lambda each: each.sms_tested, default=None)
    return [
        f"{len(tested)} of {len(stress.units)}" if tested else UNKNOWN,
        f"{fewest.sms_tested} of {fewest.sms_total}" if fewest else UNKNOWN,
        count(stress.products_checked),
        count(stress.wrong_results),
        size(stress.memory_tested_bytes),
        scaled(stress.memory_bytes_per_second, "B/s"),
        count(stress.memory_errors),
    ]


def _not_tested(named: Sequence[tuple[str, GpuReport]]) -> str:
    units: dict[str, dict[str, None]] = {}
    for _, gpu in named:
        for each in gpu.stress.units if gpu.stress else ():
            if each.not_tested:
                units.setdefault(each.not_tested, {})[each.unit] = None
    parts = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in units.items())
    return parts and f"Not tested{' on some cards' if len(named) > 1 else ''}: {parts}."


def _fault_cells(stress: StressResult | None) -> Iterator[list[str]]:
    for fault in stress.faults if stress else ():
        yield [
            fault.unit,
            count(fault.sm),
            str(fault.lane),
            fault.expected,
            fault.got,
            str(fault.seed),
        ]


def _bench_rows(bench: BenchResult, peers: dict[str, str]) -> Iterator[list[str]]:
    measured: list[tuple[str, Rate | None, str]] = [
        *((dtype, rate, "FLOP") for dtype, rate in bench.flops_per_second.items()),
        ("Memory", bench.memory_bytes_per_second, "B"),
        ("Host to GPU", bench.host_to_device_bytes_per_second, "B"),
        ("GPU to host", bench.device_to_host_bytes_per_second, "B"),
        *((f"To {peers.get(u, u)}", rate, "B") for u, rate in bench.peer_bytes_per_second.items()),
    ]
    for name, rate, unit in measured:
        if rate:
            spread = UNKNOWN if rate.spread_ratio is None else f"{rate.spread_ratio:.1%}"
            speed, per_joule = scaled(rate.value, f"{unit}/s"), scaled(rate.per_joule, unit)
            yield [name, speed, spread, per_joule, rate.engine or UNKNOWN]


def _link(bench: BenchResult) -> str:
    if not (bench.pcie_link_generation and bench.pcie_link_width):
        return ""
    link = f"PCIe link under load: Gen{bench.pcie_link_generation} x{bench.pcie_link_width}"
    if bench.pcie_link_max_generation and bench.pcie_link_max_width:
        link += f" of Gen{bench.pcie_link_max_generation} x{bench.pcie_link_max_width}"
    return link + "."


def ranking_blocks(rankings: Sequence[Ranking]) -> Iterator[Block]:
    for ranking in rankings:
        unit = "FLOP/s" if ranking.dtype else "B/s"
        cards = ranking.cards
        slow = [card for card in cards if card.outlier]
        shown = {*cards[:RANKING_ENDS], *cards[-RANKING_ENDS:], *slow[-MAX_ROWS:]}
        rows = [
            [
                f"{card.rank:,}",
                card.label,
                "outlier" if card.outlier else "",
                scaled(card.value, unit),
                f"{round(card.median_ratio, 3) - 1:+.1%}",
            ]
            for card in cards
            if len(cards) <= MAX_ROWS or card in shown
        ]
        model = ranking.model
        if ranking.layout:
            loaded = plural(len(ranking.layout), "slice")
            if len(set(ranking.layout)) > 1:
                loaded = " + ".join(name.rpartition(" MIG ")[2] for name in ranking.layout)
            model += f" ({loaded} loaded on each card)"
        title = f"Ranking of {model}, {ranking.dtype or 'memory'} ({ranking.kind})"
        caption = f"{plural(len(cards), 'card')}, median {scaled(ranking.median, unit)}"
        caption += f" at {watts(ranking.power_limit_watts)}" if ranking.power_limit_watts else ""
        caption += f", {plural(len(slow), 'outlier')}."
        if len(rows) < len(cards):
            caption += " --format json ranks them all."
        header = ["Rank", "GPU", "", "Rate", "Against median"]
        remarks = [
            Remark(
                "bad",
                f"{card.label} ({card.uuid}) is {1 - card.median_ratio:.0%} below the median "
                f"in {ranking.dtype or 'memory'} speed.",
                "Check its cooling and power limit, then test it again alone.",
            )
            for card in reversed(slow[-MAX_ROWS:])
        ]
        if remarks:
            yield Remarks("Outliers", remarks)
        yield without_empty_columns(Table(title, header, rows, 3, caption=caption), "")

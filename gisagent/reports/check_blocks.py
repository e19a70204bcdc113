"""The checks of a diagnosis, the links between its cards, and what it did not test."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median

from gisagent.model.report import GpuReport, Report
from gisagent.model.report_results import WORST_FIRST, CheckResult, UnitResult
from gisagent.records.labels import gpu_labels
from gisagent.reports.blocks import Block, Remark, Remarks, Table, without_empty_columns
from gisagent.util.words import UNKNOWN, natural, plural, quantity, scaled, some

# More cards than this get a row each, and not a column.
MAX_COLUMNS, MAX_ROWS, SHORT_LINKS = 8, 64, 4
MAX_NOTES = 12
_NEVER_TESTED = "the L1 and texture caches, the video engines, the network, and links between nodes"

Named = Sequence[tuple[str, GpuReport]]


def _worst_first(report: Report) -> Named:
    named = zip(gpu_labels(report.gpus), report.gpus, strict=True)
    return sorted(
        named, key=lambda n: WORST_FIRST.index(n[1].verdict.result) if n[1].verdict else 1
    )


def _action(gpu: GpuReport) -> str:
    if not gpu.verdict or gpu.verdict.result == "inconclusive":
        return "test again"
    return (gpu.action or UNKNOWN).replace("_", " ")


def check_summary(report: Report, *, full: bool) -> Iterator[Block]:
    """With ``full``, as for a vendor, it adds each card's figures and all that was not tested."""
    named = _worst_first(report)
    yield from () if full else _links(named, SHORT_LINKS)
    # One card's table gives the reason beside each skipped check, and the full form lists them.
    yield _notes(named, with_skipped=len(named) > 1 and not full)
    if len(named) == 1:
        yield _figures(*named[0], full)
    elif len(report.hosts) > 1 or len(named) > MAX_COLUMNS:
        yield _by_card(named)
    elif named:
        yield _by_check(sorted(named, key=lambda each: natural(each[0])), full)
    if full:
        yield from _links(named, MAX_ROWS)
        yield from (_figures(*each, full) for each in named[:MAX_ROWS] if len(named) > 1)
        yield _not_tested(named)


def _title(named: Named) -> str:
    levels = sorted({str(gpu.level) for _, gpu in named if gpu.level})
    return f"Checks of level {', '.join(levels)}" if levels else "Checks"


def _result(check: CheckResult, full: bool) -> str:
    """The page colors a failure by its word, and a terminal shows it in capitals."""
    return "FAIL" if check.result == "fail" and not full else check.result


def _by_check(named: Named, full: bool) -> Table:
    results = [{check.name: _result(check, full) for check in gpu.checks} for _, gpu in named]
    names = dict.fromkeys(name for each in results for name in each)
    rows = [[name, *(each.get(name, UNKNOWN) for each in results)] for name in names]
    header = ["Check", *(label for label, _ in named)]
    return Table(
        _title(named), header, rows, len(header), ["Action", *(_action(g) for _, g in named)]
    )


def _by_card(named: Named) -> Table:
    def having(gpu: GpuReport, result: str) -> str:
        return some([check.name for check in gpu.checks if check.result == result], 4)

    mixed = len({gpu.level for _, gpu in named}) > 1
    rows = [
        [
            label,
            gpu.serial or "",
            str(gpu.level or UNKNOWN) if mixed else "",
            gpu.verdict.result if gpu.verdict else UNKNOWN,
            having(gpu, "fail"),
            having(gpu, "warning"),
            _action(gpu),
        ]
        for label, gpu in named[:MAX_ROWS]
    ]
    rest = len(named) - MAX_ROWS
    caption = f"And {rest:,} more, none worse: --format csv has them all." if rest > 0 else ""
    header = ["GPU", "Serial", "Level", "Verdict", "Failed", "Warnings", "Action"]
    return without_empty_columns(Table(_title(named), header, rows, 7, caption=caption), "")


def _figures(label: str, gpu: GpuReport, full: bool) -> Table:
    def cells(check: CheckResult) -> list[str]:
        figures = (quantity(each, check.unit) for each in (check.value, check.expected))
        return [check.name, _result(check, full), *figures, check.basis]

    header = ["Check", "Result", "Value", "Expected", "Basis"]
    footer = ["Action", _action(gpu), "", "", ""]
    return Table(f"{_title([(label, gpu)])}, {label}", header, [*map(cells, gpu.checks)], 5, footer)


def _links(named: Named, most: int) -> Iterator[Table]:
    labels = {gpu.uuid: label for label, gpu in named}
    pairs = [
        (rate.value, label, labels.get(other, other), gpu.bench.connections.get(other))
        for label, gpu in named
        if gpu.bench
        for other, rate in gpu.bench.peer_bytes_per_second.items()
    ]
    if not pairs:
        return
    pairs.sort(key=lambda pair: pair[0])
    middle = median(pair[0] for pair in pairs)
    rows = [
        [
            sender,
            receiver,
            str(way or UNKNOWN),
            scaled(rate, "B/s"),
            f"{rate / (middle or 1) - 1:+.0%}",
        ]
        for rate, sender, receiver, way in pairs[:most]
    ]
    ways = "; ".join(sorted({str(pair[3]) for pair in pairs if pair[3]}))
    caption = f"{plural(len(pairs), 'direction')}, median {scaled(middle, 'B/s')}"
    caption += f". Connections: {ways}." if ways else "."
    header = ["From", "To", "Connection", "Speed", "Against median"]
    yield Table("Links, the slowest first", header, rows, 3, caption=caption)


def _once_each(named: Named, texts: Callable[[GpuReport], Iterable[str]]) -> list[str]:
    """Each text with the cards that it is true of, unless it is true of all."""
    cards: dict[str, list[str]] = {}
    for label, gpu in named:
        for text in texts(gpu):
            cards.setdefault(text, []).append(label)
    return [
        text if len(labels) == len(named) else f"{text} ({some(labels, 4)})"
        for text, labels in cards.items()
    ]


def _skipped(gpu: GpuReport, units: Iterable[UnitResult] = ()) -> list[str]:
    gaps = [(check.name, check.basis) for check in gpu.checks if check.result == "skipped"]
    names: dict[str, list[str]] = {}
    for name, why in (*gaps, *((unit.unit, unit.not_tested) for unit in units if unit.not_tested)):
        names.setdefault(why, []).append(name)
    return [f"{', '.join(each)}: {why}" for why, each in names.items()]


def _source(gpu: GpuReport) -> list[str]:
    names = " and ".join(name.upper() for name in gpu.recorders)
    return [f"The readings came from {names}" if names else "No source gave a reading"]


def _advice(gpu: GpuReport) -> list[str]:
    """The checks' warnings that the verdict leaves out."""
    verdict = gpu.verdict
    said = [each.message for each in (verdict.reasons + verdict.warnings if verdict else ())]
    return [
        f"{check.name}: {check.message}. {check.next_step}"
        for check in gpu.checks
        if check.result == "warning" and not any(text in (check.message or "") for text in said)
    ]


def _notes(named: Named, *, with_skipped: bool) -> Remarks:
    items = [*_once_each(named, _source), *_once_each(named, _advice)]
    items += [f"Skipped {text}" for text in _once_each(named, _skipped) if with_skipped]
    if len(items) > MAX_NOTES:
        items[MAX_NOTES:] = [f"And {len(items) - MAX_NOTES:,} more: --json has them all."]
    return Remarks("Notes", [Remark("plain", item) for item in items])


def _not_tested(named: Named) -> Remarks:
    items = _once_each(named, lambda gpu: _skipped(gpu, gpu.stress.units if gpu.stress else ()))
    level = min((gpu.level or 1 for _, gpu in named), default=1)
    higher = {
        1: "Level 1 makes no load: it tests no arithmetic, no memory and no speed.",
        2: "Level 2 is too short to heat a card, and runs no all-reduce.",
        3: "Level 3 has no long burn-in.",
    }
    items += [*filter(None, [higher.get(level)]), f"No level tests {_NEVER_TESTED}."]
    return Remarks("Not tested", [Remark("plain", item) for item in items])

"""docs/metrics.md, made from the collectors. UPDATE_GOLDEN=1 pytest tests/daemon rewrites it."""

from gisagent.daemon.metrics.collectors import describe
from gisagent.daemon.metrics.dcgm_exporter import counters
from gisagent.sources.fields import FIELDS

SECTIONS = describe(FIELDS)
METRICS = {metric.name: metric for section in SECTIONS.values() for metric in section}
INTRO = """\
# Metrics

<!-- Generated from the collectors: run `UPDATE_GOLDEN=1 ./test tests/daemon/metrics`. -->

What [`gisagent serve`](daemon.md) exports on `/metrics`. Units are base units, and ratios run from
0 to 1. A reading that is unknown, unsupported or stale has no series, and an unknown label is
empty. Series are keyed by `uuid`, which never changes. Join `gisagent_gpu_info` for an index:

```promql
gisagent_gpu_power_watts * on (instance, uuid) group_left (torch_index) gisagent_gpu_info
```
"""
NOTES = {
    "Readings": "A reading comes from DCGM where it answers and from NVML otherwise, under one "
    "name.\nCostly ones are read less often than `--interval`, as the table says. A card with no "
    "process\nand no load has those of 5 s read every 10 s.",
    "Jobs": "A job on a MIG slice has the slice's `uuid`. The jobs' shares of a card's energy "
    "never add up\nto more than the card's own.",
}


def metrics_page():
    parts = [INTRO]
    for title, metrics in SECTIONS.items():
        parts += [f"## {title}\n", *([NOTES[title] + "\n"] if title in NOTES else [])]
        readings = title == "Readings"
        headings = ["Metric", "Type", "Labels", "Meaning", *(["Read every"] if readings else [])]
        rows = [
            [f"`{metric.name}`", metric.kind, _labels(metric), metric.help]
            + ([_cadence(metric)] if readings else [])
            for metric in metrics
        ]
        parts.append(_table(headings, rows))
    parts += [
        "## dcgm-exporter's fields\n",
        "Served with [`--dcgm-exporter-metrics`](dcgm-exporter.md), in DCGM's own units.\n"
        "These need no DCGM. With it, a counters file can name\n"
        "[any other field](dcgm-exporter.md#any-field).\n",
        _table(
            ["Field", "Type", "By default", "Same reading as", "Other names"],
            map(_exporter_row, counters.KNOWN.values()),
        ),
    ]
    return "\n".join(parts)


def _labels(metric):
    values = [f.family[2] for f in FIELDS.values() if f.metric == metric.name and f.family]
    names = ", ".join(f"`{label}`" for label in metric.labels)
    return f"{names} ({', '.join(values)})" if values else names


def _cadence(metric):
    cadence = max(field.cadence for field in FIELDS.values() if field.metric == metric.name)
    return f"{cadence:g} s" if cadence else "interval"


def _exporter_row(counter):
    field = counters.READINGS.get(counter.name)
    field = None if field and field.optional else field
    family = f'{{{field.family[1]}="{field.family[2]}"}}' if field and field.family else ""
    return [
        f"`{counter.name}`",
        counter.kind,
        "yes" if counter in counters.DEFAULTS else "",
        f"`{field.metric}{family}`" if field else counter.help,
        ", ".join(f"`{name}`" for name, usual in counters.ALIASES.items() if usual == counter.name),
    ]


def _table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)

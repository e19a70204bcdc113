"""Prometheus' text format and OpenMetrics.

prometheus_client is not used here: it adds ``_total`` to dcgm-exporter's counters, and takes
several times as long over a large node. The tests read this output with its parsers.
"""

from collections import defaultdict
from collections.abc import Iterable

from gisagent.daemon.metrics.catalog import Metric
from gisagent.model.field import COUNTER
from gisagent.util.text import printable

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
MAX_LABEL_LENGTH = 256


def labels(**values: object) -> str:
    """Label pairs, ready for `Exposition.add`. An unknown value is empty."""
    return ",".join([f'{name}="{_label(value)}"' for name, value in values.items()])


def _label(value: object) -> str:
    return "" if value is None else _escaped(str(value)[:MAX_LABEL_LENGTH]).replace('"', r"\"")


def _escaped(text: str) -> str:
    if text.isprintable():
        return text.replace("\\", r"\\")
    return r"\n".join(printable(line).replace("\\", r"\\") for line in text.split("\n"))


class Exposition:
    """The series of one scrape. One that is added twice is served once."""

    def __init__(self) -> None:
        self._series: defaultdict[str, dict[str, float]] = defaultdict(dict)

    def add(self, name: str, pairs: str, value: float | None) -> None:
        """A value that is unknown makes no series."""
        if value is not None:
            self._series[name][pairs] = value

    def render(self, metrics: Iterable[Metric], *, openmetrics: bool = False) -> str:
        lines = []
        for metric in metrics:
            if series := self._series.get(name := metric.name):
                lines.append(_heading(metric, openmetrics))
                # 15 digits hide the noise that changing a unit leaves in the last two.
                lines += [
                    f"{name}{{{pairs}}} {value:.15g}\n" if pairs else f"{name} {value:.15g}\n"
                    for pairs, value in series.items()
                ]
        return "".join(lines) + ("# EOF\n" if openmetrics else "")


def _heading(metric: Metric, openmetrics: bool) -> str:
    name, kind, text = metric.name, str(metric.kind), _escaped(metric.help)
    if openmetrics:
        text = text.replace('"', r"\"")
        if kind == COUNTER:
            # An OpenMetrics counter's samples must end in _total, and dcgm-exporter's do not.
            kind = kind if name.endswith("_total") else "unknown"
            name = name.removesuffix("_total")
    return f"# HELP {name} {text}\n# TYPE {name} {kind}\n"

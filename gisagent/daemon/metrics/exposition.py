"""Our metrics as prometheus-client's collectors, and their encoding."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import prometheus_client
from prometheus_client import core
from prometheus_client.openmetrics import exposition as openmetrics_format
from prometheus_client.registry import Collector

from gisagent.model.field import COUNTER, GAUGE, Kind
from gisagent.util.text import printable

# The library's own constant for this one names version 1.0.0, which Prometheus 2 never asks for.
TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = openmetrics_format.CONTENT_TYPE_LATEST
MAX_LABEL_LENGTH = 256
# In place of a label's value: this series does not have the label at all.
ABSENT = object()

# The values of a series' labels, and then its own value.
Row = tuple[Any, ...]


@dataclass(frozen=True)
class Metric:
    """A metric's declaration, with its series in one scrape."""

    name: str
    kind: Kind
    labels: tuple[str, ...]
    help: str
    rows: Sequence[Row]


def metric(name: str, labels: str, help: str, rows: Iterable[Row]) -> Metric:
    """Declare a metric. Each row holds the values of ``labels``, and then the series' value.

    A name that ends in ``_total`` is a counter. An unknown label (None) is empty, and an unknown
    value makes no series.
    """
    kind = COUNTER if name.endswith("_total") else GAUGE
    return Metric(name, kind, tuple(labels.split()), help, list(rows))


def encode(
    collectors: Mapping[str, Iterable[Metric]],
    on_error: Callable[[str, Exception], None],
    *,
    openmetrics: bool = False,
) -> bytes:
    """One scrape, in Prometheus' text format or in OpenMetrics."""
    # Each scrape has its own registry, because clients differ in what they may see.
    registry = core.CollectorRegistry()
    for name, metrics in collectors.items():
        registry.register(_IsolatedCollector(name, metrics, on_error))
    if openmetrics:
        return openmetrics_format.generate_latest(registry)  # type: ignore[no-untyped-call,no-any-return]
    # The library would add _total to dcgm-exporter's counters, so it encodes them without a type.
    # That is right in OpenMetrics. In this format we write their TYPE lines.
    text = prometheus_client.generate_latest(registry)
    return re.sub(rb"# TYPE (\w+) untyped\n(?=\1)", rb"# TYPE \1 counter\n", text)


class _IsolatedCollector(Collector):
    """A collector whose exception costs only its own metrics, and not the whole scrape."""

    def __init__(
        self, name: str, metrics: Iterable[Metric], on_error: Callable[[str, Exception], None]
    ) -> None:
        self._name, self._metrics, self._on_error = name, metrics, on_error

    def collect(self) -> Iterator[core.Metric]:
        try:
            yield from (family for family in map(_family, self._metrics) if family.samples)
        except Exception as error:
            self._on_error(self._name, error)


def _family(declared: Metric) -> core.Metric:
    name, text = declared.name, _clean(declared.help)
    family: core.Metric
    if declared.kind == GAUGE:
        family = core.GaugeMetricFamily(name, text)
    elif name.endswith("_total"):
        family = core.CounterMetricFamily(name, text)
    else:
        family = core.UnknownMetricFamily(name, text)
    # Keyed by labels: Prometheus rejects a series that is served twice.
    samples = {}
    for row in declared.rows:
        if row[-1] is not None:
            values = tuple(map(_label, row[:-1]))
            labels = dict(zip(declared.labels, values, strict=True))
            if None in values:
                labels = {key: value for key, value in labels.items() if value is not None}
            # 15 digits hide the noise that a change of unit leaves in the last two.
            samples[values] = core.Sample(name, labels, float(f"{row[-1]:.15g}"))  # type: ignore[arg-type]
    family.samples.extend(samples.values())
    return family


@lru_cache(maxsize=2_048, typed=True)
def _label(value: object) -> str | None:
    if value is ABSENT:
        return None
    return "" if value is None else _clean(str(value)[:MAX_LABEL_LENGTH])


def _clean(text: str) -> str:
    """Escape control characters and surrogates. The library would pass or fail on them."""
    return text if text.isprintable() else "\n".join(map(printable, text.split("\n")))

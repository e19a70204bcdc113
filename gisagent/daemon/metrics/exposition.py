"""Our metrics as prometheus-client's collectors, and their encoding."""

from collections.abc import Callable, Iterable, Iterator, Mapping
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
_EOF = b"# EOF\n"

# The values of a series' labels, and then its own value.
Row = tuple[Any, ...]


@dataclass(frozen=True)
class Metric(Collector):
    """A metric's declaration with its series in one scrape, as a custom collector."""

    name: str
    kind: Kind
    labels: tuple[str, ...]
    help: str
    rows: tuple[Row, ...]

    def collect(self) -> Iterator[core.Metric]:
        family: core.Metric
        if self.kind == GAUGE:
            family = core.GaugeMetricFamily(self.name, _clean(self.help))
        elif self.name.endswith("_total"):
            family = core.CounterMetricFamily(self.name, _clean(self.help))
        else:
            # The library would add _total to the name of this counter of dcgm-exporter's.
            family = core.UnknownMetricFamily(self.name, _clean(self.help))
        # Keyed by labels: Prometheus rejects a series that is served twice.
        known = {tuple(map(_label, row[:-1])): row[-1] for row in self.rows if row[-1] is not None}
        for values, value in known.items():
            labels = {n: v for n, v in zip(self.labels, values, strict=True) if v is not None}
            # 15 digits hide the noise that a change of unit leaves in the last two.
            family.samples.append(core.Sample(self.name, labels, float(f"{value:.15g}")))
        if known:
            yield family


def metric(name: str, labels: str, help: str, rows: Iterable[Row]) -> Metric:
    """Declare a metric. Each row holds the values of ``labels``, and then the series' value.

    A name that ends in ``_total`` is a counter. An unknown label (None) is empty, and an unknown
    value makes no series.
    """
    kind = COUNTER if name.endswith("_total") else GAUGE
    return Metric(name, kind, tuple(labels.split()), help, tuple(rows))


class Encoder:
    """Encodes scrapes, from any thread.

    The library takes 10 microseconds a series, and on a large node most metrics do not change
    between scrapes. So each is encoded on its own, and its text is kept until it changes.
    """

    def __init__(self, on_error: Callable[[str, Exception], None]) -> None:
        self._on_error = on_error
        self._latest: dict[tuple[str, bool], tuple[Metric, bytes]] = {}

    def encode(self, collectors: Mapping[str, Iterable[Metric]], *, openmetrics: bool) -> bytes:
        """A collector that raises loses the rest of its own metrics, and no others."""
        parts = []
        for title, metrics in collectors.items():
            try:
                for current in metrics:
                    key = current.name, openmetrics
                    latest = self._latest.get(key)
                    if latest is None or latest[0] != current:
                        latest = self._latest[key] = current, _encode(current, openmetrics)
                    parts.append(latest[1])
            except Exception as error:
                self._on_error(title, error)
        return b"".join([*parts, _EOF] if openmetrics else parts)


def _encode(current: Metric, openmetrics: bool) -> bytes:
    registry = core.CollectorRegistry()
    registry.register(current)
    if openmetrics:
        text: bytes = openmetrics_format.generate_latest(registry)  # type: ignore[no-untyped-call]
        return text.removesuffix(_EOF)
    # Unlike OpenMetrics, this format allows a counter without _total, so we write its TYPE line.
    line = f"\n# TYPE {current.name} ".encode()
    return prometheus_client.generate_latest(registry).replace(
        line + b"untyped\n", line + b"counter\n", 1
    )


@lru_cache(maxsize=2_048, typed=True)
def _label(value: object) -> str | None:
    if value is ABSENT:
        return None
    return "" if value is None else _clean(str(value)[:MAX_LABEL_LENGTH])


def _clean(text: str) -> str:
    """Escape control characters and surrogates. The library would pass or fail on them."""
    return text if text.isprintable() else "\n".join(map(printable, text.split("\n")))

"""The fields of a counters file that only DCGM can give, and the log's notes on them."""

from collections.abc import Callable, Mapping, Sequence

from gisagent.daemon.metrics.dcgm_exporter import counters
from gisagent.daemon.metrics.dcgm_exporter.counters import Counter
from gisagent.daemon.state import NodeState
from gisagent.model.dcgm_fields import NODE, Entity, NamedValues
from gisagent.model.field import NvmlGpm
from gisagent.model.gpu_map import Gpu
from gisagent.node.dcgm import DcgmClient
from gisagent.node.dcgm_fields import NamedFields
from gisagent.settings import Settings
from gisagent.util.text import printable

_HOPPER = 9


class FromDcgm:
    """`observe` is for the loop. It replaces what scrapes read, and never changes it."""

    def __init__(
        self, settings: Settings, chosen: Sequence[Counter], warn: Callable[[str], None]
    ) -> None:
        self._settings, self._warn = settings, warn
        self._named = {c.name: c for c in chosen if c.field not in counters.KNOWN}
        self._profiling = [c for c in chosen if settings.collectors and _needs_gpm(c)]
        self._source: NamedFields | None = None
        self._noted: set[tuple[str, str]] = set()
        self.latest = NamedValues()
        # Kept while the engine is away, so that its restart does not relabel every series.
        self.labels: Mapping[Entity, Mapping[str, float | str]] = {}

    def read_from(self, dcgm: DcgmClient) -> None:
        if self._named:
            self._source = NamedFields(dcgm, list(self._named), self._settings.interval)

    def observe(self, state: NodeState) -> None:
        status = state.map.sources["dcgm"]
        if self._profiling and not (status.state == "up" and self._settings.dcgm_profiling):
            found = (s.values.get("compute_capability", _HOPPER) for s in state.samples.values())
            for counter in self._profiling if min(found, default=_HOPPER) < _HOPPER else ():
                self._note(counter, "needs DCGM and --dcgm-profiling on cards before Hopper.")
        if self._source is None:
            return
        answer = self._source.poll()
        if answer is None:
            self.latest = NamedValues(
                texts=self.latest.texts, per_instance=self.latest.per_instance
            )
            reason = self._source.refusal if status.state == "up" else status.reason
            for counter in self._named.values() if reason else ():
                self._note(counter, f"needs DCGM: {reason}.", "needs DCGM")
        elif answer is not self.latest:
            self._accept(answer)

    def is_label(self, counter: Counter) -> bool:
        return counter.kind == counters.LABEL or counter.name in self.latest.texts

    def of_gpu(self, name: str, card: Gpu, gpu: Gpu, *, label: bool = False) -> float | str | None:
        """A card's or slice's value: its own, or that of the card or node that it is part of."""
        latest = self.latest
        values = self.labels if label else latest.values
        entity = Entity("card", card.uuid or "")
        if gpu.parent_uuid and name in latest.per_instance:
            entity = Entity("instance", entity.device, gpu.gpu_instance_id)
        return values.get(entity, {}).get(name, values.get(NODE, {}).get(name))

    def _accept(self, answer: NamedValues) -> None:
        self.latest = answer
        names = {name for name, counter in self._named.items() if self.is_label(counter)}
        self.labels = {
            **self.labels,
            **{
                entity: {**self.labels.get(entity, {}), **{n: own[n] for n in own.keys() & names}}
                for entity, own in answer.values.items()
            },
        }
        for name, reason in answer.skipped.items():
            self._note(self._named[name], reason)
        for name in answer.texts:
            if self._named[name].kind not in ("", counters.LABEL):
                self._note(self._named[name], "is text, and is served as a label.")

    def _note(self, counter: Counter, message: str, topic: str | None = None) -> None:
        """Log this once."""
        if (key := (counter.name, topic or message)) not in self._noted:
            self._noted.add(key)
            hint = counters.typing_hint(counter.name) if topic else ""
            where = f"{printable(str(self._settings.collectors))}, line {counter.line}"
            self._warn(f"{where}: '{counter.name}' {message}{hint}")


def _needs_gpm(counter: Counter) -> bool:
    how = row.nvml if (row := counters.READINGS.get(counter.field)) else None
    alone = isinstance(how, NvmlGpm) and how.otherwise is None
    return alone and counter.field not in counters.NVLINK_TRAFFIC

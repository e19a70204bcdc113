"""What the checks of `diag` may know of one card."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gisagent.health.evidence import NO_EXPECTATIONS, Expectations
from gisagent.health.history.events import Event
from gisagent.insight.outliers import is_crowded
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.health import Problem
from gisagent.model.report import GpuReport
from gisagent.model.report_results import BenchResult, Reason, StressResult
from gisagent.model.snapshot import Sample, Snapshot
from gisagent.sources.machine import Machine


class Skip(Exception):
    """The check cannot be made on this card. The argument says why."""


class Missed(Skip):
    """The check could be made on this card, and was not. The card then cannot pass."""

    def __init__(self, why: str, next_step: str = "Run it again on an idle card.") -> None:
        super().__init__(why)
        self.next_step = next_step


def had_neighbour(gpu: GpuReport) -> bool:
    """Not `gpu.shared`, which also counts a desktop and DCGM's own diagnostic."""
    return any(each.code == "shared" for each in (gpu.verdict.warnings if gpu.verdict else ()))


@dataclass(frozen=True)
class Host:
    """The node before the load, as the software checks see it."""

    machine: Machine
    snapshot: Snapshot
    # For a slice, the card that holds it.
    card: Gpu

    @property
    def map(self) -> GpuMap:
        return self.snapshot.map

    @property
    def sample(self) -> Sample:
        if (sample := self.snapshot.samples.get(self.card.uuid or "")) is None:
            raise Skip(self.card.reason or "the card gave no reading")
        return sample


@dataclass(frozen=True)
class Facts:
    # With the results and the verdict that a stress run and a benchmark would give.
    gpu: GpuReport
    # From before the load.
    readings: Mapping[str, float] = field(default_factory=dict)
    # Before and during the run; None if the card's health could not be read.
    problems: Sequence[Problem] | None = ()
    # None if cards were selected: then the others do not matter.
    node_problems: Sequence[Problem] | None = ()
    # Before the load and, from level 3, after it.
    cold: BenchResult | None = None
    hot: BenchResult | None = None
    # All the cards of the run, this one too, and their names by UUID.
    cards: Sequence[GpuReport] = ()
    labels: Mapping[str | None, str] = field(default_factory=dict)
    history: Sequence[Event] = ()
    expected: Expectations = NO_EXPECTATIONS
    # Why there was no all-reduce, if there was none.
    without_all_reduce: str = ""
    host: Host | None = None
    # The UUIDs of the cards whose load did not run to its end.
    cut_short: Collection[str | None] = ()

    @property
    def stress(self) -> StressResult:
        if not self.gpu.stress or not self.gpu.stress.load_seconds:
            raise Missed("the load did not run")
        return self.gpu.stress

    @property
    def bench(self) -> BenchResult:
        if self.gpu.bench is None:
            raise Missed("its speeds were not measured")
        return self.gpu.bench

    @property
    def fellows(self) -> list[GpuReport]:
        return [c for c in self.cards if c.name == self.gpu.name and c.uuid != self.gpu.uuid]

    def reasons(self, *codes: str) -> list[Reason]:
        """Those of its reasons and warnings that have one of these codes."""
        verdict = self.gpu.verdict
        return [
            r for r in (verdict.reasons + verdict.warnings if verdict else ()) if r.code in codes
        ]

    def require_alone(self) -> None:
        if had_neighbour(self.gpu):
            raise Missed("another process used the card")

    def require_other_slices_idle(self) -> None:
        """For what slices share: the card's power, its clock and its PCIe link."""
        if is_crowded(self.gpu):
            raise Skip("another process used a slice of the card")

    def require_whole_load(self) -> None:
        if self.gpu.uuid in self.cut_short:
            raise Missed("the load did not run to its end")

    def under_load(self, reading: str, mean: float | None) -> float:
        if mean is not None:
            return mean
        if reading not in self.readings:
            raise Skip(f"the driver does not give {reading}")
        raise Missed("no reading was taken under a steady load", "Give it a longer --duration.")

    def require_whole_card(self) -> None:
        if self.gpu.parent_uuid:
            raise Skip("it is a MIG slice")

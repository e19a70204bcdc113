"""The answer of `gisagent health`, whether a daemon gives it or the cards are read directly."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from gisagent.health.evidence import Expectations
from gisagent.health.watched_node import WatchedNode
from gisagent.model.gpu_map import Gpu, GpuMap, Indices
from gisagent.model.health import Health, Problem, health_of


@dataclass(frozen=True)
class CardHealth:
    uuid: str | None
    bus_id: str | None
    index: Indices
    name: str | None
    serial: str | None
    health: Health
    # Why it gives no readings, if it gives none.
    reason: str | None = None
    mig_slices: int = 0

    @property
    def title(self) -> str:
        return card_title(self)


def card_title(card: Gpu | CardHealth) -> str:
    """As a person finds the card: on the screen, in the chassis, and on its label."""
    number = card.index.nvml if card.index.nvidia_smi is None else card.index.nvidia_smi
    known = [card.bus_id or card.uuid, card.serial and f"serial {card.serial}"]
    where = ", ".join(str(part) for part in known if part)
    return f"GPU {where}" if number is None else f"GPU {number} ({where})"


@dataclass(frozen=True)
class HealthReport:
    host: str
    simulated: bool
    # "daemon", or "fresh_reading", which knows no XID and no growth of a counter.
    answered_by: str
    gpus: tuple[CardHealth, ...]
    # Those that belong to no card in ``gpus``.
    node_problems: tuple[Problem, ...] = ()
    # Why no card is listed, if the driver does not answer.
    reason: str | None = None
    # The daemon has released the driver, as for a reset, and nobody else should take it up.
    paused: bool = False
    # Whether DCGM's health check joined in, and if not, why.
    dcgm_checked: bool = False
    dcgm_reason: str | None = None

    @property
    def health(self) -> Health:
        problems = [
            replace(problem, message=f"{card.title}: {problem.message}")
            for card in self.gpus
            for problem in card.health.problems
        ]
        known = bool(self.gpus) and not any(card.reason for card in self.gpus)
        return health_of((*self.node_problems, *problems), known=known)


def report_of(
    node: WatchedNode,
    gpu_map: GpuMap,
    sampled: Collection[str],
    expected: Expectations,
    *,
    answered_by: str,
    cause: str | None = None,
) -> HealthReport:
    """``sampled``: the cards that give readings. ``cause``: why none does, if that is known."""
    monitor, nvml = node.health, gpu_map.sources.get("nvml")
    without_dcgm = cause or node.without_dcgm
    cause = cause or (nvml.reason if nvml and nvml.state != "up" else None)

    def entry(card: Gpu) -> CardHealth:
        known = card.uuid in sampled
        return CardHealth(
            *(card.uuid, card.bus_id and str(card.bus_id), card.index, card.name, card.serial),
            health=health_of(monitor.card_problems(card, expected), known=known),
            reason=None if known else card.reason or cause or "it gives no readings",
            mig_slices=len(card.mig),
        )

    return HealthReport(
        gpu_map.host,
        gpu_map.simulated,
        answered_by,
        tuple(map(entry, gpu_map)),
        monitor.node_problems(expected),
        None if gpu_map else cause or "the driver finds no GPU",
        dcgm_checked=without_dcgm is None,
        dcgm_reason=without_dcgm,
    )

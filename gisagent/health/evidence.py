"""What the rules may know of one card, and what a site expects of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from gisagent.model.health import Incident
from gisagent.model.sighting import GpuState
from gisagent.settings import Settings


@dataclass(frozen=True)
class Expectations:
    """The ``expect_*`` settings. None is no expectation."""

    gpus: int | None = None
    nvlinks: int | None = None
    pcie_width: int | None = None
    pcie_generation: int | None = None
    power_limit: float | None = None
    driver: str | None = None
    vbios: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Expectations":
        return cls(**{row.name: getattr(settings, f"expect_{row.name}") for row in fields(cls)})

    def over(self, others: "Expectations") -> "Expectations":
        given = {name: value for name, value in vars(self).items() if value is not None}
        return Expectations(**vars(others) | given)


NO_EXPECTATIONS = Expectations()


@dataclass(frozen=True)
class Evidence:
    state: GpuState
    # The card's readings, by name. One that is unknown has no key.
    values: Mapping[str, float] = field(default_factory=dict)
    # How far each counter of errors grew in the last minute.
    growth: Mapping[str, float] = field(default_factory=dict)
    # The readings that the driver answers with an error, or that the card gave and gives no more.
    silent: frozenset[str] = frozenset()
    # Those of them that the driver answers with an error.
    failing: frozenset[str] = frozenset()
    # The slowdown bits that have been set for long enough to count.
    lasting_slowdowns: int = 0
    # The most that the card had since the last boot, reset or change of MIG mode.
    most_nvlinks: float = 0
    most_lanes: float = 0
    # The median and the highest number of NVLinks up among three or more cards of its model.
    usual_nvlinks: float = 0
    best_nvlinks: float = 0
    mig: bool = False
    vbios: str | None = None
    # Whether the node booted so long ago that its services must have started.
    booted: bool = False
    # Why CUDA cannot start, if that is the node's fault. Empty if it starts; None if not known.
    cuda_failure: str | None = None
    # What DCGM's health check finds, but for XIDs and what is normal. None if it did not run.
    incidents: tuple[Incident, ...] | None = None
    expected: Expectations = NO_EXPECTATIONS

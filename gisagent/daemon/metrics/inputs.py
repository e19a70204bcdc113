"""What the collectors read in one scrape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from gisagent.daemon.privileges import Privilege
from gisagent.daemon.published import Entries
from gisagent.daemon.state import NodeState
from gisagent.model.field import Fields
from gisagent.tracking.view import JobsView


@dataclass(frozen=True)
class ScrapeInputs:
    """Plain values: a collector never touches the driver. The defaults are an empty daemon."""

    state: NodeState
    fields: Fields
    # On the monotonic clock.
    now: float = 0
    # By UUID and reading.
    peaks: Mapping[tuple[str, str], float] = field(default_factory=dict)
    jobs: JobsView = field(default_factory=JobsView)
    process_metrics: bool = False
    # By operation, then by UUID.
    published: Mapping[str, Entries] = field(default_factory=dict)
    privileges: Sequence[Privilege] = ()
    started: float | None = None
    interval: float | None = None
    expected_gpus: int | None = None
    rounds: int = 0
    # A function, so that a scrape counts the collectors that have just failed in it.
    failures: Callable[[], int] = int

    def age(self, then: float | None) -> float | None:
        return None if then is None else round(max(0.0, self.now - then), 3)

"""A DCGM group for each of the daemon's jobs, made and removed off the loop."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from gisagent.model.gpu_map import GpuMap
from gisagent.model.report import DcgmFigures
from gisagent.node.node import Node
from gisagent.tracking.running_job import RunningJob
from gisagent.util.threads import SerialExecutor

if TYPE_CHECKING:
    from gisagent.jobs.dcgm.group import DcgmGroup

# Behind a frozen engine each call takes its whole deadline. Past this, jobs get no group.
MAX_WAITING = 64

T = TypeVar("T")


class Groups:
    def __init__(self, node: Node, warn: Callable[[str], None]) -> None:
        self.executor = SerialExecutor("job-groups")
        self._node, self._warn = node, warn
        self._groups: dict[RunningJob, list[DcgmGroup]] = {}
        self._grouped: dict[RunningJob, set[str]] = {}
        self._last_warning = ""

    def sweep(self) -> None:
        """Remove what a daemon that was killed has left in the engine."""
        from gisagent.jobs.dcgm.group import sweep

        self.executor.submit(lambda: sweep(self._node))

    def cover(self, job: RunningJob, gpu_map: GpuMap) -> Future[bool] | None:
        """DCGM's statistics cannot take in a card later, so one that joins gets a second group."""
        grouped = self._grouped.setdefault(job, set())
        new = [uuid for uuid in job.recording.uuids if uuid not in grouped]
        if not new or self.executor.waiting > MAX_WAITING:
            return None
        cards = {gpu_map.card_of(gpu) for gpu in map(gpu_map.find, new) if gpu}
        grouped.update(new, (str(gpu.uuid) for card in cards for gpu in (card, *card.mig)))
        from gisagent.jobs.dcgm.group import DcgmGroup

        in_order = [card for card in gpu_map if card in cards]
        info = job.recording.job
        group = DcgmGroup(self._node, in_order, info, name=job.group_name, warn=self._warn_once)
        self._groups.setdefault(job, []).append(group)
        return self.executor.submit(lambda: not job.ended and group.start())

    def finish(
        self, job: RunningJob, then: Callable[[Mapping[str, DcgmFigures]], T]
    ) -> Future[T] | None:
        """Remove its groups, and hand on their figures. None if it has no group."""
        self._grouped.pop(job, None)
        groups = self._groups.pop(job, None)
        if not groups:
            return None
        return self.executor.submit(
            lambda: then({uuid: card for group in groups for uuid, card in group.finish().items()})
        )

    def _warn_once(self, message: str) -> None:
        # A node without DCGM would say the same of every job.
        if message != self._last_warning:
            self._warn(message)
        self._last_warning = message

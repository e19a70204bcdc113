"""A node whose snapshots come with its cards' problems."""

import math
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from gisagent.model.field import Fields
from gisagent.model.gpu_map import GpuMap
from gisagent.model.health import NodeFacts
from gisagent.model.sighting import SourceStatus
from gisagent.model.snapshot import Snapshot
from gisagent.node.dcgm_health import DcgmHealth
from gisagent.node.node import Node
from gisagent.settings import Settings
from gisagent.sources.cuda import failure_code
from gisagent.sources.fields import FIELDS

if TYPE_CHECKING:
    from gisagent.health.monitor import HealthMonitor, NodeMemory

_NOT_READY = 802
# Unless NVML fails too, this may be only a wrong libcuda on this process's own path.
_VERSION_MISMATCH = 803
# With these, the fault is the node's only if the process may use the driver's memory manager.
_NOT_INITIALISED, _UNKNOWN = 3, 999
_LINKS_UP = "nvlink_links_up"
# The longest that links which fell wait for a new map before they are judged.
_SURVEY_SECONDS = 60


class WatchedNode(Node):
    # How long a round waits for DCGM's health check. Else the next round takes up its answer.
    dcgm_patience = 0.0

    def __init__(
        self, settings: Settings, *, fields: Fields = FIELDS, embed_dcgm: bool = False
    ) -> None:
        super().__init__(settings, fields=fields, embed_dcgm=embed_dcgm)
        self._memory: NodeMemory | None = None
        self._sources: Mapping[str, SourceStatus] | None = None
        self._cuda: str | None = None
        self._links_up: dict[str, float] = {}
        self._links_fell_at = -math.inf
        self.dcgm_health = DcgmHealth(self.dcgm, settings.dcgm_max_keep)

    def watch_whole_node(self, memory: "NodeMemory") -> None:
        """Go on from what an earlier monitor knew, and judge the node's software too, and ask DCGM.

        Call it before anything else.
        """
        self._memory = memory

    @cached_property
    def health(self) -> "HealthMonitor":
        # Imported late: a job waits for this node to open.
        from gisagent.health.evidence import Expectations
        from gisagent.health.monitor import HealthMonitor, NodeMemory

        return HealthMonitor(Expectations.of(self.settings), self._memory or NodeMemory())

    def snapshot(
        self,
        uuids: Iterable[str] | None = None,
        *,
        detail: Collection[str] = (),
        spare_energy: Collection[str] = (),
        everything: bool = False,
        costly: bool = False,
        wait: float | None = None,
    ) -> Snapshot:
        if self._memory is not None:
            self.map()
            self.dcgm_health.ask()
        snapshot = super().snapshot(
            uuids,
            detail=detail,
            spare_energy=spare_energy,
            everything=everything,
            costly=costly,
            wait=wait,
        )
        if self._memory is None:
            self.health.observe(snapshot, NodeFacts())
        else:
            self.health.observe(self._without_doubtful_links(snapshot), self._facts(snapshot.map))
        return replace(snapshot, problems=self.health.shown())

    def release(self) -> bool:
        # What DCGM found before a reset says nothing of the time after it.
        self.dcgm_health = DcgmHealth(self.dcgm, self.settings.dcgm_max_keep)
        return super().release()

    @property
    def without_dcgm(self) -> str | None:
        """Why DCGM's health check has no part in the latest snapshot's problems."""
        if self.health.dcgm is not None:
            return None
        status = self._sources and self._sources["dcgm"]
        reason = status.reason if status and status.state != "up" else None
        return self.dcgm_health.refusal or reason or "the engine has not answered yet"

    def _without_doubtful_links(self, snapshot: Snapshot) -> Snapshot:
        """MIG mode takes links down, so links that fell are judged only with a newer map."""
        samples = snapshot.samples
        up = {uuid: s.values[_LINKS_UP] for uuid, s in samples.items() if _LINKS_UP in s.values}
        if any(count < self._links_up.get(uuid, 0) for uuid, count in up.items()):
            self._links_fell_at = time.monotonic()
            self.survey_soon()
        self._links_up |= up
        fell_at = self._links_fell_at
        if self.surveyed_at >= fell_at or snapshot.monotonic > fell_at + _SURVEY_SECONDS:
            return snapshot
        rest = {
            uuid: replace(s, values={k: v for k, v in s.values.items() if k != _LINKS_UP})
            for uuid, s in samples.items()
        }
        return replace(snapshot, samples=rest)

    def _facts(self, gpu_map: GpuMap) -> NodeFacts:
        # CUDA's answer changes only with the sources', and asking for it may start a probe.
        if gpu_map.sources is not self._sources:
            self._sources, self._cuda = gpu_map.sources, self._cuda_failure(gpu_map)
        # A driver that does not start has used up the time, and would hang DCGM too.
        patience = self.dcgm_patience if gpu_map.sources["nvml"].state != "down" else 0
        return NodeFacts(
            self.machine.uptime_seconds(),
            self.machine.driver_load(),
            self._cuda,
            self.dcgm_health.latest(patience),
        )

    def cuda_status(self, gpu_map: GpuMap) -> SourceStatus | None:
        """CUDA's answer, unless its variables could be the cause of that answer."""
        status = gpu_map.sources.get("cuda")
        if status is None or status.state == "up" or not gpu_map.cuda_environment:
            return status
        return status if failure_code(status) in (_NOT_READY, _VERSION_MISMATCH) else None

    def _cuda_failure(self, gpu_map: GpuMap) -> str | None:
        status = self.cuda_status(gpu_map)
        if status is None or status.state == "up":
            return None if status is None else ""
        code = failure_code(status)
        of_the_node = (
            code == _NOT_READY
            or (code == _VERSION_MISMATCH and gpu_map.sources["nvml"].state == "down")
            or (code in (_NOT_INITIALISED, _UNKNOWN) and self.machine.may_open("/dev/nvidia-uvm"))
        )
        return status.reason if of_the_node else None

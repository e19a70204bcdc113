"""This node, opened from the settings. Nothing here hangs, whatever the driver does."""

import contextlib
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from gisagent.model.connection import Connection
from gisagent.model.field import Fields
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.sighting import BROKEN, GpuState, SourceStatus, Survey
from gisagent.model.snapshot import Snapshot
from gisagent.node.dcgm import DcgmClient
from gisagent.node.discovery import Discovery
from gisagent.node.nvml import NvmlClient
from gisagent.node.sampler import Sampler
from gisagent.node.xids import XidCounts
from gisagent.settings import Settings
from gisagent.sources.cuda import survey_cuda
from gisagent.sources.fields import FIELDS
from gisagent.sources.machine import Machine
from gisagent.util.errors import UnavailableError
from gisagent.util.threads import finishes, in_background

if TYPE_CHECKING:
    from typing_extensions import Self

    from gisagent.simulator.simulation import Simulation

ROUND_SECONDS, RELEASE_SECONDS = 2.0, 5.0
# Between two surveys: when all is well, while something is down, and at the very least.
_CALM_SECONDS, _TROUBLED_SECONDS, _LEAST_SECONDS = 15, 5, 1


class Node:
    """The GPUs of this machine and their readings. Use it from one thread at a time.

    ``fields``: what is read. ``embed_dcgm``: embed an engine if none answers.
    """

    def __init__(
        self, settings: Settings, *, fields: Fields = FIELDS, embed_dcgm: bool = False
    ) -> None:
        self.settings, self.fields = settings, fields
        self.simulation: Simulation | None = None
        self.machine = Machine()
        if settings.simulated:
            from gisagent.simulator import machine, simulation

            self.simulation = simulation.Simulation.open(settings)
            self.machine = machine.SimulatedMachine(self.simulation)
        self.dcgm = DcgmClient(settings, self.simulation, fields=fields, embed_if_absent=embed_dcgm)
        self._nvml = NvmlClient(self.machine, fields)
        self._discovery = Discovery(settings, self.machine, self.dcgm)
        self._xids = XidCounts(self.machine, pairing_seconds=max(30, 2 * settings.interval))
        self._sampler = Sampler(fields, self.dcgm, self._xids, settings.dcgm_profiling)
        self._boot_id = self.machine.boot_id()
        self._found: GpuMap | None = None
        self._shown: GpuMap | None = None
        self._finding: Future[GpuMap] | None = None
        self._found_at = self._finding_since = 0.0
        # When the survey behind the map began, on the monotonic clock.
        self.surveyed_at = 0.0
        self._in_doubt = self._had_dcgm = False

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def kernel_log_readable(self) -> bool:
        return self._xids.kernel_log_readable

    def map(self) -> GpuMap:
        """Found on first use; snapshots keep it up to date."""
        if self._found is None:
            self._finding_since = time.monotonic()
            self._accept(self._discovery.find(self._nvml))
        assert self._shown is not None
        return self._shown

    def survey_soon(self) -> None:
        """Have one of the next snapshots find the map again."""
        self._in_doubt = True

    def require_named_engine(self) -> None:
        named = self.settings.dcgm_host
        if named not in ("auto", "off") and (status := self.map().sources["dcgm"]).state != "up":
            raise UnavailableError(
                f"--dcgm-host {named}: {status.reason}\n"
                "Check the engine and its address, or use --dcgm-host off."
            )

    def ask_cuda(self, variables: Mapping[str, str]) -> Survey:
        """CUDA's numbering under other variables than ours."""
        if any(gpu.state == "unresponsive" for gpu in self._shown or ()):
            return Survey(SourceStatus("down", "beside a hung card, CUDA would hang too"))
        return survey_cuda(self.machine, variables)

    def connection(self, uuid: str, other: str) -> Connection | None:
        """The way between two cards, if the driver says. Any thread may ask."""
        return self._nvml.connection(uuid, other, ROUND_SECONDS)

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
        """One round of readings of these cards or slices, or of all, within ``wait`` seconds.

        For those in ``detail``, peaks are watched between rounds, and per-process utilization,
        energy and activity are read in each; but the energy of the cards in ``spare_energy`` only
        at its cadence. ``everything`` ignores the fields' cadences.
        Costly and optional fields are read only with ``costly``, and only when they are due.
        """
        self.map()
        deadline = time.monotonic() + (ROUND_SECONDS if wait is None else wait)
        gpu_map = self._follow_map(deadline)
        cards = _cards(gpu_map, uuids)
        detailed = _cards(gpu_map, detail) if detail else {}
        now, monotonic = time.time(), time.monotonic()
        self._xids.follow(gpu_map)
        result = self._sampler.sample(
            self._nvml,
            cards,
            detailed,
            everything,
            costly,
            deadline,
            patient=wait is None,
            spare_energy=spare_energy,
        )
        self._xids.read_kernel_log()
        self._in_doubt |= result.map_in_doubt
        self._shown = _with_states(gpu_map, result.states)
        return Snapshot(
            now,
            monotonic,
            self._shown,
            result.samples,
            self._xids.counts,
            dict(self._sampler.errors),
            self._xids.listening,
            self._boot_id,
            self._xids.kinds,
            self._xids.sxids,
        )

    def release(self) -> bool:
        """Let go of the driver and of DCGM; False if a call that is stuck still holds it.

        The next snapshot takes them up again, and the counts carry on.
        """
        self.close()
        deadline = time.monotonic() + RELEASE_SECONDS
        # A survey under way may be holding the driver in a probe, or about to ask DCGM.
        surveyed = self._finding is None or finishes(self._finding, deadline)
        self.dcgm.close()
        while self._holds_driver() and time.monotonic() < deadline:
            time.sleep(0.05)
        released = surveyed and not self._holds_driver()
        self._nvml = NvmlClient(self.machine, self.fields, predecessor=self._nvml)
        self._found = self._finding = None
        self._sampler.forget()
        return released

    def close(self) -> None:
        self._nvml.close()
        self.dcgm.close()

    def _holds_driver(self) -> bool:
        return self.machine.probing or not (self._nvml.gone and self.dcgm.gone)

    def _follow_map(self, deadline: float) -> GpuMap:
        """Survey again in the background when it is due, and take up a finished survey."""
        crashed = not self._nvml.running
        if self._finding is None and time.monotonic() - self._found_at >= self._pause(crashed):
            self._in_doubt, self._finding_since = False, time.monotonic()
            self._finding = in_background(self._discovery.find, self._nvml)
        # Without a collector there is nothing to read, so its successor is worth half the wait.
        patience = (time.monotonic() + deadline) / 2 if crashed else 0
        if self._finding and finishes(self._finding, patience):
            finding, self._finding = self._finding, None
            # At the limit of threads the map stays as it is, and the readings go on.
            with contextlib.suppress(UnavailableError):
                self._accept(finding.result())
        assert self._found is not None
        return self._found

    def _pause(self, crashed: bool) -> float:
        assert self._found is not None
        if self._in_doubt or crashed:
            return _LEAST_SECONDS
        wants_dcgm = self._had_dcgm or self.settings.dcgm_host not in ("auto", "off")
        troubled = (
            (wants_dcgm and not self.dcgm.connected)
            or any(status.state == "down" for status in self._found.sources.values())
            or any(gpu.state in BROKEN for gpu in self._found)
        )
        return _TROUBLED_SECONDS if troubled else _CALM_SECONDS

    def _accept(self, gpu_map: GpuMap) -> None:
        self._found = self._shown = gpu_map
        self._found_at, self.surveyed_at = time.monotonic(), self._finding_since
        self._had_dcgm |= gpu_map.sources["dcgm"].state == "up"


def _cards(gpu_map: GpuMap, uuids: Iterable[str] | None) -> dict[str, Gpu]:
    """The cards to read. One that is hidden belongs to another job, unless it is asked for."""
    if uuids is None:
        nvml_sees = gpu_map.sources["nvml"].state == "up"
        cards = [gpu for gpu in gpu_map if gpu.state != "hidden" or not nvml_sees]
    else:
        cards = [gpu_map.card_of(gpu) for gpu in filter(None, map(gpu_map.find, uuids))]
    return {card.uuid: card for card in cards if card.uuid}


def _with_states(gpu_map: GpuMap, states: Mapping[str, tuple[GpuState, str | None]]) -> GpuMap:
    def changed(card: Gpu) -> Gpu:
        if card.uuid is None or card.uuid not in states:
            return card
        state, reason = states[card.uuid]
        slices = tuple(replace(part, state=state, reason=reason) for part in card.mig)
        return replace(card, state=state, reason=reason, mig=slices)

    return replace(gpu_map, gpus=tuple(map(changed, gpu_map))) if states else gpu_map

"""Verifies the torch indices, from torch's UUIDs and from where its allocations appear.

Utilization is no proof, because another process can cause it. No other process will repeat our
sequence of random allocation sizes.
"""

import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from gisagent.model.gpu_map import Gpu, sick_cards
from gisagent.model.snapshot import Snapshot
from gisagent.node.node import Node
from gisagent.stress import causes
from gisagent.stress.engines import find_python
from gisagent.stress.process import START_SECONDS, Worker
from gisagent.stress.worker.protocol import (
    Exited,
    Failed,
    Hold,
    Ready,
    Refused,
    Reply,
    SimulatedCard,
    WorkerPlan,
)
from gisagent.util.errors import UnavailableError

MIB = 2**20
# From 10 MiB up, torch asks the driver for just the multiple of 2 MiB that is needed.
SIZES = range(10 * MIB, 66 * MIB, 2 * MIB)
MATCHES_NEEDED = 3
_PLAN = WorkerPlan("probe")

# Identifies a memory reading: a whole GPU's (None) or one PID's. In a container the driver's PIDs
# differ from ours, so every process is a candidate.
Gauge = tuple[str, int | None]


@dataclass(frozen=True)
class Verification:
    result: Literal["confirmed", "mismatch", "unknown"]
    torch_index: int | None
    # Old torch gives no UUID.
    torch_uuid: str | None = None
    allocation_seen_on: str | None = None
    reason: str | None = None


def verify(node: Node) -> dict[str, Verification]:
    """Verify each GPU that has a torch index in the map. The results are keyed by UUID."""
    gpu_map, simulation = node.map(), node.simulation
    numbered = {gpu.index.torch: gpu for gpu in gpu_map.devices() if gpu.index.torch is not None}
    python = find_python(node.settings)
    if not numbered:
        lines = ["no GPU has a torch index to verify.", *sick_cards(gpu_map)]
        raise UnavailableError(" ".join([*lines, "Run `gisagent doctor`."]))
    probe = _SimulatedProbe(node, python) if simulation else _Probe(node, python)
    try:
        ready = probe.reply()
        said = list(ready.uuids) if isinstance(ready, Ready) else []
        if len(said) > len(numbered):
            reason = f"torch counts {len(said)} GPUs, and the map gives it {len(numbered)}"
            return {
                gpu.uuid or "": Verification("mismatch", index, reason=reason)
                for index, gpu in numbered.items()
            }
        return {gpu.uuid or "": _verify(probe, index, gpu, said) for index, gpu in numbered.items()}
    finally:
        probe.worker.kill()
        probe.worker.wait(2)


class _Probe:
    def __init__(self, node: Node, python: str, plan: WorkerPlan = _PLAN) -> None:
        self._node = node
        self.worker = Worker(python, plan, None)

    def reply(self) -> Reply:
        message = self.worker.receive(START_SECONDS)
        if message is None:
            ending = causes.never_started(START_SECONDS)
        elif isinstance(message, Failed | Exited):
            ending = causes.explain(message, False)
        else:
            return message
        raise UnavailableError(f"{ending.reasons[0].message}\n{ending.reasons[0].next_step}")

    def hold(self, index: int, size: int) -> Mapping[Gauge, float]:
        """The memory in use while torch's device ``index`` holds ``size`` bytes."""
        self.worker.order(Hold(index, size))
        reply = self.reply()
        if isinstance(reply, Refused):
            raise MemoryError(reply.text.partition("\n")[0])
        self._held(index, size)
        return _gauges(self._node.snapshot(everything=True))

    def _held(self, index: int, size: int) -> None:
        """Hook for the simulator. A real card shows the allocation without help."""


class _SimulatedProbe(_Probe):
    """torch on the CPU, with the devices that the simulated CUDA driver gives right now."""

    def __init__(self, node: Node, python: str) -> None:
        assert node.simulation
        self._simulation = node.simulation
        found = node.ask_cuda(node.map().cuda_environment).sightings
        # CUDA's UUIDs do not say whether they are a card's or a slice's.
        known = {_bare(gpu.uuid): gpu.uuid for gpu in node.map().devices() if gpu.uuid}
        self._uuids = [
            known[_bare(s.uuid or "")] for s in sorted(found, key=lambda s: s.index or 0)
        ]
        faults = {fault.details.get("fault") for fault in node.simulation.faults("worker_fault")}
        if "other-order" in faults:
            self._uuids.reverse()
        said = [None if "old-torch" in faults else _bare(uuid) for uuid in self._uuids]
        super().__init__(
            node, python, replace(_PLAN, simulated=SimulatedCard(), simulated_uuids=tuple(said))
        )

    def _held(self, index: int, size: int) -> None:
        self._simulation.set_load(self._uuids[index], self.worker.pid, 0.0, size)


def _verify(probe: _Probe, index: int, gpu: Gpu, said: list[str | None]) -> Verification:
    if index >= len(said):
        return Verification("mismatch", index, reason=f"torch counts only {len(said)} GPUs")
    own, uuid = [each for each in (gpu.uuid, gpu.parent_uuid) if each], said[index]
    try:
        seen = _find_allocations(probe, index)
        reason = "the driver's memory readings did not follow the allocations"
    except MemoryError as error:
        seen, reason = [], f"torch could not allocate: {error}"
    # A slice's allocation also shows on its card.
    strays = [each for each in seen if each not in own]
    place = next(iter(strays or [each for each in own if each in seen]), None)
    if uuid and _bare(uuid) not in map(_bare, own):
        return Verification("mismatch", index, uuid, place, f"torch says that it is {uuid}")
    if strays:
        return Verification("mismatch", index, uuid, place, f"its allocations land on {place}")
    if place is None:
        return Verification("unknown", index, uuid, reason=reason)
    return Verification("confirmed", index, uuid, place)


def _find_allocations(probe: _Probe, index: int) -> list[str]:
    """The GPUs whose memory rises and falls with what torch allocates on ``index``."""
    probe.hold(index, SIZES[0])  # The first allocation also creates the context.
    before = probe.hold(index, 0)
    sightings: Counter[Gauge] = Counter()
    for size in random.sample(SIZES, len(SIZES)):
        during, after = probe.hold(index, size), probe.hold(index, 0)
        sightings.update(
            gauge
            for gauge, used in during.items()
            if all(abs(used - idle.get(gauge, 0) - size) < MIB for idle in (before, after))
        )
        if seen := [uuid for (uuid, _), count in sightings.items() if count >= MATCHES_NEEDED]:
            return seen
        before = after
    return []


def _gauges(snapshot: Snapshot) -> dict[Gauge, float]:
    gauges: dict[Gauge, float] = {}
    for uuid, sample in snapshot.samples.items():
        if "memory_used_bytes" in sample.values:
            gauges[uuid, None] = sample.values["memory_used_bytes"]
        for process in sample.processes or ():
            if process.memory_bytes is not None:
                gauges[uuid, process.pid] = process.memory_bytes
    return gauges


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")

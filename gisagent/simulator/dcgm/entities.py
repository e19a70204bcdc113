"""A simulated engine's entities other than cards: MIG instances, NVSwitches, links and CPUs."""

from gisagent.simulator import nvlink
from gisagent.simulator.dcgm.engine import EmbeddedEngine
from gisagent.simulator.dcgm.fields import CPU, CPU_CORE, GPU, GPU_INSTANCE, LINK, SWITCH
from gisagent.simulator.dcgm.structs import Struct
from gisagent.simulator.dcgm.values import instance_values
from gisagent.simulator.spec import Card, Slice

_SWITCH_LINKS, _CORES = 64, 72
_DOWN, _UP = 2, 3


class Entities:
    def __init__(self, engine: EmbeddedEngine) -> None:
        self._engine, self._simulation = engine, engine.simulation
        spec = engine.simulation.spec.dcgm
        assert spec is not None
        # As on an HGX board, a switch's ID is not its position.
        self.by_kind = {SWITCH: range(8, 8 + spec.nvswitches), CPU: range(spec.cpus)}

    def instances(self) -> dict[int, tuple[Card, Slice]]:
        """By DCGM's ID, which is not NVML's."""
        present = {card.uuid: card for card in self._simulation.present_cards()}
        return {
            7 * gpu_id + position: (card, part)
            for gpu_id, known in self._engine.cards().items()
            if (card := present.get(known.uuid))
            for position, part in enumerate({s.gpu_instance_id: s for s in card.slices}.values())
        }

    def hierarchy(self) -> Struct:
        rows = [
            Struct(
                entity=Struct(entityGroupId=GPU_INSTANCE, entityId=number),
                info=Struct(gpuUuid=card.uuid, nvmlInstanceId=part.gpu_instance_id),
            )
            for number, (card, part) in self.instances().items()
        ]
        return Struct(count=len(rows), entityList=rows)

    def cpu_hierarchy(self) -> Struct:
        masks = {cpu: (2**_CORES - 1) << cpu * _CORES for cpu in self.by_kind[CPU]}
        words = {
            cpu: [mask >> 64 * n & 2**64 - 1 for n in range(16)] for cpu, mask in masks.items()
        }
        cpus = [Struct(cpuId=cpu, ownedCores=Struct(bitmask=words[cpu])) for cpu in words]
        return Struct(numCpus=len(cpus), cpus=cpus)

    def link_status(self) -> Struct:
        gpus = []
        for gpu_id, card in self._engine.cards().items():
            up = int(self._simulation.readings(card).get("nvlink_links_up", 0))
            gpus.append(Struct(entityId=gpu_id, linkState=[_UP] * up + [_DOWN] * (18 - up)))
        switches = [
            Struct(entityId=switch, linkState=self._switch_links(switch))
            for switch in self.by_kind[SWITCH]
        ]
        return Struct(
            numGpus=len(gpus), gpus=gpus, numNvSwitches=len(switches), nvSwitches=switches
        )

    def values(self, kind: int, number: int) -> dict[int, float | str] | None:
        """None if there is no such entity."""
        if kind == GPU_INSTANCE and (found := self.instances().get(number)):
            return instance_values(self._simulation, *found)
        if kind == SWITCH and number in self.by_kind[SWITCH]:
            return {858: 30 + number, 878: f"SWX-{number:08x}"}
        if kind == CPU and number in self.by_kind[CPU]:
            return {1130: 40.5 + number}
        if kind == CPU_CORE and number // _CORES in self.by_kind[CPU]:
            return {1100: number / 1_000}
        return self._link_values(number) if kind == LINK else None

    def _link_values(self, packed: int) -> dict[int, float | str] | None:
        bits = 8 if self._engine.version.startswith("3.") else 16
        kind, link, device = packed & 0xFF, packed >> 8 & 2**bits - 1, packed >> 8 + bits
        if kind == SWITCH and device in self.by_kind[SWITCH] and link < _SWITCH_LINKS:
            up = self._switch_links(device)[link] == _UP
            return {780: 1_000 * device + link, 870: 2 if up else 0}
        if kind == GPU and (card := self._engine.cards().get(device)):
            readings = self._simulation.readings(card)
            count = nvlink.link_errors(
                card, readings, readings.get("replay_nvlink_errors", 0), link
            )
            return {} if count is None else {1527: count}
        return None

    def _switch_links(self, switch: int) -> list[int]:
        """Every other link is in use."""
        faults = self._simulation.faults("dcgm_link_down")
        down = {f.details.get("link") for f in faults if f.details.get("switch") == switch}
        return [_DOWN if link % 2 or link in down else _UP for link in range(_SWITCH_LINKS)]

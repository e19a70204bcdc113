"""Ties a worker on the CPU to the simulated card that it stands in for."""

from gisagent.simulator.simulation import Simulation

# A CPU shared among workers says nothing about the simulated cards, and would make outliers
# of them by chance. Their speeds follow their simulated clock and size instead.
_FULL_SIZE_RATES = {
    "fp64": 50e12,
    "fp32": 50e12,
    "tf32": 350e12,
    "fp16": 650e12,
    "bf16": 650e12,
    "fp8": 1200e12,
    "memory": 4e12,
}
_FULL_SIZE_HERTZ, _FULL_SIZE_WATTS = 1.98e9, 700.0
_PEER_BYTES_PER_SECOND = 350e9
_BYTES_PER_LANE = 0.1e9  # Doubles with each PCIe generation.


class SimulatedCard:
    def __init__(self, simulation: Simulation, uuid: str, card_uuid: str) -> None:
        self._simulation, self._uuid = simulation, uuid
        self._card = next(card for card in simulation.spec.cards if card.uuid == card_uuid)
        self._seen: set[str] = set()
        self._load: tuple[float, int] | None = None

    def show_load(self, pid: int, duty: float, memory_bytes: int) -> None:
        if self._load != (duty, memory_bytes):
            self._load = duty, memory_bytes
            self._simulation.set_load(self._uuid, pid, duty, memory_bytes)

    def clear_load(self, pid: int) -> None:
        self._simulation.clear_load(pid)

    def new_fault(self) -> str | None:
        """A fault that the simulation has for this worker, each once."""
        kinds = [
            str(f.details.get("fault")) for f in self._simulation.faults("worker_fault", self._uuid)
        ]
        if self._simulation.faults("cuda_fails", self._uuid):
            kinds.insert(0, "no-cuda")
        kind = next((kind for kind in kinds if kind not in self._seen), None)
        if kind:
            self._seen.add(kind)
        return kind

    def rate(self, name: str) -> float:
        """The simulated speed of a measurement. Ask while the load is on: clocks follow it."""
        values = self._simulation.readings(self._card)
        if name == "peer":
            return _PEER_BYTES_PER_SECOND
        if name not in _FULL_SIZE_RATES:
            lanes = values.get("pcie_link_width", 16)
            return float(_BYTES_PER_LANE * lanes * 2 ** values.get("pcie_link_generation", 3))
        clock = values.get("sm_clock_hertz", _FULL_SIZE_HERTZ) / _FULL_SIZE_HERTZ
        size = values.get("power_limit_watts", _FULL_SIZE_WATTS) / _FULL_SIZE_WATTS
        return _FULL_SIZE_RATES[name] * clock * size / max(len(self._card.slices), 1)

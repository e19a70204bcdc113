"""Connects a worker that runs on the CPU to its simulated card."""

from gisagent.simulator.simulation import Simulation

# Speeds are computed from the simulated clock and card size. Real speeds on a shared CPU would make
# cards outliers by chance.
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
        """The next simulated fault for this worker. Each is returned once."""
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
        """The simulated speed of a measurement. Call it under load, which sets the clocks."""
        values = self._simulation.readings(self._card)
        if name == "peer":
            return _PEER_BYTES_PER_SECOND
        if name not in _FULL_SIZE_RATES:
            lanes = values.get("pcie_link_width", 16)
            return float(_BYTES_PER_LANE * lanes * 2 ** values.get("pcie_link_generation", 3))
        clock = values.get("sm_clock_hertz", _FULL_SIZE_HERTZ) / _FULL_SIZE_HERTZ
        size = values.get("power_limit_watts", _FULL_SIZE_WATTS) / _FULL_SIZE_WATTS
        return _FULL_SIZE_RATES[name] * clock * size / max(len(self._card.slices), 1)

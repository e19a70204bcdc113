"""Simulates the libcuda calls that the probe makes. It reads CUDA's variables like the real one."""

import re
import uuid as uuids
from collections.abc import Mapping
from typing import Any

from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Card, Slice

NO_DEVICE, INVALID_DEVICE, MISMATCH, UNKNOWN = 100, 101, 803, 999
Device = tuple[Card, Slice | None]


class SimulatedCuda:
    def __init__(self, simulation: Simulation, variables: Mapping[str, str]) -> None:
        self._simulation, self._variables = simulation, variables
        self._devices: list[Device] = []

    def __getattr__(self, name: str) -> Any:
        if name == "cuDeviceGetUuid_v2" and self._simulation.spec.driver_major >= 470:
            return lambda out, ordinal: self._uuid(out, self._devices[ordinal], of_slice=True)
        raise AttributeError(name)

    def cuInit(self, flags: int) -> int:
        for fault in self._simulation.faults("cuda_fails"):
            return int(fault.details.get("code") or UNKNOWN)
        if self._simulation.faults("version_mismatch"):
            return MISMATCH
        order = self._variables.get("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
        if order not in ("FASTEST_FIRST", "PCI_BUS_ID"):
            return INVALID_DEVICE
        cards = self._simulation.visible_cards()
        if order == "FASTEST_FIRST":
            cards.sort(key=lambda card: card.cuda_rank)
        listed = self._variables.get("CUDA_VISIBLE_DEVICES")
        devices = [_whole(card) for card in cards] if listed is None else _listed(listed, cards)
        if devices is None:
            return INVALID_DEVICE
        # A process gets one MIG slice at most, and then nothing else.
        self._devices = [device for device in devices if device[1]][:1] or devices
        return 0 if self._devices else NO_DEVICE

    def cuDriverGetVersion(self, out: Any) -> int:
        out._obj.value = 13_000 if self._simulation.spec.driver_major >= 580 else 11_020
        return 0

    def cuDeviceGetCount(self, out: Any) -> int:
        out._obj.value = len(self._devices)
        return 0

    def cuDeviceGet(self, out: Any, ordinal: int) -> int:
        out._obj.value = ordinal
        return UNKNOWN if self._simulation.faults("lost", self._devices[ordinal][0].uuid) else 0

    def cuDeviceGetPCIBusId(self, out: Any, size: int, ordinal: int) -> int:
        out.value = self._devices[ordinal][0].bus_id.upper().encode()
        return 0

    def cuDeviceGetName(self, out: Any, size: int, ordinal: int) -> int:
        card, part = self._devices[ordinal]
        name = f"{card.name} MIG {part.profile}" if part else card.name
        out.value = name.encode(errors="surrogateescape")
        return 0

    def cuDeviceGetUuid(self, out: Any, ordinal: int) -> int:
        return self._uuid(out, self._devices[ordinal], of_slice=False)

    def _uuid(self, out: Any, device: Device, *, of_slice: bool) -> int:
        card, part = device
        out.raw = uuids.UUID((part if part and of_slice else card).uuid[4:]).bytes
        return 0


def _whole(card: Card) -> Device:
    return card, card.slices[0] if card.slices else None


def _listed(text: str, cards: list[Card]) -> list[Device] | None:
    """The listed devices, up to the first invalid item. None if a device is repeated."""
    devices: list[Device] = []
    by_uuid = text.startswith(("GPU-", "MIG-"))
    for item in text.split(","):
        device = _by_uuid(item, cards) if by_uuid else _by_number(item, cards)
        if device is None:
            break
        if device in devices:
            return None
        devices.append(device)
    return devices


def _by_number(item: str, cards: list[Card]) -> Device | None:
    found = re.match(r"\s*([-+]?[0-9]{1,18})", item)
    number = int(found[1]) % 2**32 if found else len(cards)
    return _whole(cards[number]) if number < len(cards) else None


def _by_uuid(item: str, cards: list[Card]) -> Device | None:
    found = re.match(r"(GPU|MIG)-([0-9a-fA-F][-0-9a-fA-F]*)", item)
    if found is None:
        return None
    prefix = found[1] + found[2].replace("-", "").lower()
    named = [(card.uuid, _whole(card)) for card in cards]
    named += [(part.uuid, (card, part)) for card in cards for part in card.slices]
    matches = [device for name, device in named if name.replace("-", "").startswith(prefix)]
    return matches[0] if len(matches) == 1 else None

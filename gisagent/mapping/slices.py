"""Matches MIG slices across sources. They share their card's bus ID, so only UUIDs are used."""

from dataclasses import replace

from gisagent.model.gpu_map import Gpu, Indices
from gisagent.model.sighting import Sighting


def split_off_slices(sightings: list[Sighting]) -> tuple[list[Sighting], list[Sighting]]:
    """Split sightings into cards and slices. CUDA does not report which kind a device is."""
    slices = [s for s in sightings if s.gpu_instance_id is not None]
    cards = [s for s in sightings if s.gpu_instance_id is None and s.source != "cuda"]
    for device in (s for s in sightings if s.source == "cuda"):
        here = [s for s in slices if s.source == "nvml" and s.bus_id == device.bus_id]
        card = next((s for s in cards if s.bus_id == device.bus_id and s.uuid), None)
        as_slice = replace(device, uuid=f"MIG-{(device.uuid or '')[4:]}")
        if any(s.uuid == as_slice.uuid for s in here):
            slices.append(as_slice)
        elif not (" MIG " in (device.name or "") or (card and card.mig_enabled)):
            cards.append(device)
        elif card is None:
            slices.append(as_slice)
            cards.append(replace(device, index=None, uuid=None, name=None, mig_enabled=True))
        elif card.uuid != device.uuid:
            slices.append(as_slice)
        elif len(here) == 1:
            # Before driver 470 CUDA reports the card's UUID, which is ambiguous with several
            # slices.
            slices.append(replace(device, uuid=here[0].uuid))
    return cards, slices


def slices_of(card: Gpu, sightings: list[Sighting]) -> tuple[Gpu, ...]:
    here = [s for s in sightings if card.bus_id and s.bus_id == card.bus_id]
    ordinals = {s.uuid: s.index for s in here if s.source == "cuda"}
    first: dict[str | None, Sighting] = {}
    for sighting in sorted(here, key=lambda s: s.source != "nvml"):
        first.setdefault(sighting.uuid, sighting)
    return tuple(
        Gpu(
            uuid,
            card.bus_id,
            sighting.name,
            Indices(cuda=ordinals.get(uuid), torch=ordinals.get(uuid)),
            card.state,
            card.reason,
            sighting.memory_total_bytes,
            parent_uuid=card.uuid,
            gpu_instance_id=sighting.gpu_instance_id,
            compute_instance_id=sighting.compute_instance_id,
        )
        for uuid, sighting in first.items()
    )

"""Captures this node as an anonymous description for the simulator."""

import os
import time
from typing import Any

from gisagent.model.gpu_map import Gpu
from gisagent.model.snapshot import Sample
from gisagent.node.node import Node
from gisagent.simulator.description import made_up_uuid
from gisagent.simulator.physics import activity

_FAULTS = {"lost": "lost", "unresponsive": "hang"}


def capture(node: Node) -> dict[str, Any]:
    """Describe the node with random UUIDs, and without serial numbers, host name or processes."""
    node.snapshot()
    time.sleep(0.15)  # Activity is measured between two samples.
    snapshot = node.snapshot(everything=True, costly=True)
    gpu_map = snapshot.map
    ranks = {sighting.bus_id: sighting.index for sighting in node.ask_cuda({}).sightings}
    cards = [gpu for gpu in gpu_map if gpu.bus_id]
    minors = _filled([card.index.minor for card in cards])
    dcgm_ids = _filled([card.index.dcgm for card in cards])
    cuda_ranks = _filled([ranks.get(card.bus_id) for card in cards])
    sources = gpu_map.sources
    document: dict[str, Any] = {
        "format_version": 1,
        "driver_version": sources["nvml"].version or sources["minor"].version,
    }
    if sources["dcgm"].state == "up":
        engine = sources["dcgm"].mode == "host_engine"
        document["dcgm"] = {"version": sources["dcgm"].version, "host_engine": engine}
    if any(card.state == "hidden" for card in cards):
        seen = zip(minors, cards, strict=True)
        document["visible"] = [minor for minor, card in seen if card.state != "hidden"]
    document["cards"] = [
        _card(card, snapshot.samples.get(card.uuid or ""), minor=a, dcgm_id=b, cuda_rank=c)
        for card, a, b, c in zip(cards, minors, dcgm_ids, cuda_ranks, strict=True)
    ]
    faults = [(n, _FAULTS[card.state]) for n, card in enumerate(cards) if card.state in _FAULTS]
    if faults:
        document["faults"] = [{"kind": kind, "gpu": position} for position, kind in faults]
    return document


def _card(gpu: Gpu, sample: Sample | None, **numbers: int) -> dict[str, Any]:
    values = dict(sample.values) if sample else {}
    # The simulator computes these from the load.
    derived = {*activity(0), "memory_free_bytes"}
    card = {
        "name": gpu.name,
        "uuid": _random_uuid("GPU"),
        "bus_id": str(gpu.bus_id),
        **numbers,
        **{k: v for k, v in gpu.identity.items() if k != "serial" and v is not None},
        "gpm": bool(sample and sample.sources.get("sm_activity_ratio") == "nvml"),
        "readings": {
            name: int(value) if value.is_integer() else value
            for name, value in sorted(values.items())
            if name not in derived
        },
    }
    slices = [
        {
            "profile": part.profile,
            "uuid": _random_uuid("MIG"),
            "gpu_instance_id": part.gpu_instance_id,
            "compute_instance_id": part.compute_instance_id,
            "memory_bytes": part.memory_total_bytes,
        }
        for part in gpu.mig
        if part.profile
    ]
    return {**card, "slices": slices} if slices else card


def _filled(numbers: list[int | None]) -> list[int]:
    """Replace each unknown index with an unused one: a simulated card needs them all."""
    free = (number for number in range(len(numbers)) if number not in numbers)
    return [next(free) if number is None else number for number in numbers]


def _random_uuid(prefix: str) -> str:
    return made_up_uuid(prefix, os.urandom(16).hex())

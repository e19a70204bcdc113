"""Builds the GPU map: matches the sources' GPUs by bus ID, and checks each match by UUID."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from gisagent.mapping.slices import slices_of, split_off_slices
from gisagent.model.bus_id import BusId
from gisagent.model.gpu_map import Conflict, Gpu, GpuMap, Indices
from gisagent.model.sighting import IDENTITY, GpuState, Sighting, SourceStatus, Survey

# Most trusted first. DCGM comes late because its engine may be stale, or on another machine.
_TRUST = ("nvml", "nvidia_smi", "cuda", "minor", "dcgm", "earlier")
_NO_NVML = SourceStatus("absent", "NVML was not asked")

Row = dict[str, Sighting]


def reconcile(surveys: Mapping[str, Survey]) -> GpuMap:
    """Build the map. An uncertain index is left out and listed as a conflict."""
    conflicts: list[Conflict] = []
    sightings = [sighting for survey in surveys.values() for sighting in survey.sightings]
    cards, slices = split_off_slices(list(_without_repeated_indices(sightings, conflicts)))
    rows: list[Row] = []
    unidentified = []
    for sighting in sorted(cards, key=lambda s: (_TRUST.index(s.source), s.uuid is None)):
        if sighting.bus_id is None and sighting.uuid is None:
            unidentified.append(sighting)
        else:
            _place(sighting, rows, conflicts)
    _place_unidentified([s for s in unidentified if s.source == "nvml"], rows)
    nvml = surveys["nvml"].status if "nvml" in surveys else _NO_NVML
    gpus = [_gpu(row, nvml, conflicts) for row in rows]
    gpus = [replace(gpu, mig=slices_of(gpu, slices)) for gpu in gpus]
    gpus.sort(key=lambda gpu: (gpu.bus_id is None, gpu.bus_id.numbers if gpu.bus_id else ()))
    sources = {name: survey.status for name, survey in surveys.items() if name != "earlier"}
    return GpuMap(tuple(gpus), tuple(conflicts), sources=sources)


def _without_repeated_indices(
    sightings: list[Sighting], conflicts: list[Conflict]
) -> Iterable[Sighting]:
    counts = Counter((s.source, s.index) for s in sightings)
    for sighting in sightings:
        if sighting.index is not None and counts[sighting.source, sighting.index] > 1:
            message = f"{sighting.source} gives the number {sighting.index} to more than one GPU"
            conflicts.append(Conflict(sighting.source, sighting.bus_id, message))
            yield replace(sighting, index=None)
        else:
            yield sighting


def _bus_id(row: Row) -> BusId | None:
    return next((s.bus_id for s in row.values() if s.bus_id), None)


def _uuid(row: Row) -> str | None:
    return next((s.uuid for s in row.values() if s.uuid), None)


def _place(sighting: Sighting, rows: list[Row], conflicts: list[Conflict]) -> None:
    source, bus_id, uuid = sighting.source, sighting.bus_id, sighting.uuid
    at_bus = [row for row in rows if bus_id and _bus_id(row) == bus_id]
    of_uuid = [row for row in rows if uuid and (_uuid(row) or "").lower() == uuid.lower()]
    row = next(iter([row for row in of_uuid if row in at_bus] or at_bus or of_uuid), None)
    if row is None:
        rows.append({source: sighting})
        return
    other = next(iter(row))
    if bus_id and _bus_id(row) not in (None, bus_id):
        problem = f"{source} has {uuid} at {bus_id}, and {other} has it at {_bus_id(row)}"
    elif uuid and row not in of_uuid and (_uuid(row) or of_uuid):
        has = _uuid(row) or "another card"
        problem = f"{source} has {uuid} at {bus_id}, where {other} has {has}"
    elif source in row:
        numbers = f"{row[source].index} and {sighting.index}"
        conflicts.append(Conflict(source, bus_id, f"{source} lists one card twice, as {numbers}"))
        row[source] = replace(row[source], index=None)
        return
    else:
        row[source] = sighting
        return
    if source != "earlier":
        conflicts.append(Conflict(source, bus_id, problem))
    if source == other and row not in of_uuid:
        # The source itself says that these are two cards, so each keeps a row.
        rows.append({source: sighting})


def _place_unidentified(unidentified: list[Sighting], rows: list[Row]) -> None:
    """Place the cards that NVML counts but cannot identify, as happens with lost cards."""
    unclaimed = [row for row in rows if "nvml" not in row and _should_be_in_nvml(row)]
    if len(unidentified) == len(unclaimed) == 1:
        unclaimed[0]["nvml"] = unidentified[0]
    elif not unclaimed:
        rows += ({"nvml": sighting} for sighting in unidentified)
    else:
        # We cannot match them to rows, so none keeps its index. Each is still counted.
        for row, sighting in zip(unclaimed, unidentified, strict=False):
            if len(unidentified) >= len(unclaimed) and len({s.state for s in unidentified}) == 1:
                row["nvml"] = replace(sighting, index=None)
        rows += ({"nvml": replace(s, index=None)} for s in unidentified[len(unclaimed) :])


def _should_be_in_nvml(row: Row) -> bool:
    if "minor" in row:
        return row["minor"].state == "ok"
    return bool(row.keys() & {"nvidia_smi", "cuda", "earlier"})


def _state(row: Row, nvml: SourceStatus) -> tuple[GpuState, str | None]:
    own, device = row.get("nvml"), row.get("minor")
    if own and own.state == "ok":
        return "ok", None
    if device and device.state == "hidden":
        # This includes a container that lost access while running. The hardware is not lost.
        return "hidden", device.reason
    if own:
        return own.state, own.reason
    if lost := next((s for s in row.values() if s.state == "lost"), None):
        return "lost", lost.reason
    if row.keys() & {"nvidia_smi", "cuda"}:
        return "ok", None
    if nvml.state != "up":
        return ("ok", None) if device and "dcgm" in row else ("hidden", nvml.reason)
    if device:
        return "lost", "the kernel driver lists it, and NVML does not"
    if "earlier" in row:
        return "lost", "it was here earlier, and the driver no longer lists it"
    return "hidden", "DCGM sees it, and this process does not"


def _gpu(row: Row, nvml: SourceStatus, conflicts: list[Conflict]) -> Gpu:
    numbers = {source: sighting.index for source, sighting in row.items() if source != "earlier"}
    minors = {numbers.get("minor"), *(s.minor for s in row.values())} - {None}
    if len(minors) > 1:
        message = f"NVML and the kernel driver give {_bus_id(row)} different device minors"
        conflicts.append(Conflict("minor", _bus_id(row), message))
    numbers["minor"] = minors.pop() if len(minors) == 1 else None
    state, reason = _state(row, nvml)
    return Gpu(
        _uuid(row),
        _bus_id(row),
        next((s.name for s in row.values() if s.name), None),
        Indices(**numbers, torch=numbers.get("cuda")),
        state,
        reason,
        next((s.memory_total_bytes for s in row.values() if s.memory_total_bytes), None),
        any(s.mig_enabled for s in row.values()),
        **{key: _first_known(row, key) for key in IDENTITY},
    )


def _first_known(row: Row, key: str) -> Any:
    return next((value for s in row.values() if (value := getattr(s, key)) is not None), None)

"""A simulated card's fields, as DCGM gives them."""

import time
from collections.abc import Mapping

from gisagent.simulator.dcgm.fields import type_of
from gisagent.simulator.dcgm.structs import Struct
from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Card, Slice
from gisagent.sources.dcgm import errors
from gisagent.sources.dcgm.blanks import FLOAT_BLANK, INT64_BLANK
from gisagent.sources.optional_fields import ALL_FIELDS

_BY_ID = {
    field.dcgm.id: (field.name, field.dcgm.scale) for field in ALL_FIELDS.values() if field.dcgm
}
_NOT_SUPPORTED = 2


def card_values(simulation: Simulation, card: Card) -> dict[int, float | str]:
    """Every field that the card has, in DCGM's units. Blocks while the card's driver calls hang."""
    simulation.wait_out_hang(card.uuid)
    if simulation.faults("lost", card.uuid) or simulation.faults("vanished", card.uuid):
        return {}
    readings, failing = simulation.readings(card), simulation.failing(card)
    domain, _, rest = card.bus_id.upper().partition(":")
    values: dict[int, float | str] = {50: card.name, 54: card.uuid, 57: f"{domain:0>8}:{rest}"}
    # A card with no memory sensor reads 0 degrees, and one that is no vGPU has no licence.
    values |= {140: 0, 526: 0}
    spec, (major, minor) = simulation.spec, card.compute_capability
    values |= {4: len(spec.cards), 5: spec.cuda_version, 63: major << 16 | minor, 74: 0}
    values |= {67: int(bool(card.slices)), 69: 7 if card.slices else 0, 1503: 1}
    values |= {68: card.uuid, 172: "00000000-0000-0000-0000-000000000000"}
    values |= _in_dcgm_units({name: readings[name] for name in readings.keys() - failing.keys()})
    if card.gpm:
        values[1017] = 0.0
        values |= dict.fromkeys(values.keys() & {409, 419, 429, 439}, 0)
    for fault in simulation.faults("dcgm_value", card.uuid):
        values[int(fault.details["field"])] = fault.details["value"]
    return values


def instance_values(simulation: Simulation, card: Card, part: Slice) -> dict[int, float | str]:
    readings = simulation.slice_readings(card, part) | simulation.profiled(card, part)
    return {68: part.uuid, **_in_dcgm_units(readings)}


def _in_dcgm_units(readings: Mapping[str, float]) -> dict[int, float]:
    found = {n: readings[name] / scale for n, (name, scale) in _BY_ID.items() if name in readings}
    return {n: value if type_of(n) == "d" else round(value) for n, value in found.items()}


def reply(number: int, value: float | str | None, status: int = 0) -> Struct:
    """A ``c_dcgmFieldValue_v2``. As in DCGM, a failed one holds a 0 that looks valid."""
    kind = type_of(number)
    if not 0 < number < 2_000:
        status = errors.UNKNOWN_FIELD
    if status:
        payload = Struct(i64=0, dbl=0.0, str="")
    elif value is None:
        payload = Struct(
            i64=INT64_BLANK + _NOT_SUPPORTED, dbl=FLOAT_BLANK + _NOT_SUPPORTED, str="<<<NULL>>>"
        )
    else:
        payload = Struct(i64=value, dbl=value, str=value)
    now = round(time.time() * 1e6)
    return Struct(fieldId=number, fieldType=ord(kind), status=status, ts=now, value=payload)

"""A simulated card's fields, as DCGM gives them."""

import time

from gisagent.simulator.dcgm.structs import Struct
from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Card
from gisagent.sources.dcgm import errors
from gisagent.sources.dcgm.blanks import FLOAT_BLANK, INT64_BLANK
from gisagent.sources.fields import FIELDS

_BY_ID = {field.dcgm.id: (field.name, field.dcgm.scale) for field in FIELDS.values() if field.dcgm}
_FLOATS = {155, 160, 164, *range(1001, 1009)}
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
    for number, (name, scale) in _BY_ID.items():
        if name in readings and name not in failing:
            value = readings[name] / scale
            values[number] = value if number in _FLOATS else round(value)
    if card.gpm:
        values |= dict.fromkeys(values.keys() & {409, 419, 429, 439}, 0)
    for fault in simulation.faults("dcgm_value", card.uuid):
        values[int(fault.details["field"])] = fault.details["value"]
    return values


def reply(number: int, value: float | str | None, status: int = 0) -> Struct:
    """A ``c_dcgmFieldValue_v2``. As in DCGM, a failed one holds a 0 that looks valid."""
    kind = "s" if number in (50, 54, 57) else "d" if number in _FLOATS else "i"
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

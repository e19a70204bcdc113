"""Reads a node's description: a built-in node, a capture, or a file that someone wrote."""

import hashlib
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from gisagent.model.bus_id import BusId, BusPattern
from gisagent.simulator.spec import (
    FAULT_FAMILIES,
    FAULT_KINDS,
    Card,
    DcgmSpec,
    Fault,
    NodeSpec,
    Slice,
)
from gisagent.sources.optional_fields import ALL_FIELDS
from gisagent.util import parsers
from gisagent.util.durations import parse_duration
from gisagent.util.errors import UsageError
from gisagent.util.text import printable, quoted, read_text, suggestion
from gisagent.util.yaml_text import parse_yaml

BUILT_IN = ("workstation", "server", "mig", "slurm", "h100", "b200")
MAX_BYTES, MAX_CARDS, MAX_SLICES, MAX_FAULTS = 2**20, 64, 7, 1_000

_FOLDER = Path(__file__).with_name("nodes")
_NODE_KEYS = (
    "format_version",
    "simulated",
    "driver_version",
    "dcgm",
    "visible",
    "readings",
    "cards",
    "faults",
)
_CARD_KEYS = (
    *("model", "name", "uuid", "bus_id", "minor", "dcgm_id", "cuda_rank", "gpm"),
    *("readings", "slices", "serial", "part_number", "vbios", "module_id", "integrated"),
    *("compute_capability", "sms"),
)
_SLICE_KEYS = ("profile", "uuid", "gpu_instance_id", "compute_instance_id", "memory_bytes")
_NEEDS = {
    "xid": ("gpu", "code"),
    "kernel_xid": ("gpu", "code"),
    "kernel_line": ("text",),
    "reading": ("name",),
    "call_fails": ("name",),
    "count": ("name", "amount"),
    "repartition": ("gpu", "slices"),
}
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
T = TypeVar("T")


def load_node(name: str, host: str) -> NodeSpec:
    """``host`` seeds the UUIDs that the description leaves out, so that simulated hosts differ."""
    if name.strip().lower() in BUILT_IN:
        name = name.strip().lower()
        path = _FOLDER / f"{name}.yaml"
        text = path.read_text("utf-8")
    else:
        path = parsers.path(name)
        if re.fullmatch(r"\w{1,40}", name) and not path.exists():
            hint = suggestion(name.lower(), BUILT_IN)
            raise UsageError(f"there is no built-in node or file called {quoted(name)}. {hint}")
        text = read_text(path, "node file", MAX_BYTES).replace("\xa0", " ")
    shown = printable(str(path))
    document = parse_yaml(text, shown)
    try:
        return _node(document, path.stem, f"{host}/{path.stem}")
    except UsageError as error:
        raise UsageError(f"{shown}: {error}") from None


def made_up_uuid(prefix: str, seed: str) -> str:
    digits = hashlib.sha256(seed.encode(errors="replace")).hexdigest()
    parts = (digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:32])
    return "-".join((prefix, *parts))


def parse_slices(items: object, seed: str) -> tuple[Slice, ...]:
    slices = []
    for position, item in enumerate(_list(items, "slices", MAX_SLICES)):
        row = _table({"profile": item} if isinstance(item, str) else item, "a slice", _SLICE_KEYS)
        profile = _get(row, "profile", str.lower, "")
        shape = re.fullmatch(r"(?:[0-9]c\.)?[0-9]g\.([0-9]{1,4})gb(?:[-+][\w.+]{1,20})?", profile)
        if shape is None:
            raise UsageError(f"{quoted(profile)} is no MIG profile. Write it as 1g.10gb.")
        slices.append(
            Slice(
                _get(row, "uuid", _uuid("MIG"), made_up_uuid("MIG", f"{seed}/{position}{profile}")),
                profile,
                _get(row, "gpu_instance_id", parsers.count, position + 1),
                _get(row, "compute_instance_id", parsers.count, 0),
                int(_get(row, "memory_bytes", parsers.number(0, 2**45), int(shape[1]) * 1e9)),
            )
        )
    return tuple(slices)


def _node(document: object, name: str, seed: str) -> NodeSpec:
    node = _table(document, "a node", _NODE_KEYS)
    if _get(node, "format_version", str, "1") not in ("1", "1.0"):
        raise UsageError("it is not of format_version 1. Upgrade gisagent to read it.")
    if "cards" not in node:
        raise UsageError("it lists no cards. Start from the output of `gisagent capture`.")
    shared = _readings(node.get("readings"))
    rows = _list(node["cards"], "cards", MAX_CARDS)
    cards = [_card(row, position, shared, seed) for position, row in enumerate(rows)]
    for key in ("uuid", "bus_id", "minor", "dcgm_id"):
        if len({getattr(card, key) for card in cards}) < len(cards):
            raise UsageError(f"two cards have the same {key}. Give each its own.")
    dcgm = None
    if not _unset(node.get("dcgm")):
        row = _table(node["dcgm"], "dcgm", ("version", "host_engine", "nvswitches", "cpus"))
        version = _get(row, "version", _version, "4.6.0")
        dcgm = DcgmSpec(
            version,
            _get(row, "host_engine", parsers.boolean, True),
            int(_get(row, "nvswitches", parsers.number(0, 12), 0.0)),
            int(_get(row, "cpus", parsers.number(0, 8), 0.0)),
        )
    visible = None
    if not _unset(node.get("visible")):
        minors = _list(node["visible"], "visible", MAX_CARDS)
        visible = tuple(_get({"visible": minor}, "visible", parsers.count, 0) for minor in minors)
    return NodeSpec(
        name,
        _get(node, "driver_version", _version, "580.178.04"),
        dcgm,
        tuple(sorted(cards, key=lambda card: card.bus_id.numbers)),
        visible,
        tuple(_fault(row, cards) for row in _list(node.get("faults"), "faults", MAX_FAULTS)),
    )


def _card(item: object, position: int, shared: Mapping[str, float | None], seed: str) -> Card:
    row = _table(item, "a card", _CARD_KEYS)
    catalogue = _catalogue()
    # A card that names no model and lists no readings is an H200.
    default = "" if "readings" in row else "h200"
    model = _get(row, "model", parsers.choice(*catalogue["models"]), default)
    base = catalogue["models"].get(model, {})
    capability = _get({**base, **row}, "compute_capability", _capability, Card.compute_capability)
    readings = {
        **({"compute_capability": (10 * capability[0] + capability[1]) / 10} if base else {}),
        **_readings({**catalogue["common"], **base["readings"]} if base else None),
        **shared,
        **_readings(row.get("readings")),
    }
    bus_id = _get(row, "bus_id", _bus_id, BusId.of(0, position + 1, 0))
    uuid = _get(row, "uuid", _uuid("GPU"), made_up_uuid("GPU", f"{seed}/{bus_id}"))
    part_number = _get(row, "part_number", _label, base.get("part_number"))
    # Boards that have a part number have a serial too.
    serial = f"165{int(uuid[-12:], 16) % 10**10:010}" if part_number else None
    return Card(
        uuid,
        bus_id,
        _get(row, "name", lambda text: text[:90], base.get("name", "NVIDIA GPU")),
        _get(row, "minor", parsers.count, position),
        _get(row, "dcgm_id", parsers.count, position),
        _get(row, "cuda_rank", parsers.count, position),
        {name: value for name, value in readings.items() if value is not None},
        parse_slices(row.get("slices"), uuid),
        _get(row, "gpm", parsers.boolean, "gpm" in base),
        _get(row, "serial", _label, serial),
        part_number,
        _get(row, "vbios", _label, base.get("vbios")),
        _get(row, "module_id", parsers.count, position + 1 if "sxm" in base else None),
        _get(row, "integrated", parsers.boolean, False),
        capability,
        int(_get({**base, **row}, "sms", parsers.number(1, 1_000), float(Card.sms))),
    )


def _capability(text: str) -> tuple[int, int]:
    major, minor = divmod(round(10 * parsers.number(1, 99)(text)), 10)
    return major, minor


def _fault(item: object, cards: Sequence[Card]) -> Fault:
    row = _table(item, "a fault", None)
    kind = _get(row, "kind", _key, "")
    if kind not in FAULT_KINDS and not kind.startswith(FAULT_FAMILIES):
        raise UsageError(f"there is no fault {quoted(kind)}. {suggestion(kind, FAULT_KINDS)}")
    if missing := [key for key in _NEEDS.get(kind, ()) if _unset(row.get(key))]:
        raise UsageError(f"the fault {kind} needs {' and '.join(missing)}. Add that.")
    position = _get(row, "gpu", parsers.count, None)
    if position is not None and position >= len(cards):
        raise UsageError(f"a fault names gpu {position}. Count from 0 in the list of cards.")
    own = {key: row[key] for key in row.keys() - {"kind", "gpu", "after", "until"}}
    details = {key: _get(own, key, _scalar, None) for key in own.keys() - {"slices"}}
    if kind in ("reading", "count"):
        key = "value" if kind == "reading" else "amount"
        ((details["name"], details[key]),) = _readings({str(details["name"]): own.get(key)}).items()
    elif kind == "call_fails":
        (details["name"],) = _readings({str(details["name"]): None})
        details["code"] = _get(own, "code", parsers.count, None)
    elif kind == "repartition":
        parse_slices(own["slices"], "")
        details["slices"] = own["slices"]
    elif kind in ("xid", "kernel_xid", "cuda_fails") and "code" in own:
        details["code"] = _get(own, "code", parsers.count, None)
        details["instance"] = _get(own, "instance", parsers.count, None)
    if "text" in own:
        details["text"] = _get(own, "text", str, None)
    return Fault(
        kind,
        None if position is None else cards[position].uuid,
        details,
        _get(row, "after", parse_duration, 0.0),
        _get(row, "until", parse_duration, None),
    )


@cache
def _catalogue() -> Any:
    return parse_yaml((_FOLDER / "models.yaml").read_text(), "models.yaml")


def _readings(item: object) -> dict[str, float | None]:
    row = _table({} if _unset(item) else item, "readings", ALL_FIELDS)
    number = parsers.number(-273, 2**63)
    return {name: _get(row, name, number, None) for name in row}


def _unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in ("", "null", "~"))


def _get(row: Mapping[str, Any], key: str, parse: Callable[[str], T], default: T) -> T:
    if _unset(row.get(key)):
        return default
    try:
        if isinstance(row[key], list | dict):
            raise UsageError("this takes one value. Remove the list or table.")
        return parse(str(row[key]).strip())
    except UsageError as error:
        raise UsageError(f"{printable(key[:60])}: {error}") from None


def _table(item: object, what: str, known: Collection[str] | None) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise UsageError(f"{what} must be key: value pairs. `gisagent capture` gives an example.")
    table = {}
    for spelling, value in item.items():
        if (key := _key(spelling)) in table:
            raise UsageError(f"{what} has the key {quoted(key)} twice. Keep one.")
        table[key] = value
        if known is not None and key not in known:
            raise UsageError(f"{what} cannot have {quoted(key)}. {suggestion(key, known)}")
    return table


def _list(item: object, what: str, limit: int) -> list[Any]:
    if _unset(item):
        return []
    if not isinstance(item, list) or len(item) > limit:
        raise UsageError(f"{what} must be a list of at most {limit}. Write it as [a, b].")
    return item


def _key(text: str) -> str:
    return re.sub(r"[-\s]", "_", text.strip().lower())


def _scalar(text: str) -> object:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = float(text)
    except ValueError:
        return text
    return text if not math.isfinite(number) else int(number) if number.is_integer() else number


def _label(text: str) -> str:
    return text[:80]


def _version(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){0,3}", text):
        raise UsageError(f"{quoted(text)} is no version. Write it as 580.178.04.")
    return text


def _bus_id(text: str) -> BusId:
    typed = BusPattern.parse(text)
    if typed is None:
        raise UsageError(f"{quoted(text)} is no PCI bus ID. Write it as 0000:af:00.0.")
    return BusId.of(typed.domain or 0, typed.bus, typed.device, typed.function or 0)


def _uuid(prefix: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        found = re.fullmatch(rf"(?:{prefix.lower()}-)?({_UUID})", text.lower())
        if found is None:
            raise UsageError(f"{quoted(text)} is no whole UUID. Leave it out to have one made up.")
        return f"{prefix}-{found[1]}"

    return parse

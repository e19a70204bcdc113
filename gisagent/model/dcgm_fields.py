"""The values of DCGM's fields that a user has named, and that have no row in our table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

EntityKind = Literal[
    "node", "card", "instance", "card_link", "switch", "switch_link", "cpu", "cpu_core", "connectx"
]


@dataclass(frozen=True)
class Entity:
    """What a value belongs to."""

    kind: EntityKind
    # A card's UUID, or DCGM's ID of a switch, a CPU or a network adapter.
    device: str = ""
    # Within that device: NVML's ID of a MIG GPU instance, or the number of a link or a core.
    part: int | None = None


NODE = Entity("node")


@dataclass(frozen=True)
class NamedValues:
    """Everything is keyed by the field's name, as the user spelt it."""

    # In DCGM's units, without blanks.
    values: Mapping[Entity, Mapping[str, float | str]] = field(default_factory=dict)
    # The fields whose values are text.
    texts: frozenset[str] = frozenset()
    # The fields of which a MIG instance has a value of its own.
    per_instance: frozenset[str] = frozenset()
    # Why a field is not read, as the end of a sentence that starts with its name.
    skipped: Mapping[str, str] = field(default_factory=dict)

"""PCI addresses, which every source spells differently."""

import re
from dataclasses import dataclass

_SPELLING = re.compile(
    r"(?:pci[:@]\s*)?(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-7]))?"
)


class BusId(str):
    """A whole PCI address in its one spelling, ``0000:af:00.0``. Build it with `parse`."""

    __slots__ = ()

    @classmethod
    def of(cls, domain: int, bus: int, device: int, function: int = 0) -> "BusId":
        return cls(f"{domain:04x}:{bus:02x}:{device:02x}.{function:x}")

    @classmethod
    def parse(cls, text: str) -> "BusId | None":
        """A source's address. Sources always give the domain; people may not (`BusPattern`)."""
        typed = BusPattern.parse(text)
        if typed is None or typed.domain is None:
            return None
        return cls.of(typed.domain, typed.bus, typed.device, typed.function or 0)

    @property
    def numbers(self) -> tuple[int, ...]:
        """Domain, bus, device and function: the key for PCI order."""
        return tuple(int(part, 16) for part in re.split(r"[:.]", self))


@dataclass(frozen=True)
class BusPattern:
    """An address as typed, perhaps without its domain or function."""

    domain: int | None
    bus: int
    device: int
    function: int | None

    @classmethod
    def parse(cls, text: str) -> "BusPattern | None":
        found = _SPELLING.fullmatch(text.strip().lower())
        if found is None:
            return None
        domain, bus, device, function = found.groups()
        return cls(
            None if domain is None else int(domain, 16),
            int(bus, 16),
            int(device, 16),
            None if function is None else int(function),
        )

    def matches(self, bus_id: BusId) -> bool:
        typed = (self.domain, self.bus, self.device, self.function)
        return all(a is None or a == b for a, b in zip(typed, bus_id.numbers, strict=True))

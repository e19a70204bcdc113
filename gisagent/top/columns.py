"""The columns of readings, one row each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gisagent.sources.fields import FIELDS
from gisagent.util.words import UNKNOWN, percent

_GIB = 2**30


@dataclass(frozen=True)
class Column:
    title: str
    # On a screen of 80 columns, with the gap before it.
    width: int
    style: str
    # The fields that can give its value. The first that is known counts.
    fields: tuple[str, ...]
    number: Callable[[float], str]
    # The values of the lowest and of the highest bar. A field's name stands for its reading.
    bottom: float = 0
    top: float | str = 1

    @property
    def key(self) -> str:
        return self.fields[0]

    @property
    def per_slice(self) -> bool:
        return FIELDS[self.fields[-1]].per_slice

    def value(self, values: Mapping[str, float]) -> float | None:
        for name in self.fields:
            if name in values:
                return values[name]
        return None

    def text(self, values: Mapping[str, float]) -> str:
        if (value := self.value(values)) is None:
            return UNKNOWN
        limit = values.get(self.top) if isinstance(self.top, str) else None
        return self.number(value) + (f"/{self.number(limit)}" if limit else "")


def _gibibytes(size: float) -> str:
    return f"{size / _GIB:.{0 if size >= 99.95 * _GIB else 1}f}"


_whole = "{:.0f}".format

# Under MIG the driver gives no utilization. The graphics engine's activity measures the same.
LOAD = Column("load", 10, "green", ("utilization_ratio", "graphics_activity_ratio"), percent)
MEMORY = Column("mem GiB", 11, "blue", ("memory_used_bytes",), _gibibytes, top="memory_total_bytes")
POWER = Column("power W", 10, "magenta", ("power_watts",), _whole, top="power_limit_watts")
TEMPERATURE = Column("temp", 7, "magenta", ("temperature_celsius",), "{:.0f}°C".format, 20, 95)
SM = Column("SM", 7, "green", ("sm_activity_ratio",), percent)
TENSOR = Column("tensor", 7, "green", ("tensor_activity_ratio",), percent)
COLUMNS = (LOAD, MEMORY, POWER, TEMPERATURE, SM, TENSOR)

"""Parses the options of a stress run. It needs no driver."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gisagent.stress.worker.builtin.units import UNITS
from gisagent.util import parsers
from gisagent.util.durations import parse_duration
from gisagent.util.errors import UsageError
from gisagent.util.text import quoted, suggestion

DTYPES = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8")
INJECTABLE = ("flip", "nan", "repeat", "memory")
MAX_SIZE = 131_072

_DTYPE_ALIASES = {
    **dict.fromkeys(("double", "float64"), "fp64"),
    **dict.fromkeys(("float", "single", "float32"), "fp32"),
    **dict.fromkeys(("half", "float16"), "fp16"),
    "bfloat16": "bf16",
    "float8": "fp8",
}
_MEMORY = re.compile(r"([0-9]{1,15}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})\s*(%?)")


@dataclass(frozen=True)
class Memory:
    """How much memory to test: a share of free memory, or bytes. With neither, the default."""

    share: float | None = None
    size: int | None = None

    @property
    def none(self) -> bool:
        return 0 in (self.share, self.size)


@dataclass(frozen=True)
class LoadPlan:
    # 0 runs until interrupted.
    duration: float = 60.0
    dtype: str | None = None
    size: int | None = None
    memory: Memory = field(default_factory=Memory)
    # The share of the load's time that goes to the memory test.
    memory_time: float = 0.005
    utilization: float | None = None
    power: float | None = None
    max_temp: float | None = None
    inject_fault: str | None = None
    # Empty for all.
    units: tuple[str, ...] = ()
    seed: int | None = None
    pulse: bool = False
    # For `diag`: test all the free memory, and in at least so many passes.
    all_memory: bool = False
    memory_passes: int = 0

    @property
    def paced(self) -> bool:
        return self.utilization is not None or self.power is not None or self.pulse

    @property
    def torch_option(self) -> str | None:
        """An option that only torch can follow, if one was given."""
        return f"--dtype {self.dtype}" if self.dtype else "--size" if self.size else None

    @property
    def builtin_option(self) -> str | None:
        in_an_sm = (self.inject_fault or "").startswith("sm:")
        return "--units" if self.units else "--inject-fault sm" if in_an_sm else None


def parse_plan(*, fp16: bool = False, pulse: bool = False, **typed: str | None) -> LoadPlan:
    """Build a plan from option strings, keyed by option name. None means not given."""
    values: dict[str, Any] = {}
    for name, text in typed.items():
        if text is not None:
            key, parse = _OPTIONS[name]
            try:
                values[key] = parse(text.strip().lower())
            except UsageError as error:
                raise UsageError(f"--{name.replace('_', '-')}: {error}") from None
    if fp16 and values.setdefault("dtype", "fp16") != "fp16":
        raise UsageError(f"--fp16 contradicts --dtype {values['dtype']}. Give one of them.")
    if "utilization" in values and "power" in values:
        raise UsageError("--util and --power cannot both be held. Give one of them.")
    if values.get("utilization") == 1:
        del values["utilization"]
    plan = LoadPlan(**values, pulse=pulse)
    if pulse and (plan.utilization or plan.power):
        raise UsageError("--pulse swings between idle and full load. Leave out --util and --power.")
    faulty_unit = (plan.inject_fault or "").split(":")[2:]
    if faulty_unit and plan.units and faulty_unit[0] not in plan.units:
        raise UsageError(f"--inject-fault needs {faulty_unit[0]} to run. Add it to --units.")
    if plan.dtype == "fp8" and (plan.size or 0) % 16:
        raise UsageError("fp8 needs a --size that is a multiple of 16. Try 8192.")
    if plan.inject_fault == "memory" and plan.memory.none:
        raise UsageError("--inject-fault memory needs a memory test. Leave out --memory 0.")
    return plan


def _dtype(text: str) -> str:
    name = text.removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DTYPES:
        raise UsageError(f"there is no type {quoted(text)}. {suggestion(name, DTYPES)}")
    return name


def _unit(text: str) -> str:
    name = re.sub(r"[-\s]+", "_", text.strip())
    if name not in UNITS:
        raise UsageError(f"there is no unit {quoted(text)}. {suggestion(name, UNITS)}")
    return name


def _units(text: str) -> tuple[str, ...]:
    words = re.findall(r"[^,;\s]+", text)
    if not words:
        raise UsageError(f"name at least one of {', '.join(UNITS)}.")
    named = {_unit(word) for word in words if word != "all"}
    return () if "all" in words else tuple(unit for unit in UNITS if unit in named)


def _seed(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) >= 2**32:
        raise UsageError(f"{quoted(text)} is not a seed. Give a whole number below {2**32}.")
    return int(text)


def _fault(text: str) -> str:
    if found := re.fullmatch(r"sm\s*:\s*([0-9]{1,6})\s*:(.+)", text):
        return f"sm:{int(found[1])}:{_unit(found[2])}"
    if text not in INJECTABLE:
        kinds = ", ".join(INJECTABLE)
        raise UsageError(
            f"{quoted(text)} is not known. Write {kinds} or sm:N:UNIT, as in sm:5:fp32."
        )
    return text


def _size(text: str) -> int:
    size = parsers.count(text)
    if not 1 <= size <= MAX_SIZE:
        raise UsageError(f"{size} is not valid. Give a side from 1 to {MAX_SIZE}, such as 8192.")
    return size


def _memory(text: str) -> Memory:
    found = _MEMORY.fullmatch(text)
    if found:
        number, unit = float(found[1]), found[2]
        if unit == "%" and number <= 100:
            return Memory(share=number / 100)
        # A bare 1 or 50 could be a share, a percentage, MiB or GiB.
        if not unit and number < 1:
            return Memory(share=number)
    else:
        with contextlib.suppress(UsageError):
            return Memory(size=parsers.size(text))
    raise UsageError(
        f"{quoted(text)} is neither a percentage nor a size. "
        "Write it as 50%, 0.5, 8G or 512M; 0 for none."
    )


def _measure(low: float, high: float, unit: str, per: float = 1) -> Callable[[str], float]:
    def parse(text: str) -> float:
        return parsers.number(low, high)(re.sub(rf"(?:{unit})\Z", "", text[:64])) / per

    return parse


_OPTIONS: dict[str, tuple[str, Callable[[str], object]]] = {
    "duration": ("duration", parse_duration),
    "dtype": ("dtype", _dtype),
    "size": ("size", _size),
    "memory": ("memory", _memory),
    "memory_time": ("memory_time", _measure(0, 99, "%", 100)),
    "util": ("utilization", _measure(1, 100, "%", 100)),
    "power": ("power", _measure(1, 5_000, "w|watts?")),
    "max_temp": ("max_temp", _measure(1, 150, "°?c")),
    "inject_fault": ("inject_fault", _fault),
    "units": ("units", _units),
    "seed": ("seed", _seed),
}

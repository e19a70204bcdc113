"""Parses the user's selection of GPUs. It needs no driver."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gisagent.model.bus_id import BusPattern
from gisagent.util.errors import UsageError
from gisagent.util.text import quoted, suggestion

MAX_ITEMS = 1_024


@dataclass(frozen=True)
class Numbering:
    title: str
    flags: tuple[str, ...]
    metavar: str = "N"
    # The optional prefix of an index, as in "cuda:0".
    prefix: str = "gpu"


# The keys are the fields of `Indices`, plus the bus ID and the UUID.
NUMBERINGS = {
    "torch": Numbering("torch index", ("--pytorch", "--torch"), prefix="cuda:"),
    "cuda": Numbering("CUDA index", ("--cuda",), prefix="cuda:"),
    "nvml": Numbering("NVML index", ("--nvml",)),
    "nvidia_smi": Numbering("nvidia-smi index", ("--nvidia-smi",)),
    "dcgm": Numbering("DCGM ID", ("--dcgm-id",)),
    "minor": Numbering("device minor", ("--minor",), prefix="/dev/nvidia"),
    "slurm": Numbering("Slurm index", ("--slurm",)),
    "bus_id": Numbering("PCI bus ID", ("--pci",), "BUS"),
    "uuid": Numbering("UUID", ("--uuid",), "UUID"),
}
_KINDS = {
    **{kind: kind for kind in NUMBERINGS},
    **{flag[2:].replace("-", "_"): kind for kind, n in NUMBERINGS.items() for flag in n.flags},
}
_RANGE = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")
_UUID = re.compile(r"(?:gpu-?|mig-?|mig-gpu-)?[0-9a-f][0-9a-f-]{0,39}(?:/[0-9]+/[0-9]+)?")


def parse_kind(name: str) -> str:
    """The numbering that a selector's name or a key of ``index`` stands for."""
    key = name.strip().lower().lstrip("-").replace("-", "_")
    if key not in _KINDS:
        hint = suggestion(key, (kind.replace("_", "-") for kind in _KINDS))
        raise UsageError(f"there is no numbering called {quoted(name)}. {hint}")
    return _KINDS[key]


@dataclass(frozen=True)
class Selector:
    """(numbering, value) pairs in the order requested. Empty means all GPUs that CUDA sees."""

    items: tuple[tuple[str, int | str], ...] = ()
    # Instead of items: an existing DCGM group's ID or name, which `jobs.selection` looks up.
    dcgm_group: str | None = None

    def __post_init__(self) -> None:
        if self.items and self.dcgm_group is not None:
            raise UsageError("--use-dcgm-group selects the GPUs itself. Leave out other selectors.")

    def __bool__(self) -> bool:
        return bool(self.items) or self.dcgm_group is not None

    @classmethod
    def parse(cls, typed: Mapping[str, Iterable[object]]) -> "Selector":
        """Parse the values given for each numbering, such as ``{"torch": ["0,2", "4-5"]}``."""
        items: list[tuple[str, int | str]] = []
        for name, values in typed.items():
            kind = parse_kind(name)
            for value in values:
                words = str(value).replace(";", ",").strip().removesuffix(",").split(",")
                for word in words:
                    items += ((kind, item) for item in _parse_word(kind, word.strip()))
                    if len(items) > MAX_ITEMS:
                        raise _too_many(kind)
        return cls(tuple(items))


def _parse_word(kind: str, word: str) -> Iterable[int | str]:
    numbering = NUMBERINGS[kind]
    if kind == "bus_id":
        if BusPattern.parse(word):
            return [word]
        example = "0000:af:00.0 or af:00"
    elif kind == "uuid":
        if _UUID.fullmatch(word.lower()):
            return [word]
        example = "GPU-3f1c9a52, or its first digits"
    else:
        found = _RANGE.fullmatch(word.lower().removeprefix(numbering.prefix).strip())
        numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if len(numbers) > MAX_ITEMS:
            raise _too_many(kind)
        if numbers:
            return numbers
        example = "0, 0,2 or 0-2"
    raise UsageError(
        f"{numbering.flags[0]}: {quoted(word)} is no {numbering.title}. Write it as {example}."
    )


def _too_many(kind: str) -> UsageError:
    return UsageError(
        f"{NUMBERINGS[kind].flags[0]} names over {MAX_ITEMS} GPUs. `gisagent list` shows them all."
    )

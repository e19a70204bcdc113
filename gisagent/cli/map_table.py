"""Renders the GPU map as a table that highlights differences in numbering."""

import os
import re
import shutil
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gisagent.mapping.allocation import short_name
from gisagent.mapping.select import has_no_driver
from gisagent.model.gpu_map import Gpu, GpuMap, state_sentence, usual_number
from gisagent.util.text import printable
from gisagent.util.words import shortened

_COLUMNS = {
    "nvidia_smi": "nvidia-smi",
    "nvml": "NVML",
    "cuda": "CUDA",
    "torch": "torch",
    "dcgm": "DCGM",
    "minor": "/dev",
    "slurm": "Slurm",
}
_SOURCES = {**_COLUMNS, "minor": "device files"}
_DIFFERS, _OURS = "*", ">"
# Also for a pipe: under srun, one leads to the user's terminal.
_USUAL_WIDTH = 80


@dataclass(frozen=True)
class _Layout:
    brand: bool = True
    gap: int = 2
    domain: bool = True
    # The most characters of a UUID and of a name.
    uuid: int = 12
    name: int = 96


# Each step adds to those before it.
_NARROWER: tuple[dict[str, Any], ...] = (
    {},
    {"brand": False},
    {"gap": 1},
    {"domain": False},
    {"uuid": 8},
    *({"name": length} for length in range(30, 12, -1)),
    {"uuid": 0},
)


def map_table(gpu_map: GpuMap, ours: Collection[Gpu] | None = None) -> str:
    """``ours``: the caller's allocation. It is marked, unless it is the whole node."""
    width = shutil.get_terminal_size((_USUAL_WIDTH, 24)).columns
    runnable = [gpu for gpu in gpu_map.devices() if not gpu.mig_enabled]
    marked = ours if ours and len(ours) < len(runnable) else ()
    table = _fitted(gpu_map, marked, width) if gpu_map else ["No GPU was found."]
    up, down = _sources(gpu_map)
    sentences = [*_problems(gpu_map), *gpu_map.notes]
    if ours is not None and not ours and gpu_map:
        sentences.append("None of these GPUs is yours to use.")
    lines = [
        f"{gpu_map.host}{' (simulated)' if gpu_map.simulated else ''}",
        *table,
        "",
        *([f"{_OURS} yours to use"] if marked else []),
        *_differences(gpu_map, width),
        *_wrapped(sentences, width),
        *_packed("Sources:", up or ["none"], ",", width),
        *_wrapped(down, width),
    ]
    # Without a driver, the error that follows says what to do.
    text = "\n".join(map(printable, lines[:2] if has_no_driver(gpu_map) else lines))
    if not os.isatty(1) or os.environ.get("NO_COLOR"):
        return text
    return _coloured(text, len(table))


def aligned(rows: Sequence[Sequence[str]], gap: int = 2) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(" " * gap).join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _fitted(gpu_map: GpuMap, marked: Collection[Gpu], width: int) -> list[str]:
    """The table in the first layout that fits. No layout loses an index or a state."""
    kinds = [k for k in _COLUMNS if k != "slurm" or any(g.index.slurm is not None for g in gpu_map)]
    layout = _Layout()
    for change in _NARROWER:
        layout = replace(layout, **change)
        header = ["PCI bus ID" if layout.domain else "PCI bus", "Name"]
        header += [*(_COLUMNS[kind] for kind in kinds), *["UUID"] * bool(layout.uuid), "State"]
        rows = [header, *(_row(gpu_map, gpu, kinds, layout) for gpu in gpu_map.devices())]
        lines = aligned(rows, layout.gap)
        if marked:
            marks = [" ", *(_OURS if gpu in marked else " " for gpu in gpu_map.devices())]
            lines = [f"{mark} {line}" for mark, line in zip(marks, lines, strict=True)]
        if max(map(len, lines)) <= width:
            break
    return lines


def _row(gpu_map: GpuMap, gpu: Gpu, kinds: list[str], layout: _Layout) -> list[str]:
    numbers = []
    for kind in kinds:
        number = getattr(gpu.index, kind)
        differs = number is not None and usual_number(gpu_map.card_of(gpu)) not in (None, number)
        blank = "" if gpu.parent_uuid and kind not in ("cuda", "torch") else "-"
        numbers.append(blank if number is None else f"{number}{_DIFFERS if differs else ''}")
    where = "" if gpu.parent_uuid else gpu.bus_id or "unknown"
    if not layout.domain and all((card.bus_id or "0000:").startswith("0000:") for card in gpu_map):
        where = where.removeprefix("0000:")
    name = (gpu.name or "unknown").removeprefix("NVIDIA ") if layout.brand else short_name(gpu)
    if gpu.parent_uuid:
        name = f"  MIG {gpu.profile or 'slice'}"
    uuid = [(gpu.uuid or "unknown")[: layout.uuid]] if layout.uuid else []
    return [where, shortened(printable(name), layout.name), *numbers, *uuid, gpu.state]


def _differences(gpu_map: GpuMap, width: int) -> list[str]:
    examples = []
    for kind in ("torch", "dcgm", "minor", "slurm", "nvml"):
        pairs = [
            (getattr(g.index, kind), usual_number(gpu_map.card_of(g))) for g in gpu_map.devices()
        ]
        if unlike := sorted(p for p in pairs if None not in p and p[0] != p[1]):
            spelling = {"torch": "cuda:", "minor": "/dev/nvidia"}.get(kind, f"{_COLUMNS[kind]} ")
            examples.append(f"{spelling}{unlike[0][0]} = nvidia-smi {unlike[0][1]}")
    if examples:
        return _packed(f"{_DIFFERS} differs from nvidia-smi's number:", examples, ";", width)
    if any(len(set(gpu.index.to_json().values()) - {None}) > 1 for gpu in gpu_map):
        return ["The numberings differ."]  # On cards that nvidia-smi gives no number.
    return ["The known numberings agree."] if len(gpu_map) > 1 else []


def _packed(start: str, items: Sequence[str], separator: str, width: int) -> list[str]:
    """A sentence that lists ``items``, in lines that break only between them."""
    lines = [start]
    for item in [*(item + separator for item in items[:-1]), f"{items[-1]}."]:
        if len(lines[-1]) + 1 + len(item) > width:
            lines.append(" ")
        lines[-1] += f" {item}"
    return lines


def _wrapped(sentences: Sequence[str], width: int) -> list[str]:
    if not os.isatty(1) and "COLUMNS" not in os.environ:
        return list(sentences)  # Whole, for grep and for logs.
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return [line for sentence in sentences for line in wrapper.wrap(printable(sentence))]


def _problems(gpu_map: GpuMap) -> list[str]:
    return [
        *(state_sentence(card) for card in gpu_map if card.state != "ok"),
        *(f"Conflict: {conflict.message}." for conflict in gpu_map.conflicts),
    ]


def _sources(gpu_map: GpuMap) -> tuple[list[str], list[str]]:
    """The sources that answered, and a sentence for each that has something to say."""
    up, remarks = [], []
    for name, status in gpu_map.sources.items():
        if status.state == "up":
            mode = f"({status.mode.replace('_', ' ')})" if status.mode else None
            version = None if name == "minor" else status.version
            up.append(" ".join(filter(None, (_SOURCES[name], version, mode))))
        if status.state != "up" or status.reason:
            reason = f": {status.reason.rstrip('.')}" if status.reason else ""
            remarks.append(f"{_SOURCES[name]} {status.state}{reason}.")
    return up, remarks


def _coloured(text: str, table_lines: int) -> str:
    lines = text.split("\n")
    lines[1] = f"\x1b[1m{lines[1]}\x1b[0m"
    for number in range(2, table_lines + 1):
        line = re.sub(r"(?<= )[0-9]+\*", "\x1b[1;33m\\g<0>\x1b[0m", lines[number])
        lines[number] = re.sub(r"(lost|unresponsive)$", "\x1b[1;31m\\g<0>\x1b[0m", line)
    return "\n".join(lines)

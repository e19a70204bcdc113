"""Renders the GPU map as a table that highlights differences in numbering."""

import os
import re
from collections.abc import Sequence

from gisagent.model.gpu_map import Gpu, GpuMap, state_sentence, usual_number
from gisagent.util.text import printable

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
_DIFFERS = "*"


def map_table(gpu_map: GpuMap) -> str:
    kinds = [k for k in _COLUMNS if k != "slurm" or any(g.index.slurm is not None for g in gpu_map)]
    rows = [_row(gpu, gpu_map.card_of(gpu), kinds) for gpu in gpu_map.devices()]
    header = ["PCI bus ID", "Name", *(_COLUMNS[kind] for kind in kinds), "UUID", "State"]
    lines = [f"{gpu_map.host}{' (simulated)' if gpu_map.simulated else ''}"]
    table = aligned([header, *rows]) if rows else ["No GPU was found."]
    remarks = [*_differences(gpu_map), *_problems(gpu_map), *gpu_map.notes, *_sources(gpu_map)]
    text = "\n".join(map(printable, [*lines, *table, "", *remarks]))
    if not os.isatty(1) or os.environ.get("NO_COLOR"):
        return text
    return _coloured(text, len(table))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _row(gpu: Gpu, card: Gpu, kinds: list[str]) -> list[str]:
    numbers = []
    for kind in kinds:
        number = getattr(gpu.index, kind)
        differs = number is not None and usual_number(card) not in (None, number)
        blank = "" if gpu.parent_uuid and kind not in ("cuda", "torch") else "-"
        numbers.append(blank if number is None else f"{number}{_DIFFERS if differs else ''}")
    where = "" if gpu.parent_uuid else gpu.bus_id or "unknown"
    name = f"  MIG {gpu.profile or 'slice'}" if gpu.parent_uuid else gpu.name or "unknown"
    return [where, name.removeprefix("NVIDIA "), *numbers, (gpu.uuid or "unknown")[:12], gpu.state]


def _differences(gpu_map: GpuMap) -> list[str]:
    differing: dict[str, str] = {}
    for kind in ("torch", "dcgm", "minor", "slurm", "nvml"):
        pairs = [
            (getattr(g.index, kind), usual_number(gpu_map.card_of(g))) for g in gpu_map.devices()
        ]
        if unlike := sorted(p for p in pairs if None not in p and p[0] != p[1]):
            spelling = {"torch": "cuda:", "minor": "/dev/nvidia"}.get(kind, f"{_COLUMNS[kind]}'s ")
            differing[kind] = f"{spelling}{unlike[0][0]} is its GPU {unlike[0][1]}"
    if differing:
        return [f"{_DIFFERS} differs from nvidia-smi's number: {'; '.join(differing.values())}."]
    if any(len(set(gpu.index.to_json().values()) - {None}) > 1 for gpu in gpu_map):
        return ["The numberings differ."]  # On cards that nvidia-smi gives no number.
    return ["The known numberings agree."] if len(gpu_map) > 1 else []


def _problems(gpu_map: GpuMap) -> list[str]:
    return [
        *(state_sentence(card) for card in gpu_map if card.state != "ok"),
        *(f"Conflict: {conflict.message}." for conflict in gpu_map.conflicts),
    ]


def _sources(gpu_map: GpuMap) -> list[str]:
    up, remarks = [], []
    for name, status in gpu_map.sources.items():
        if status.state == "up":
            mode = f"({status.mode.replace('_', ' ')})" if status.mode else None
            version = None if name == "minor" else status.version
            up.append(" ".join(filter(None, (_SOURCES[name], version, mode))))
        if status.state != "up" or status.reason:
            reason = f": {status.reason.rstrip('.')}" if status.reason else ""
            remarks.append(f"{_SOURCES[name]} {status.state}{reason}.")
    return [f"Sources: {', '.join(up) or 'none'}.", *remarks]


def _coloured(text: str, table_lines: int) -> str:
    lines = text.split("\n")
    lines[1] = f"\x1b[1m{lines[1]}\x1b[0m"
    for number in range(2, table_lines + 1):
        line = re.sub(r"(?<= )[0-9]+\*", "\x1b[1;33m\\g<0>\x1b[0m", lines[number])
        lines[number] = re.sub(r"(lost|unresponsive)$", "\x1b[1;31m\\g<0>\x1b[0m", line)
    return "\n".join(lines)

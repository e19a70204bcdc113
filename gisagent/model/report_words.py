"""How reports name GPUs and write quantities."""

from collections import Counter
from collections.abc import Sequence

from gisagent.model.report import Placement

UNKNOWN = "-"


def gpu_labels(gpus: Sequence[Placement], *, with_host: bool | None = None) -> list[str]:
    """``GPU 1`` by nvidia-smi's number, or by bus ID where tasks each saw their own GPU 0."""
    numbers = [g.index.nvml if g.index.nvidia_smi is None else g.index.nvidia_smi for g in gpus]
    uses = Counter((gpu.host, number) for gpu, number in zip(gpus, numbers, strict=True))
    renumbered = {
        host for (host, number), count in uses.items() if count > 1 and number is not None
    }
    if with_host is None:
        with_host = len({gpu.host for gpu in gpus}) > 1
    labels = []
    for gpu, number in zip(gpus, numbers, strict=True):
        if gpu.parent_uuid:
            uuid = gpu.uuid or "MIG"
            label = f"MIG {uuid[8:16]}/{uuid.partition('/')[2]}" if "/" in uuid else uuid[:12]
        elif number is None or gpu.host in renumbered:
            label = f"GPU {(gpu.bus_id or gpu.uuid or '?').removeprefix('0000:')}"
        else:
            label = f"GPU {number}"
        labels.append(f"{gpu.host} {label}" if with_host else label)
    return labels


def scaled(value: float | None, unit: str, base: int = 1000) -> str:
    """Three or four figures and a prefix: ``7.78 kJ``, ``1.02 GiB``."""
    if value is None:
        return UNKNOWN
    power = 0
    while abs(value) >= base - 0.5 and power < 6:
        value, power = value / base, power + 1
    prefix = " kMGTPE"[power].strip()
    if base == 1024 and power:
        prefix = f"{prefix.upper()}i"
    places = 0 if abs(value) >= 99.95 or not value else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{places}f} {prefix}{unit}"


def size(value: float | None) -> str:
    return scaled(value, "B", 1024)


def percent(ratio: float | None) -> str:
    """Only nothing is 0%, and only everything is 100%."""
    if ratio is None:
        return UNKNOWN
    return "<1%" if 0 < ratio <= 0.005 else ">99%" if 0.995 <= ratio < 0.9995 else f"{ratio:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24:,} d {hours % 24} h"
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {rest:02} s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def some(names: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest

"""The labels of GPUs in reports."""

from collections import Counter
from collections.abc import Sequence

from gisagent.model.report import Placement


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

"""An XID, as a value. What it means is in `gisagent.health.xids`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from gisagent.model.gpu_map import Gpu


@dataclass(frozen=True, slots=True)
class XidKind:
    """A code and what came with it. It holds no free text, so a flood is one kind with a count."""

    code: int
    # The MIG instances that it names. None: all of them.
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    # Whether the kernel's line says Fatal or Nonfatal. None if it says neither, or was not read.
    fatal: bool | None = None
    # XID 154's new recovery action, as NVML numbers it.
    recovery: int | None = None
    # For an SXid, the NVSwitch's bus ID. Its codes are not those of XIDs.
    switch: str | None = None

    def concerns(self, gpu: Gpu) -> bool:
        """Whether it is charged to ``gpu``, which is its card or a slice of that card."""
        return not gpu.parent_uuid or (
            self.gpu_instance_id in (None, gpu.gpu_instance_id)
            and self.compute_instance_id in (None, gpu.compute_instance_id)
        )


def new_xids(before: Mapping[XidKind, int], now: Mapping[XidKind, int]) -> dict[XidKind, int]:
    """Those that came between two counts, the latest last."""
    return {kind: new for kind, count in now.items() if (new := count - before.get(kind, 0)) > 0}


def by_code(counts: Mapping[XidKind, int]) -> dict[int, int]:
    """The counts of XIDs, without SXids."""
    codes: Counter[int] = Counter()
    for kind, count in counts.items():
        if not kind.switch:
            codes[kind.code] += count
    return dict(codes)

"""Counts XIDs from NVML and from the kernel's log, each once."""

import math
import re
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence

from gisagent.model.bus_id import BusId
from gisagent.model.gpu_map import GpuMap
from gisagent.model.snapshot import Listening
from gisagent.model.xid import XidKind
from gisagent.sources.machine import Machine
from gisagent.sources.xid_lines import parse_xid_line

_MAX_UNPAIRED = 10_000
# For each card, and for the switches. Beyond it, the kind that came longest ago is dropped.
MAX_KINDS = 256
_MIG_MONITOR = "/proc/driver/nvidia/capabilities/mig/monitor"


class XidCounts:
    """Its dictionaries are replaced, never changed, because snapshots hold them."""

    def __init__(self, machine: Machine, pairing_seconds: float) -> None:
        self._machine, self._pairing_seconds = machine, pairing_seconds
        self.counts: dict[str, dict[int, int]] = {}
        self.kinds: dict[str, dict[XidKind, int]] = {}
        self.sxids: dict[XidKind, int] = {}
        self.listening: dict[str, Listening] = {}
        self._map = GpuMap()
        # A card that falls off the bus may leave the map before its last line is read.
        self._uuids: dict[BusId, str] = {}
        # The cards whose slices' XIDs NVML keeps from us.
        self._half_heard: set[str] = set()
        # The XIDs that each origin has reported and the other has not yet, with their times.
        self._unpaired: dict[tuple[str, str, int], deque[tuple[float, XidKind]]] = {}
        try:
            self._kernel_news = machine.follow_kernel_log()
            self.kernel_log_readable = True
        except OSError:
            self._kernel_news = list
            self.kernel_log_readable = False

    def follow(self, gpu_map: GpuMap) -> None:
        if gpu_map is self._map:
            return
        self._map = gpu_map
        for gpu in gpu_map:
            if gpu.bus_id and gpu.state == "hidden":
                self._uuids.pop(gpu.bus_id, None)
            elif gpu.bus_id and gpu.uuid:
                self._uuids[gpu.bus_id] = gpu.uuid
        cut = {gpu.uuid for gpu in gpu_map if gpu.uuid and gpu.mig}
        self._half_heard = cut if cut and not _may_monitor_mig(self._machine) else set()

    def read_kernel_log(self) -> None:
        if not self.kernel_log_readable:
            return
        now = time.monotonic()
        found = list(filter(None, map(parse_xid_line, self._kernel_news())))
        if sxids := [kind for _, kind in found if kind.switch]:
            self.sxids = _counted(self.sxids, sxids)
        for bus_id, uuid in self._uuids.items():
            self._add("kernel", uuid, [k for bus, k in found if bus == bus_id and not k.switch])
            # The log keeps its lines until they are read, whatever happens to the collector.
            self._heard(uuid, -math.inf, now)

    def add_from_nvml(self, uuid: str, xids: Sequence[XidKind], since: float, asked: float) -> None:
        """``since``: when this collector began to listen. Its predecessor's queue is lost."""
        if uuid not in self._half_heard:
            self._add("nvml", uuid, xids)
            self._heard(uuid, since, asked)
        elif xids:
            # These count, but there was no time in which none could be missed.
            self._add("nvml", uuid, xids)
            self._heard(uuid, math.inf, -math.inf)

    def _heard(self, uuid: str, since: float, until: float) -> None:
        heard = Listening(since, until, time.monotonic())
        self.listening = {**self.listening, uuid: heard}

    def _add(self, origin: str, uuid: str, xids: Sequence[XidKind]) -> None:
        if uuid not in self.counts:
            self.counts = {**self.counts, uuid: {}}
        if not xids:
            return
        codes, added, replaced = [], [], []
        for kind in xids:
            if (copy := self._other_copy(origin, uuid, kind)) is None:
                codes.append(kind.code)
                added.append(kind)
            elif origin == "kernel" and kind != copy:
                # The line says more than NVML's event did.
                added.append(kind)
                replaced.append(copy)
        kinds = _counted(self.kinds.get(uuid, {}), added, replaced)
        self.kinds = {**self.kinds, uuid: kinds}
        if codes:
            self.counts = {**self.counts, uuid: dict(Counter(self.counts[uuid]) + Counter(codes))}

    def _other_copy(self, origin: str, uuid: str, kind: XidKind) -> XidKind | None:
        """The same XID as the other origin reported it, if it has."""
        now = time.monotonic()
        other = "nvml" if origin == "kernel" else "kernel"
        others = self._unpaired.get((other, uuid, kind.code), deque())
        while others and now - others[0][0] > self._pairing_seconds:
            others.popleft()
        for position, (_, copy) in enumerate(others):
            instances = copy.gpu_instance_id, kind.gpu_instance_id
            if None in instances or instances[0] == instances[1]:
                del others[position]
                return copy
        own = self._unpaired.setdefault((origin, uuid, kind.code), deque(maxlen=_MAX_UNPAIRED))
        own.append((now, kind))
        return None


def _counted(
    counts: Mapping[XidKind, int], added: Sequence[XidKind], removed: Sequence[XidKind] = ()
) -> dict[XidKind, int]:
    """The new counts, with the latest kind last."""
    new = Counter(counts)
    for kind in added:
        new[kind] = new.pop(kind, 0) + 1
    return dict(list((new - Counter(removed)).items())[-MAX_KINDS:])


def _may_monitor_mig(machine: Machine) -> bool:
    """Without this capability, NVML announces only the XIDs that hit a whole card."""
    try:
        minor = re.search(rb"DeviceFileMinor: ([0-9]+)", machine.read(_MIG_MONITOR))
    except OSError:
        return False
    return minor is not None and machine.may_read(f"/dev/nvidia-caps/nvidia-cap{int(minor[1])}")

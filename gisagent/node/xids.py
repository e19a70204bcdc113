"""Counts XIDs from NVML and from the kernel's log, each once."""

import math
import re
import time
from collections import Counter, deque
from collections.abc import Iterable

from gisagent.model.bus_id import BusId
from gisagent.model.gpu_map import GpuMap
from gisagent.model.snapshot import Listening
from gisagent.sources.machine import Machine

# Under MIG the instance follows the address: "(PCI:0000:01:00 GPU-I:05): 94".
_KERNEL_LINE = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:.]+)(?: [^)]*)?\): ([0-9]{1,4})\b")
_MAX_UNPAIRED = 10_000


class XidCounts:
    def __init__(self, machine: Machine, pairing_seconds: float) -> None:
        self._pairing_seconds = pairing_seconds
        self.counts: dict[str, dict[int, int]] = {}
        self.last: dict[str, int] = {}
        self.listening: dict[str, Listening] = {}
        # When each origin reported an XID that the other has not reported yet.
        self._unpaired: dict[tuple[str, str, int], deque[float]] = {}
        try:
            self._kernel_news = machine.follow_kernel_log()
            self.kernel_log_readable = True
        except OSError:
            self._kernel_news = list
            self.kernel_log_readable = False

    def read_kernel_log(self, gpu_map: GpuMap) -> None:
        if not self.kernel_log_readable:
            return
        now = time.monotonic()
        lines = filter(None, map(_KERNEL_LINE.search, self._kernel_news()))
        found = [(BusId.parse(line[1]), int(line[2])) for line in lines]
        for gpu in gpu_map:
            if gpu.uuid and gpu.state != "hidden":
                self._add("kernel", gpu.uuid, [code for bus, code in found if bus == gpu.bus_id])
                # The log keeps its lines until they are read, whatever happens to the collector.
                self._heard(gpu.uuid, -math.inf, now)

    def add_from_nvml(self, uuid: str, codes: Iterable[int], since: float, asked: float) -> None:
        """``since``: when this collector began to listen. Its predecessor's queue is lost."""
        self._add("nvml", uuid, codes)
        self._heard(uuid, since, asked)

    def _heard(self, uuid: str, since: float, until: float) -> None:
        heard = Listening(since, until, time.monotonic())
        self.listening = {**self.listening, uuid: heard}

    def _add(self, origin: str, uuid: str, codes: Iterable[int]) -> None:
        if uuid not in self.counts:
            self.counts = {**self.counts, uuid: {}}
        if new := [code for code in codes if not self._paired(origin, uuid, code)]:
            # New dictionaries, so that a snapshot that was handed out never changes.
            self.counts = {**self.counts, uuid: dict(Counter(self.counts[uuid]) + Counter(new))}
            self.last = {**self.last, uuid: new[-1]}

    def _paired(self, origin: str, uuid: str, code: int) -> bool:
        now = time.monotonic()
        others = self._unpaired.get(("nvml" if origin == "kernel" else "kernel", uuid, code))
        while others:
            if now - others.popleft() <= self._pairing_seconds:
                return True
        self._unpaired.setdefault((origin, uuid, code), deque(maxlen=_MAX_UNPAIRED)).append(now)
        return False

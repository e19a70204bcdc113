"""Reads XID errors from NVML's events. On Linux the driver queues each event for us."""

import time
from typing import Any

from gisagent.model.xid import XidKind

_XID_EVENT = 0x8
_NO_INSTANCE = 0xFFFFFFFF
# The most events read in one round, in case of a flood.
_MAX_EVENTS = 1_000


class XidEvents:
    """One card's XID events. We poll, because waiting on an event set blocks other calls."""

    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml = nvml
        try:
            self._set = nvml.nvmlEventSetCreate()
            nvml.nvmlDeviceRegisterEvents(handle, _XID_EVENT, self._set)
        except nvml.NVMLError:
            self._set = None
        self.since = time.monotonic()

    def take(self) -> tuple[XidKind, ...] | None:
        """The XIDs since the last call. None if the card cannot announce them."""
        if self._set is None:
            return None
        xids: list[XidKind] = []
        try:
            while len(xids) < _MAX_EVENTS:
                event = self._nvml.nvmlEventSetWait(self._set, 0)
                instances = event.gpuInstanceId, event.computeInstanceId
                part, compute = (None if n == _NO_INSTANCE else n for n in instances)
                xids.append(XidKind(event.eventData, part, compute))
        except self._nvml.NVMLError as error:
            # NVML reports an empty queue as a timeout. Any other error says nothing of the queue.
            if error.value != self._nvml.NVML_ERROR_TIMEOUT and not xids:
                return None
        return tuple(xids)

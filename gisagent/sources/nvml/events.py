"""Reads XID errors from NVML's events. On Linux the driver queues each event for us."""

import contextlib
import time
from typing import Any

_XID_EVENT = 0x8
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

    def take(self) -> tuple[int, ...] | None:
        """The XIDs since the last call. None if the card does not support events."""
        if self._set is None:
            return None
        codes: list[int] = []
        # NVML reports an empty queue as a timeout error.
        with contextlib.suppress(self._nvml.NVMLError):
            while len(codes) < _MAX_EVENTS:
                codes.append(self._nvml.nvmlEventSetWait(self._set, 0).eventData)
        return tuple(codes)

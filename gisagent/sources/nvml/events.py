"""XID errors, as NVML announces them. On Linux the driver queues each one for us."""

import contextlib
from typing import Any

_XID_EVENT = 0x8
# A storm is taken this many to a round.
_MOST = 1_000


class XidEvents:
    """One card's. They are polled: a thread that waits on an event set blocks others' calls."""

    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml = nvml
        try:
            self._set = nvml.nvmlEventSetCreate()
            nvml.nvmlDeviceRegisterEvents(handle, _XID_EVENT, self._set)
        except nvml.NVMLError:
            self._set = None

    def take(self) -> tuple[int, ...] | None:
        """The XIDs since the call before; None if the card cannot announce any."""
        if self._set is None:
            return None
        codes: list[int] = []
        # An empty queue is the error "timeout".
        with contextlib.suppress(self._nvml.NVMLError):
            while len(codes) < _MOST:
                codes.append(self._nvml.nvmlEventSetWait(self._set, 0).eventData)
        return tuple(codes)

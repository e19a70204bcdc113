"""Exchanges JSON lines with the parent, and exits when the parent dies."""

from __future__ import annotations

import ctypes
import json
import os
import queue
import signal
import sys
import threading
from typing import Any, Callable

PR_SET_PDEATHSIG = 1


class Channel:
    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self.orders: queue.Queue[dict[str, Any]] = queue.Queue()

    def send(self, event: str, **values: Any) -> None:
        self._write(json.dumps({"event": event, **values}) + "\n")

    def receive(self, timeout: float | None = None) -> dict[str, Any] | None:
        try:
            return self.orders.get(timeout=timeout)
        except queue.Empty:
            return None


def open_to_parent() -> Channel:
    # The kernel's signal reaches a worker that is stuck in the driver; the end of stdin
    # covers a parent that died before this line, or that started us through a wrapper.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # Slurm signals every process of a job. The parent decides how a run ends.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What libraries print must not land among the replies.
    replies.write("\n")  # Ends any partial line printed by a site's start-up script.
    channel = Channel(replies.write)

    def listen() -> None:
        try:
            for line in sys.stdin:
                channel.orders.put(json.loads(line))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    return channel

"""Exchanges JSON lines with the parent, and exits when the parent dies."""

from __future__ import annotations

import ctypes
import json
import os
import queue
import signal
import sys
import threading
from typing import Callable, get_args

from .protocol import Order, Reply, to_line

PR_SET_PDEATHSIG = 1
_ORDERS = {kind.__name__: kind for kind in get_args(Order)}


class Channel:
    def __init__(self, write: Callable[[str], object]) -> None:
        self._write, self._writing = write, threading.Lock()
        self.orders: queue.Queue[Order] = queue.Queue()

    def send(self, reply: Reply) -> None:
        with self._writing:
            self._write(to_line(reply))

    def receive(self, timeout: float | None = None) -> Order | None:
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
                values = json.loads(line)
                channel.orders.put(_ORDERS[values.pop("message")](**values))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    return channel

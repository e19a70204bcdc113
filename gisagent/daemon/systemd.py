"""Readiness and the watchdog, by systemd's notification protocol (sd_notify)."""

import contextlib
import math
import os
import socket
import time


class Systemd:
    """Sends notifications to systemd. Does nothing if systemd did not start this process."""

    def __init__(self) -> None:
        # Removed from the environment, so that child processes cannot send notifications.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        limit = os.environ.pop("WATCHDOG_USEC", "")
        ours = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        watched = bool(address) and ours and limit.isdecimal() and int(limit) > 0
        self._period = int(limit) / 3e6 if watched else math.inf
        self.watchdog_due = 0.0 if watched else math.inf

    def notify(self, *assignments: str) -> None:
        if self._address:
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as channel:
                channel.sendto("\n".join(assignments).encode(), self._address)

    def feed_watchdog(self) -> None:
        """Ping the watchdog. Call it from the main loop, so that a hang causes a restart."""
        if (now := time.monotonic()) >= self.watchdog_due:
            self.watchdog_due = now + self._period
            self.notify("WATCHDOG=1")

"""Lines of JSON between a background recorder and those who started it or want it to stop."""

import contextlib
import json
import os
import select
import socket
import time
from collections import deque
from typing import Any

MAX_LINE_BYTES = 32 * 2**20

Message = dict[str, Any]


class Channel:
    """A peer that has gone is no error: sending does nothing, and ``closed`` turns true."""

    def __init__(self, reading: int, writing: int | None = None) -> None:
        self._reading = reading
        self._writing = reading if writing is None else writing
        self._unfinished = bytearray()
        self._messages: deque[Message] = deque()
        self.closed = False

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        ours, theirs = socket.socketpair()
        return cls(ours.detach()), cls(theirs.detach())

    def fileno(self) -> int:
        return self._reading

    def send(self, event: str, **details: object) -> None:
        line = memoryview(json.dumps({"event": event, **details}).encode() + b"\n")
        with contextlib.suppress(OSError):
            while line:
                line = line[os.write(self._writing, line) :]

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message; None if none comes in time, or none can come any more."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._messages and not self.closed:
            if not readable([self], None if deadline is None else deadline - time.monotonic()):
                break
            self._read()
        return self._messages.popleft() if self._messages else None

    def close(self) -> None:
        for descriptor in {self._reading, self._writing} - {-1}:
            os.close(descriptor)
        self._reading = self._writing = -1
        self.closed = True

    def _read(self) -> None:
        try:
            data = os.read(self._reading, 2**16)
        except OSError:
            data = b""
        self._unfinished += data
        self.closed = not data or len(self._unfinished) > MAX_LINE_BYTES
        if b"\n" in data:
            *lines, self._unfinished = self._unfinished.split(b"\n")
            self._messages.extend(filter(None, map(_message, lines)))


def readable(files: list[Any], timeout: float | None) -> bool:
    """Wait for any of them. Not by select, which fails on a high descriptor."""
    waiting = select.poll()
    for file in files:
        waiting.register(file, select.POLLIN)
    return bool(waiting.poll(None if timeout is None else max(timeout, 0) * 1_000))


def _message(line: bytes | bytearray) -> Message | None:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        # srun and a site's task prolog write lines of their own.
        return None
    return message if isinstance(message, dict) and "event" in message else None

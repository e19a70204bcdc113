"""Typed messages between processes: each is a dataclass, sent as one line of JSON."""

import contextlib
import json
import os
import select
import socket
import time
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from gisagent.util.typed_json import decode, encode

MAX_LINE_BYTES = 32 * 2**20

T = TypeVar("T")


class Channel:
    """A peer that has gone is no error: sending does nothing, and ``closed`` turns true."""

    def __init__(self, reading: int, writing: int | None = None) -> None:
        self._reading = reading
        self._writing = reading if writing is None else writing
        self._unfinished = bytearray()
        self._lines: deque[bytearray] = deque()
        self.closed = False

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        ours, theirs = socket.socketpair()
        return cls(ours.detach()), cls(theirs.detach())

    def fileno(self) -> int:
        return self._reading

    def send(self, message: object, skipped: Collection[str] = ()) -> None:
        """``skipped``: attributes to leave out, at any depth."""
        data = {"event": _event(type(message)), **encode(message, skipped)}
        line = memoryview(json.dumps(data).encode() + b"\n")
        with contextlib.suppress(OSError):
            while line:
                line = line[os.write(self._writing, line) :]

    def receive(self, kinds: Iterable[type[T]], timeout: float | None = None) -> T | None:
        """The next message of these kinds; None if none comes in time, or none can come any more.

        Other lines are passed over: srun and a site's task prolog write lines of their own.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        by_event = {_event(kind): kind for kind in kinds}
        while True:
            while self._lines:
                with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError):
                    data = json.loads(self._lines.popleft())
                    message: T = _message(by_event[data["event"]], data)
                    return message
            remaining = None if deadline is None else deadline - time.monotonic()
            if self.closed or not readable([self], remaining):
                return None
            self._read()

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
            self._lines.extend(lines)


def readable(files: list[Any], timeout: float | None) -> bool:
    """Wait for any of them. Not by select, which fails on a high descriptor."""
    waiting = select.poll()
    for file in files:
        waiting.register(file, select.POLLIN)
    return bool(waiting.poll(None if timeout is None else max(timeout, 0) * 1_000))


def _message(kind: Any, data: dict[str, Any]) -> Any:
    known = {name: data[name] for name in kind.__dataclass_fields__ if name in data}
    # A message of plain values needs no decoder, whose import would delay a job's start.
    nested = any(isinstance(value, dict | list) for value in known.values())
    return decode(kind, known) if nested else kind(**known)


def _event(kind: type) -> str:
    return kind.__name__.lower()

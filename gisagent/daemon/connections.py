"""Serves a listening socket so that no client can block another.

`http.server` and `asyncio` are avoided: both load OpenSSL and more, several megabytes that a daemon
without TLS never needs.
"""

import contextlib
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable

from gisagent.daemon.log import Log, describe_fault

MAX_CONNECTIONS = 256
REQUEST_SECONDS = 10
REPLY_SECONDS = 30

# Wraps an accepted socket if needed (TLS), and returns it with a key that identifies the client.
Admit = Callable[[socket.socket], tuple[socket.socket, object]]


class TooLongError(Exception):
    """A request exceeded the size limit."""


class Connections:
    """One thread per connection. At the limit, the client with the most loses its oldest."""

    def __init__(
        self,
        listener: socket.socket,
        admit: Admit,
        serve: Callable[[socket.socket], None],
        log: Log,
    ) -> None:
        self._listener, self._admit, self._serve, self._log = listener, admit, serve, log
        self._clients: dict[socket.socket, object] = {}
        self._lock = threading.Lock()
        # An evicted connection's thread needs a moment to end, hence the margin.
        self._threads = threading.Semaphore(2 * MAX_CONNECTIONS)
        self._closed = False

    def start(self, after: Callable[[], object]) -> None:
        """Accept in the background once ``after`` returns. Until then, clients queue."""

        def run() -> None:
            after()
            while not self._closed:
                self._accept()

        threading.Thread(target=run, name="accept", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        try:
            accepted = self._listener.accept()[0]
        except OSError:
            # Closed, or out of descriptors.
            with self._lock:
                self._evict()
            time.sleep(0.01)
            return
        try:
            connection, client = self._admit(accepted)
        except OSError:
            accepted.close()
            return
        self._threads.acquire()
        with self._lock:
            if len(self._clients) >= MAX_CONNECTIONS:
                self._evict()
            self._clients[connection] = client
        try:
            threading.Thread(target=self._run, args=[connection], daemon=True).start()
        except RuntimeError:
            # The service manager's task limit is lower than our connection limit.
            self._forget(connection)
            with self._lock:
                self._evict()

    def _evict(self) -> None:
        for busiest, _ in Counter(self._clients.values()).most_common(1):
            oldest = next(key for key, client in self._clients.items() if client == busiest)
            del self._clients[oldest]
            _hang_up(oldest)

    def _run(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(REQUEST_SECONDS)
            self._serve(connection)
        except OSError as error:
            self._log("debug", f"a connection ended early: {error}")
        except Exception as error:
            self._log("error", f"a request failed: {describe_fault(error)}")
        finally:
            self._forget(connection)

    def _forget(self, connection: socket.socket) -> None:
        with self._lock:
            self._clients.pop(connection, None)
            connection.close()
        self._threads.release()


def receive(connection: socket.socket, ends: tuple[bytes, ...], max_bytes: int) -> bytes:
    """Read until one of ``ends`` arrives, with one timeout for the whole request."""
    deadline = time.monotonic() + REQUEST_SECONDS
    data = b""
    while not any(end in data for end in ends):
        if len(data) >= max_bytes:
            raise TooLongError
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (chunk := connection.recv(min(4_096, max_bytes - len(data)))):
            raise ConnectionResetError("the client left before its request ended")
        data += chunk
    return data


def send(connection: socket.socket, *parts: bytes) -> None:
    """Send the reply, and wait briefly for the client to close."""
    connection.settimeout(REPLY_SECONDS)
    for part in parts:
        connection.sendall(part)
    # Closing with input unread sends a reset, which can overtake the reply.
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        connection.settimeout(0.5)
        for _ in range(64):
            if not connection.recv(16_384):
                break


def _hang_up(connection: socket.socket) -> None:
    # Avoid SSLSocket.shutdown, which removes the TLS layer while another thread is reading.
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)

"""A service object that lives in a child process, because drivers hang and crash."""

import contextlib
import itertools
import pickle
import signal
import socket
import threading
from concurrent.futures import Future
from typing import Any

from gisagent.node import spawn
from gisagent.util.errors import UnavailableError
from gisagent.util.limits import NO_THREAD
from gisagent.util.processes import ends


class ChildDiedError(UnavailableError):
    """The child ended before it answered."""


class Child:
    """Builds ``service`` ("module:Class") from ``arguments`` in a fresh interpreter.

    Calls in one lane run in order on that lane's thread, so a call that never returns blocks its
    lane alone. A `GisagentError` crosses as itself, any other exception as an `UnavailableError`.
    The child ignores the signals that a terminal or a scheduler sends to a whole job; when its
    parent closes it or dies, it calls the service's ``close`` and exits.
    """

    def __init__(self, service: str, *arguments: object) -> None:
        self._socket, self._process = spawn.take(service)
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._ended = False
        self._send(arguments)
        try:
            threading.Thread(target=self._receive, name=service, daemon=True).start()
        except RuntimeError:
            self.close(grace=0)
            self._socket.close()
            raise OSError(NO_THREAD) from None

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        """Whether it still takes calls."""
        return not self._ended

    @property
    def gone(self) -> bool:
        """Whether the process has really ended: one stuck in the driver outlives SIGKILL."""
        return self._process.poll() is not None

    @property
    def stopped(self) -> bool:
        """Whether a signal or a debugger has stopped it, so that no call can return."""
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/stat", "rb") as stat:
            return stat.read().rpartition(b") ")[2][:1] in (b"T", b"t") and not self.gone
        return False

    def submit(self, lane: str, method: str, *arguments: object) -> Future[Any]:
        """Start a call. The caller sets the deadline, and adds nothing to a lane that is stuck."""
        future: Future[Any] = Future()
        with self._lock:
            if self._ended:
                future.set_exception(ChildDiedError("the collector process has ended"))
                return future
            number = next(self._numbers)
            self._waiting[number] = future
            self._send((number, lane, method, arguments))
        return future

    def close(self, grace: float = 0.5) -> None:
        """Let the service close for ``grace`` seconds, then kill it."""
        self._ended = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        if not ends(self._process, grace):
            self._process.kill()
            ends(self._process, 0.5)

    def _send(self, message: object) -> None:
        # If the child has died, the receiving thread fails the calls that wait.
        with contextlib.suppress(OSError):
            self._socket.sendall(pickle.dumps(message), socket.MSG_NOSIGNAL)

    def _receive(self) -> None:
        # Leave every signal to the threads of the program that we run in.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with (
            contextlib.suppress(OSError, EOFError, pickle.UnpicklingError),
            self._socket.makefile("rb") as replies,
        ):
            while True:
                number, result, error = pickle.load(replies)
                future = self._waiting.pop(number)
                if future.set_running_or_notify_cancel():
                    future.set_exception(error) if error else future.set_result(result)
        with self._lock:
            self._ended = True
            self._socket.close()
        while self._waiting:
            future = self._waiting.popitem()[1]
            if future.set_running_or_notify_cancel():
                future.set_exception(ChildDiedError("the collector process crashed"))

"""Running calls that may never return, and waiting for them with a timeout."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from gisagent.util.errors import UnavailableError
from gisagent.util.limits import NO_THREAD

T = TypeVar("T")


def in_background(call: Callable[..., T], *arguments: Any) -> Future[T]:
    """Run a call on a new thread: the interpreter would wait at exit for a pool's workers."""
    future: Future[T] = Future()

    def run(future: Future[T]) -> None:
        try:
            future.set_result(call(*arguments))
        except Exception as error:
            future.set_exception(error)
            del future  # The error holds this frame, which would make a cycle.

    try:
        threading.Thread(target=run, args=(future,), daemon=True).start()
    except RuntimeError:
        future.set_exception(UnavailableError(NO_THREAD))
    return future


def finishes(future: Future[Any], deadline: float) -> bool:
    """Wait until the monotonic ``deadline`` at most."""
    try:
        future.exception(max(0, deadline - time.monotonic()))
    except futures.TimeoutError:
        return False
    return True


class SerialExecutor:
    """Runs calls in order on one thread. Unlike an executor's, a stuck one lets us exit."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._name = name
        self._lock = threading.Lock()
        self._last: Future[Any] | None = None

    @property
    def waiting(self) -> int:
        return self._calls.qsize()

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._last is None:
                try:
                    threading.Thread(target=self._work, name=self._name, daemon=True).start()
                except RuntimeError:
                    future.set_exception(UnavailableError(NO_THREAD))
                    return future
            self._last = future
            self._calls.put((future, call))
        return future

    def within(self, seconds: float, call: Callable[[], T]) -> T | None:
        """The call's result; None if it takes too long, and at once while one before is stuck."""
        if not self.busy:
            with contextlib.suppress(futures.TimeoutError):
                return self.submit(call).result(seconds)
        return None

    def drain(self, seconds: float) -> None:
        if self._last is not None:
            futures.wait([self._last], seconds)

    def close(self) -> None:
        """End the thread after the calls that wait. Submit nothing more."""
        self._calls.put(None)

    def _work(self) -> None:
        while work := self._calls.get():
            future, call = work
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            del work, future, call

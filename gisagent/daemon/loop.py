"""The daemon's main loop: samples the GPUs at each interval, and serves requests in between."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import Any

from gisagent.daemon.agent import Agent
from gisagent.daemon.systemd import Systemd
from gisagent.node.control import Peer
from gisagent.util.errors import UnavailableError

MAX_WAITING_PER_USER = 64
SLOW_WORK_SECONDS = 25

Call = tuple[Future[object], str, dict[str, Any], Peer]


class Loop:
    def __init__(self, agent: Agent, systemd: Systemd) -> None:
        self._agent, self._systemd = agent, systemd
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._waiting: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._stopping = False

    def run(self, after_round: Callable[[], None]) -> None:
        interval = self._agent.settings.interval
        due = time.monotonic()
        while not self._stopping:
            if time.monotonic() >= due:
                self._agent.take_round()
                after_round()
                # After a slow round, do not try to catch up.
                due = max(due + interval, time.monotonic() + interval / 10)
            self._systemd.feed_watchdog()
            wait = min(due, self._systemd.watchdog_due) - time.monotonic()
            try:
                call = self._calls.get(timeout=max(wait, 0))
            except queue.Empty:
                continue
            if call is not None:
                future, op, arguments, peer = call
                try:
                    future.set_result(self._agent.operate(op, arguments, peer))
                except Exception as error:
                    future.set_exception(error)

    def stop(self) -> None:
        """Stop the loop. Safe to call from a signal handler."""
        self._stopping = True
        self._calls.put(None)

    def operate(self, op: str, arguments: dict[str, Any], peer: Peer) -> object:
        """Run a request on the loop and wait for its result. Called from other threads."""
        with self._lock:
            if self._waiting[peer.uid] >= MAX_WAITING_PER_USER:
                raise UnavailableError("the daemon is busy with your other requests. Try again.")
            self._waiting[peer.uid] += 1
        future: Future[object] = Future()
        result = None
        try:
            self._calls.put((future, op, arguments, peer))
            result = future.result()
            # Work that waits for the disk or for DCGM is awaited here, off the loop.
            return result.result(SLOW_WORK_SECONDS) if isinstance(result, Future) else result
        except FutureTimeoutError:
            raise UnavailableError("the daemon's disk or DCGM is slow. Try again.") from None
        finally:
            # A future holds its error, and that this frame: the cycle would keep the request.
            del future, result
            with self._lock:
                self._waiting -= Counter([peer.uid])

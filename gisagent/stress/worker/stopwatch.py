"""A clock that stands still while the process does."""

import threading
import time

TICK_SECONDS = 0.05
# As long as the work that a card may have queued. A longer gap between ticks is a suspension.
LONGEST_GAP_SECONDS = 0.25


class Stopwatch:
    """Neither SIGSTOP nor a frozen cgroup tells a process how long it stood still."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen, self._seconds = time.monotonic(), 0.0
        threading.Thread(target=self._tick, daemon=True).start()

    def __call__(self) -> float:
        with self._lock:
            before, self._seen = self._seen, time.monotonic()
            self._seconds += min(self._seen - before, LONGEST_GAP_SECONDS)
            return self._seconds

    def _tick(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            self()

"""Holding a utilisation or a power by feedback on the measured value."""

from collections import deque

MIN_DUTY = 0.002
# The driver averages what it reports over up to a second, so a reading answers the duty of
# the last second rather than the latest one.
READING_SECONDS = 1.0
SETTLE_SECONDS = 0.6


class DutyControl:
    """Finds the share of time to work at which a reading meets ``target``.

    The reading rises from about ``idle`` with no work to about ``full`` with no rest. Those two
    only set how fast the target is reached, not where the reading ends up.
    """

    def __init__(self, target: float, idle: float, full: float) -> None:
        self._target, self._idle = target, idle
        self._span = max(full - idle, full / 10)
        self.duty = _clamp((target - idle) / self._span)
        # (when it ended, how long it lasted, duty)
        self._history: deque[tuple[float, float, float]] = deque()

    def update(self, seconds: float, reading: float | None) -> float:
        """The duty from now on, given a reading taken ``seconds`` into the load."""
        elapsed = seconds - (self._history[-1][0] if self._history else 0.0)
        if elapsed <= 0:
            return self.duty
        self._history.append((seconds, elapsed, self.duty))
        while self._history[0][0] <= seconds - READING_SECONDS:
            self._history.popleft()
        if reading is None or seconds < READING_SECONDS:
            return self.duty
        covered = sum(lasted for _, lasted, _ in self._history)
        applied = sum(lasted * duty for _, lasted, duty in self._history) / covered
        slope = min(max((reading - self._idle) / applied, self._span / 2), self._span * 4)
        wanted = applied + (self._target - reading) / slope
        self.duty = _clamp(self.duty + (wanted - self.duty) * min(1.0, elapsed / SETTLE_SECONDS))
        return self.duty


def _clamp(duty: float) -> float:
    return min(1.0, max(MIN_DUTY, duty))

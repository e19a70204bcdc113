"""A feedback controller that holds a target utilization or power."""

from collections import deque

MIN_DUTY = 0.002
# The driver averages over up to a second, so a reading reflects the duty cycle of the last second,
# not the current one.
READING_SECONDS = 1.0
SETTLE_SECONDS = 0.6


class DutyControl:
    """Finds the duty cycle (the share of time spent working) at which a reading meets ``target``.

    The reading is about ``idle`` at duty 0 and about ``full`` at duty 1. These estimates affect
    only how fast the controller converges, not its final value.
    """

    def __init__(self, target: float, idle: float, full: float) -> None:
        self._target, self._idle = target, idle
        self._span = max(full - idle, full / 10)
        self.duty = _clamp((target - idle) / self._span)
        # (when it ended, how long it lasted, duty)
        self._history: deque[tuple[float, float, float]] = deque()

    def update(self, seconds: float, reading: float | None) -> float:
        """The new duty cycle, given a reading taken ``seconds`` after the load began."""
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

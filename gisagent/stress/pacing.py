"""Thins out a stream of readings."""


class Every:
    """Picks readings ``seconds`` apart from a quicker stream, without drifting."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next: float | None = None

    def due(self, now: float) -> bool:
        # Readings that come at this very pace jitter around it.
        if self._next is not None and now < self._next - min(self._seconds / 4, 0.05):
            return False
        behind = self._next is None or now - self._next > self._seconds
        self._next = (now if behind or self._next is None else self._next) + self._seconds
        return True

"""When each running job's record is written."""

from itertools import cycle
from weakref import WeakKeyDictionary

from gisagent.records.totals.running import SLACK_SECONDS

CHECKPOINT_SECONDS = 8
# A crash costs a record 10 s at most, and the write needs some of them.
LONGEST_GAP_SECONDS = 9.5


class CheckpointSchedule:
    """Jobs take turns: if those that begin together were written together, a scrape would wait."""

    def __init__(self, interval: float) -> None:
        # The next chance may be too late. It is a round away, or two short ones: a record waits
        # for the energy counter.
        next_chance = max(interval, min(2 * interval, SLACK_SECONDS))
        self._longest = max(LONGEST_GAP_SECONDS - next_chance, CHECKPOINT_SECONDS / 2)
        self._turns = cycle(range(CHECKPOINT_SECONDS, 0, -1))
        # Each job's next turn, and when it was last written.
        self._times: WeakKeyDictionary[object, tuple[float, float]] = WeakKeyDictionary()

    def has_come(self, job: object, now: float) -> bool:
        """Whether it is time to write the job."""
        turn, written = self._times.get(job, (now, now))
        return now >= turn or now - written >= self._longest

    def is_due(self, job: object, now: float) -> bool:
        """Like `has_come`, but if true, the job counts as written."""
        if not self.has_come(job, now):
            return False
        turn = self._times[job][0] if job in self._times else now + next(self._turns)
        if now >= turn:
            # It keeps its turn however late this is, or the jobs would drift into one round.
            turn += ((now - turn) // CHECKPOINT_SECONDS + 1) * CHECKPOINT_SECONDS
        self._times[job] = turn, now
        return True

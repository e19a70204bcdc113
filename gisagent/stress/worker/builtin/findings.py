"""What the unit test has covered, and the wrong results that it has found."""

from __future__ import annotations

from collections import Counter
from typing import Mapping

from ..protocol import UnitCount, WrongLane
from .answers import is_right
from .layout import LANES
from .schedule import Task, Turn
from .units import UNITS
from .vote import Difference, GroupVote, Vote, result_bits

MAX_FAULTS = 32
# So that one bad SM does not crowd out another.
MAX_FAULTS_OF_A_PART = 4


class Findings:
    def __init__(self, sms: int, not_tested: Mapping[str, str | None]) -> None:
        """`not_tested` has every unit that was asked for, with the reason if it cannot run."""
        self._sms, self._not_tested = sms, not_tested
        self.visited: dict[str, set[int | None]] = {unit: set() for unit in not_tested}
        self._checks: Counter[str] = Counter()
        self._wrong: Counter[str] = Counter()
        self.faults: list[WrongLane] = []
        self.unproven: str | None = None

    def add(self, turn: Turn, vote: Vote) -> None:
        for task, group in zip(turn.tasks, vote.groups):
            # Its checksums would all be 0, and agree.
            if not group.report.terms:
                raise RuntimeError(f"the kernel has no code for {task.unit}")
            self.visited[task.unit].update(vote.sms)
            self._checks[task.unit] += len(vote.sms)
            self._wrong[task.unit] += len(group.dissent)
            for differences in group.dissent:
                for difference in differences:
                    self._keep(task.unit, turn.seed, difference)
            if task.question and not self.unproven:
                self.unproven = _wrong_answer(task, group, turn.seed)

    def counts(self) -> tuple[UnitCount, ...]:
        return tuple(
            UnitCount(
                unit,
                len(self.visited[unit] - {None}),
                self._sms,
                self._checks[unit],
                self._wrong[unit],
                reason,
            )
            for unit, reason in self._not_tested.items()
        )

    def _keep(self, unit: str, seed: int, difference: Difference) -> None:
        sm, thread, expected, got, words = difference
        lanes = [fault.lane for fault in self.faults if (fault.unit, fault.sm) == (unit, sm)]
        warp, lane = divmod(thread, LANES)
        if (
            len(self.faults) < MAX_FAULTS
            and len(lanes) < MAX_FAULTS_OF_A_PART
            and lane not in lanes
        ):
            texts = (f"{bits:#0{2 + 8 * words}x}" for bits in (expected, got, expected ^ got))
            self.faults.append(WrongLane(unit, sm, warp, lane, seed, *texts))


def _wrong_answer(task: Task, group: GroupVote, seed: int) -> str | None:
    assert task.question
    examiner, words = UNITS[task.unit].examiner, group.report.result_words
    answer = examiner.answer(task.question, group.report.terms)
    results = enumerate(result_bits(group.agreed or b""))
    pairs = {(bits[:words], tuple(answer[thread % LANES])) for thread, bits in results}
    if all(is_right(got, right, examiner.exact) for got, right in pairs):
        return None
    return f"its SMs agree on a wrong {task.unit} result, whose answer is known (seed {seed})"

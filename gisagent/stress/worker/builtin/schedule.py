"""What each launch of the unit test does. Its seed decides that, so a seed replays a launch."""

from __future__ import annotations

import random
from typing import NamedTuple, Sequence

from .answers import Question
from .arithmetic import RANGES
from .layout import GROUPS, Group, Operand
from .units import ALONE, NUMBERS, UNITS, operand_masks

SEEDS = 1 << 32


class Task(NamedTuple):
    """The work of one group of warps."""

    unit: str
    values: str
    question: Question | None = None

    def as_group(self, steps: int) -> Group:
        if self.question:
            steps, masks = 1, [(0, fixed) for fixed in self.question]
        else:
            masks = operand_masks(self.unit, self.values)
        operands = (Operand(_halves(drawn), _halves(fixed)) for drawn, fixed in masks)
        return Group(NUMBERS[self.unit], steps, *operands)


class Turn(NamedTuple):
    seed: int
    # The unit under test; None for a launch of known answers.
    subject: str | None
    tasks: list[Task]


class Schedule:
    """A lap gives each unit one launch, and then asks each for a known answer.

    Few units reach the power limit alone. So half of the warps run the `heater`, the unit that
    draws the most, while the other half run the unit under test.
    """

    def __init__(self, units: Sequence[str]) -> None:
        self._units = units
        self.heater = next((unit for unit in ("tensor_fp16", "fp32") if unit in units), None)
        together = [unit for unit in units if unit != ALONE]
        self._asked = [together[n : n + GROUPS] for n in range(0, len(together), GROUPS)]
        self._asked += [[ALONE]] if ALONE in units else []
        self.lap = len(units) + len(self._asked)

    def asks(self, seed: int) -> bool:
        return seed % SEEDS % self.lap >= len(self._units)

    def turn(self, seed: int) -> Turn:
        seed %= SEEDS
        lap, position = divmod(seed, self.lap)
        values, units = RANGES[lap % len(RANGES)], self._units
        if self.asks(seed):
            asked, draw = (
                (self._asked[position - len(units)] * GROUPS)[:GROUPS],
                random.Random(seed),
            )
            tasks = [Task(unit, values, UNITS[unit].examiner.ask(draw, values)) for unit in asked]
            return Turn(seed, None, tasks)
        subject = Task(units[position], values)
        # Small operands switch few bits, and draw less power.
        other = Task(self.heater, "normal") if self.heater and subject.unit != ALONE else subject
        # The halves change places, since each thread has its own part of shared memory.
        first_half, second_half = (other, subject) if lap % 2 else (subject, other)
        return Turn(seed, subject.unit, [first_half, first_half, second_half, second_half])


def _halves(bits: int) -> tuple[int, int]:
    return bits & 0xFFFFFFFF, bits >> 32

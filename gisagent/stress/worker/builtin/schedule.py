"""What each launch of the unit test does. Its seed decides that, so a seed replays a launch."""

from __future__ import annotations

import random
from typing import NamedTuple, Sequence

from .answers import Question
from .arithmetic import RANGES, Masks
from .layout import COMMON_WORDS, GROUPS, Group, Operand
from .units import BOTH_PIPES, HEATER, NUMBERS, ROUTINES, UNITS, operand_masks

SEEDS = 1 << 32
# In one of so many laps, fp16 runs alone. No factor in common with the groups or the ranges.
BOTH_PIPES_LAPS = 3


class Task(NamedTuple):
    """The work of one group of warps."""

    routine: str
    values: str
    question: Question | None = None

    @property
    def unit(self) -> str:
        return ROUTINES[self.routine]

    def as_group(self, steps: int) -> Group:
        operands = (Operand(_halves(drawn), _halves(fixed)) for drawn, fixed in self._masks())
        return Group(NUMBERS[self.routine], 1 if self.question else steps, *operands)

    def common_operands(self, seed: int) -> list[int]:
        """Right operands for all threads, 64 bits each."""
        draw, (drawn, fixed) = random.Random(seed), self._masks()[1]
        return [draw.getrandbits(64) & drawn | fixed for _ in range(COMMON_WORDS // 2)]

    def _masks(self) -> list[Masks]:
        if self.question:
            return [(0, fixed) for fixed in self.question]
        return operand_masks(self.unit, self.values)


class Turn(NamedTuple):
    seed: int
    # The unit under test; None for a launch of known answers.
    subject: str | None
    tasks: list[Task]


class Schedule:
    """A lap gives each unit one launch, and then asks each for a known answer.

    Few units reach the power limit alone. So half of the warps run the `heater`, the unit that
    draws the most. A quarter run the unit whose turn it is, and a quarter the one from half a lap
    away: beside the heater, a unit gets through nearly as much with one group of warps as with two.
    """

    def __init__(self, units: Sequence[str]) -> None:
        # Units of one kind draw alike. Spread over the lap, they keep the card's power steady.
        self._units = [unit for start in range(4) for unit in units[start::4]]
        self.heater = next((unit for unit in ("tensor_fp16", "fp32") if unit in units), None)
        heated = [unit for unit in self._units if self.heater and unit != self.heater]
        half = len(heated) // 2
        self._partners = dict(zip(heated, heated[half:] + heated[:half]))
        together = [unit for unit in units if unit != "fp16"]
        self._asked = [together[n : n + GROUPS] for n in range(0, len(together), GROUPS)]
        self._asked += [[BOTH_PIPES]] if "fp16" in units else []
        self.lap = len(units) + len(self._asked)

    def asks(self, seed: int) -> bool:
        return seed % SEEDS % self.lap >= len(self._units)

    def turn(self, seed: int) -> Turn:
        seed %= SEEDS
        lap, position = divmod(seed, self.lap)
        # Ranges draw unlike power too, so each lap has all of them.
        values, units = RANGES[(lap + position) % len(RANGES)], self._units
        if self.asks(seed):
            asked, draw = (
                (self._asked[position - len(units)] * GROUPS)[:GROUPS],
                random.Random(seed),
            )
            # Only some laps ask, and in all of those it could be the same range's turn.
            values = draw.choice(RANGES)
            questions = {r: UNITS[ROUTINES[r]].examiner.ask(draw, values) for r in asked}
            return Turn(seed, None, [Task(r, values, questions[r]) for r in asked])
        unit = units[position]
        if unit == "fp16" and lap % BOTH_PIPES_LAPS == 0:
            return Turn(seed, unit, [Task(BOTH_PIPES, values)] * GROUPS)
        # Small operands switch few bits, and draw less power.
        if self.heater == unit:
            heat = Task(unit, "normal")
        elif self.heater:
            heat = Task(HEATER if self.heater == ROUTINES[HEATER] else self.heater, "normal")
        else:
            heat = Task(unit, values)
        tasks = [heat, heat, Task(unit, values), Task(self._partners.get(unit, unit), values)]
        # The groups take turns, since each thread has its own part of shared memory.
        return Turn(seed, unit, [tasks[(n - lap) % GROUPS] for n in range(GROUPS)])


def _halves(bits: int) -> tuple[int, int]:
    return bits & 0xFFFFFFFF, bits >> 32

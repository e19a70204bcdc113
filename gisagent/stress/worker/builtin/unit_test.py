"""Runs every unit on every SM, in launches of a set length, and has the SMs vote on each."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from typing import Iterator, Sequence

from ..errors import UnsupportedError
from ..faults import Fault
from ..protocol import UnitTotals
from .findings import Findings
from .gpu import QUEUE_DEPTH, Gpu
from .layout import EVERY_SM, GROUP_THREADS, GROUPS, THREADS, Injection, Launch
from .schedule import Schedule, Turn
from .units import BOTH_PIPES, NUMBERS, UNITS, why_not
from .vote import Vote, count_votes

# Units draw unlike power. The longer their turns, the further the mean falls below the limit.
LAUNCH_SECONDS = 0.002
# The host needs almost a millisecond for each launch. The longest still lets a desktop move.
SHORTEST_LAUNCH_SECONDS, LONGEST_LAUNCH_SECONDS = 0.001, 0.016
# Of a burst's time, the card's: under the first it waited for the host, and over the second not.
STARVED, FED = 0.85, 0.93
# A shorter burst cannot show that: on any host the card waits for its first launch and its last
# vote. Such a load is not meant to hold the limit, so it spares the host with longer launches.
SHORT_BURST_SECONDS = 4 * LONGEST_LAUNCH_SECONDS
# Known answers leave the card almost idle, so it works this long between them.
QUESTIONS_SECONDS = 0.1
# A launch starts with one step, and grows by at most this factor until it is long enough.
GROWTH, WARM_UP_LAPS = 64, 3
MAX_STEPS = 1 << 24
SIGN, NAN = 1 << 31, 0xFFFFFFFF
INJECTION_TRIES = 20


def dtype_of(unit: str) -> str:
    """The name under which a unit's speed is reported. It is not comparable with torch's."""
    return "builtin_" + unit


class UnitTest:
    step_seconds = SHORTEST_LAUNCH_SECONDS

    def __init__(self, gpu: Gpu, units: Sequence[str], seed: int, fault: Fault) -> None:
        """With no `units`, it tests all. On return each has run on every SM."""
        self._gpu, self._fault = gpu, fault
        reasons = {
            name: why_not(unit, gpu.name, gpu.capability, gpu.cuda_version)
            for name, unit in UNITS.items()
            if name in units or not units
        }
        self._units = [name for name, reason in reasons.items() if not reason]
        if not self._units:
            raise UnsupportedError("; ".join(f"{name}: {why}" for name, why in reasons.items()))
        self._schedule = Schedule(self._units)
        self.findings = Findings(gpu.sms, reasons)
        self._unasked_seconds, self._length = 0.0, LAUNCH_SECONDS
        # For a launch of LAUNCH_SECONDS. A unit's speed depends on the unit under test beside it.
        self._steps: dict[tuple[str | None, str], float] = {}
        self._queue: deque[tuple[Turn, Launch]] = deque()
        # FLOP/s in the launches that the heater, or the only unit, has to itself.
        self.rates: deque[float] = deque(maxlen=1_000)
        self.per_sm_clock: deque[float] = deque(maxlen=20)
        # Another choice of units would change the clocks, so its speed would not be comparable.
        self._rated = None if units else self._schedule.heater

        self._first_seed = seed
        self._seed = seed - WARM_UP_LAPS * self._schedule.lap
        # Few laps have this turn, and it too must reach its full length.
        rare = (t for t in self._turns_of("fp16", seed + 1) if t.tasks[0].routine == BOTH_PIPES)
        for _ in range(WARM_UP_LAPS):
            if "fp16" in self._units:
                self._launch(next(rare))
            self._lap()
        self.rates.clear()

    def work(self, seconds: float, *, goes_on: bool = False) -> float:
        self._inject()
        began, short = time.monotonic(), seconds < SHORT_BURST_SECONDS
        longest = max(self._length, 2 * LAUNCH_SECONDS) if short else self._length
        launches = max(1, math.ceil(seconds / longest - 1e-9))
        spent, length = 0.0, max(seconds / launches, SHORTEST_LAUNCH_SECONDS)
        while launches:
            if self._schedule.asks(self._seed) and self._unasked_seconds < QUESTIONS_SECONDS:
                self._seed += 1
                continue
            turn = self._next_turn()
            spent += self._launch(turn, seconds=length)
            if turn.subject:
                launches, self._unasked_seconds = launches - 1, self._unasked_seconds + length
            elif not self._schedule.asks(self._seed):
                self._unasked_seconds = 0.0
        spent += 0 if goes_on else self._drain()
        if not short:
            self._keep_fed(spent / (time.monotonic() - began))
        return spent

    def prove(self) -> None:
        self._inject()
        self._lap()

    def totals(self) -> UnitTotals:
        found = self.findings
        rates = sorted(self.rates) if self._rated else []
        dtype = dtype_of(self._rated) if self._rated else None
        median = rates[len(rates) // 2] if rates else None
        return UnitTotals(found.counts(), tuple(found.faults), found.unproven, dtype, median)

    def _keep_fed(self, busy: float) -> None:
        """A host that cannot keep up, as with one core for eight cards, makes longer launches."""
        if busy < STARVED:
            self._length = min(2 * self._length, LONGEST_LAUNCH_SECONDS)
        elif busy > FED:
            self._length = max(0.8 * self._length, LAUNCH_SECONDS)

    def _next_turn(self) -> Turn:
        self._seed += 1
        return self._schedule.turn(self._seed - 1)

    def _turns_of(self, unit: str, seed: int) -> Iterator[Turn]:
        return (t for t in map(self._schedule.turn, itertools.count(seed)) if t.subject == unit)

    def _lap(self) -> None:
        for _ in range(self._schedule.lap):
            self._launch(self._next_turn())
        self._drain()

    def _launch(
        self, turn: Turn, injection: Injection | None = None, seconds: float = LAUNCH_SECONDS
    ) -> float:
        """Queue it. Returns the time of an earlier launch, if it had to wait for one."""
        spent = self._collect()[0] if len(self._queue) == QUEUE_DEPTH else 0.0
        if self._fault.kind == "repeat":
            injection = Injection(EVERY_SM, self._fault.draw().randrange(THREADS), 0, SIGN)
        launch = Launch(turn.seed, 0, injection or Injection())
        # The first is longer, so that a replay gets as far as the launch that it repeats.
        seconds = 2 * LONGEST_LAUNCH_SECONDS if turn.seed == self._first_seed else seconds
        stretch = seconds / LAUNCH_SECONDS
        for group, task in enumerate(turn.tasks):
            steps = int(self._steps.get((turn.subject, task.routine), 1) * stretch)
            launch.groups[group] = task.as_group(steps | 1)  # Odd: see kernels/units.cu.
        # Where fp32 heats beside its own test, the test's range wins.
        tasks = sorted(turn.tasks, key=lambda task: task.values != "normal")
        for number, task in {NUMBERS[task.routine]: task for task in tasks}.items():
            if number < len(launch.common):
                launch.common[number][:] = task.common_operands(turn.seed)
        self._gpu.launch(launch)
        self._queue.append((turn, launch))
        return spent

    def _drain(self) -> float:
        return sum(self._collect()[0] for _ in range(len(self._queue)))

    def _collect(self) -> tuple[float, Vote]:
        turn, launch = self._queue.popleft()
        records, seconds = self._gpu.collect()
        vote, seconds = count_votes(records, turn.seed), max(seconds, 1e-6)
        self.findings.add(turn, vote)
        if not turn.subject:
            return seconds, vote
        # The cycles of a block that moved are those of two SMs' clocks.
        stayed = None not in vote.sms
        if stayed:
            self._balance(turn, launch, vote, seconds)
        if turn.subject == self._schedule.heater or len(self._units) == 1:
            work = zip(launch.groups, vote.groups)
            flops = sum(group.steps * result.report.flops_per_step for group, result in work)
            self.rates.append(flops * len(vote.sms) / seconds)
            if stayed:
                self.per_sm_clock.append(flops / max(vote.cycles, 1))
        return seconds, vote

    def _balance(self, turn: Turn, launch: Launch, vote: Vote, seconds: float) -> None:
        """Set each unit's steps so that all warps end together, after LAUNCH_SECONDS."""
        cycles = [max(group.report.cycles, 1) for group in vote.groups]
        for routine in {task.routine for task in turn.tasks}:
            own = [group for group in range(GROUPS) if turn.tasks[group].routine == routine]
            took = seconds * max(cycles[group] for group in own) / max(cycles)
            before = self._steps.get((turn.subject, routine), 1)
            factor = min(launch.groups[own[0]].steps * LAUNCH_SECONDS / took / before, GROWTH)
            # Two units that share an SM slow each other, so the last stretch is taken gently.
            factor = factor**0.5 if 0.7 < factor < 1.4 else factor
            self._steps[turn.subject, routine] = min(before * factor, MAX_STEPS)

    def _inject(self) -> None:
        if not self._fault.take("flip", "nan", "sm"):
            return
        self._drain()
        draw, (kind, *place) = self._fault.draw(), str(self._fault.kind).split(":")
        unit = place[1] if place else draw.choice(self._units)
        sms = sorted(sm for sm in self.findings.visited.get(unit, ()) if sm is not None)
        if not sms or (place and int(place[0]) not in sms):
            known = f"it runs on SMs {sms[0]} to {sms[-1]}" if sms else "it does not run here"
            raise UnsupportedError(f"--inject-fault {self._fault.kind}: {known}")
        sm = int(place[0]) if place else draw.choice(sms)

        # In the other ranges an operand can be 0, whose sign affects nothing.
        turns = self._turns_of(unit, self._seed)
        turn = next(t for t in turns if all(task.values == "normal" for task in t.tasks))
        group = draw.choice([g for g in range(GROUPS) if turn.tasks[g].unit == unit])
        thread = group * GROUP_THREADS + draw.randrange(GROUP_THREADS)
        injection = Injection(sm, thread, *((NAN, 0) if kind == "nan" else (0, SIGN)))
        for _ in range(INJECTION_TRIES):
            self._launch(turn, injection)
            if sm in self._collect()[1].sms:
                return
        raise UnsupportedError(f"--inject-fault: the driver gave SM {sm} no work")

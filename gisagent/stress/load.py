"""One GPU under stress: its duty, its totals and its outcome."""

from dataclasses import asdict
from typing import Any

from gisagent.model.report_results import StressResult, Verdict
from gisagent.model.snapshot import Snapshot
from gisagent.stress import causes
from gisagent.stress.control import DutyControl
from gisagent.stress.plan import LoadPlan
from gisagent.stress.trial import Trial
from gisagent.stress.verdict import Outcome, check_work

# The driver's power reading is a mean over the last second, and starts from an idle card.
POWER_LAG_SECONDS = 1.5
SETTLE_SECONDS = 5.0
MISSED_POINTS, MISSED_POWER_RATIO = 0.03, 0.05
# A worker speaks several times a second, so this much silence is a hang.
HANG_SECONDS = 60.0
LAST_CHECKS_SECONDS = 15.0
# The worker's clock runs on while a whole job is suspended, and ours does not.
SUSPENDED_SECONDS, SUSPENDED_RATIO = 30.0, 0.02
# The simulated card is as busy as ordered; the CPU need not be.
CPU_DUTY = 0.1


class Mean:
    def __init__(self) -> None:
        self._sum, self._count = 0.0, 0

    def add(self, value: float | None) -> None:
        if value is not None:
            self._sum += value
            self._count += 1

    @property
    def value(self) -> float | None:
        return self._sum / self._count if self._count else None


class Load:
    def __init__(self, trial: Trial, plan: LoadPlan) -> None:
        self.trial, self._plan = trial, plan
        self.totals: dict[str, Any] = {}
        # Since the load began; None before.
        self.seconds: float | None = None
        self.recent_rate: float | None = None
        self._duty = 1.0
        self._control: DutyControl | None = None
        self._reading = "power_watts" if plan.power else "utilization_ratio"
        self._began = 0.0
        self._stopping = False
        self._power, self._held = Mean(), Mean()
        self._simulated_memory_rate: float | None = None
        self._window = (0.0, 0)

    @property
    def waiting(self) -> bool:
        return self.trial.running and self.trial.ready and self.seconds is None

    @property
    def errors(self) -> int:
        totals = self.totals
        proof = bool(totals.get("unproven"))
        return int(totals.get("wrong_products", 0) + totals.get("wrong_words", 0) + proof)

    def start(self, python: str) -> None:
        """Start the worker, which prepares and then waits for `begin`."""
        trial, plan = self.trial, self._plan
        if trial.ending or not self._prepare_control():
            return
        trial.guard_temperature(plan.max_temp)
        trial.start(
            python,
            {
                **asdict(plan),
                "task": "load",
                "paced": plan.paced,
                "sharers": trial.target.memory_sharers,
                "memory_unknown": "memory_total_bytes" not in trial.values
                and not trial.gpu.memory_total_bytes,
                # The others strike under load; this one must be in the reference too.
                "fault": plan.inject_fault if plan.inject_fault == "repeat" else None,
            },
        )

    def begin(self, now: float) -> None:
        self.seconds, self._began = 0.0, now
        if self._plan.inject_fault not in (None, "repeat"):
            self.trial.order(fault=self._plan.inject_fault)
        self._order_duty()

    def stop(self) -> None:
        """An interruption: a worker under load still makes its last checks."""
        if self.seconds is None:
            self.trial.end()
        elif not self._stopping:
            self.trial.order(stop=True)
            self._stopping, self.trial.silence = True, 0.0

    def observe(self, snapshot: Snapshot) -> None:
        trial = self.trial
        trial.observe(snapshot)
        if self.seconds is None or not trial.running or self._stopping:
            return
        into = trial.sample.monotonic - self._began
        reading = trial.values.get(self._reading)
        if not self._plan.duration or into < self._plan.duration:
            if into > POWER_LAG_SECONDS:
                self._power.add(trial.values.get("power_watts"))
            if into > SETTLE_SECONDS:
                self._held.add(reading)
        if self._control:
            self._duty = self._control.update(into, reading)
        self._order_duty()

    def advance(self, elapsed: float) -> None:
        trial = self.trial
        for message in trial.replies(elapsed):
            self.totals.update(message)
            self._update_rate()
            if message["event"] == "done":
                trial.end()
        if self.seconds is None or not trial.running:
            return
        self.seconds += elapsed
        over = self._stopping or 0 < self._plan.duration < self.seconds
        slack = 10 * self.totals["product_seconds"]
        if trial.silence > (LAST_CHECKS_SECONDS if over else HANG_SECONDS) + slack:
            trial.end(causes.hung(trial.silence))

    def outcome(self) -> Outcome:
        trial, plan, totals = self.trial, self._plan, self.totals
        ending = trial.ending or self._shortfall()
        parts = [check_work(totals), *filter(None, [ending])]
        self._warn_of_missed_target()
        if totals and not totals["memory_bytes"] and not plan.memory.none:
            message = "too little of its memory was free for the memory test"
            trial.warn("memory_untested", message, "Free some memory, or lower --size.")
        if plan.inject_fault:
            message = f"a fault ({plan.inject_fault}) was injected on purpose"
            trial.warn("injected_fault", message, "To judge the card, leave out --inject-fault.")
        findings = Verdict.worst([*parts, Verdict("pass", (), tuple(trial.warnings))])
        result = self._result() if totals else None
        return Outcome(trial.gpu, findings, stress=result, comparable=not ending and trial.alone)

    def _prepare_control(self) -> bool:
        trial, plan, values = self.trial, self._plan, self.trial.values
        if plan.power and "power_watts" not in values:
            message = "skipped: it reports no power, so --power cannot be held"
            trial.end(causes.ended("inconclusive", "skipped", message, "Use --util instead."))
            return False
        if plan.power:
            full = values.get("power_limit_watts", 2 * plan.power)
            # Right after another run the reading is still that run's.
            idle = min(values["power_watts"], full / 5)
            self._control = DutyControl(plan.power, idle, full * 1.2)
        elif plan.utilization and "utilization_ratio" in values:
            self._control = DutyControl(plan.utilization, 0.0, 1.0)
        elif plan.utilization:
            self._duty = plan.utilization
            message = "it reports no utilisation, so --util was kept by the clock alone"
            trial.warn("no_feedback", message, "Read its SM activity in the report.")
        if self._control:
            self._duty = self._control.duty
        return True

    def _order_duty(self) -> None:
        self.trial.order(duty=self._duty * (CPU_DUTY if self.trial.stand_in else 1))
        self.trial.show_load(self._duty, self.totals["memory_bytes"])
        if stand_in := self.trial.stand_in:
            self.recent_rate = self._duty * stand_in.rate(self.totals["dtype"])
            self._simulated_memory_rate = stand_in.rate("memory")

    def _update_rate(self) -> None:
        seconds, flops = self.totals["seconds"], self.totals["flops"]
        if seconds - self._window[0] >= 1 and not self.trial.stand_in:
            self.recent_rate = (flops - self._window[1]) / (seconds - self._window[0])
            self._window = seconds, flops

    def _shortfall(self) -> Verdict | None:
        seconds, duration = self.totals.get("seconds", 0.0), self._plan.duration
        if not self.totals.get("products"):
            message = "it was interrupted before it did any verified work"
            return causes.ended("inconclusive", "no_work", message, "Let it run for longer.")
        watched = self.seconds or 0.0
        if seconds - watched > max(SUSPENDED_SECONDS, SUSPENDED_RATIO * duration):
            seconds = watched
        if seconds < duration:
            message = f"it was interrupted after {seconds:.0f} s of {duration:g} s"
            step = "Let it run to the end, or use --duration 0 to end it by hand."
            return causes.ended("inconclusive", "interrupted", message, step)
        return None

    def _warn_of_missed_target(self) -> None:
        plan, held = self._plan, self._held.value
        if held is None:
            return
        if plan.power and abs(held / plan.power - 1) > MISSED_POWER_RATIO:
            message = f"it drew {held:.0f} W, not the {plan.power:g} W asked for"
        elif plan.utilization and abs(held - plan.utilization) > MISSED_POINTS:
            message = f"it was {held:.0%} busy, not the {plan.utilization:.0%} asked for"
        else:
            return
        step = "Choose a target within the card's range, and leave out --size."
        self.trial.warn("target_missed", message, step)

    def _result(self) -> StressResult:
        totals, plan = self.totals, self._plan
        rate = totals["flops"] / totals["seconds"] if totals["products"] else None
        memory_rate = totals["memory_moved_bytes"] / (totals["memory_seconds"] or 1) or None
        if self.trial.stand_in:
            rate = rate and self.recent_rate
            memory_rate = memory_rate and self._simulated_memory_rate
        return StressResult(
            dtype=totals["dtype"],
            shape=tuple(totals["shape"]),
            flops_per_second=rate,
            products_checked=totals["products"],
            wrong_results=totals["wrong_products"] + bool(totals["unproven"]),
            memory_tested_bytes=totals["memory_bytes"],
            memory_bytes_per_second=memory_rate,
            memory_errors=totals["wrong_words"] if totals["memory_bytes"] else None,
            load_power_watts=self._power.value,
            target_utilization_ratio=plan.utilization,
            target_power_watts=plan.power,
            load_seconds=totals["seconds"],
            memory_passes=totals["memory_passes"],
            held_utilization_ratio=self._held.value if plan.utilization else None,
            held_power_watts=self._held.value if plan.power else None,
            max_temperature_limit_celsius=self.trial.max_temp,
        )

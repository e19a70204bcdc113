"""Controls the stress load on one GPU, and collects its totals and outcome."""

from dataclasses import asdict
from typing import Any

from gisagent.model.report_results import StressResult, Verdict
from gisagent.model.snapshot import Snapshot
from gisagent.stress import causes
from gisagent.stress.control import DutyControl
from gisagent.stress.gpu_run import GpuRun
from gisagent.stress.plan import LoadPlan
from gisagent.stress.verdict import Outcome, check_work

# The driver's power reading is a mean over the last second, and starts from an idle card.
POWER_LAG_SECONDS = 1.5
SETTLE_SECONDS = 5.0
MISSED_POINTS, MISSED_POWER_RATIO = 0.03, 0.05
# A worker reports several times a second, so this long without a message is a hang.
HANG_SECONDS = 60.0
LAST_CHECKS_SECONDS = 15.0
# While the whole job is suspended, the worker's clock keeps running and ours does not.
SUSPENDED_SECONDS, SUSPENDED_RATIO = 30.0, 0.02
# Under the simulator the card shows the full duty cycle, so the CPU can do less work.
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
    def __init__(self, gpu_run: GpuRun, plan: LoadPlan) -> None:
        self.gpu_run, self._plan = gpu_run, plan
        self.totals: dict[str, Any] = {}
        # Seconds since the load began; None before that.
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
        return self.gpu_run.running and self.gpu_run.ready and self.seconds is None

    @property
    def errors(self) -> int:
        totals = self.totals
        proof = bool(totals.get("unproven"))
        return int(totals.get("wrong_products", 0) + totals.get("wrong_words", 0) + proof)

    def start(self, python: str) -> None:
        """Start the worker, which prepares and then waits for `begin`."""
        gpu_run, plan = self.gpu_run, self._plan
        if gpu_run.ending or not self._prepare_control():
            return
        gpu_run.guard_temperature(plan.max_temp)
        gpu_run.start(
            python,
            {
                **asdict(plan),
                "task": "load",
                "paced": plan.paced,
                "sharers": gpu_run.target.memory_sharers,
                "memory_unknown": "memory_total_bytes" not in gpu_run.values
                and not gpu_run.gpu.memory_total_bytes,
                # Other faults are injected under load. "repeat" must also affect the reference.
                "fault": plan.inject_fault if plan.inject_fault == "repeat" else None,
            },
        )

    def begin(self, now: float) -> None:
        self.seconds, self._began = 0.0, now
        if self._plan.inject_fault not in (None, "repeat"):
            self.gpu_run.order(fault=self._plan.inject_fault)
        self._order_duty()

    def stop(self) -> None:
        """Interrupt the run. A worker under load still does its final checks."""
        if self.seconds is None:
            self.gpu_run.end()
        elif not self._stopping:
            self.gpu_run.order(stop=True)
            self._stopping, self.gpu_run.silence = True, 0.0

    def observe(self, snapshot: Snapshot) -> None:
        gpu_run = self.gpu_run
        gpu_run.observe(snapshot)
        if self.seconds is None or not gpu_run.running or self._stopping:
            return
        into = gpu_run.sample.monotonic - self._began
        reading = gpu_run.values.get(self._reading)
        if not self._plan.duration or into < self._plan.duration:
            if into > POWER_LAG_SECONDS:
                self._power.add(gpu_run.values.get("power_watts"))
            if into > SETTLE_SECONDS:
                self._held.add(reading)
        if self._control:
            self._duty = self._control.update(into, reading)
        self._order_duty()

    def advance(self, elapsed: float) -> None:
        gpu_run = self.gpu_run
        for message in gpu_run.replies(elapsed):
            self.totals.update(message)
            self._update_rate()
            if message["event"] == "done":
                gpu_run.end()
        if self.seconds is None or not gpu_run.running:
            return
        self.seconds += elapsed
        over = self._stopping or 0 < self._plan.duration < self.seconds
        slack = 10 * self.totals["product_seconds"]
        if gpu_run.silence > (LAST_CHECKS_SECONDS if over else HANG_SECONDS) + slack:
            gpu_run.end(causes.hung(gpu_run.silence))

    def outcome(self) -> Outcome:
        gpu_run, plan, totals = self.gpu_run, self._plan, self.totals
        ending = gpu_run.ending or self._shortfall()
        parts = [check_work(totals), *filter(None, [ending])]
        self._warn_of_missed_target()
        if totals and not totals["memory_bytes"] and not plan.memory.none:
            message = "too little of its memory was free for the memory test"
            gpu_run.warn("memory_untested", message, "Free some memory, or lower --size.")
        if plan.inject_fault:
            message = f"a fault ({plan.inject_fault}) was injected on purpose"
            gpu_run.warn("injected_fault", message, "To judge the card, leave out --inject-fault.")
        findings = Verdict.worst([*parts, Verdict("pass", (), tuple(gpu_run.warnings))])
        result = self._result() if totals else None
        return Outcome(
            gpu_run.gpu, findings, stress=result, comparable=not ending and gpu_run.alone
        )

    def _prepare_control(self) -> bool:
        gpu_run, plan, values = self.gpu_run, self._plan, self.gpu_run.values
        if plan.power and "power_watts" not in values:
            message = "skipped: it reports no power, so --power cannot be held"
            gpu_run.end(causes.ended("inconclusive", "skipped", message, "Use --util instead."))
            return False
        if plan.power:
            full = values.get("power_limit_watts", 2 * plan.power)
            # Just after another run, the power reading is still high.
            idle = min(values["power_watts"], full / 5)
            self._control = DutyControl(plan.power, idle, full * 1.2)
        elif plan.utilization and "utilization_ratio" in values:
            self._control = DutyControl(plan.utilization, 0.0, 1.0)
        elif plan.utilization:
            self._duty = plan.utilization
            message = "it reports no utilisation, so --util was kept by the clock alone"
            gpu_run.warn("no_feedback", message, "Read its SM activity in the report.")
        if self._control:
            self._duty = self._control.duty
        return True

    def _order_duty(self) -> None:
        self.gpu_run.order(duty=self._duty * (CPU_DUTY if self.gpu_run.simulated_card else 1))
        self.gpu_run.show_load(self._duty, self.totals["memory_bytes"])
        if simulated_card := self.gpu_run.simulated_card:
            self.recent_rate = self._duty * simulated_card.rate(self.totals["dtype"])
            self._simulated_memory_rate = simulated_card.rate("memory")

    def _update_rate(self) -> None:
        seconds, flops = self.totals["seconds"], self.totals["flops"]
        if seconds - self._window[0] >= 1 and not self.gpu_run.simulated_card:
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
        self.gpu_run.warn("target_missed", message, step)

    def _result(self) -> StressResult:
        totals, plan = self.totals, self._plan
        rate = totals["flops"] / totals["seconds"] if totals["products"] else None
        memory_rate = totals["memory_moved_bytes"] / (totals["memory_seconds"] or 1) or None
        if self.gpu_run.simulated_card:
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
            max_temperature_limit_celsius=self.gpu_run.max_temp,
        )

"""Controls the stress load on one GPU, and collects its totals and outcome."""

import math
import random
import time
from dataclasses import replace

from gisagent.model.report_results import StressResult, Verdict
from gisagent.model.snapshot import Sample, Snapshot
from gisagent.stress import causes
from gisagent.stress.control import READING_SECONDS, DutyControl
from gisagent.stress.engines import Engines
from gisagent.stress.gpu_run import GpuRun
from gisagent.stress.plan import LoadPlan
from gisagent.stress.process import START_SECONDS
from gisagent.stress.totals import check_work, figures, wrong_results
from gisagent.stress.verdict import Outcome
from gisagent.stress.worker.protocol import Duty, Inject, Stop, Totals, WorkerPlan

# The driver's power reading is a mean over the last second, and starts from an idle card.
POWER_LAG_SECONDS = 1.5
SETTLE_SECONDS = 5.0
MISSED_POINTS, MISSED_POWER_RATIO = 0.03, 0.05
# A worker reports several times a second. After a longer gap the load may have been off, and
# after a much longer one the card hangs.
GAP_SECONDS, HANG_SECONDS = 2.0, 60.0
# torch's import freezes the worker now and then, for less than that.
IMPORT_GAP_SECONDS = 0.5
LAST_CHECKS_SECONDS = 15.0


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
        self.totals: Totals | None = None
        self._seed = random.getrandbits(32) if plan.seed is None else plan.seed
        self._duty = 1.0
        self._control: DutyControl | None = None
        self._reading = "power_watts" if plan.power else "utilization_ratio"
        self._began: float | None = None
        # When the worker last reported, and since when it has done so without a gap.
        self._heard = self._steady_since = math.inf
        # Readings count once the worker's next report shows that the load was on.
        self._unconfirmed: list[Sample] = []
        self._stopping = self._needs_products = False
        self._power, self._clock, self._held = Mean(), Mean(), Mean()
        self._product_rate: float | None = None
        self._window = (0.0, 0.0)

    @property
    def seconds(self) -> float | None:
        """The time under load; None before the load begins."""
        return self.totals.seconds if self.totals and self._began is not None else None

    @property
    def waiting(self) -> bool:
        return self.gpu_run.running and self.gpu_run.ready and self._began is None

    @property
    def ending(self) -> Verdict | None:
        """Why the load did not run to its end, if it did not."""
        return self.gpu_run.ending or self._shortfall()

    @property
    def errors(self) -> int | None:
        if self.totals is None:
            return None
        memory = self.totals.memory
        return wrong_results(self.totals) + (memory.wrong_words if memory else 0)

    @property
    def speed(self) -> tuple[str | None, float | None]:
        """The type and the recent FLOP/s: of the products, or until they run, of the unit test."""
        products, units = (self.totals.products, self.totals.units) if self.totals else (None, None)
        if products and (self._product_rate or not units):
            return products.dtype, self._product_rate
        return (units.dtype, units.flops_per_second) if units else (None, None)

    def start(self, engines: Engines) -> None:
        """Start the worker, which prepares and then waits for `begin`."""
        gpu_run, plan = self.gpu_run, self._plan
        if gpu_run.ending or not self._prepare_control():
            return
        gpu_run.guard_temperature(plan.max_temp)
        self._needs_products = engines.torch == "required"
        known = "memory_total_bytes" in gpu_run.values or gpu_run.gpu.memory_total_bytes
        worker_plan = WorkerPlan(
            "load",
            self._seed,
            # Other faults are injected under load. "repeat" must also affect the reference.
            fault=plan.inject_fault if plan.inject_fault == "repeat" else None,
            duration=plan.duration,
            dtype=plan.dtype,
            size=plan.size,
            units=plan.units,
            memory_share=plan.memory.share,
            memory_size=plan.memory.size,
            memory_time=plan.memory_time,
            # A desktop needs room to open a window.
            usual_memory_share=1 if plan.all_memory and not gpu_run.target.desktop_pids else 0.9,
            memory_passes=plan.memory_passes,
            sharers=gpu_run.target.memory_sharers,
            memory_unknown=not known,
            paced=plan.paced,
            pulse=plan.pulse,
        )
        gpu_run.start(engines, worker_plan)

    def begin(self, now: float) -> None:
        self._began = self._heard = self._steady_since = now
        if (fault := self._plan.inject_fault) and fault != "repeat":
            self.gpu_run.order(Inject(fault))
        self.gpu_run.order(Duty(self._duty))

    def stop(self) -> None:
        """Interrupt the run. A worker under load still does its final checks."""
        if self._began is None:
            self.gpu_run.end()
        elif not self._stopping:
            self.gpu_run.order(Stop())
            self._stopping, self.gpu_run.silence = True, 0.0

    def observe(self, snapshot: Snapshot) -> None:
        gpu_run = self.gpu_run
        gpu_run.observe(snapshot)
        if self._began is None or not gpu_run.running or self._stopping:
            return
        now = gpu_run.sample.monotonic
        self._unconfirmed.append(gpu_run.sample)
        if self._control:
            steady = self._is_loading(now) and now - self._steady_since >= READING_SECONDS
            reading = gpu_run.values.get(self._reading) if steady else None
            self._duty = self._control.update(now - self._began, reading)
        gpu_run.order(Duty(self._duty))

    def advance(self, elapsed: float) -> None:
        gpu_run = self.gpu_run
        for reply in gpu_run.replies(elapsed):
            if isinstance(reply, Totals):
                self._take(reply)
        if self._began is None or not self.totals or not gpu_run.running:
            return
        frozen = self.totals.torch_pending and gpu_run.signs_of_life < gpu_run.silence / 2
        if frozen or self.totals.state == "waiting_for_torch":
            if gpu_run.silence > (LAST_CHECKS_SECONDS if self._stopping else START_SECONDS):
                gpu_run.end(None if self._stopping else causes.never_started(gpu_run.silence))
        else:
            over = self._stopping or self.totals.state == "finishing"
            limit = LAST_CHECKS_SECONDS if over else HANG_SECONDS
            gpu_run.end_if_silent(limit + 10 * self.totals.step_seconds)

    def outcome(self) -> Outcome:
        gpu_run, totals = self.gpu_run, self.totals
        ending = self.ending
        parts = [check_work(totals)] if totals else []
        self._warn_of_missed_target()
        if totals and not ending:
            self._warn_of_untested(totals)
        if fault := self._plan.inject_fault:
            message = f"a fault ({fault}) was injected on purpose"
            gpu_run.warn("injected_fault", message, "To judge the card, leave out --inject-fault.")
        parts += [*filter(None, [ending]), Verdict("pass", (), tuple(gpu_run.warnings))]
        return Outcome(
            gpu_run.gpu,
            Verdict.worst(parts),
            stress=self._result(totals) if totals else None,
            comparable=not ending and gpu_run.alone,
        )

    def _is_loading(self, now: float) -> bool:
        totals = self.totals
        if totals is None or totals.state != "loading":
            return False
        gap = IMPORT_GAP_SECONDS if totals.torch_pending else GAP_SECONDS
        return now - self._heard < gap + totals.step_seconds / self._duty

    def _take(self, totals: Totals) -> None:
        now = time.monotonic()
        if totals.torch_failure and not (self.totals and self.totals.torch_failure):
            self.gpu_run.without_torch(totals.torch_failure)
        if (units := totals.units) and units.flops_per_second:
            # As the products' speed does, it takes in the pauses.
            rate = units.flops_per_second * self._duty
            totals = replace(totals, units=replace(units, flops_per_second=rate))
        if not self._is_loading(now):
            self._steady_since = now
        for sample in self._unconfirmed:
            if sample.monotonic - self._steady_since > POWER_LAG_SECONDS:
                self._power.add(sample.values.get("power_watts"))
                self._clock.add(sample.values.get("sm_clock_hertz"))
                if sample.monotonic - (self._began or 0) > SETTLE_SECONDS:
                    self._held.add(sample.values.get(self._reading))
        self._unconfirmed, self._heard, self.totals = [], now, totals
        self.gpu_run.starting_torch = totals.state == "waiting_for_torch"
        if (products := totals.products) and products.seconds - self._window[0] >= 1:
            seconds, flops = self._window
            self._product_rate = (products.flops - flops) / (products.seconds - seconds)
            self._window = products.seconds, products.flops
        if totals.state == "done":
            self.gpu_run.end()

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
            message = "it reports no utilization, so --util was held by timing alone"
            gpu_run.warn("no_feedback", message, "Read its SM activity in the report.")
        if self._control:
            self._duty = self._control.duty
        return True

    def _shortfall(self) -> Verdict | None:
        totals, duration = self.totals, self._plan.duration
        has_products = totals and totals.products and totals.products.products
        if not totals or not totals.seconds or (self._needs_products and not has_products):
            what = "any product" if totals and totals.seconds else "any work"
            message = f"it was interrupted before it had checked {what} under load"
            return causes.ended("inconclusive", "no_work", message, "Let it run for longer.")
        if totals.seconds < duration or totals.state != "done":
            message = f"it was interrupted after {totals.seconds:.0f} s"
            message += f" of {duration:g} s" if duration else ", before its last checks"
            step = "Let it run to the end, or use --duration 0 to end it by hand."
            return causes.ended("inconclusive", "interrupted", message, step)
        return None

    def _warn_of_untested(self, totals: Totals) -> None:
        warn, plan = self.gpu_run.warn, self._plan
        if not (totals.memory and totals.memory.size) and not plan.memory.none:
            message = "too little of its memory was free for the memory test"
            warn("memory_untested", message, "Free some memory, or lower --size.")
        for count in totals.units.counts if totals.units else ():
            if count.not_tested and count.unit in plan.units:
                message = f"{count.unit} was not tested: {count.not_tested}"
                warn("unit_untested", message, "Leave it out of --units.")
        if totals.torch_pending:
            message = "only the builtin engine ran: torch was still being imported"
            warn("no_products", message, "Let it run for longer.")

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

    def _result(self, totals: Totals) -> StressResult:
        plan = self._plan
        return replace(
            figures(totals),
            seed=self._seed,
            pulsed=plan.pulse,
            load_power_watts=self._power.value,
            load_sm_clock_hertz=self._clock.value,
            target_utilization_ratio=plan.utilization,
            target_power_watts=plan.power,
            held_utilization_ratio=self._held.value if plan.utilization else None,
            held_power_watts=self._held.value if plan.power else None,
            max_temperature_limit_celsius=self.gpu_run.max_temp,
        )

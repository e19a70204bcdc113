"""One GPU's part in a run: its worker, and the guards that end it early."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping

from gisagent.model.report_results import Reason, Verdict
from gisagent.model.sighting import GpuState
from gisagent.model.snapshot import Sample, Snapshot
from gisagent.stress import causes
from gisagent.stress.engines import Engines
from gisagent.stress.process import START_SECONDS, Worker
from gisagent.stress.targets import Target, computing, shared
from gisagent.stress.worker.protocol import Alive, Exited, Failed, Order, Reply, WorkerPlan

# The hardware cuts its clocks some degrees before it shuts down.
BELOW_SHUTDOWN = 5
# A busy driver can be late for a while. After that, a load that nobody can watch must end.
UNRESPONSIVE_SECONDS = 30.0
# A shorter time with no temperature is not worth a warning.
UNGUARDED_SECONDS = 10.0
# A longer gap between rounds means that we were suspended, and is not held against a card.
LONGEST_ROUND_SECONDS = 5.0
# The reading after the load must hold those of these that the card has given before.
_CLOSING = frozenset(("uncorrectable_ecc_errors", "temperature_celsius", "memory_total_bytes"))


def default_max_temp(values: Mapping[str, float]) -> float | None:
    """The temperature of hardware slowdown. The driver's lower threshold is only a warning."""
    if values.get("slowdown_temperature_celsius", 0) > 0:
        return values["slowdown_temperature_celsius"]
    if values.get("shutdown_temperature_celsius", 0) > 0:
        return values["shutdown_temperature_celsius"] - BELOW_SHUTDOWN
    return None


class _Streak:
    """Measures how long a condition has been true without a break."""

    def __init__(self) -> None:
        self._seen: float | None = None
        self._seconds = 0.0

    def seconds(self, is_true: bool, now: float) -> float:
        if not is_true or self._seen is None:
            self._seconds = 0.0
        else:
            self._seconds += min(now - self._seen, LONGEST_ROUND_SECONDS)
        self._seen = now if is_true else None
        return self._seconds


class GpuRun:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.gpu = gpu = target.gpu
        self.uuid = gpu.uuid or ""
        self.card_uuid = gpu.parent_uuid or self.uuid
        self.warnings = list(target.warnings)
        # Why it ended early, if it did.
        self.ending: Verdict | None = target.skipped
        self.running = self.ready = self.starting_torch = False
        self.worker: Worker | None = None
        # The card's latest readings; empty while it does not answer.
        self.sample = Sample(0, {})
        self.max_temp: float | None = None
        # Seconds since the worker last reported, and in how many of them its process ran.
        self.silence, self.signs_of_life = 0.0, 0
        self.recent: deque[Sample] = deque(maxlen=1_000)
        # Whether the ending came from the worker, and not from the card's readings.
        self._worker_ended = False
        self._alone_from = 0.0
        self._owed: set[str] = set()
        self._no_readings, self._no_temperature = _Streak(), _Streak()

    @property
    def values(self) -> Mapping[str, float]:
        return self.sample.values

    @property
    def alone(self) -> bool:
        return all(warning.code != "shared" for warning in self.warnings)

    @property
    def failed(self) -> bool:
        return self.ending is not None and self.ending.result == "fail"

    def warn(self, code: str, message: str, next_step: str) -> None:
        self.warnings.append(Reason(code, message, next_step))

    def without_torch(self, failure: Failed | None) -> None:
        """An optional torch failed. That is only a warning, unless it may be the card's fault."""
        if failure is None:
            return
        verdict = causes.explain(failure, started=False)
        if causes.may_be_the_card(failure):
            self.end(verdict)
        else:
            (cause,) = verdict.reasons
            self.warn(
                "no_products", f"only the builtin engine ran: {cause.message}", cause.next_step
            )

    def guard_temperature(self, limit: float | None) -> None:
        self.max_temp = limit or default_max_temp(self.values)
        if "temperature_celsius" not in self.values:
            self.warn(
                "unguarded", "the card reports no temperature", "Monitor it with another tool."
            )
        elif self.max_temp is None:
            self.warn("unguarded", "the card reports no temperature limit", "Give --max-temp.")

    def start(self, engines: Engines, plan: WorkerPlan, uuids: list[str] | None = None) -> None:
        follows_another = self.worker is not None
        self.worker = engines.start(plan, uuids or [self.uuid])
        self.running, self.ready, self.silence = True, False, 0.0
        if uuids and len(uuids) > 1:  # The other cards' workers may show on this one.
            self._alone_from = math.inf
        elif follows_another:  # A round also lists a process that has just ended.
            self._alone_from = time.monotonic() + LONGEST_ROUND_SECONDS / 2

    def order(self, order: Order) -> None:
        if self.worker and self.running:
            self.worker.order(order)

    def end(self, ending: Verdict | None = None) -> None:
        self.ending = self.ending or ending
        if self.worker and self.running:
            self.worker.kill()
        self.running = False

    def end_shared_work(self) -> Verdict | None:
        """End a worker that used several cards. Returns its trouble, which may be any card's."""
        self.end()
        trouble = self.ending if self._worker_ended else None
        if trouble:
            self.ending, self._worker_ended = None, False
        return trouble

    def end_worker(self, ending: Verdict) -> None:
        self._worker_ended = self.ending is None
        self.end(ending)

    def end_if_silent(self, seconds: float) -> None:
        if self.worker and self.silence > seconds:
            self.end_worker(
                (causes.suspended if self.worker.suspended else causes.hung)(self.silence)
            )

    def observe(self, snapshot: Snapshot) -> None:
        self.sample = snapshot.samples.get(self.card_uuid) or Sample(snapshot.monotonic, {})
        self.recent.append(self.sample)
        self._owed |= _CLOSING & self.values.keys()
        if not self.running:
            return
        # By their number: in a container the driver's PIDs do not say which one is our worker.
        pids = computing(snapshot, self.gpu, self.target.desktop_pids) or ()
        if self.ready and self.alone and len(pids) > 1 and snapshot.monotonic >= self._alone_from:
            self.warnings.append(shared("another process started to use this GPU"))
        if ending := self._broken(snapshot) or self._too_hot(self.sample):
            self.end(ending)

    def replies(self, elapsed: float) -> Iterator[Reply]:
        """The worker's messages of the last ``elapsed`` seconds, except the one that ends it."""
        self.silence += elapsed
        while self.running and self.worker and (message := self.worker.receive()):
            if isinstance(message, Alive):
                self.signs_of_life += 1
                continue
            self.silence, self.signs_of_life = 0.0, 0
            if isinstance(message, Failed | Exited):
                self.end_worker(causes.explain(message, self.ready and not self.starting_torch))
            else:
                self.ready = True
                yield message
        if self.running and not self.ready and self.silence > START_SECONDS:
            self.end_worker(causes.never_started(self.silence))

    def closed_by(self, snapshot: Snapshot, last_chance: bool) -> bool:
        """True once the closing reading, which shows any last errors, has come or never will."""
        sample = snapshot.samples.get(self.card_uuid)
        if sample and self._owed <= sample.fresh:
            self.end(self._too_hot(sample))
            return True
        if last_chance or self._state(snapshot) == "lost":
            self.end(causes.unread(self._state(snapshot)))
        return self.ending is not None

    def _too_hot(self, sample: Sample) -> Verdict | None:
        # The extremes are of the time between two rounds, and leave out the round's own reading.
        name = "temperature_celsius"
        hottest = max([sample.values.get(name, -math.inf), *sample.extremes.get(name, ())])
        if self.max_temp is None or hottest < self.max_temp:
            return None
        message = f"it reached {hottest:.0f} C, and the limit is {self.max_temp:.0f} C"
        step = "The load was stopped. Check the fans, the airflow and the inlet temperature."
        return causes.ended("fail", "max_temp", message, step)

    def _state(self, snapshot: Snapshot) -> GpuState:
        card = snapshot.map.find(self.card_uuid)
        return card.state if card else "hidden"

    def _broken(self, snapshot: Snapshot) -> Verdict | None:
        now, state = snapshot.monotonic, self._state(snapshot)
        blind = self.ready and "temperature_celsius" not in self.values
        if self._no_temperature.seconds(blind, now) > UNGUARDED_SECONDS and not any(
            warning.code == "unguarded" for warning in self.warnings
        ):
            message = f"it gave no temperature for over {UNGUARDED_SECONDS:.0f} s of the load"
            self.warn("unguarded", message, "Look in dmesg, and run again to test its cooling.")
        silent = self._no_readings.seconds(self.ready and not self.values, now)
        return causes.unread(state) if state == "lost" or silent > UNRESPONSIVE_SECONDS else None

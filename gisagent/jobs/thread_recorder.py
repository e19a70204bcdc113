"""One recording on a thread of the user's own program."""

import logging
import math
import os
import queue
import signal
import threading
import time
from dataclasses import replace

from gisagent.jobs.lifecycle import recording
from gisagent.jobs.plan import Plan
from gisagent.jobs.recorder import Recorder
from gisagent.model.report import Report, Run
from gisagent.records.totals.phases import MAX_NAME_CHARACTERS, MAX_PHASES, PhaseTotals
from gisagent.util.errors import UsageError
from gisagent.util.processes import detached
from gisagent.util.text import quoted
from gisagent.util.threads import finishes, in_background

# Not the warnings module, which a program may have told to raise.
_log = logging.getLogger("gisagent")

# Longer than all the deadlines of the driver and of DCGM: only a dead file server outlasts it.
REPORT_SECONDS = 90.0
# Far longer than it takes to make a report from totals that nobody has locked.
FORKED_REPORT_SECONDS = 2.0
# A phase's ends are read at once: this many in a row, and after that one in each interval.
EARLY_READINGS = 8
_PAST_PHASE_LIMITS = (
    f"A job keeps {MAX_PHASES} phase names of {MAX_NAME_CHARACTERS} characters at most. Longer "
    "names are cut, and further ones are totalled as one. Use one name for a step that repeats."
)


class ThreadRecorder:
    """The thread does all that can hang. The program waits briefly; only `report` waits on."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._pid: int | None = None
        self._recorder: Recorder | None = None
        self._report: Report | None = None
        self._refusal: UsageError | None = None
        self._failure: Exception | None = None
        self._began: float | None = None
        self._ended, self._ended_by, self._awaited_until = 0.0, "", math.inf
        self._phases = PhaseTotals()
        self._past_limits = self._missed_a_phase = False
        self._entering = threading.Lock()
        self._started, self._left, self._finished = (threading.Event() for _ in range(3))
        # A queue, unlike an event, is safe to use from a signal handler.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._asleep = True

    @property
    def has_started(self) -> bool:
        return self._pid is not None

    @property
    def is_recording(self) -> bool:
        return self._is_ours() and not self._left.is_set()

    def start(self, patience: float) -> None:
        self._pid = os.getpid()
        try:
            threading.Thread(target=self._run, name="gisagent-track", daemon=True).start()
            self._started.wait(patience)
        except RuntimeError as error:  # At the limit of threads.
            self._fail(error)
        except BaseException:
            self._leave()
            raise
        with self._entering:
            self._began = time.monotonic()
        if self._refusal:
            raise self._refusal

    def stop(self, patience: float, ended_by: str) -> None:
        if self.is_recording:
            self._ended_by, self._awaited_until = ended_by, time.monotonic() + patience
            self._leave()
            self._finished.wait(patience)

    def report(self) -> Report:
        if not self._is_ours():
            return self._report or self._as_of_the_fork()
        (self._finished if self._left.is_set() else self._started).wait(REPORT_SECONDS)
        if self._report is None and self._recorder is not None and self._phases.awaits_reading:
            self._recorder.read_early()
        return self._so_far()

    def enter_phase(self, name: str) -> str | None:
        """Returns the name that it is counted under, or None if it is not counted."""
        if not self.is_recording:
            # Once, because a phase may wrap every step. In a worker, phases are no mistake.
            if self._is_ours() and not self._missed_a_phase:
                self._missed_a_phase = True
                log_warning(f"the phase {quoted(name)} is not recorded: the recording has ended.")
            return None
        counted_as = self._phases.enter(name)
        if counted_as != name and not self._past_limits:
            self._past_limits = True
            log_warning(_PAST_PHASE_LIMITS)
        self._ask_for_reading()
        return counted_as

    def leave_phase(self, name: str) -> None:
        if self._is_ours():
            self._phases.leave(name)
            self._ask_for_reading()

    def _so_far(self) -> Report:
        if self._report is None and self._recorder is not None and not self._failure:
            return self._recorder.report()
        return self._report or self._nothing(self._failure or "the recording has not begun")

    def _as_of_the_fork(self) -> Report:
        """A lock that another thread held at the fork is never released here."""
        made = in_background(self._so_far)
        if finishes(made, time.monotonic() + FORKED_REPORT_SECONDS) and not made.exception():
            return made.result()
        return self._empty("this process is a fork. Ask the one that started the recording.")

    def _is_ours(self) -> bool:
        """A forked worker has neither our threads nor our children."""
        return self._pid == os.getpid()

    def _ask_for_reading(self) -> None:
        if self._asleep:
            self._asleep = False
            self._wake.put(None)

    def _leave(self) -> None:
        self._ended = time.monotonic()
        self._phases.close()
        self._left.set()
        self._wake.put(None)

    def _run(self) -> None:
        # Leave every signal to the threads of the program that we run in.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        plan = replace(self.plan, root_pid=self._pid)
        try:
            with detached(), recording(plan, log_warning) as recorder:
                self._record(recorder)
        except Exception as error:
            self._fail(error)

    def _record(self, recorder: Recorder) -> None:
        if self._began is not None:
            recorder.began(self._began)
        recorder.divide_into(self._phases)
        self._recorder = recorder
        self._started.set()
        self._read_at_phase_ends(recorder)
        recorder.ended(self._ended)
        if self._ended_by:
            recorder.note(f"The block was ended by {self._ended_by}.")
        if self._past_limits:
            recorder.note(_PAST_PHASE_LIMITS)
        self._report = recorder.stop(awaited_until=self._awaited_until)
        self._finished.set()

    def _read_at_phase_ends(self, recorder: Recorder) -> None:
        """Until the recording is stopped."""
        interval = self.plan.settings.interval
        # When the early readings so far will have been paid for, at one in each interval.
        paid = time.monotonic()
        while self._wake.get() is None and not self._left.is_set():
            recorder.read_early()
            now = time.monotonic()
            paid = max(paid, now) + interval
            if self._left.wait(max(paid - now - (EARLY_READINGS - 1) * interval, 0)):
                return
            self._asleep = True

    def _fail(self, error: Exception) -> None:
        with self._entering:
            if isinstance(error, UsageError) and self.plan.selector and self._began is None:
                self._refusal = error
        if not self._refusal:
            log_warning(str(error) + ("" if self._recorder else " Nothing is recorded."))
        self._failure = error
        self._started.set()
        self._finished.set()

    def _nothing(self, cause: object) -> Report:
        # Their times need no GPU.
        phases = self._phases.report((), "", self.plan.job.task, time.time() - time.monotonic())
        return replace(self._empty(cause), phases=tuple(phases))

    def _empty(self, cause: object) -> Report:
        job, settings, notes = (
            self.plan.job,
            self.plan.settings,
            (f"Nothing was recorded: {cause}",),
        )
        hosts = (settings.host,)
        return Report(job, settings.simulated, hosts=hosts, notes=notes, runs=(Run(job=job),))


def log_warning(text: str) -> None:
    _log.warning("gisagent: %s", text)

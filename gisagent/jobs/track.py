"""`gisagent.track`: record a block of the calling program."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from types import TracebackType

from gisagent.jobs.identity import identify
from gisagent.jobs.lifecycle import recording
from gisagent.jobs.plan import Plan
from gisagent.jobs.recorder import Recorder
from gisagent.mapping.selector import Selector
from gisagent.model.report import Report
from gisagent.settings import load_settings
from gisagent.util import parsers
from gisagent.util.errors import UsageError
from gisagent.util.processes import detached
from gisagent.util.text import quoted

# Not the warnings module, which a program may have told to raise.
_log = logging.getLogger("gisagent")

# The longest that a block is kept waiting at either end: see `_patience`.
WAIT_SECONDS, LONGEST_SECONDS = 2.0, 10.0
# Longer than all the deadlines of the driver and of DCGM: only a dead file server outlasts it.
REPORT_SECONDS = 90.0


def track(
    job_id: str | None = None,
    *,
    name: str | None = None,
    output: str | os.PathLike[str] | None = None,
    interval: float | str | None = None,
    dcgm_group: bool | None = None,
    **selector: int | str | list[int] | list[str] | tuple[int | str, ...] | range,
) -> "TrackedJob":
    """Record the GPUs while a ``with`` block runs; afterwards ``.report`` holds the figures.

    GPUs are selected as in `resolve`, as in ``torch=[0, 1]``; by default, all that this process may
    use. A record is written only if ``output`` names a folder. Blocks may nest or overlap.
    Bad usage raises `GisagentError`. Monitoring that fails is logged and noted in the report.
    """
    settings = load_settings({"interval": interval, "dcgm_group": dcgm_group})
    chosen = Selector.parse({kind: _as_list(value) for kind, value in selector.items()})
    if selector and not chosen:
        raise UsageError("track() was given an empty list of GPUs. Leave it out to record all.")
    # A block is this process's own: it expects no record of the Slurm job's other nodes.
    job_id, name = (None if text is None else str(text) for text in (job_id, name))
    job = replace(identify(job_id, name), nodes=())
    if not isinstance(output, str | os.PathLike | None):
        raise UsageError(f"output={quoted(output)} is not a path. Name a folder.")
    folder = None if output is None else parsers.path(os.fsdecode(output) or ".").absolute()
    return TrackedJob(Plan(settings, job, chosen, folder))


def _as_list(value: object) -> Iterable[object]:
    """Anything else is one value, which the selector's parser takes or refuses in words."""
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


class TrackedJob:
    """A thread does all that can hang. The block waits for it briefly; only `report` waits on."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._pid: int | None = None
        self._recorder: Recorder | None = None
        self._report: Report | None = None
        self._refusal: UsageError | None = None
        self._began: float | None = None
        self._ended, self._ended_by = 0.0, ""
        self._entering = threading.Lock()
        self._started, self._left, self._finished = (threading.Event() for _ in range(3))

    @property
    def report(self) -> Report:
        """Inside the block, the figures so far."""
        if self._pid is None:
            raise UsageError("there is no report yet. Write: with gisagent.track() as job: ...")
        if self._pid == os.getpid():
            (self._finished if self._left.is_set() else self._started).wait(REPORT_SECONDS)
        if self._report is None and self._recorder is not None:
            return self._recorder.report()
        return self._report or self._nothing("the recording has not begun")

    def __enter__(self) -> "TrackedJob":
        if self._pid is not None:
            raise UsageError("this recording has been used. Call gisagent.track() for each block.")
        self._pid = os.getpid()
        try:
            threading.Thread(target=self._run, name="gisagent-track", daemon=True).start()
            self._started.wait(_patience())
        except RuntimeError as error:  # At the limit of threads.
            self._fail(error)
        except BaseException:
            self._leave()
            raise
        with self._entering:
            self._began = time.monotonic()
        if self._refusal:
            raise self._refusal
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A forked worker that leaves the block has neither our threads nor our children.
        if self._pid == os.getpid() and not self._left.is_set():
            self._ended_by = kind.__name__ if kind else ""
            self._leave()
            self._finished.wait(_patience())

    def _leave(self) -> None:
        self._ended = time.monotonic()
        self._left.set()

    def _run(self) -> None:
        # Leave every signal to the threads of the program that we run in.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        plan = replace(self._plan, root_pid=self._pid)
        try:
            with detached(), recording(plan, _warn) as recorder:
                self._record(recorder)
        except Exception as error:
            self._fail(error)

    def _record(self, recorder: Recorder) -> None:
        if self._began is not None:
            recorder.began(self._began)
        self._recorder = recorder
        self._started.set()
        self._left.wait()
        recorder.ended(self._ended)
        if self._ended_by:
            recorder.note(f"The block was ended by {self._ended_by}.")
        self._report = recorder.stop()
        self._finished.set()

    def _fail(self, error: Exception) -> None:
        with self._entering:
            if isinstance(error, UsageError) and self._plan.selector and self._began is None:
                self._refusal = error
        if not self._refusal:
            _warn(str(error) + ("" if self._recorder else " Nothing is recorded."))
        self._report = self._report or self._nothing(error)
        self._started.set()
        self._finished.set()

    def _nothing(self, cause: object) -> Report:
        settings, notes = self._plan.settings, (f"Nothing was recorded: {cause}",)
        return Report(self._plan.job, settings.simulated, hosts=(settings.host,), notes=notes)


def _patience() -> float:
    """More on a machine with more work than cores, where slow does not mean stuck."""
    try:
        crowding = os.getloadavg()[0] / (os.cpu_count() or 1)
    except OSError:
        crowding = 0
    return min(WAIT_SECONDS * (1 + crowding), LONGEST_SECONDS)


def _warn(text: str) -> None:
    _log.warning("gisagent: %s", text)

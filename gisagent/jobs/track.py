"""`gisagent.track`: record a block of the calling program."""

import atexit
import contextlib
import difflib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, overload

from gisagent.jobs.cuda_sync import synchronize_cuda
from gisagent.jobs.identity import as_torchrun_rank, identify, with_labels
from gisagent.jobs.labels import checked_labels
from gisagent.jobs.plan import Plan
from gisagent.jobs.thread_recorder import ThreadRecorder
from gisagent.mapping.selector import Selector
from gisagent.model.job_info import shown_id
from gisagent.settings import load_settings
from gisagent.util import parsers
from gisagent.util.decorators import within
from gisagent.util.errors import UsageError
from gisagent.util.text import quoted, storable

if TYPE_CHECKING:
    from gisagent.reports.interactive import JobReport

# The longest that a block is kept waiting at either end: see `_patience`.
WAIT_SECONDS, LONGEST_SECONDS = 2.0, 10.0

Function = TypeVar("Function", bound=Callable[..., Any])
_KEYWORDS = ("job_id", "name", "labels", "output", "interval", "dcgm_group")
Selected = int | str | list[int] | list[str] | tuple[int | str, ...] | range


@overload
def track(job_id: Function, /) -> Function: ...


@overload
def track(
    job_id: str | None = None,
    *,
    name: str | None = None,
    labels: Mapping[str, object] | None = None,
    output: str | os.PathLike[str] | None = None,
    interval: float | str | None = None,
    dcgm_group: bool | None = None,
    **selector: Selected,
) -> "TrackedJob": ...


def track(
    job_id: Any = None,
    *,
    name: str | None = None,
    labels: Mapping[str, object] | None = None,
    output: str | os.PathLike[str] | None = None,
    interval: float | str | None = None,
    dcgm_group: bool | None = None,
    **selector: Selected,
) -> Any:
    """Record the GPUs while a ``with`` block runs; afterwards ``.report`` holds the figures.

    The result also decorates a function, and has `TrackedJob.start` and `TrackedJob.stop`.
    GPUs are selected as in `resolve`, as in ``torch=[0, 1]``; by default, all that this process may
    use. A record is written only if ``output`` names a folder. Blocks may nest or overlap.
    Bad usage raises `GisagentError`. Monitoring that fails is logged and noted in the report.
    """
    if callable(job_id):
        given: Any = {"interval": interval, "dcgm_group": dcgm_group, **selector}
        return track(name=name, labels=labels, output=output, **given)(job_id)
    for keyword in selector:
        if meant := difflib.get_close_matches(keyword, _KEYWORDS, n=1, cutoff=0.7):
            raise UsageError(f"track() takes no {quoted(keyword)}. Did you mean '{meant[0]}'?")
    chosen = Selector.parse({kind: parsers.as_list(value) for kind, value in selector.items()})
    if selector and not chosen:
        raise UsageError("track() was given an empty list of GPUs. Leave it out to record all.")
    if not isinstance(labels, Mapping | None):
        raise UsageError(f"labels={quoted(labels)} is not a dict. Write it as in {{'lr': 0.1}}.")
    checked = checked_labels((labels or {}).items())
    job_id, name = (None if text is None else str(text) for text in (job_id, name))
    if not isinstance(output, str | os.PathLike | None):
        raise UsageError(f"output={quoted(output)} is not a path. Name a folder.")
    folder = None if output is None else parsers.path(os.fsdecode(output) or ".").absolute()
    options = {"interval": interval, "dcgm_group": dcgm_group}
    return TrackedJob(functools.partial(_plan, job_id, name, checked, chosen, folder, options))


def _plan(
    job_id: str | None,
    name: str | None,
    labels: Mapping[str, str],
    selector: Selector,
    folder: Path | None,
    options: Mapping[str, Any],
    default_name: str | None,
) -> Plan:
    """Made for each recording: a decorated function may be sent to another node, and run there."""
    job = as_torchrun_rank(with_labels(identify(job_id, name or default_name), labels))
    # A block is this process's own: it expects no record of the Slurm job's other nodes.
    return Plan(load_settings(options), replace(job, nodes=()), selector, folder)


class TrackedJob:
    """What `track` returns: a context manager, a decorator, or a pair of `start` and `stop`."""

    def __init__(self, plan: Callable[[str | None], Plan], in_use: bool = False) -> None:
        """``plan`` takes the name for a job that was given none.

        ``in_use``: another process may be recording it, so a phase before the start is no error.
        """
        self._plan, self._in_use = plan, in_use
        # Made now, so that bad usage is refused where it is written.
        self._recorder = ThreadRecorder(plan(None))
        self._calls = 0
        self._locks: dict[int, threading.RLock] = {}

    @property
    def report(self) -> "JobReport":
        """While it records, the figures so far. Of a decorated function, its latest call's."""
        # Imported late: a program that only asks for the map needs no renderer.
        from gisagent.reports.interactive import for_python

        self._require_started("report")
        return for_python(self._recorder.report())

    def start(self) -> "TrackedJob":
        """Begin to record, until `stop` or the end of the program."""
        self.__enter__()
        atexit.register(self._end)
        return self

    def stop(self) -> "JobReport":
        """End the recording. A second call gives the same report."""
        self._require_started("recording to stop")
        atexit.unregister(self._end)
        self._end()
        return self.report

    @overload
    def phase(self, name: Function, /) -> Function: ...  # type: ignore[overload-overlap]

    @overload
    def phase(self, name: object, *, synchronize: bool = True) -> "PhaseBlock": ...

    def phase(self, name: object, *, synchronize: bool = True) -> Any:
        """Total the time in this block under ``name``. Phases may repeat, nest and overlap.

        If torch has started CUDA, each end waits for its kernels, unless ``synchronize`` is false.
        It also decorates a function, which gives its own name to a bare ``@job.phase``.
        """
        if inspect.isfunction(name):
            return PhaseBlock(self._phase_recorder, name.__name__, synchronize)(name)
        return PhaseBlock(self._phase_recorder, storable(str(name)), synchronize)

    def __enter__(self) -> "TrackedJob":
        if self._recorder.has_started:
            raise UsageError("this recording has been used. Call gisagent.track() for each block.")
        self._recorder.start(_patience())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(kind)

    def __call__(self, function: Function) -> Function:
        """Record each call as a run. The function's attribute ``job`` is this object."""
        name = getattr(function, "__name__", None)
        decorated = within(lambda: self._call(name), function)
        decorated.job = self  # type: ignore[attr-defined]
        self._in_use = True
        return decorated

    def __repr__(self) -> str:
        return f"<gisagent.track() of job {quoted(shown_id(self._recorder.plan.job))}>"

    def __reduce__(self) -> tuple[object, ...]:
        """A recording stays in its process. A copy in another can make recordings of its own."""
        return TrackedJob, (self._plan, self._in_use or self._recorder.has_started)

    def __copy__(self) -> "TrackedJob":
        return self

    def __deepcopy__(self, _: object) -> "TrackedJob":
        """A copy of a model that holds the job must go on with the same recording."""
        return self

    @property
    def _calls_lock(self) -> threading.RLock:
        """Each process has its own: a fork copies a lock as another thread holds it."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _phase_recorder(self) -> ThreadRecorder:
        if not self._in_use:
            self._require_started("recording for a phase")
        return self._recorder

    @contextlib.contextmanager
    def _call(self, name: str | None) -> Iterator[None]:
        """A call that comes during a recording, as by recursion or from a thread, joins it."""
        with self._calls_lock:
            in_block = not self._calls and self._recorder.is_recording
            if not in_block:
                self._begin_call(name)
        if in_block:
            yield
            return
        try:
            yield
        except BaseException as error:
            self._end_call(type(error))
            raise
        self._end_call(None)

    def _begin_call(self, name: str | None) -> None:
        if not self._calls:
            self._recorder = ThreadRecorder(self._plan(name))
            self._recorder.start(_patience())
        self._calls += 1

    def _end_call(self, error: type[BaseException] | None) -> None:
        with self._calls_lock:
            self._calls -= 1
            if not self._calls:
                self._end(error)

    def _end(self, error: type[BaseException] | None = None) -> None:
        self._recorder.stop(_patience(), error.__name__ if error else "")

    def _require_started(self, what: str) -> None:
        if not self._recorder.has_started:
            raise UsageError(
                f"there is no {what} yet. Write: with gisagent.track() as job: ..., "
                "or call job.start() first."
            )


class PhaseBlock:
    """What `TrackedJob.phase` returns: a context manager that may be reused, or a decorator."""

    def __init__(
        self, recorder: Callable[[], ThreadRecorder], name: str, synchronize: bool
    ) -> None:
        self._recorder, self._name, self._synchronize = recorder, name, synchronize
        self._entered: list[tuple[ThreadRecorder, str | None]] = []

    def __enter__(self) -> None:
        recorder = self._recorder()
        if self._synchronize and recorder.is_recording:
            synchronize_cuda()
        self._entered.append((recorder, recorder.enter_phase(self._name)))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        recorder, counted_as = self._entered.pop()
        if counted_as is None:
            return
        try:
            # Not after an error: the kernels may never end, and Ctrl-C must work.
            if self._synchronize and kind is None:
                synchronize_cuda()
        finally:
            recorder.leave_phase(counted_as)

    def __call__(self, function: Function) -> Function:
        block = functools.partial(PhaseBlock, self._recorder, self._name, self._synchronize)
        return within(block, function)


def _patience() -> float:
    """More on a machine with more work than cores, where slow does not mean stuck."""
    try:
        crowding = os.getloadavg()[0] / (os.cpu_count() or 1)
    except OSError:
        crowding = 0
    return min(WAIT_SECONDS * (1 + crowding), LONGEST_SECONDS)

"""What a stress run and a benchmark share: the node, the recording, signals and clean-up."""

import contextlib
import itertools
import os
import queue
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from gisagent.health.history.events import Identity
from gisagent.health.history.results import keep_results
from gisagent.health.history.store import HistoryStore
from gisagent.jobs.identity import identify
from gisagent.jobs.lifecycle import recording
from gisagent.jobs.plan import Plan
from gisagent.jobs.recorder import FIRST_ROUND_SECONDS
from gisagent.jobs.selection import choose
from gisagent.mapping.select import require_driver
from gisagent.mapping.selector import Selector
from gisagent.model.gpu_map import Gpu
from gisagent.model.report import GpuReport, Report
from gisagent.model.report_results import Verdict
from gisagent.model.snapshot import Snapshot
from gisagent.node import control
from gisagent.node.node import Node
from gisagent.settings import Settings
from gisagent.stress import targets, verdict
from gisagent.stress.engines import choose_engines
from gisagent.stress.gpu_run import LONGEST_ROUND_SECONDS, GpuRun
from gisagent.stress.plan import LoadPlan
from gisagent.stress.worker.protocol import Reply
from gisagent.util.errors import GisagentError, UsageError
from gisagent.util.text import quoted

# Feedback and the temperature guard need readings this often, whatever --interval says.
READING_SECONDS = 0.25
TICK_SECONDS = 0.02
# A longer gap between ticks means that we were suspended, and is not held against a worker.
LONGEST_TICK_SECONDS = 1.0
# The driver takes a while to free the memory of a node's workers.
RELEASE_SECONDS = 15.0
# Meanwhile it may be slow to answer. Slurm kills a job 30 s after its SIGTERM.
LAST_READING_SECONDS = RELEASE_SECONDS + 5
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def plan_run(
    kind: Literal["stress", "bench", "diag"],
    settings: Settings,
    selector: Selector,
    folder: Path | None = None,
    job_id: str | None = None,
    group_name: str | None = None,
) -> Plan:
    """With no ``folder``, the record is kept in the state folder."""
    job = identify(job_id, kind=kind)
    plan = Plan(settings, job, selector, folder, kept=not folder, dcgm_group_name=group_name)
    if folder:
        _require_writable(folder)
    return plan


class Session:
    def __init__(
        self,
        plan: Plan,
        warn: Callable[[str], None],
        load: LoadPlan | None = None,
        *,
        only_looks: bool = False,
    ) -> None:
        """``load`` is None for a benchmark. One that ``only_looks`` skips no card in use."""
        self._only_looks = only_looks
        self._load, time_limit = load or LoadPlan(), load.duration if load else None
        fast = replace(plan.settings, interval=min(plan.settings.interval, READING_SECONDS))
        self._plan = replace(plan, settings=fast, root_pid=os.getpid(), time_limit=time_limit)
        self._warn = warn
        self._snapshots: queue.SimpleQueue[Snapshot] = queue.SimpleQueue()
        self._daemon_failed = False
        self.settings = plan.settings
        self.signal: int | None = None
        self.gpu_runs: list[GpuRun] = []

    @contextlib.contextmanager
    def open(self) -> Iterator["Session"]:
        """Whatever ends the block, no worker and no DCGM object outlives it."""
        recorded = recording(
            self._plan, self._warn, choose=self._prepare, on_snapshot=self._snapshots.put
        )
        with self._noting_signals(), recorded as self.recorder:
            try:
                self._ticked = time.monotonic()
                yield self
            finally:
                for gpu_run in self.gpu_runs:
                    gpu_run.end()
                self.recorder.stop(complete=False)
                self.await_release()

    def tick(self) -> tuple[float, list[Snapshot]]:
        """Wait a moment. Returns the seconds that passed, and the readings taken meanwhile."""
        time.sleep(TICK_SECONDS)
        before, self._ticked = self._ticked, time.monotonic()
        snapshots = [self._snapshots.get() for _ in range(self._snapshots.qsize())]
        return min(self._ticked - before, LONGEST_TICK_SECONDS), snapshots

    def replies(
        self, gpu_runs: Iterable[GpuRun], hang_seconds: float, *, together: bool = False
    ) -> list[tuple[GpuRun, Reply]]:
        """Each one's next reply. Workers that work ``together`` cannot go on once one has ended."""
        asked = waiting = list(gpu_runs)
        replies = []
        for gpu_run in asked:
            gpu_run.silence = 0.0
        while (waiting := [each for each in waiting if each.running]) and not self.signal:
            if together and not all(each.running for each in asked):
                break
            elapsed, snapshots = self.tick()
            for gpu_run, snapshot in itertools.product(self.gpu_runs, snapshots):
                gpu_run.observe(snapshot)
            for gpu_run in list(waiting):
                if reply := next(gpu_run.replies(elapsed), None):
                    replies.append((gpu_run, reply))
                    waiting.remove(gpu_run)
                elif gpu_run.ready:
                    gpu_run.end_if_silent(hang_seconds)
        return replies

    def read_to_the_end(self) -> None:
        """No card passes without a reading after its load."""
        waiting = [gpu_run for gpu_run in self.gpu_runs if gpu_run.worker and not gpu_run.ending]
        waited, told = 0.0, False
        while waiting:
            began = time.monotonic()
            snapshot, last_chance = self.recorder.refresh(), waited > LAST_READING_SECONDS
            waiting = [
                gpu_run for gpu_run in waiting if not gpu_run.closed_by(snapshot, last_chance)
            ]
            time.sleep(READING_SECONDS if waiting else 0)
            waited += min(time.monotonic() - began, LONGEST_ROUND_SECONDS)
            if waiting and waited > LONGEST_ROUND_SECONDS and not told:
                told, cards = True, ", ".join(targets.label(gpu_run.gpu) for gpu_run in waiting)
                self._warn(f"waiting up to {LAST_READING_SECONDS:.0f} s for a reading of {cards}.")

    def conclude(
        self,
        outcomes: Sequence[verdict.Outcome],
        add_checks: Callable[[Report], Report] = lambda report: report,
    ) -> Report:
        """Judge the run and write its record. This waits for no worker."""

        def judge(report: Report) -> Report:
            identified = replace(report, gpus=tuple(map(self._identified, report.gpus)))
            return add_checks(verdict.judge(identified, outcomes, self.settings))

        return self.recorder.stop(signal=self.signal, judge=judge)

    def publish(self, op: str, gpus: object) -> object:
        """Tell a running daemon, and return its reply. Trouble with it is said once."""
        try:
            # A daemon that was slow once is spared the progress, but still gets the result.
            if gpus and not (self._daemon_failed and op == "stress_progress"):
                return control.request(self.settings, op, timeout=2, gpus=gpus)
        except control.NoDaemonError:
            pass
        except GisagentError as error:
            if not self._daemon_failed:
                self._warn(f"the daemon may not export this run: {error}")
            self._daemon_failed = True
        return None

    def publish_results(self, op: str, gpus: Mapping[str, Mapping[str, Any]]) -> None:
        """Publish them. Unless the daemon adds them to its history, they go into our own."""
        entries = {uuid: {**entry, "time": time.time()} for uuid, entry in gpus.items()}
        reply = self.publish(op, entries)
        if not (isinstance(reply, dict) and reply.get("in_history")):
            self.keep_results(op, entries)

    def keep_results(self, op: str, gpus: Mapping[str, Mapping[str, Any]]) -> None:
        entries = {uuid: {"time": time.time(), **entry} for uuid, entry in gpus.items()}
        with contextlib.closing(HistoryStore(self.settings, self._warn)) as store:
            keep_results(store, self.first.map, op, entries)

    def _identified(self, gpu: GpuReport) -> GpuReport:
        """By the map from before the load, because a card that fails may tell nothing after it."""
        card = self.first.map.find(gpu.card_uuid or "")
        known = Identity.of(card, self.first.map) if card else Identity()
        return replace(
            gpu, serial=known.serial, vbios=known.vbios, driver_version=known.driver_version
        )

    def await_release(self) -> None:
        """So that whatever runs next finds the cards idle. A sick card may never let go."""
        workers = [gpu_run.worker for gpu_run in self.gpu_runs if gpu_run.worker]
        troubled = any(gpu_run.worker and gpu_run.ending for gpu_run in self.gpu_runs)
        deadline = time.monotonic() + (2 if troubled else RELEASE_SECONDS)
        for worker in workers:
            worker.wait(max(0.0, deadline - time.monotonic()))

    def _prepare(self, node: Node, plan: Plan) -> tuple[Gpu, ...]:
        self.node, gpu_map = node, node.map()
        node.require_named_engine()
        self.named = named = bool(plan.selector)
        selected = choose(node, plan.selector)
        require_driver(gpu_map)
        self.engines = choose_engines(self.settings, self._load, node.simulation)
        gpus = targets.loadable(selected if named else targets.all_ours(gpu_map, selected))
        if not gpus:
            raise targets.nothing_to_load(gpu_map)

        # Without this round's readings there is no temperature limit, and no neighbour is seen.
        uuids = [gpu.uuid for gpu in gpus if gpu.uuid]
        self.first = node.snapshot(uuids, everything=True, wait=FIRST_ROUND_SECONDS)
        chosen = targets.choose(gpus, self.first, node.machine, named)
        if self._only_looks:
            chosen = [t if t.gpu.state == "hidden" else targets.Target(t.gpu) for t in chosen]
        for target in chosen:
            gpu_run = GpuRun(target)
            gpu_run.observe(self.first)
            self.gpu_runs.append(gpu_run)
            for reason in (target.skipped or Verdict("pass")).reasons + target.warnings:
                self._warn(f"{targets.label(gpu_run.gpu)}: {reason.message}. {reason.next_step}")
        return tuple(gpus)

    @contextlib.contextmanager
    def _noting_signals(self) -> Iterator[None]:
        def note(number: int, _frame: object) -> None:
            self.signal = self.signal or number

        before = {
            number: signal.signal(number, note)
            for number in STOP_SIGNALS
            # nohup has asked for SIGHUP to be ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _require_writable(folder: Path) -> None:
    """Better refused now than after hours of load."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        cause = None if os.access(folder, os.W_OK | os.X_OK) else "Permission denied"
    except OSError as error:
        cause = error.strerror
    if cause:
        raise UsageError(f"--output: cannot write in {quoted(folder)}: {cause}. Name a folder.")

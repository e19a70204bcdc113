"""A recording that takes its own snapshots, and keeps its record on disk as it goes."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from gisagent.jobs.plan import Plan, slurm_time_limit
from gisagent.jobs.recording import Judge, Recording
from gisagent.jobs.selection import belongs_to_job
from gisagent.model.gpu_map import Gpu
from gisagent.model.host import HostSample
from gisagent.model.report import DcgmFigures, Report
from gisagent.model.snapshot import Snapshot
from gisagent.node.node import Node
from gisagent.node.nvml import CollectorFault
from gisagent.owners.host_sampler import HostSampler
from gisagent.owners.process import read_process
from gisagent.records.store import RECORDER_FOLDER, RecordStore, record_path
from gisagent.records.totals.claims import claims, lineage
from gisagent.records.totals.phases import PhaseTotals
from gisagent.records.totals.running import LATE_SECONDS
from gisagent.util.process_mark import own_mark
from gisagent.util.threads import finishes, in_background

# A checkpoint is due after this long, and a round comes at least as often: a record is never
# more than twice this behind.
CHECKPOINT_SECONDS = 4.0
# The first round also starts the child that reads the driver.
FIRST_ROUND_SECONDS = 10.0
LAST_ROUND_SECONDS, _SHORTEST_ROUND_SECONDS = 5.0, 0.5
# Of the time that a job waits at its end, this much is kept for writing the record.
_REPORTING_SECONDS = 1.0
# For DCGM's group and statistics: before the first reading, and after the last.
DCGM_START_SECONDS, DCGM_FINISH_SECONDS = 5.0, 10.0
# An engine that takes longer than this is in trouble, and our own figures go ahead of it.
DCGM_PROMPT_SECONDS = 1.0
SETTLE_SECONDS = 45.0
LAST_WRITE_SECONDS = 10.0

DcgmStatistics = Mapping[str, DcgmFigures]


class Recorder:
    """Made by `lifecycle.recording`. From `start` to `stop` it alone takes the node's snapshots."""

    def __init__(
        self,
        node: Node,
        plan: Plan,
        gpus: tuple[Gpu, ...],
        warn: Callable[[str], None],
        on_snapshot: Callable[[Snapshot], None] | None = None,
    ) -> None:
        settings = node.settings
        self.gpus = gpus
        self._node, self._warn, self._on_snapshot = node, warn, on_snapshot
        self._rounds_per_interval = math.ceil(settings.interval / CHECKPOINT_SECONDS)
        self._period = settings.interval / self._rounds_per_interval
        self._recording = Recording(
            plan.job_to_record(),
            gpus,
            interval=self._period,
            fields=node.fields,
            identify=claims(node.machine, belongs_to_job(node.machine, plan)),
            host=settings.host,
            simulated=settings.simulated,
        )
        if plan.root_pid:
            with contextlib.suppress(OSError):
                root = read_process(node.machine, plan.root_pid)
                self._recording.lineage_pids = tuple(lineage(node.machine, root))
        self._plan, self._host = plan, HostSampler(node.machine)
        self._group = None
        if settings.dcgm_group:
            from gisagent.jobs.dcgm.group import DcgmGroup

            limit = plan.time_limit or slurm_time_limit()
            self._group = DcgmGroup(
                node, gpus, plan.job, name=plan.dcgm_group_name, time_limit=limit, warn=self.trouble
            )
        self._mark = own_mark()
        self._dcgm_was_late = False
        self._sweep: Future[None] | None = None
        # Absolute, because the job may change its working folder.
        self._stores = [RecordStore(plan.folder.absolute(), warn)] if plan.folder else []
        self._kept = None
        if plan.kept:
            # Beside the user's own folder it is only a copy, which is worth no warning.
            kept = (settings.state_folder / RECORDER_FOLDER).absolute()
            self._kept = RecordStore(kept, (lambda _: None) if plan.folder else warn)
            self._stores.append(self._kept)
        self.path: Path | None = None
        if self._stores:
            self.path = record_path(self._stores[0].folder, self._recording.report())
        self._totals_lock, self._round_lock = threading.Lock(), threading.RLock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gisagent-recorder", daemon=True)
        self._troubles: set[str] = set()
        self._final: Report | None = None
        self.latest: Snapshot

    def start(self) -> None:
        """Returns once the counters have been read, so that the work may begin."""
        self._node.map()
        if self._group:
            patience = DCGM_START_SECONDS if self._node.dcgm.connected else DCGM_PROMPT_SECONDS
            self._dcgm_was_late = not _within(patience, in_background(self._group.start))
        self._publish(self._round(everything=True, wait=FIRST_ROUND_SECONDS))
        self._checkpoint()
        self._thread.start()
        if self._node.dcgm.connected and not self._group:
            self._sweep = in_background(_sweep, self._node)

    def began(self, monotonic: float) -> None:
        """When the work began, if it did not wait for `start`: what was missed is a gap."""
        with self._totals_lock:
            if (late := self._recording.began - monotonic) > LATE_SECONDS:
                self._recording.backdate(late)
                self.note(f"The first reading came {late:.1f} s after the work began.")

    def ended(self, monotonic: float) -> None:
        """When the work ended, if `stop` may come later. The first such time stands."""
        with self._totals_lock:
            if time.monotonic() - monotonic > LATE_SECONDS and monotonic < self._recording.ended:
                self._recording.ended = monotonic
                self.note("The recorder found out late that the work had ended.")

    def refresh(self) -> Snapshot:
        """Read everything now, from any thread. The readings are recorded too."""
        return self._round(everything=True)

    def divide_into(self, phases: PhaseTotals) -> None:
        with self._totals_lock:
            self._recording.divide_into(phases)

    def read_early(self) -> None:
        """Take an ordinary round now, from any thread."""
        with self._round_lock, self._going_on():
            if not self._stopping.is_set():
                self._round()

    def report(self) -> Report:
        with self._totals_lock:
            return self._final or self._recording.checkpoint(self._mark)

    def note(self, text: str) -> None:
        self._recording.note(text)

    def stop(
        self,
        *,
        exit_code: int | None = None,
        signal: int | None = None,
        complete: bool = True,
        judge: Judge | None = None,
        without_dcgm: Callable[[Report], None] | None = None,
        awaited_until: float = math.inf,
    ) -> Report:
        """Read the counters again and write the record. A second call gives the same report.

        If DCGM is slow, the record is first written without its statistics, and is given to
        ``without_dcgm``. ``awaited_until``: when the job stops waiting, on the monotonic clock.
        Slurm may then kill us, so a silent card is given up in time.
        """
        self._stopping.set()
        with self._round_lock:
            if self._final is None:
                left = awaited_until - _REPORTING_SECONDS - time.monotonic()
                wait = min(max(left, _SHORTEST_ROUND_SECONDS), LAST_ROUND_SECONDS)
                self._publish(self._round(everything=True, wait=wait))

                def report(dcgm: DcgmStatistics | None = None) -> Report:
                    with self._totals_lock:
                        # Without DCGM's answer there is no verdict yet.
                        return self._recording.report(
                            complete=complete and (dcgm is not None or judge is None),
                            exit_code=exit_code,
                            signal=signal,
                            dcgm=dcgm,
                            judge=None if dcgm is None else judge,
                        )

                statistics = in_background(self._group.finish) if self._group else None
                if statistics and not _within(DCGM_PROMPT_SECONDS, statistics):
                    # DCGM may keep us waiting, and Slurm may not.
                    self._save(provisional := report())
                    if without_dcgm:
                        without_dcgm(provisional)
                self._final = report(self._dcgm_figures(statistics) if statistics else {})
                self._save(self._final)
                if self._kept:
                    self._kept.apply_retention(self._node.settings)
                    self._kept.flush(LAST_WRITE_SECONDS)
            return self._final

    def close(self) -> None:
        """Stop if nobody has, and give a slow DCGM engine the time to remove what is ours."""
        try:
            self.stop(complete=False)
        finally:
            for store in self._stores:
                store.close()
        if self._group:
            self._group.settle(SETTLE_SECONDS)
        elif self._sweep:
            _within(SETTLE_SECONDS, self._sweep)

    def trouble(self, message: str) -> None:
        """Warn once, and note it in the report."""
        if message not in self._troubles and len(self._troubles) < 10:
            self._troubles.add(message)
            self.note(message)
            self._warn(message)

    def _run(self) -> None:
        due = saved = time.monotonic()
        rounds = 0
        while True:
            # After a stall, carry on from now rather than catch up.
            due = max(due + self._period, time.monotonic())
            if self._stopping.wait(due - time.monotonic()):
                return
            with self._round_lock:
                if self._stopping.is_set():
                    return
                with self._going_on():
                    snapshot = self._round()
                    rounds += 1
                    if time.monotonic() - saved >= CHECKPOINT_SECONDS - 0.1:
                        saved = time.monotonic()
                        self._checkpoint()
                    if rounds % self._rounds_per_interval == 0:
                        self._publish(snapshot)

    @contextlib.contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A traceback from our threads would land in the job's own stderr.
            self.trouble(f"a round of readings failed ({error!r}); the recording goes on")

    def _round(self, *, everything: bool = False, wait: float | None = None) -> Snapshot:
        uuids = self._recording.uuids
        with self._round_lock:
            snapshot = self._node.snapshot(uuids, detail=uuids, everything=everything, wait=wait)
            host = self._host_sample(at_once=everything)
            with self._totals_lock:
                self._recording.add(snapshot, host=host)
            self.latest = snapshot
            if isinstance(nvml := snapshot.map.sources.get("nvml"), CollectorFault):
                self.trouble(f"readings are missing: {nvml.reason}")
            elif snapshot.errors.get(("nvml", "failure")):
                self.trouble("readings are missing: the collector failed to read a GPU")
        return snapshot

    def _host_sample(self, *, at_once: bool) -> HostSample | None:
        plan = self._plan
        if plan.job.kind != "job":
            return None
        # A task has a recorder of its own, and the job's cgroup holds the other tasks too.
        whole = plan.slurm_job_id and plan.job.task is None
        scope = self._recording.host_scope(plan.root_pid, "slurm" if whole else None)
        return self._host.sample({self: scope}, at_once=at_once).get(self)

    def _publish(self, snapshot: Snapshot) -> None:
        if self._on_snapshot:
            self._on_snapshot(snapshot)

    def _checkpoint(self) -> None:
        if self._stores:
            self._stores[0].keep(self.report())

    def _save(self, report: Report) -> None:
        for store in self._stores:
            store.keep(report)
            store.flush(LAST_WRITE_SECONDS)

    def _dcgm_figures(self, statistics: Future[DcgmStatistics]) -> DcgmStatistics:
        if not _within(DCGM_FINISH_SECONDS, statistics):
            self.trouble("DCGM did not answer in time, so its job statistics are left out")
        elif error := statistics.exception():
            self.trouble(f"DCGM's job statistics are left out ({error!r})")
        else:
            late, figures = self._dcgm_was_late, statistics.result()
            return {uuid: replace(f, partial=f.partial or late) for uuid, f in figures.items()}
        return {}


def _within(seconds: float, work: Future[Any]) -> bool:
    return finishes(work, time.monotonic() + seconds)


def _sweep(node: Node) -> None:
    from gisagent.jobs.dcgm.group import sweep

    sweep(node)

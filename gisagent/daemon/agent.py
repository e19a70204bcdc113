"""The daemon's parts, the work of one round, and the operations of the control socket."""

import os
import threading
import time
from functools import partial
from typing import Any

from gisagent import __version__
from gisagent.daemon import published
from gisagent.daemon.health import DaemonHealth
from gisagent.daemon.history import HistoryWriter
from gisagent.daemon.log import Log, describe_fault
from gisagent.daemon.metrics.collectors import COLLECTORS
from gisagent.daemon.metrics.dcgm_exporter.metrics import DcgmExporter
from gisagent.daemon.metrics.exposition import Encoder
from gisagent.daemon.metrics.inputs import ScrapeInputs
from gisagent.daemon.privacy import nameless_view
from gisagent.daemon.privileges import find_privileges
from gisagent.daemon.state import NodeState
from gisagent.daemon.state_builder import StateBuilder
from gisagent.health.watched_node import WatchedNode
from gisagent.model.gpu_map import sick_cards
from gisagent.model.snapshot import Snapshot
from gisagent.node.control import Peer
from gisagent.tracking.tracker import JobTracker
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import quoted


class Agent:
    """Only the loop calls `take_round` and `operate`, and only they touch the driver."""

    def __init__(
        self, node: WatchedNode, log: Log, dcgm_exporter: DcgmExporter | None = None
    ) -> None:
        settings = self.settings = node.settings
        self._node, self._log = node, log
        self._publishers = published.find_group(settings.publish_group)
        self.dcgm_exporter = dcgm_exporter
        if dcgm_exporter:
            dcgm_exporter.read_from(node.dcgm)
        self.published = published.Published(settings.state_folder / "published.json", log)
        self.history = HistoryWriter(settings, log)
        self.health = DaemonHealth(node, self.history, log)
        self.privileges = find_privileges(node)
        self.jobs = JobTracker(settings, node, partial(log, "warning"), self._observe)
        self.url: str | None = None
        # Goes up whenever a scrape could come out differently.
        self.revision = 0
        self._state_builder = StateBuilder(settings, node.fields, self.health.monitor, log)
        self._started = time.time()
        self._rounds = self._failures = 0
        self._last_errors: dict[str, str] = {}
        self._failures_lock = threading.Lock()
        self._encoder = Encoder(
            lambda title, error: self._count_failure(f'the metrics collector "{title}"', error)
        )

    @property
    def state(self) -> NodeState:
        return self._state_builder.state.as_of(time.monotonic(), self.settings.interval)

    def take_round(self, *, everything: bool = False) -> None:
        if self._state_builder.state.paused:
            return
        try:
            snapshot = self._node.snapshot(
                detail=self.jobs.detail,
                spare_energy=self.jobs.plan_round(),
                everything=everything,
                costly=True,
            )
            self._observe(snapshot)
            # Last, so that a fault over jobs leaves the cards' own metrics whole.
            self.jobs.observe(snapshot, full=everything)
        except Exception as error:
            self._count_failure("a round of readings", error)
        self.revision += 1

    def operate(self, op: str, arguments: dict[str, Any], peer: Peer) -> object:
        try:
            if op.startswith("job_"):
                return self.jobs.handle(op, arguments, peer)
            if op in published.OPERATIONS:
                return self._publish(op, arguments.get("gpus"), peer)
            if op == "history":
                # Anyone may ask: it names no user and no job.
                return self.history.store.read()
            if op == "health":
                return self.health.report(self.state, arguments.get("expected"))
            if op == "health_clear":
                self._require_publisher(peer, "clear problems")
                self.health.clear(self.state.map, arguments.get("uuids"), peer.uid)
                self.take_round(everything=True)
                self.health.save()
                return None
            if op in ("pause", "resume"):
                return self._set_paused(op == "pause", peer)
            if op == "status":
                return self._status()
            raise UsageError(f"the daemon has no operation {quoted(op)}. Upgrade it.")
        finally:
            self.revision += 1

    def scrape(self, *, names: bool, openmetrics: bool = False, textfile: bool = False) -> bytes:
        now, state, view = time.monotonic(), self.state, self.jobs.view
        inputs = ScrapeInputs(
            state,
            self._node.fields,
            now,
            peaks=self._state_builder.peaks.highest(now, scrape=not textfile),
            jobs=view if names else nameless_view(view),
            process_metrics=self.settings.process_metrics,
            expected_gpus=self.settings.expect_gpus,
            published=self.published.current(),
            privileges=self.privileges,
            started=self._started,
            interval=self.settings.interval,
            rounds=self._rounds,
            failures=lambda: self._failures,
        )
        collectors = {title: collect(inputs) for title, collect in COLLECTORS.items()}
        if self.dcgm_exporter:
            collectors["dcgm-exporter's fields"] = self.dcgm_exporter.collect(state, view, now)
        return self._encoder.encode(collectors, openmetrics=openmetrics)

    def _count_failure(self, what: str, error: Exception) -> None:
        """Count an unexpected exception, and log it unless it repeats the one before."""
        message = f"{what} failed: {describe_fault(error)}"
        with self._failures_lock:
            self._failures += 1
            earlier, self._last_errors[what] = self._last_errors.get(what), message
        if message != earlier:
            self._log("error", message)

    def _observe(self, snapshot: Snapshot) -> None:
        self._state_builder.observe(snapshot)
        self.history.observe(self._state_builder.state, snapshot.time)
        self.health.save()
        self._rounds += 1
        if self.dcgm_exporter:
            self.dcgm_exporter.observe(self._state_builder.state)

    def _require_publisher(self, peer: Peer, to: str) -> None:
        if not published.may_publish(peer, self._publishers):
            raise UnavailableError(
                f"uid {peer.uid} may not {to}: only root, the daemon's user and its "
                "--publish-group may."
            )

    def _publish(self, op: str, gpus: object, peer: Peer) -> dict[str, bool] | None:
        self._require_publisher(peer, "publish results")
        self.published.accept(op, gpus, {gpu.uuid for gpu in self.state.map.devices() if gpu.uuid})
        if op == "stress_progress":
            return None
        self.history.add_results(op, gpus, self.state.map)
        if op in published.VERDICTS:
            self.health.add_verdicts(self.state.map, published.checked(op, gpus))
        return {"in_history": True}

    def _set_paused(self, paused: bool, peer: Peer) -> dict[str, object]:
        if not peer.privileged:
            raise UnavailableError("only root or the daemon's own user may pause or resume it.")
        changed = paused != self._state_builder.state.paused
        if changed and paused:
            # A reset zeroes the counters, so the jobs' totals get their last values first.
            self.take_round(everything=True)
            self._state_builder.pause()
            self.jobs.paused = True
        elif changed:
            self.health.monitor.reset_done()
            self._state_builder.resume()
            self.jobs.paused = False
            self.take_round(everything=True)
        if changed:
            self._log("info", f"{'paused' if paused else 'resumed'} by uid {peer.uid}")
        if paused and not self._node.release():
            raise UnavailableError(
                "the daemon is paused, but one of its processes is stuck in the driver.\n"
                "Run `gisagent pause` again; if it stays so, only a reboot frees the GPU."
            )
        reply: dict[str, object] = {"paused": paused, "changed": changed}
        return reply if paused else {**reply, "problems": self._unread()}

    def _unread(self) -> list[str]:
        gpu_map = self.state.map
        nvml = gpu_map.sources.get("nvml")
        return [f"{nvml.reason}."] if nvml and nvml.state != "up" else sick_cards(gpu_map)

    def _status(self) -> dict[str, object]:
        state = self.state
        return {
            "version": __version__,
            "pid": os.getpid(),
            "uid": os.geteuid(),
            "listen": self.url,
            "paused": state.paused,
            "ready": state.not_ready is None,
            "missing": [privilege.without for privilege in self.privileges if not privilege.held],
        }

"""`gisagent health`: asks the daemon if one runs, and else reads the cards directly."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace

from gisagent.health.card_watch import LASTING_SECONDS
from gisagent.health.evidence import Expectations
from gisagent.health.memory_file import MemoryFile
from gisagent.health.report import HealthReport, report_of
from gisagent.health.watched_node import WatchedNode
from gisagent.mapping.select import has_no_driver, no_driver_advice
from gisagent.model.gpu_map import GpuMap
from gisagent.model.sighting import SourceStatus
from gisagent.model.snapshot import Snapshot
from gisagent.node.control import NoAnswerError, NoDaemonError, request
from gisagent.settings import Settings
from gisagent.util import typed_json
from gisagent.util.errors import UsageError

# With the 35 s in which a silent driver is found out, this keeps the whole under 40 s.
DAEMON_SECONDS = 3.5
# A card that gives no reading is asked again until it does, or is found to hang.
SILENCE_SECONDS = 8.0
_PAUSE_SECONDS = 0.25


def check_health(
    settings: Settings, uuids: Collection[str] | None, *, clear: bool, warn: Callable[[str], None]
) -> HealthReport:
    """Of these cards, or of all that the caller may see. ``clear`` first forgets their problems."""
    report = ask_daemon(settings, uuids, clear, warn) or _read(settings, uuids, clear, warn)
    if uuids is None:
        return report
    gpus = tuple(card for card in report.gpus if card.uuid in uuids or card.bus_id in uuids)
    reason = None if gpus else "the daemon does not see the selected GPUs"
    return replace(report, gpus=gpus, node_problems=(), reason=reason)


def ask_daemon(
    settings: Settings, uuids: Collection[str] | None, clear: bool, warn: Callable[[str], None]
) -> HealthReport | None:
    try:
        if clear:
            request(settings, "health_clear", uuids=None if uuids is None else list(uuids))
        expected = typed_json.encode(Expectations.of(settings))
        reply = request(settings, "health", timeout=DAEMON_SECONDS, expected=expected)
        report = typed_json.decode(HealthReport, reply)
    except NoDaemonError:
        return None
    except (NoAnswerError, UsageError, typed_json.ShapeError) as error:
        if clear:
            raise
        warn(f"{error}\nThe cards are read directly, without what the daemon knows.")
        return None
    unread = report.reason or next((card.reason for card in report.gpus if card.reason), None)
    # A fresh reading tells a driver that nobody can use from a daemon that cannot use it.
    if unread and not report.paused and report.health.state != "failure":
        warn(f"the daemon cannot read every card: {unread}.\nThe cards are read directly.")
        return None
    return report


class CheckedNode(WatchedNode):
    dcgm_patience = 3.0

    def cuda_status(self, gpu_map: GpuMap) -> SourceStatus | None:
        """Asked with its variables cleared: they could hide a failure, or cause one."""
        if gpu_map.cuda_environment:
            return self.ask_cuda({}).status
        return super().cuda_status(gpu_map)

    def settled_snapshot(self) -> Snapshot:
        """Every reading, taken again until a silent card or a slowdown can be judged."""
        snapshot = self.snapshot(everything=True, costly=True)
        began = time.monotonic()
        while True:
            silent = any(c.state == "ok" and c.uuid not in snapshot.samples for c in snapshot.map)
            limit = SILENCE_SECONDS if silent else 2 * LASTING_SECONDS * self.health.unsettled
            if time.monotonic() - began >= limit:
                return snapshot
            time.sleep(_PAUSE_SECONDS)
            snapshot = self.snapshot(everything=True, costly=True)


def _read(
    settings: Settings, uuids: Collection[str] | None, clear: bool, warn: Callable[[str], None]
) -> HealthReport:
    # A daemon of this user's that has stopped leaves its open problems there.
    file = MemoryFile(settings, warn)
    with CheckedNode(replace(settings, no_cache=True)) as node:
        node.watch_whole_node(remembered := file.load())
        if clear:
            # First learn the XIDs that DCGM still names, so that they are cleared too.
            node.snapshot()
            node.health.clear(uuids)
            if file.path.exists() or node.health.memory.dcgm_xids:
                file.write(node.health.memory)
        snapshot = node.settled_snapshot()
        if remembered.dcgm_xids:
            file.keep_dcgm_xids(node.health.memory.dcgm_xids)
        report = report_of(
            node, snapshot.map, snapshot.samples, Expectations(), answered_by="fresh_reading"
        )
    # A hidden card is another job's, and is neither missing nor ours to judge.
    hidden = {str(card.bus_id) for card in snapshot.map if card.state == "hidden"}
    shown = [card for card in report.gpus if uuids is not None or card.bus_id not in hidden]
    nvml = snapshot.map.sources["nvml"]
    cause = "every GPU is hidden from this process" if nvml.state == "up" else nvml.reason
    reason = report.reason or (None if shown else cause)
    if has_no_driver(snapshot.map):
        reason = " ".join(f"no GPU was found. {no_driver_advice(snapshot.map)}".split()).rstrip(".")
    return replace(report, gpus=tuple(shown), reason=reason)

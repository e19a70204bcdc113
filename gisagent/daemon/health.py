"""The daemon's side of `gisagent health`, and of the problems that outlive it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gisagent.daemon.history import HistoryWriter
from gisagent.daemon.log import Log
from gisagent.daemon.state import NodeState
from gisagent.health.evidence import Expectations
from gisagent.health.failed_tests import StressRun
from gisagent.health.memory_file import MemoryFile
from gisagent.health.report import report_of
from gisagent.health.watched_node import WatchedNode
from gisagent.model.gpu_map import GpuMap
from gisagent.util import typed_json
from gisagent.util.errors import UsageError


class DaemonHealth:
    """Only the loop calls it."""

    def __init__(self, node: WatchedNode, history: HistoryWriter, log: Log) -> None:
        self._file = MemoryFile(node.settings, partial(log, "warning"))
        node.watch_whole_node(self._file.load())
        self._node, self.monitor, self._history, self._log = node, node.health, history, log

    def save(self) -> None:
        self._file.save(self.monitor.memory)

    def close(self) -> None:
        self._file.close()

    def report(self, state: NodeState, expected: object) -> object:
        wanted = _decoded(Expectations, expected)
        cause = "the daemon is paused" if state.paused else None
        cause = "the daemon has no fresh readings" if state.stale and not cause else cause
        report = report_of(
            self._node, state.map, state.samples, wanted, answered_by="daemon", cause=cause
        )
        return typed_json.encode(replace(report, paused=state.paused))

    def clear(self, gpu_map: GpuMap, uuids: object, uid: int) -> None:
        chosen = None if uuids is None else _decoded(list[str], uuids)
        self.monitor.clear(chosen)
        for card in gpu_map:
            if card.uuid and (chosen is None or card.uuid in chosen):
                self._history.add(card.uuid, "cleared", "cleared", "its problems were cleared")
        self._log("info", f"remembered problems were cleared by uid {uid}")

    def add_verdicts(self, gpu_map: GpuMap, results: Mapping[str, Mapping[str, Any]]) -> None:
        """``results``: a stress run's, by card or slice, as `Published` has accepted them."""
        for uuid, result in results.items():
            if gpu := gpu_map.find(uuid):
                test = StressRun(
                    uuid,
                    result.get("dtype"),
                    result.get("seconds", 0),
                    result.get("memory_tested_bytes", 0),
                    held="target_utilization_ratio" in result or "target_power_watts" in result,
                    seconds_by_test=result.get("seconds_by_test", {}),
                    pulsed=result.get("pulsed", False),
                )
                self.monitor.add_verdict(
                    gpu_map.card_of(gpu), test, result["result"], result.get("reasons") or ()
                )
        self.save()


def _decoded(kind: type[typed_json.T], data: object) -> typed_json.T:
    try:
        return typed_json.decode(kind, data)
    except typed_json.ShapeError as error:
        raise UsageError(f"this is not a request about health: {error}.") from None

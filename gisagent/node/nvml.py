"""The parent's side of the NVML collector: starts it, replaces it, and never waits for ever."""

import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import replace

from gisagent.model.connection import Connection
from gisagent.model.field import Fields
from gisagent.model.sighting import Sighting, SourceStatus, Survey
from gisagent.model.snapshot import CardReply
from gisagent.node.child import Child, ChildDiedError
from gisagent.node.spawn import COLLECTOR
from gisagent.node.surveys import survey_by
from gisagent.sources.machine import PROBE_SECONDS, Machine
from gisagent.util.limits import NO_THREAD
from gisagent.util.threads import finishes

# Replaced children that the driver will not let die. With this many, no more are started.
MAX_STUCK = 2
_LATER_SURVEY_SECONDS = 6
_STEP_SECONDS = 0.25


class CollectorFault(SourceStatus):
    """NVML is down because of our own process, which says nothing about any card."""


class NvmlClient:
    def __init__(
        self, machine: Machine, fields: Fields, predecessor: "NvmlClient | None" = None
    ) -> None:
        self._machine, self._fields = machine, fields
        self._lock = threading.Lock()
        self._child: Child | None = None
        self._stuck: list[Child] = predecessor._stuck if predecessor else []
        self._asked: dict[str, Future[Survey]] = {}
        self._last: Survey | None = None
        # The latest answer of a collector that worked.
        self._known: tuple[Survey, Survey] | None = predecessor._known if predecessor else None
        self._closed = False
        self._why_none = SourceStatus("down", "no collector runs")

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.alive

    @property
    def stopped(self) -> bool:
        """Whether the collector has been stopped, as by SIGSTOP."""
        child = self._child
        return child is not None and child.stopped

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def gone(self) -> bool:
        """Whether no process of ours holds the driver."""
        return self._child is None and all(child.gone for child in self._stuck)

    @property
    def stuck(self) -> bool:
        """Whether the latest survey is still waiting for the driver."""
        return not self._asked.get("survey", _DONE).done()

    def survey(self) -> tuple[Survey, Survey]:
        """NVML's cards and the kernel driver's. It blocks, under a deadline."""
        fresh = not self.running
        if fresh:
            self._adopt(self._start())
        child = self._child
        if child is None:
            if isinstance(self._why_none, CollectorFault):
                return self._as_last_known(self._why_none)
            down = Survey(self._why_none)
            return self._unresponsive(down, down), down
        nvml, minors = self._ask(child, self._asked, fresh)
        if isinstance(nvml.status, CollectorFault):
            return self._as_last_known(nvml.status)
        may_recount = not (fresh or self.stuck) and _worth_a_second_look(nvml, minors)
        if may_recount and (second := self._start()):
            # NVML counts the cards once, and keeps the library that it loaded: only a new
            # process sees a card come back, or a repaired driver.
            asked: dict[str, Future[Survey]] = {}
            again = self._ask(second, asked, fresh=True)
            works = second.alive and not isinstance(again[0].status, CollectorFault)
            if works and _outline(again[0]) != _outline(nvml):
                self._adopt(second)
                self._asked, (nvml, minors) = asked, again
            else:
                self._retire(second)
        self._last = self._unresponsive(nvml, minors) if self.stuck else nvml
        self._known = self._last, minors
        return self._known

    def read(self, uuid: str, names: Collection[str], detail: bool) -> Future[CardReply]:
        if child := self._child:
            return child.submit(uuid, "read", uuid, names, detail)
        failed: Future[CardReply] = Future()
        failed.set_exception(ChildDiedError("no collector runs"))
        return failed

    def connection(self, uuid: str, other: str, seconds: float) -> Connection | None:
        if child := self._child:
            asked: Future[Connection | None] = child.submit(uuid, "connection", uuid, other)
            if finishes(asked, time.monotonic() + seconds) and not asked.exception():
                return asked.result()
        return None

    def rest(self, uuid: str) -> None:
        if child := self._child:
            child.submit(uuid, "rest", uuid)

    def close(self) -> None:
        """End the collector for good: a survey that is still under way starts nothing more."""
        self._closed = True
        self._adopt(None)

    def _ask(
        self, child: Child, asked: dict[str, Future[Survey]], fresh: bool
    ) -> tuple[Survey, Survey]:
        for method in ("survey", "minors"):
            if asked.get(method, _DONE).done():
                asked[method] = child.submit(method, method)
        # In steps, so that time for which we were suspended ourselves does not count.
        for _ in range(int((PROBE_SECONDS if fresh else _LATER_SURVEY_SECONDS) / _STEP_SECONDS)):
            if finishes(asked["survey"], time.monotonic() + _STEP_SECONDS) or child.stopped:
                break
        if fault := _fault(child, asked["survey"]):
            return Survey(fault), Survey(fault)
        nvml = survey_by(asked["survey"], 0, "NVML")
        return nvml, survey_by(asked["minors"], time.monotonic() + 2, "/proc/driver/nvidia")

    def _as_last_known(self, fault: SourceStatus) -> tuple[Survey, Survey]:
        """Without a collector nothing new is known, so each card keeps the state that it had."""
        nvml, minors = self._known or (Survey(fault), Survey(fault))
        return Survey(fault, nvml.sightings), minors

    def _unresponsive(self, down: Survey, minors: Survey) -> Survey:
        """NVML's cards as it last gave them. If it never did, those that we may open."""
        known = (self._last.sightings if self._last else ()) or [
            Sighting("nvml", None, s.bus_id, s.uuid) for s in minors.sightings if s.state == "ok"
        ]
        hung = (replace(s, state="unresponsive", reason=down.status.reason) for s in known)
        return Survey(down.status, tuple(hung))

    def _start(self) -> Child | None:
        self._stuck = [child for child in self._stuck if not child.gone]
        if self._closed or len(self._stuck) >= MAX_STUCK:
            self._why_none = SourceStatus("down", "earlier collectors are stuck in the driver")
            return None
        try:
            return Child(COLLECTOR, self._machine, self._fields)
        except OSError as error:
            self._why_none = CollectorFault("down", f"the collector process did not start: {error}")
            return None

    def _adopt(self, child: Child | None) -> None:
        with self._lock:
            old, self._child, self._asked = self._child, None if self._closed else child, {}
        for ended in filter(None, (old, child if self._closed else None)):
            self._retire(ended)

    def _retire(self, child: Child) -> None:
        # The collector has nothing to save, and waiting would add to every command's time.
        child.close(grace=0)
        self._stuck.append(child)


_DONE: Future[Survey] = Future()
_DONE.set_result(Survey(SourceStatus("off")))


def _fault(child: Child, survey: Future[Survey]) -> CollectorFault | None:
    """Why the collector itself cannot give this survey, if so."""
    if not survey.done():
        reason = f"the collector process is stopped. Continue it with `kill -CONT {child.pid}`"
        return CollectorFault("down", reason) if child.stopped else None
    error = survey.exception()
    if isinstance(error, ChildDiedError) or str(error).startswith((NO_THREAD, "MemoryError")):
        return CollectorFault("down", f"NVML failed: {error}")
    return None


def _worth_a_second_look(nvml: Survey, minors: Survey) -> bool:
    states = {sighting.state for sighting in nvml.sightings}
    if "unresponsive" in states:
        return False  # A new process would hang as well.
    if nvml.status.state == "absent" and minors.status.state == "absent":
        return False  # Nothing was loaded, so this process can try again by itself.
    seen = {sighting.bus_id for sighting in nvml.sightings}
    unseen = any(s.state == "ok" and s.bus_id not in seen for s in minors.sightings)
    return nvml.status.state != "up" or "lost" in states or unseen


def _outline(survey: Survey) -> object:
    return survey.status.state, [
        (s.index, s.state) for s in survey.sightings if s.index is not None
    ]

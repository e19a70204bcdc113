"""What each path serves. Nothing here touches the driver."""

import json
import threading
import time
from collections.abc import Callable, Iterator

from gisagent.daemon.agent import Agent
from gisagent.daemon.http.web import HttpRequest, Response
from gisagent.daemon.metrics.exposition import OPENMETRICS, TEXT
from gisagent.daemon.privacy import PUBLIC_PREFIX, nameless_report, nameless_view, public_id
from gisagent.model.report import Report

# A burst of clients shares one rendering, and its memory, for this long.
SHARED_SECONDS = 0.25
_JOB_PREFIX = "/api/v1/jobs/"


class _Shared:
    """The latest rendering of one page."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: tuple[object, float, Response] | None = None

    def get(self, version: object, render: Callable[[], Response]) -> Response:
        with self._lock:
            latest = self._latest
            if latest is None or latest[0] != version or time.monotonic() > latest[1]:
                response = render()
                latest = self._latest = version, time.monotonic() + SHARED_SECONDS, response
            return latest[2]


class Routes:
    """``private``: whoever can connect is on this machine, or a setting shows names to all."""

    def __init__(self, agent: Agent, *, private: bool) -> None:
        self._agent, self._private = agent, private
        self._pages: dict[str, Callable[[bool], Response]] = {
            "/": self._status,
            "/metrics": self._metrics,
            "openmetrics": self._openmetrics,
            "/api/v1/gpus": self._gpus,
            "/api/v1/readings": self._readings,
            "/api/v1/jobs": self._jobs,
        }
        self._shared = {page: _Shared() for page in self._pages}
        self._reading_a_record = threading.Lock()

    def __call__(self, request: HttpRequest, logged_in: bool) -> Response:
        names, page = self._private or logged_in, request.path.rstrip("/") or "/"
        if page == "/health":
            return Response.plain(200, "ok")
        if page == "/ready":
            reason = self._agent.state.not_ready
            return Response.plain(503 if reason else 200, reason or "ready")
        if page.startswith(_JOB_PREFIX):
            return self._job(page.removeprefix(_JOB_PREFIX), names)
        if page not in self._pages:
            return Response.plain(404, "There is no such page. The status page, /, lists them.")
        if page == "/metrics" and self._wants_openmetrics(request):
            page = "openmetrics"
        version = self._agent.revision, names
        return self._shared[page].get(version, lambda: self._pages[page](names))

    def _wants_openmetrics(self, request: HttpRequest) -> bool:
        weights = request.weights("accept")
        wanted = weights.get("application/openmetrics-text", 0)
        text = weights.get("text/plain") or weights.get("*/*", 0)
        # OpenMetrics has no type for a counter without _total, as dcgm-exporter's are.
        return wanted > 0 and (not text if self._agent.dcgm_exporter else wanted >= text)

    def _metrics(self, names: bool) -> Response:
        return Response(self._agent.scrape(names=names), TEXT)

    def _openmetrics(self, names: bool) -> Response:
        return Response(self._agent.scrape(names=names, openmetrics=True), OPENMETRICS)

    def _status(self, names: bool) -> Response:
        # Most daemons are only ever scraped, and need not hold this in memory.
        from gisagent.daemon.http.status_page import status_page

        agent = self._agent
        view = agent.jobs.view if names else nameless_view(agent.jobs.view)
        page = status_page(agent.state, view, agent.published.verdict, agent.privileges)
        return Response(page.encode(), "text/html; charset=utf-8")

    def _gpus(self, names: bool) -> Response:
        return _json(self._agent.state.map.to_json())

    def _readings(self, names: bool) -> Response:
        state, now = self._agent.state, time.monotonic()
        gpus = []
        for gpu in state.map.devices():
            sample = state.samples.get(gpu.uuid or "")
            health = state.health_of(state.map.card_of(gpu))
            gpus.append(
                {
                    "uuid": gpu.uuid,
                    "parent_uuid": gpu.parent_uuid,
                    "state": gpu.state,
                    "health": {"state": health.state, "problems": [*map(vars, health.problems)]},
                    "age_seconds": sample and round(now - sample.monotonic, 3),
                    "values": dict(sample.values) if sample else {},
                    "sources": dict(sample.sources) if sample else {},
                }
            )
        node = {
            "simulated": state.map.simulated,
            "node_problems": [*map(vars, state.node_problems)],
        }
        return _json({"format_version": 1, **node, "gpus": gpus})

    def _jobs(self, names: bool) -> Response:
        reports = [_shown(report, names) for report in self._agent.jobs.reports()]
        return _json({"format_version": 1, "jobs": reports})

    def _job(self, job_id: str, names: bool) -> Response:
        jobs = self._agent.jobs
        hidden = not names and public_id(job_id) != job_id
        with self._reading_a_record:
            if not names and job_id.startswith(PUBLIC_PREFIX):
                job_id = next((real for real in self._ids() if public_id(real) == job_id), job_id)
            report = None if hidden else jobs.report(job_id)
            if report is None:
                return _json({"error": "There is no such job. /api/v1/jobs lists them."}, 404)
            return _json(_shown(report, names))

    def _ids(self) -> Iterator[str]:
        yield from (row.job_id for row in self._agent.jobs.view.jobs)
        yield from (report.job.id for report in self._agent.jobs.reports())


def _shown(report: Report, names: bool) -> object:
    return (report if names else nameless_report(report)).to_json()


def _json(value: object, status: int = 200) -> Response:
    return Response(json.dumps(value, allow_nan=False).encode() + b"\n", "application/json", status)

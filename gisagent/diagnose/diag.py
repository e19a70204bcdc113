"""`gisagent diag`: runs a level's steps in one session, and joins its checks to the verdict."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gisagent.diagnose.checks import CHECKS, rejects, run_checks, worst_action
from gisagent.diagnose.dcgm_diag import run_dcgm_diag
from gisagent.diagnose.facts import Facts, Host
from gisagent.diagnose.levels import Level
from gisagent.health import failed_tests
from gisagent.health.evidence import Expectations
from gisagent.health.history import lookup
from gisagent.health.history.card import join
from gisagent.health.report import HealthReport
from gisagent.model.health import Problem
from gisagent.model.report import GpuReport, Report
from gisagent.model.report_results import BenchResult, CheckResult, Reason, Verdict
from gisagent.node.node import Node
from gisagent.records.labels import gpu_labels
from gisagent.stress import causes
from gisagent.stress.all_reduce import all_reduce
from gisagent.stress.bench import Bench, rates_for_daemon
from gisagent.stress.plan import LoadPlan
from gisagent.stress.runner import apply_load, result_for_daemon
from gisagent.stress.session import Session
from gisagent.stress.verdict import Outcome, joined

Show = Callable[[str], None]
# These checks only show reasons that the verdict has already.
_SHOW_REASONS = ("health", "node", "power")


class Diag:
    def __init__(self, session: Session, level: Level, show: Show, warn: Show) -> None:
        self._session, self._level, self._show, self._warn = session, level, show, warn
        self._steps: dict[object, list[Outcome]] = {
            run.gpu: [Outcome(run.gpu, Verdict("pass"))] for run in session.gpu_runs
        }
        self._dcgm_checks: dict[str, list[CheckResult]] = {}
        self._cold: dict[str | None, BenchResult | None] = {}
        self._hot: dict[str | None, BenchResult | None] = {}
        self._without_all_reduce = "it was interrupted"

    def run(self, health: Callable[[], HealthReport], with_dcgm: bool) -> Report:
        """``health`` waits for the look that began before the session."""
        session, level = self._session, self._level
        self._health = health()
        if level.load:
            self._cold = self._speeds("speeds")
            self._load("full load", level.load)
        if level.thorough:
            self._hot = self._speeds("speeds, hot")
            self._all_reduce()
        if level.pulse:
            self._load("load swings", level.pulse)
        if with_dcgm:
            self._dcgm_diag()
        session.read_to_the_end()
        for run in session.gpu_runs:
            ending = run.ending or (causes.interrupted() if session.signal else None)
            self._steps[run.gpu] += [Outcome(run.gpu, ending)] if ending else []
        report = session.conclude([*map(joined, self._steps.values())], self._with_checks)
        session.publish_results("diag_result", _for_daemon(report))
        return report

    def _begin(self, step: str) -> bool:
        if self._session.signal:
            return False
        self._show(step)
        self._session.await_release()
        return True

    def _keep(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            self._steps[outcome.gpu].append(outcome)

    def _speeds(self, step: str) -> dict[str | None, BenchResult | None]:
        if not self._begin(step):
            return {}
        bench = Bench(self._session, lambda _: None)
        bench.run(self._session.engines.without_torch(), quick=True)
        self._keep(outcomes := bench.outcomes())
        return {outcome.gpu.uuid: outcome.bench for outcome in outcomes}

    def _load(self, step: str, plan: LoadPlan) -> None:
        if self._begin(step):
            self._keep(load.outcome() for load in apply_load(self._session, plan, ()))

    def _all_reduce(self) -> None:
        runs = self._session.gpu_runs
        ranks = [run for run in runs if not run.ending and not run.gpu.parent_uuid]
        loads = [step.stress for run in ranks for step in self._steps[run.gpu] if step.stress]
        if len(ranks) < 2:
            self._without_all_reduce = "it needs two whole cards"
        elif not all(load.dtype for load in loads):
            self._without_all_reduce = "it needs torch"
        elif self._begin("all-reduce"):
            self._without_all_reduce = ""
            self._keep(all_reduce(self._session, ranks))

    def _dcgm_diag(self) -> None:
        session = self._session
        gpus = [run.gpu for run in session.gpu_runs if not run.ending]
        if gpus and self._begin("DCGM's diagnostic"):
            # The recorder's thread is using the session's node.
            with Node(session.settings) as node:
                found = run_dcgm_diag(node, gpus, self._level.number, lambda: bool(session.signal))
            self._dcgm_checks = found

    def _with_checks(self, report: Report) -> Report:
        cards = [replace(gpu, level=self._level.number) for gpu in report.gpus]
        labels = dict(zip((gpu.uuid for gpu in cards), gpu_labels(cards), strict=True))
        settings = self._session.settings
        past = join(lookup.of_this_node(settings, self._warn)) if self._level.load else ()
        events = {history.uuid: history.events for history in past}

        def facts(gpu: GpuReport) -> Facts:
            first, uuid = self._session.first, gpu.parent_uuid or gpu.uuid or ""
            sample, card = first.samples.get(uuid), first.map.find(uuid)
            return Facts(
                gpu,
                sample.values if sample else {},
                self._problems(gpu),
                None if self._session.named else self._health.node_problems,
                self._cold.get(gpu.uuid),
                self._hot.get(gpu.uuid),
                cards,
                labels,
                events.get(gpu.uuid or "", ()),
                Expectations.of(settings),
                self._without_all_reduce,
                Host(self._session.node.machine, first, card) if card else None,
            )

        return replace(report, gpus=tuple(self._judged(facts(gpu)) for gpu in cards))

    def _problems(self, gpu: GpuReport) -> list[Problem] | None:
        names = {gpu.parent_uuid or gpu.uuid, gpu.bus_id} - {None}
        card = next((c for c in self._health.gpus if names & {c.uuid, c.bus_id}), None)
        before = card.health.problems if card else ()
        # A test is not judged by an earlier verdict, or no pass could ever end that one.
        standing = (p for p in before if p.code != failed_tests.CODE or not self._level.load)
        found = {(p.code, p.xid): p for p in (*standing, *gpu.health.problems)}
        known = found or (card and not card.reason) or gpu.health.state != "unknown"
        return list(found.values()) if known else None

    def _judged(self, card: Facts) -> GpuReport:
        gpu = card.gpu
        checks = (*run_checks(card, self._level.number), *self._dcgm_checks.get(gpu.uuid or "", ()))
        verdict = Verdict.worst([*filter(None, [gpu.verdict]), *_verdicts(card, checks)])
        said = {(reason.code, reason.message) for reason in verdict.reasons}
        # The check of the host link judges what a benchmark only warns of.
        warnings = (
            w
            for w in verdict.warnings
            if (w.code, w.message) not in said and w.code != "link_generation"
        )
        action = worst_action(check.action for check in checks if check.result == "fail")
        if verdict.result == "fail":
            action = worst_action([action, "inspect"])
        verdict = replace(verdict, warnings=tuple(warnings))
        return replace(gpu, verdict=verdict, checks=checks, action=action)


def _verdicts(card: Facts, checks: Sequence[CheckResult]) -> Iterable[Verdict]:
    def verdict(fails: bool, reason: Reason) -> Verdict:
        return Verdict("fail", (reason,)) if fails else Verdict("pass", (), (reason,))

    if card.problems is None:
        yield causes.unread(card.gpu.state)
    for problem in (*(card.problems or ()), *(card.node_problems or ())):
        yield verdict(
            rejects(problem, card), Reason(problem.code, problem.message, problem.next_step)
        )
    codes = {row.name: row.codes for row in CHECKS}
    for check in checks:
        shown = check.name in _SHOW_REASONS or card.reasons(*codes.get(check.name, ()))
        if check.result in ("warning", "fail") and not shown:
            reason = Reason(check.name, check.message or check.name, check.next_step or "")
            yield verdict(check.result == "fail", reason)
    theirs = [check for check in checks if check.name.startswith("dcgm_")]
    if skipped := [check for check in theirs if check.result == "skipped"]:
        step = skipped[0].next_step or "The report's checks say why."
        if len(skipped) == len(theirs):
            message = f"DCGM's diagnostic tested nothing: {skipped[0].basis}"
            yield causes.ended("inconclusive", "dcgm_skipped", message, step)
        else:
            names = ", ".join(check.name.removeprefix("dcgm_") for check in skipped)
            yield verdict(False, Reason("dcgm_skipped", f"DCGM's diagnostic skipped {names}", step))


def _for_daemon(report: Report) -> dict[str, dict[str, Any]]:
    entries = result_for_daemon(report)
    for gpu in report.gpus:
        if gpu.uuid in entries:
            rates = rates_for_daemon(gpu.bench) if gpu.bench and not gpu.shared else {}
            entries[gpu.uuid] |= {
                "level": gpu.level,
                "action": gpu.action,
                "checks": {check.name: check.result for check in gpu.checks},
                "power_limit_watts": gpu.power_limit_watts,
                "speeds": {
                    f"{name}_{unit}": rate
                    for unit in ("flops_per_second", "bytes_per_second")
                    for name, rate in rates.get(unit, {}).items()
                },
            }
    return entries

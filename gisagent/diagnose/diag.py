"""`gisagent diag`: runs a level's steps in one session, and joins its checks to the verdict."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gisagent.diagnose.checks import CHECKS, rejects, run_checks, worst_action
from gisagent.diagnose.dcgm_diag import run_dcgm_diag
from gisagent.diagnose.facts import Facts, Host, had_neighbour
from gisagent.diagnose.levels import Level
from gisagent.health import failed_tests
from gisagent.health.evidence import Expectations
from gisagent.health.history import lookup
from gisagent.health.history.card import join
from gisagent.health.report import HealthReport
from gisagent.model.health import Action, Problem
from gisagent.model.report import GpuReport, Report
from gisagent.model.report_results import BenchResult, CheckResult, Reason, Verdict
from gisagent.node.node import Node
from gisagent.records.labels import gpu_labels
from gisagent.stress import causes
from gisagent.stress.all_reduce import all_reduce
from gisagent.stress.bench import Bench, rates_for_daemon
from gisagent.stress.gpu_run import GpuRun
from gisagent.stress.plan import LoadPlan
from gisagent.stress.runner import apply_load, result_for_daemon
from gisagent.stress.session import Session
from gisagent.stress.verdict import Outcome, joined

Show = Callable[[str], None]
# These checks only show reasons that the verdict has already.
_SHOW_REASONS = ("health", "node", "power")
# The check of the host link judges what a benchmark only warns of.
_LINK_WARNINGS = ("link_generation", "link_width")
# A stress run's advice names options that `diag` lacks.
_STRESS_OPTION = re.compile(r"--(engine|units|size|dtype|memory|max-temp|duration 0)\b")
_OWN_STEPS = {
    "interrupted": "Run it again.",
    "low_power": "Power and cooling were hardly tested. Look for a locked clock.",
    "memory_untested": "Free some memory.",
}


class Diag:
    def __init__(self, session: Session, level: Level, show: Show, warn: Show) -> None:
        self._session, self._level, self._show, self._warn = session, level, show, warn
        self._steps: dict[object, list[Outcome]] = {
            run.gpu: [Outcome(run.gpu, Verdict("pass"))] for run in session.gpu_runs
        }
        self._dcgm_checks: dict[str, list[CheckResult]] = {}
        self._cold: dict[str | None, BenchResult | None] = {}
        self._hot: dict[str | None, BenchResult | None] = {}
        self._cut_short: set[str | None] = set()
        self._without_all_reduce: dict[str | None, str] = {}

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
            said = {r.code for step in self._steps[run.gpu] for r in step.findings.reasons}
            unsaid = session.signal and said.isdisjoint(("interrupted", "no_work"))
            ending = run.ending or (causes.interrupted() if unsaid else None)
            self._steps[run.gpu] += [Outcome(run.gpu, ending)] if ending else []
        report = session.conclude([*map(joined, self._steps.values())], self._with_checks)
        session.publish_results("diag_result", _for_daemon(report))
        return report

    def _begin(self, step: str) -> bool:
        if self._session.signal:
            return False
        self._show(step)
        self._session.await_release()
        for run in self._session.gpu_runs:
            if not run.alone and not self._session.named:
                message = "skipped the rest: another process started to use this GPU"
                advice = f"Wait for it to end, or load the GPU anyway with --uuid {run.uuid}."
                run.end(causes.ended("inconclusive", "skipped", message, advice))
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
        loads = apply_load(self._session, plan, ()) if self._begin(step) else []
        self._keep(load.outcome() for load in loads)
        whole = {load.gpu_run.gpu.uuid for load in loads if not load.ending}
        self._cut_short |= {run.gpu.uuid for run in self._session.gpu_runs} - whole

    def _all_reduce(self) -> None:
        runs = self._session.gpu_runs
        begun = self._begin("all-reduce")
        without = {run.gpu.uuid: self._why_no_rank(run) for run in runs}
        ranks = [run for run in runs if not without[run.gpu.uuid]]
        if begun and len(ranks) > 1:
            self._keep(all_reduce(self._session, ranks))
        else:
            why = "it needs two whole, healthy cards" if begun else "it was interrupted"
            without |= {rank.gpu.uuid: why for rank in ranks}
        self._without_all_reduce = without

    def _why_no_rank(self, run: GpuRun) -> str:
        steps = self._steps[run.gpu]
        if run.gpu.parent_uuid:
            return "it is a MIG slice"
        # Its wrong sum would fail every other rank too.
        if any(step.findings.result == "fail" for step in steps):
            return "the card had failed already"
        if run.ending or run.gpu.uuid in self._cut_short:
            return "the load did not run to its end"
        return "" if any(step.stress and step.stress.dtype for step in steps) else "it needs torch"

    def _dcgm_diag(self) -> None:
        session = self._session

        def should_stop() -> bool:
            session.tick()  # Or hours of readings would pile up in its queue.
            return bool(session.signal)

        if self._begin("DCGM's diagnostic"):
            gpus = [run.gpu for run in session.gpu_runs if not run.ending]
            # The recorder's thread is using the session's node.
            with Node(session.settings) as node:
                self._dcgm_checks = run_dcgm_diag(node, gpus, self._level.number, should_stop)

    def _with_checks(self, report: Report) -> Report:
        cards = [replace(gpu, level=self._level.number) for gpu in report.gpus]
        labels = dict(zip((gpu.uuid for gpu in cards), gpu_labels(cards), strict=True))
        settings = self._session.settings
        past = join(lookup.of_this_node(settings, self._warn)) if self._level.load else ()
        events = {history.uuid: history.events for history in past}

        def facts(gpu: GpuReport) -> Facts:
            first, uuid = self._session.first, gpu.card_uuid or ""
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
                self._without_all_reduce.get(gpu.uuid, ""),
                Host(self._session.node.machine, first, card) if card else None,
                self._cut_short,
            )

        return replace(report, gpus=tuple(self._judged(facts(gpu)) for gpu in cards))

    def _problems(self, gpu: GpuReport) -> list[Problem] | None:
        names = {gpu.card_uuid, gpu.bus_id} - {None}
        card = next((c for c in self._health.gpus if names & {c.uuid, c.bus_id}), None)
        before = card.health.problems if card else ()
        # A test is not judged by an earlier verdict, or no pass could ever end that one.
        standing = (p for p in before if p.code != failed_tests.CODE or not self._level.load)
        found = {(p.code, p.xid): p for p in (*standing, *gpu.health.problems)}
        read = (card and not card.reason) or gpu.health.state != "unknown"
        return list(found.values()) if found or (read and gpu.state != "hidden") else None

    def _judged(self, card: Facts) -> GpuReport:
        gpu = card.gpu
        own = run_checks(card, self._level.number)
        checks = (*own, *self._dcgm_checks.get(gpu.uuid or "", ()))
        verdict = Verdict.worst([*filter(None, [gpu.verdict]), *_verdicts(card, checks)])
        if verdict.result == "pass":
            verdict = Verdict.worst([verdict, *_missed(own)])
        said = {(reason.code, reason.message) for reason in verdict.reasons}
        warnings = (
            _advised(w)
            for w in verdict.warnings
            if (w.code, w.message) not in said and w.code not in _LINK_WARNINGS
        )
        verdict = Verdict(verdict.result, tuple(map(_advised, verdict.reasons)), tuple(warnings))
        failed = worst_action(["inspect", *(c.action for c in checks if c.result == "fail")])
        # Nobody knows what an inconclusive card needs.
        actions: dict[str, Action] = {"pass": "none", "fail": failed}
        return replace(gpu, verdict=verdict, checks=checks, action=actions.get(verdict.result))


def _verdicts(card: Facts, checks: Sequence[CheckResult]) -> Iterable[Verdict]:
    def verdict(fails: bool, reason: Reason) -> Verdict:
        return Verdict("fail", (reason,)) if fails else Verdict("pass", (), (reason,))

    if card.problems is None and not card.reasons("skipped"):
        yield causes.unread(card.gpu.state)
    for problem in (*(card.problems or ()), *(card.node_problems or ())):
        yield verdict(
            rejects(problem, card), Reason(problem.code, problem.message, problem.next_step)
        )
    codes = {row.name: row.codes for row in CHECKS}
    left_out = (*_SHOW_REASONS, *(row.name for row in CHECKS if row.advice))
    for check in checks:
        shown = check.name in left_out or card.reasons(*codes.get(check.name, ()))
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


def _missed(checks: Sequence[CheckResult]) -> Iterable[Verdict]:
    names: dict[tuple[str, str], list[str]] = {}
    for check in checks:
        if check.result == "skipped" and check.next_step:
            names.setdefault((check.basis, check.next_step), []).append(check.name)
    for (why, step), missed in names.items():
        message = f"not tested ({why}): {', '.join(missed)}"
        yield causes.ended("inconclusive", "untested", message, step)


def _advised(reason: Reason) -> Reason:
    if not _STRESS_OPTION.search(reason.next_step):
        return reason
    other = f"{reason.next_step} `gisagent run-stress` has these options."
    return replace(reason, next_step=_OWN_STEPS.get(reason.code, other))


def _for_daemon(report: Report) -> dict[str, dict[str, Any]]:
    entries = result_for_daemon(report)
    for gpu in report.gpus:
        if gpu.uuid in entries:
            rates = rates_for_daemon(gpu.bench) if gpu.bench and not had_neighbour(gpu) else {}
            entries[gpu.uuid] |= {
                "level": gpu.level,
                "action": gpu.action or "test_again",
                "checks": {check.name: check.result for check in gpu.checks},
                "power_limit_watts": gpu.power_limit_watts,
                "speeds": {
                    f"{name}_{unit}": rate
                    for unit in ("flops_per_second", "bytes_per_second")
                    for name, rate in rates.get(unit, {}).items()
                },
            }
    return entries

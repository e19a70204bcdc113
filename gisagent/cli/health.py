"""gisagent health"""

from collections.abc import Iterator
from typing import Annotated

import typer

from gisagent.cli.options import EXPECTATIONS, NODE, Json, options
from gisagent.cli.output import print_json, warn
from gisagent.health.check import check_health
from gisagent.health.report import HealthReport
from gisagent.mapping.selector import Selector
from gisagent.model.health import Problem
from gisagent.node.node import Node
from gisagent.settings import Settings
from gisagent.util import typed_json
from gisagent.util.text import printable
from gisagent.util.words import local_time


@options(*NODE, "socket", *EXPECTATIONS)
def command(
    settings: Settings,
    selector: Selector,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 for a warning too.")] = False,
    clear: Annotated[
        bool, typer.Option("--clear", help="First forget the problems that are remembered.")
    ] = False,
    brief: Annotated[
        bool, typer.Option("--brief", help="Print one line, for a health checker.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say whether each GPU is healthy, and what to do if it is not.

    Exits 0, or 1 for a failure, or 3 if it could not tell. It is safe beside running jobs.
    """
    report = check_health(settings, _selected(settings, selector), clear=clear, warn=warn)
    health = report.health
    if as_json:
        answer = typed_json.encode(report, skipped={"node_problems"})
        print_json({"format_version": 1, **answer, "health": typed_json.encode(health)})
    else:
        print("\n".join(map(printable, [_one_line(report)] if brief else _lines(report))))
    if health.state == "failure" or (strict and health.state == "warning"):
        raise typer.Exit(1)
    if _unknown(report):
        raise typer.Exit(3)


def _selected(settings: Settings, selector: Selector) -> set[str] | None:
    if not selector:
        return None
    from gisagent.jobs.selection import choose

    # Here and not in the daemon: CUDA's numbers are each process's own.
    with Node(settings) as node:
        cards = map(node.map().card_of, choose(node, selector))
        return {card.uuid or str(card.bus_id) for card in cards}


def _unknown(report: HealthReport) -> list[str]:
    if report.reason:
        return [report.reason]
    return [f"{card.title}: {card.reason}" for card in report.gpus if card.reason]


def _one_line(report: HealthReport) -> str:
    health = report.health
    worst = [problem.message for problem in health.problems if problem.severity == health.state]
    causes = "; ".join(worst or _unknown(report))
    return f"{health.state}: {causes}" if causes else health.state


def _lines(report: HealthReport) -> Iterator[str]:
    how = "from the daemon" if report.answered_by == "daemon" else "read directly, with no daemon"
    yield f"{report.host}{' (simulated)' * report.simulated}: {report.health.state} ({how})"
    without = f"did not run: {report.dcgm_reason}" if report.dcgm_reason else "did not run"
    yield f"DCGM's health check {'joined in' if report.dcgm_checked else without}."
    if report.reason:
        yield f"  {report.reason}. Run `gisagent doctor`."
    for problem in report.node_problems:
        yield from _problem_lines(problem)
    for card in report.gpus:
        reason = f": {card.reason}" if card.reason else ""
        yield f"{card.title}, {card.name or 'of unknown model'}: {card.health.state}{reason}"
        for problem in card.health.problems:
            yield from _problem_lines(problem)


def _problem_lines(problem: Problem) -> Iterator[str]:
    since = local_time(problem.since_timestamp_seconds)
    yield f"  {problem.severity}: {problem.message}"
    yield f"    Seen since {since}. Action: {problem.action}."
    yield f"    {problem.next_step}"

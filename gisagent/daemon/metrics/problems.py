"""The open problems of the cards and of the node, as the alerts read them."""

from collections.abc import Iterator, Sequence

from gisagent.daemon.metrics.exposition import Metric, Row, metric
from gisagent.daemon.state import NodeState
from gisagent.health.report import card_title
from gisagent.health.xid_table import RECOVERY_CODE
from gisagent.health.xids import describe_xid
from gisagent.model.health import Problem

# These say what to do, and another problem of the same moment says why.
_CONSEQUENCES = ("reset_required", "reboot_required", "cuda_cannot_start")


def problem_metrics(state: NodeState) -> Iterator[Metric]:
    groups: list[tuple[Row, Sequence[Problem]]] = [((None, None, None), state.node_problems)]
    for uuid, card in state.cards.items():
        if (health := state.health_of(card)).problems:
            bus_id = card.bus_id and str(card.bus_id)
            groups.append(((uuid, bus_id, card_title(card)), health.problems))
    yield metric(
        "gisagent_gpu_problem",
        "uuid reason severity",
        "1 for each reason why a card is not healthy. uuid is empty for the node's own.",
        ((owner[0], p.code, p.severity, 1) for owner, problems in groups for p in problems),
    )
    yield metric(
        "gisagent_gpu_problem_start_timestamp_seconds",
        "uuid bus_id card reason severity action xid meaning primary",
        "When a problem was first seen. card has the index, bus ID and serial. primary is true "
        "for a card's first failure, or for its warnings if it has no failure.",
        ((*owner, *_details(p, problems)) for owner, problems in groups for p in problems),
    )


def _details(problem: Problem, all_of_card: Sequence[Problem]) -> Row:
    # One fault often shows as several failures. The first stays first, so it alerts only once.
    failures = (other for other in all_of_card if other.severity == "failure")
    primary = problem is min(failures, key=_order, default=problem)
    meaning = None if problem.xid is None else describe_xid(problem.xid).meaning
    labels = problem.code, problem.severity, problem.action, problem.xid, meaning
    return *labels, str(primary).lower(), problem.since_timestamp_seconds


def _order(problem: Problem) -> Row:
    return (
        problem.since_timestamp_seconds or 0,
        problem.code in _CONSEQUENCES or problem.xid == RECOVERY_CODE,
        problem.action != "replace",
        problem.action != "reboot",
        # An XID comes before the state that it leaves.
        problem.xid is None,
        problem.xid or 0,
        problem.code,
    )

import re

from gisagent.cli.map_table import map_table
from gisagent.daemon.http.status_page import status_page
from gisagent.daemon.state import NodeState
from gisagent.model.health import Health, Problem
from gisagent.node.node import Node
from gisagent.tracking.view import JobsView


def test_the_page_marks_the_numbers_that_the_list_marks_a_slices_too(simulate, monkeypatch):
    node = simulate("mig")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", node.cards[1].slices[0].uuid)
    with Node(node.settings) as opened:
        gpu_map = opened.map()
    page = status_page(NodeState(gpu_map), JobsView(), lambda _: None, ())
    rows = [line for line in map_table(gpu_map).splitlines() if line.endswith(" ok")]
    assert any("MIG" in row and "*" in row for row in rows)
    assert re.findall(r"<mark>(\d+)</mark>", page) == re.findall(r"(\d+)\*", "\n".join(rows))


def test_a_problem_names_its_card_as_health_does_and_its_text_stays_text(simulate):
    with Node(simulate("server").settings) as opened:
        gpu_map = opened.map()
    card = list(gpu_map)[3]
    problem = Problem("new", "failure", "<b>bad</b>", "<i>look</i>", "reset", 86_400)
    state = NodeState(gpu_map, health={card.uuid: Health("failure", (problem,))})
    page = status_page(state, JobsView(), lambda _: None, ())
    assert f"<td>GPU 3 ({card.bus_id}, serial {card.serial})<td>" in page
    assert "<td>&lt;b&gt;bad&lt;/b&gt;<td>1970-01-02 00:00:00<td>reset<td>&lt;i&gt;look" in page

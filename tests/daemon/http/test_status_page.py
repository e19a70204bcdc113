import re

from gisagent.cli.map_table import map_table
from gisagent.daemon.http.status_page import status_page
from gisagent.daemon.state import NodeState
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

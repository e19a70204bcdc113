"""A stored time that no calendar holds is shown as unknown, and the rest is shown as it is."""

import json

import pytest

from gisagent.cli.health import _problem_lines
from gisagent.daemon.http.status_page import _problem_row
from gisagent.model.health import Problem
from tests.support import DATA


@pytest.mark.parametrize("seconds", [1e18, -9e29, None])
def test_a_problem_is_shown_without_its_time(seconds):
    problem = Problem("xid", "failure", "XID 48", "Reset it.", "reset", seconds)
    assert "    Seen since -. Action: reset." in _problem_lines(problem)
    assert _problem_row("GPU 0", problem)[2:4] == ("XID 48", None)


def test_a_job_is_listed_without_its_start(node, tmp_path):
    record = json.loads((DATA / "format1/record-job.json").read_text())
    record["job"] |= {"name": "far", "start_timestamp_seconds": -9e29}
    (tmp_path / "gisagent-far.json").write_text(json.dumps(record))
    done = node.run("job", "list", "--output", tmp_path)
    assert done.returncode == 0
    assert done.stdout.splitlines()[1].split()[1:5] == ["far", "signal", "15", "-"]

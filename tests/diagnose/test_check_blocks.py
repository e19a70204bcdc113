"""How a diagnosis is shown."""

import re

from gisagent.insight.explain import job_reports
from gisagent.model.job_info import JobInfo
from gisagent.model.report import GpuReport, Report
from gisagent.model.report_results import CheckResult, Verdict
from gisagent.reports.check_blocks import check_summary
from gisagent.reports.render import render
from tests.reports.results import judged, stress


def diagnosis(*cards):
    """With a node for each card."""
    hosts = tuple(f"n{number}" for number in range(len(cards)))
    gpus = (GpuReport(host, host, **card) for host, card in zip(hosts, cards, strict=True))
    return Report(JobInfo("x", kind="diag"), hosts=hosts, gpus=tuple(gpus))


def test_a_failed_check_stands_out_on_the_page_and_in_a_terminal():
    report = diagnosis({"checks": (CheckResult("clock", "fail"),), "verdict": Verdict("fail")})
    assert 'clock</td><td><span class="badge bad">fail<' in render([report], "html")
    assert re.search(r"clock +FAIL", render([report], "text"))


def test_nodes_that_ran_different_levels_each_show_their_own():
    *_, table = check_summary(diagnosis({"level": 1}, {"level": 3}), full=False)
    assert [row[table.header.index("Level")] for row in table.rows] == ["1", "3"]


def test_a_later_pass_at_a_lower_level_does_not_replace_a_higher_one():
    (report,) = job_reports(judged("node1", [{"level": level}], kind="diag") for level in (1, 3, 1))
    assert report.gpus[0].level == 3


def test_the_bad_cards_of_many_nodes_come_before_the_rankings():
    records = (judged(f"node{n}", [stress(600) | {"level": 3}], kind="diag") for n in range(3))
    reports = job_reports(records)
    for page in (render(reports, "text"), render(reports, "html").partition("<body>")[2]):
        assert page.index("Diagnosis 42") < page.index("Across the nodes")

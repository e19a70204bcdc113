import re
import shutil

import pytest
import yaml

from gisagent.health.rules import RULES
from tests.daemon.metrics_page import METRICS
from tests.deploy.tools import DEPLOY, passes, run, spoil
from tests.support import ROOT

FOLDER = DEPLOY / "prometheus"
(GROUP,) = yaml.safe_load((FOLDER / "rules.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"] if "alert" in rule}
RECORDED = {rule["record"] for rule in GROUP["rules"] if "record" in rule}
CASES = yaml.safe_load((FOLDER / "rules_test.yml").read_text())["tests"]
RUNBOOK = (ROOT / "docs/alerts.md").read_text()
PARAGRAPHS = dict(re.findall(r"(?ms)^### (\w+)\n(.*?)(?=^#|\Z)", RUNBOOK))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "prometheus")


@pytest.mark.rig
def test_promtool_accepts_the_configuration_and_not_a_broken_rule(folder):
    command = ("promtool", "check", "config", "--lint-fatal", folder / "prometheus.yml")
    assert f"{len(GROUP['rules'])} rules found" in passes(*command)
    spoil(folder / "rules.yml", "gisagent_paused == 1", "gisagent_paused = 1")
    assert "parse error" in run(*command).said


@pytest.mark.rig
@pytest.mark.case("T1")
def test_each_rule_does_what_its_cases_say_and_a_changed_rule_fails_them(folder):
    passes("promtool", "test", "rules", folder / "rules_test.yml")
    spoil(folder / "rules.yml", "< 15 * 60", "< 25 * 60")
    done = run("promtool", "test", "rules", folder / "rules_test.yml")
    assert done.returncode != 0
    assert "GisagentXidApplication" in done.said


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    checks = [check for case in CASES for check in case.get("alert_rule_test", ())]
    covered = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert covered == {(name, fires) for name in ALERTS for fires in (True, False)}
    asked = " ".join(check["expr"] for case in CASES for check in case.get("promql_expr_test", ()))
    assert set(re.findall(r"\w+:[\w:]+", asked)) == RECORDED


def test_rules_and_cases_use_only_metrics_and_labels_that_the_daemon_serves():
    texts = [rule["expr"] for rule in GROUP["rules"]]
    texts += [series["series"] for case in CASES for series in case["input_series"]]
    for name, matchers in re.findall(r"([\w:]*gisagent_[\w:]+)(?:\{(.*?)\})?", " ".join(texts)):
        if name not in RECORDED:
            labels = set(re.findall(r'(\w+)(?:=|=~|!=)"', matchers)) - {"instance", "job"}
            assert labels <= set(METRICS[name].labels), name


def test_every_alert_has_its_paragraph_in_the_runbook():
    assert PARAGRAPHS.keys() == ALERTS.keys()
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/alerts.md#{name.lower()}"
        assert rule["annotations"]["runbook_url"] == rule["annotations"]["runbook"]
        wait = f", after {rule['for']}" if "for" in rule else ""
        assert PARAGRAPHS[name].strip().startswith(f"**{rule['labels']['severity']}**{wait}.")
    assert all(f"`{name}`" in RUNBOOK for name in RECORDED)


@pytest.mark.rig
def test_every_problem_raises_one_alert_of_its_severity_within_ten_minutes(folder):
    failures = ("xid", "sxid", "stress_failed", "gone", "expect_gpus", "expect_driver", "new")
    problems = [(rule.code, rule.severity) for rule in RULES]
    problems += [*((code, "failure") for code in failures), ("xid", "warning"), ("new", "warning")]
    series, expected = [], []
    for code, severity in problems:
        node = f'instance="{code} {severity}"'
        labels = f'{node}, uuid="GPU-a", reason="{code}", severity="{severity}", primary="true"'
        name = "gisagent_gpu_problem_start_timestamp_seconds"
        series.append({"series": f"{name}{{{labels}}}", "values": "1x10"})
        urgency = "critical" if severity == "failure" else "warning"
        expected.append({"labels": f'{{{node}, severity="{urgency}"}}', "value": 1})
    firing = 'count by (instance, severity) (ALERTS{alertstate="firing"})'
    check = {"expr": firing, "eval_time": "10m", "exp_samples": expected}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (folder / "all.yml").write_text(yaml.safe_dump({"rule_files": ["rules.yml"], "tests": [case]}))
    passes("promtool", "test", "rules", folder / "all.yml")

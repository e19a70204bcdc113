"""How often a fault pages, by promtool. Each new set of an alert's labels is a new page."""

import pytest
import yaml

from gisagent.health.rules import RULES
from tests.deploy.tools import DEPLOY, passes

pytestmark = pytest.mark.rig

CARD = "GPU 3 (0000:17:00.0, serial 165)"
FIRING = 'ALERTS{alertstate="firing", severity!="info", alertname!="GisagentDaemonDown"}'


def series(name, **labels):
    labels = {"job": "gpu", "instance": "n1", **labels}
    return name + "{" + ", ".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def problem(reason, severity="failure", **labels):
    labels = {"uuid": "GPU-a", "card": CARD, "action": "reset", "primary": "true", **labels}
    name = "gisagent_gpu_problem_start_timestamp_seconds"
    return series(name, reason=reason, severity=severity, **labels)


def counts(expr, minute, expected):
    samples = [{"labels": labels, "value": value} for labels, value in expected.items()]
    return {"expr": expr, "eval_time": f"{minute}m", "exp_samples": samples}


@pytest.fixture
def promtool(tmp_path):
    """``inputs``: each series' values, a minute apart."""

    def check(inputs, **checks):
        given = [{"series": name, "values": values} for name, values in inputs.items()]
        case = {"interval": "1m", "input_series": given, **checks}
        file = {"rule_files": [str(DEPLOY / "prometheus/rules.yml")], "tests": [case]}
        (tmp_path / "case.yml").write_text(yaml.safe_dump(file))
        passes("promtool", "test", "rules", tmp_path / "case.yml")

    return check


def assert_summary(promtool, inputs, name, labels, summary):
    link = f"docs/alerts.md#{name.lower()}"
    alert = {
        "exp_labels": {"job": "gpu", "instance": "n1", **labels},
        "exp_annotations": {"summary": summary, "runbook": link, "runbook_url": link},
    }
    promtool(
        inputs, alert_rule_test=[{"alertname": name, "eval_time": "10m", "exp_alerts": [alert]}]
    )


def test_a_warning_that_dcgm_calls_a_failure_raises_only_a_critical_alert(promtool):
    codes = [rule.code for rule in RULES if rule.severity == "warning"]
    inputs = {problem(code, uuid=code): "1x10" for code in codes}
    expected = {'{severity="critical"}': len(codes)}
    promtool(inputs, promql_expr_test=[counts(f"count by (severity) ({FIRING})", 10, expected)])


@pytest.mark.parametrize(
    ("severity", "name", "urgency"),
    [("failure", "GisagentNodeFailure", "critical"), ("warning", "GisagentGpuWarning", "warning")],
)
def test_a_new_problem_of_the_node_raises_one_alert_which_names_no_card(
    promtool, severity, name, urgency
):
    inputs = {problem("new", severity, uuid="", card=""): "1x10"}
    labels = {"severity": urgency, "reason": "new", "action": "reset"}
    assert_summary(promtool, inputs, name, labels, f"n1 has the {severity} new. Action: reset.")
    promtool(inputs, promql_expr_test=[counts(f"count({FIRING})", 10, {"{}": 1})])

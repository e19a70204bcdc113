"""How often a fault pages, by promtool. Each new set of an alert's labels is a new page."""

import pytest
import yaml

from deploy.grafana.generator.style import HEALTH
from gisagent.health.failed_tests import problem_of
from gisagent.health.rules import RULES
from tests.deploy.grafana import DASHBOARDS, panels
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


def assert_one_page(promtool, inputs, name):
    """The alert fires in every minute from the 6th to the 20th, and no other ever does."""
    ever = f"count by (alertname) (count_over_time({FIRING}[1h]))"
    checks = [counts(ever, 20, {f'{{alertname="{name}"}}': 1})]
    checks += [counts(f"count({FIRING})", minute, {"{}": 1}) for minute in range(6, 21)]
    promtool(inputs, promql_expr_test=checks)


@pytest.mark.parametrize(
    ("severity", "name"), [("failure", "GisagentXidHardware"), ("warning", "GisagentXidOther")]
)
@pytest.mark.parametrize("later", ["GPU 2 (0000:17:00.0, serial 165)", "GPU 0000:17:00.0"])
def test_a_card_whose_number_changes_does_not_page_again(promtool, severity, name, later):
    inputs = {
        problem("xid", severity): "1x9 stale",
        problem("xid", severity, card=later): "_x10 1x10",
    }
    assert_one_page(promtool, inputs, name)


def test_an_older_warning_that_becomes_a_failure_does_not_page_again(promtool):
    inputs = {
        problem("ecc_storm", "warning", primary="false"): "1x9 stale",
        problem("xid"): "1x9 stale",
        problem("ecc_storm"): "_x10 1x10",
        problem("xid", primary="false"): "_x10 1x10",
    }
    assert_one_page(promtool, inputs, "GisagentXidHardware")


def test_a_failure_takes_over_from_a_warning_and_from_a_failure_that_has_ended(promtool):
    inputs = {
        problem("ecc_storm", "warning"): "1x4 stale",
        problem("ecc_storm", "warning", primary="false"): "_x5 1x15",
        problem("xid"): "_x5 1x4 stale",
        problem("row_remap_failed", primary="false"): "_x7 1x2 stale",
        problem("row_remap_failed"): "_x10 1x10",
    }
    names = {4: "EccCorrectable", 5: "XidHardware", 9: "XidHardware", 10: "RemapFailed"}
    checks = [
        counts(f"count by (alertname) ({FIRING})", minute, {f'{{alertname="Gisagent{name}"}}': 1})
        for minute, name in names.items()
    ]
    promtool(inputs, promql_expr_test=checks)


AROUND_A_RESTART = "{0}x9 stale _x2 {0}x7"
FAULTS = {
    "GisagentXidHardware": {problem("xid"): 1},
    "GisagentGpuMissing": {series("gisagent_gpus_expected"): 8},
    "GisagentGpuLost": {series("gisagent_gpus", state="lost"): 1},
    "GisagentStressFailed": {series("gisagent_stress_result", uuid="GPU-a", result="fail"): 1},
    "GisagentDiagFailed": {series("gisagent_diag_result", uuid="GPU-a", result="fail"): 1},
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("up", ["1x9 0x2 1x7", "1x9 stale _x2 1x7"], ids=["unit", "pod"])
def test_a_restart_of_the_daemon_does_not_page_again(promtool, name, up):
    served = {
        series("gisagent_gpus", state="ok"): 7,
        series("gisagent_gpu_health", uuid="GPU-b", state="healthy"): 1,
        **FAULTS[name],
    }
    inputs = {key: AROUND_A_RESTART.format(value) for key, value in served.items()}
    assert_one_page(promtool, {**inputs, series("up"): up}, name)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_is_gone_after_a_restart_ends_its_alert(promtool, name):
    inputs = {key: f"{value}x9 stale" for key, value in FAULTS[name].items()}
    inputs[series("gisagent_gpus", state="ok")] = "7x9 stale _x2 8x7"
    inputs[series("gisagent_gpu_health", uuid="GPU-b", state="healthy")] = "1x9 stale _x2 1x7"
    inputs[series("up")] = "1x9 0x2 1x7"
    firing = f"count({FIRING})"
    promtool(inputs, promql_expr_test=[counts(firing, 12, {"{}": 1}), counts(firing, 13, {})])


@pytest.mark.parametrize(
    "reason", ["wrong_result", "wrong_reference", "memory_error", "hang", "cuda_error", "slow"]
)
def test_a_verdict_pages_only_if_no_problem_does_so_for_it(promtool, reason):
    """As after `health --clear`, or on a MIG slice, whose problem is its card's."""
    inputs = {
        series("gisagent_stress_result", uuid="GPU-a", result="fail"): "1x5",
        series("gisagent_stress_reason", uuid="GPU-a", reason=reason): "1x5",
    }
    expected = {} if problem_of([reason]) else {"{}": 1}
    promtool(inputs, promql_expr_test=[counts(f"count({FIRING})", 5, expected)])


@pytest.mark.parametrize(
    ("checks", "known", "alerts"),
    [
        pytest.param("memory_speed", None, True, id="only slow"),
        pytest.param("memory_speed", problem("xid"), False, id="after a failure"),
        pytest.param("memory_speed health", problem("ecc_storm", "warning"), True, id="both"),
        pytest.param("health", problem("ecc_storm", "warning"), False, id="a warning"),
        pytest.param("node", problem("gone", uuid=""), False, id="the node's problem"),
        pytest.param("node", None, True, id="its own expectation"),
        pytest.param("units memory", None, False, id="cleared"),
    ],
)
def test_a_diagnosis_alerts_only_if_no_problem_does_so_for_it(promtool, checks, known, alerts):
    failed = {"uuid": "GPU-a", "result": "fail"}
    names = [series("gisagent_diag_check", check=check, **failed) for check in checks.split()]
    names += [series("gisagent_diag_result", **failed), *([known] if known else [])]
    firing = 'count(ALERTS{alertname="GisagentDiagFailed"})'
    expected = counts(firing, 5, {"{}": 1} if alerts else {})
    promtool(dict.fromkeys(names, "1x5"), promql_expr_test=[expected])


IN_CLUSTER = {'kube_node_info{node="n1"}': "1x200"}
CORDONED = 'kube_node_spec_unschedulable{node="n1"}'
PAUSED = 'kube_node_labels{node="n1", label_nvidia_com_gpu_deploy_%s="paused-for-%s"}'
# What else Prometheus has; and the first and last minute of the alert, if the daemon left after 5.
VANISHINGS = {
    "the node stays": (IN_CLUSTER, (21, 200)),
    "unknown to kube-state-metrics": ({}, (21, 124)),
    "the node is deleted": ({'kube_node_info{node="n1"}': "1x10 stale"}, None),
    "a new node has its name": (
        {**IN_CLUSTER, 'kube_node_created{node="n1"}': "0x8 stale _x2 720x188"},
        None,
    ),
    "kube-state-metrics restarts": ({'kube_node_info{node="n1"}': "1x50 stale _ 1x147"}, (21, 200)),
    "an upgrade that ends": (
        {**IN_CLUSTER, CORDONED: "1x60 0x139", series("up"): "1x5 stale _x63 1x130"},
        None,
    ),
    "an upgrade that is stuck": ({**IN_CLUSTER, CORDONED: "1x200"}, (140, 200)),
    "not back after an upgrade": ({**IN_CLUSTER, CORDONED: "1x60 0x139"}, (76, 200)),
    "paused for the driver": (
        {**IN_CLUSTER, PAUSED % ("operator_validator", "driver-upgrade"): "1x200"},
        (140, 200),
    ),
    "paused for MIG": (
        {**IN_CLUSTER, PAUSED % ("device_plugin", "mig-change"): "1x200"},
        (140, 200),
    ),
    "down, which has its own alert": ({**IN_CLUSTER, series("up"): "1x5 0x194"}, None),
    "the scrape job is renamed": (
        {**IN_CLUSTER, series("gisagent_build_info", job="new"): "_x6 1x194"}
        | {series("up", job="new"): "_x6 1x194"},
        None,
    ),
    "another exporter has its name": ({**IN_CLUSTER, series("up", job="os"): "1x200"}, (21, 200)),
}


def test_a_daemon_that_vanishes_alerts_once_unless_that_was_meant(promtool):
    """Each case is a node of one fleet, and has the case's name."""
    leaving = {
        series("gisagent_build_info", version="1"): "1x2 stale",
        series("gisagent_build_info", version="2"): "_x3 1x2 stale",
        series("up"): "1x5 stale",
    }
    inputs = {
        name.replace('"n1"', f'"{case}"'): values
        for case, (others, _) in VANISHINGS.items()
        for name, values in (leaving | others).items()
    }
    spans = {f'{{instance="{case}"}}': span for case, (_, span) in VANISHINGS.items() if span}
    firing = 'ALERTS{alertname="GisagentDaemonVanished", alertstate="firing"}'
    lengths = {node: last - first + 1 for node, (first, last) in spans.items()}
    checks = [counts(f"sum by (instance) (count_over_time({firing}[4h]))", 200, lengths)]
    for minute in {minute for span in spans.values() for minute in span}:
        now = {node: 1 for node, (first, last) in spans.items() if first <= minute <= last}
        checks.append(counts(f"count by (instance) ({firing})", minute, now))
    promtool(inputs, promql_expr_test=checks)


@pytest.mark.parametrize(("index", "card"), [("3", "3 at 0000:17:00.0"), ("", "at 0000:17:00.0")])
def test_an_alert_that_follows_no_problem_names_the_card_too(promtool, index, card):
    info = {"uuid": "GPU-a", "bus_id": "0000:17:00.0", "nvidia_smi_index": index}
    labels = {"uuid": "GPU-a", "result": "fail"}
    inputs = {
        series("gisagent_stress_result", **labels): "1x10",
        series("gisagent_gpu_info", **info): "1x10",
    }
    summary = f"GPU {card} on n1 failed a stress run."
    labels["severity"] = "critical"
    assert_summary(promtool, inputs, "GisagentStressFailed", labels, summary)


@pytest.mark.parametrize("severity", ["warning", "failure"])
def test_the_fleet_shows_a_node_with_a_problem_of_its_own_as_not_healthy(promtool, severity):
    (panel,) = (panel for panel in panels(DASHBOARDS["fleet"]) if panel["title"] == "Nodes")
    expr = panel["targets"][1]["expr"].replace("$nodes", ".+").replace("$__range", "1h")
    inputs = {
        series("gisagent_gpu_health", uuid="GPU-a", state="healthy"): "1",
        series("gisagent_gpu_problem", reason="new", severity=severity): "1",
    }
    expected = {'{instance="n1"}': list(HEALTH).index(severity) + 1}
    promtool(inputs, promql_expr_test=[counts(expr, 0, expected)])

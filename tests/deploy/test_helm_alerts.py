"""A site's changes to single alerts, as promtool then runs them."""

import pytest
import yaml

from tests.deploy.test_helm import rendered, template
from tests.deploy.test_rules import ALERTS, GROUP
from tests.deploy.tools import passes

pytestmark = pytest.mark.rig


def changed(*changes):
    return ",".join(
        ["prometheusRule.enabled=true", *(f"prometheusRule.alerts.Gisagent{c}" for c in changes)]
    )


def rules(*changes):
    return rendered(changed(*changes))["PrometheusRule"]["spec"]


def test_one_alert_is_switched_off_or_changed_and_the_others_stay():
    changes = ("MappingChanged.enabled=false", "LeftPaused.for=4h", "LeftPaused.severity=info")
    found = rules(*changes, "GpuLost.enabled=true")["groups"][0]["rules"]
    (paused,) = (rule for rule in found if rule not in GROUP["rules"])
    assert (paused["for"], paused["labels"]) == ("4h", {"severity": "info"})
    assert paused["annotations"]["summary"].endswith("has been paused for 4h.")
    gone = [ALERTS["GisagentMappingChanged"], ALERTS["GisagentLeftPaused"]]
    assert [rule for rule in GROUP["rules"] if rule not in found] == gone


def test_each_threshold_moves_its_alert(tmp_path):
    """No alert fires for these by default."""
    inputs = {
        'gisagent_job_running{job_id="1"}': "1x30",
        'gisagent_job_gpu_held_seconds_total{job_id="1", uuid="a"}': "0+60x30",
        'gisagent_job_gpu_busy_seconds_total{job_id="1", uuid="a"}': "0+6x30",
        "gisagent_sample_age_seconds": "30x30",
        "gisagent_interval_seconds": "1x30",
        'gisagent_gpu_xid_timestamp_seconds{cause="application"}': "0 stale",
        'gisagent_build_info{instance="n1"}': "1 stale",
        'kube_node_info{node="n1"}': "1x30",
        'kube_node_spec_unschedulable{node="n1"}': "1x30",
    }
    limits = {
        "IdleAllocation": 0.2,
        "SamplesStale": 10,
        "XidApplication": 2_592_000,
        "DaemonVanished": 600,
    }
    thresholds = [f"{name}.threshold={value}" for name, value in limits.items()]
    for changes, names in (([], []), (thresholds, limits)):
        spec = rules("IdleAllocation.for=0", *changes)
        (tmp_path / "rules.yml").write_text(yaml.safe_dump(spec))
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "30m",
            "exp_samples": [{"labels": f'{{alertname="Gisagent{n}"}}', "value": 1} for n in names],
        }
        series = [{"series": name, "values": values} for name, values in inputs.items()]
        case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
        file = {"rule_files": ["rules.yml"], "tests": [case]}
        (tmp_path / "case.yml").write_text(yaml.safe_dump(file))
        passes("promtool", "test", "rules", tmp_path / "case.yml")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("GpuLots.enabled=false", 'no alert "GisagentGpuLots". The alerts are GisagentDaemonDown,'),
        ("GpuLost.enable=false", "enable"),
        ("GpuLost.threshold=3", "this alert has no threshold"),
        ("GpuLost.for=10", "GisagentGpuLost"),
        ("GpuLost.for=1.5h", "GisagentGpuLost"),
        ("IdleAllocation.threshold=10", "ratio from 0 to 1"),
        ("IdleAllocation.threshold=low", "threshold"),
        ("XidApplication.threshold=0.5", "whole number"),
    ],
)
def test_a_change_that_would_not_work_is_refused(change, said):
    done = template(changed(change))
    assert done.returncode != 0
    assert said in done.said

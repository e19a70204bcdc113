"""The line for NHC and the plugin for node-problem-detector, run as each of them runs it."""

import json
import shlex

import pytest

from tests.deploy.tools import DEPLOY, run
from tests.support import GISAGENT

pytestmark = pytest.mark.slow

NPD = DEPLOY / "node-problem-detector"
MONITOR = json.loads((NPD / "gisagent-monitor.json").read_text())
INSTALLED = "/usr/local/bin/gisagent"
FAULTS = {
    "healthy": [],
    "warning": [{"kind": "reading", "gpu": 1, "name": "row_remap_pending", "value": 1}],
    "failure": [{"kind": "reading", "gpu": 1, "name": "recovery_action", "value": 1}],
}
CAUSE = "the driver asks for a reset"


def nhc(command):
    """NHC reads the line without -r, and evaluates both the check and the reason to drain."""
    line = (DEPLOY / "nhc/gisagent.conf").read_text().splitlines()[-1]
    check = line.partition("||")[2].replace(INSTALLED, shlex.join(command))
    script = """die() { eval echo "'$2'"; exit "$1"; }; set -f; read CHECK <<<"$1"; eval $CHECK"""
    return run("bash", "-c", script, "nhc", check)


def plugin(command):
    """The condition's status and message."""
    (rule,) = MONITOR["rules"]
    assert rule["args"] == [INSTALLED]
    done = run(str(NPD / rule["path"].rpartition("/")[2]), *command)
    message = done.stdout.strip()[: MONITOR["pluginConfig"]["max_output_length"]]
    return {0: "False", 1: "True"}.get(done.returncode, "Unknown"), message


@pytest.mark.parametrize("state", FAULTS)
def test_only_a_failure_drains_the_node_or_sets_the_condition_and_it_is_named(simulate, state):
    simulate({"cards": [{"model": "h200"}] * 2, "faults": FAULTS[state]})
    done, (condition, message) = nhc(GISAGENT), plugin(GISAGENT)
    assert message.startswith(state)
    if state == "failure":
        assert (condition, done.returncode, done.stdout) == ("True", 1, f"gisagent: {message}\n")
        assert message.startswith("failure: GPU 1 (")
        assert message.endswith(CAUSE)
    else:
        assert (condition, done.returncode, done.stdout) == ("False", 0, "")


def test_a_cause_with_an_apostrophe_drains_the_node_too():
    done = nhc(["echo", "failure: the card's flash memory (fatal)"])
    assert done.returncode == 1
    assert done.stdout.startswith("gisagent: failure: the cards flash memory (fatal)")


def test_a_node_whose_health_cannot_be_told_is_not_condemned(simulate):
    simulate({"cards": []})
    assert nhc(GISAGENT).returncode == 0
    condition, message = plugin(GISAGENT)
    assert (condition, message.partition(":")[0]) == ("Unknown", "unknown")


@pytest.mark.parametrize("command", ["false", "true", "/nonexistent/gisagent"])
def test_a_gisagent_that_does_not_run_says_nothing_of_the_node(command):
    assert nhc([command]).returncode == 0
    condition, message = plugin([command])
    assert condition == "Unknown"
    assert "with no answer" in message


def test_the_rule_sets_a_declared_condition_and_waits_out_a_hung_driver():
    (rule,), (condition,) = MONITOR["rules"], MONITOR["conditions"]
    assert (rule["type"], rule["condition"]) == ("permanent", condition["type"])
    assert int(MONITOR["pluginConfig"]["timeout"].removesuffix("s")) > 40

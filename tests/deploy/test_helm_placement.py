"""Where the chart's pods run: under the GPU Operator, on tainted nodes, and during an update."""

import json
import os
import sys

import pytest

from tests.deploy.test_helm import STRESS, pod, rendered, template
from tests.deploy.tools import passes, run

pytestmark = pytest.mark.rig

DEPLOY = "nvidia.com/gpu.deploy."
PRESENT = {"nvidia.com/gpu.present": "true"}
# The labels that the Operator gives a node, and that its driver manager pauses.
CLASSIC = ("operator-validator", "container-toolkit", "device-plugin", "dcgm", "dcgm-exporter")
OPERATORS = {
    "before 26.7": dict.fromkeys(CLASSIC, "true"),
    "26.7": dict.fromkeys((*CLASSIC, "client"), "true"),
    "in place of dcgm-exporter": dict.fromkeys(CLASSIC, "true")
    | {"dcgm": "false", "dcgm-exporter": "false"},
    "DRA": dict.fromkeys(("dra-driver", "dra-validator", "dcgm-dra", "dcgm-exporter-dra"), "true"),
}


def during_an_upgrade(states):
    paused = "paused-for-driver-upgrade"
    after = {"true": paused, "false": "false"}
    return {name: after.get(state, f"{state}_{paused}") for name, state in states.items()}


def during_a_mig_change(states):
    names = {"device-plugin", "dcgm", "dcgm-exporter", "nvsm"} | ({"client"} & states.keys())
    return states | {name: "paused-for-mig-change" for name in names if states.get(name) != "false"}


def node(states, **more):
    return PRESENT | {DEPLOY + name: state for name, state in states.items()} | more


def runs_on(spec, labels):
    """Kubernetes' rule for a pod's nodeSelector and the labels of its required node affinity."""

    def holds(rule):
        return (labels.get(rule["key"]) in rule["values"]) == {"In": 1, "NotIn": 0}[
            rule["operator"]
        ]

    nodes = spec.get("affinity", {}).get("nodeAffinity", {})
    required = nodes.get("requiredDuringSchedulingIgnoredDuringExecution", {})
    terms = required.get("nodeSelectorTerms", [{}])
    selected = spec.get("nodeSelector", {}).items() <= labels.items()
    return selected and any(all(map(holds, term.get("matchExpressions", ()))) for term in terms)


def daemon(values="", *flags):
    return pod(rendered(values, *flags)["DaemonSet"])[0]


@pytest.mark.parametrize("kind", ["DaemonSet", "Job"])
def test_a_pod_is_off_a_node_only_while_the_operator_has_paused_it(kind):
    spec, _ = pod(rendered(STRESS)[kind])
    assert runs_on(spec, PRESENT)
    for name, states in OPERATORS.items():
        assert runs_on(spec, node(states)), name
        mig = during_a_mig_change(states)
        for paused in (during_an_upgrade(states), mig, during_an_upgrade(mig)):
            assert not runs_on(spec, node(paused)), paused


def test_a_sites_own_affinity_holds_too():
    terms = [
        {"matchExpressions": [{"key": "rack", "operator": "In", "values": [rack]}]} for rack in "ab"
    ]
    nodes = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    pods = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack"}]}
    affinity = {"nodeAffinity": nodes, "podAntiAffinity": pods}
    given = ("--set-json", f"affinity={json.dumps(affinity)}")
    spec, states = daemon("", *given), OPERATORS["26.7"]
    assert [runs_on(spec, node(states, rack=rack)) for rack in "abc"] == [True, True, False]
    assert not any(runs_on(spec, node(during_an_upgrade(states), rack=rack)) for rack in "ab")
    assert spec["affinity"]["podAntiAffinity"] == pods
    assert daemon("gpuOperator.leaveWhilePaused=false", *given)["affinity"] == affinity


def test_the_operator_finds_a_registered_daemon_by_its_node_selector():
    spec = daemon("gpuOperator.registerAsClient=true")
    assert spec["nodeSelector"] == node({"client": "true"})


def test_under_nri_each_container_that_needs_the_driver_asks_for_it_by_annotation():
    found = rendered(f"{STRESS},gpuOperator.nri=true,podAnnotations.team=a")
    assert not any("runtimeClassName" in pod(found[kind])[0] for kind in ("DaemonSet", "Job"))
    spec, container = pod(found["DaemonSet"])
    names = (spec["initContainers"][0]["name"], container["name"])
    assert found["DaemonSet"]["spec"]["template"]["metadata"]["annotations"] == {
        "team": "a",
        **{f"nvidia.cdi.k8s.io/container.{n}": "management.nvidia.com/gpu=all" for n in names},
    }


def test_the_daemon_can_wait_for_the_driver_with_no_more_privilege(tmp_path):
    spec = daemon("gpuOperator.waitForDriver=true")
    (waiter,), (container,) = spec["initContainers"], spec["containers"]
    assert waiter["securityContext"] == container["securityContext"]
    assert waiter["env"][0] in container["env"]
    command = (sys.executable, *waiter["command"][1:])
    env = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    # A file that cannot be loaded also hides a real driver.
    library = tmp_path / "libnvidia-ml.so.1"
    library.touch()
    done = run(*command, env=env)
    assert done.returncode == 1
    assert done.stderr.startswith("no NVIDIA driver yet")
    passes("g++", "-shared", "-x", "c", "/dev/null", "-o", library)
    passes(*command, env=env)


def test_the_daemon_tolerates_every_taint_and_the_stress_job_only_those_named():
    values = f"{STRESS},tolerations[0].key=ours,tolerations[0].operator=Exists"
    found = rendered(values)
    assert pod(found["DaemonSet"])[0]["tolerations"] == [{"operator": "Exists"}]
    keys = [each["key"] for each in pod(found["Job"])[0]["tolerations"]]
    assert keys == ["node.kubernetes.io/unschedulable", "ours"]
    only = daemon(f"{values},tolerateAllTaints=false")["tolerations"]
    assert only == [{"key": "ours", "operator": "Exists"}]


def test_only_the_daemon_gets_the_priority_class():
    found = rendered(f"{STRESS},priorityClassName=high")
    classes = [pod(found[kind])[0].get("priorityClassName") for kind in ("DaemonSet", "Job")]
    assert classes == ["high", None]


@pytest.mark.parametrize(
    ("values", "rolling"),
    [
        ("", {"maxUnavailable": "10%"}),
        ("updateStrategy.rollingUpdate.maxUnavailable=3", {"maxUnavailable": 3}),
        ("updateStrategy.rollingUpdate.maxSurge=1", {"maxUnavailable": 0, "maxSurge": 1}),
        ("updateStrategy.type=OnDelete", None),
    ],
)
def test_a_site_sets_how_the_daemons_are_replaced(values, rolling):
    expected = (
        {"type": "RollingUpdate", "rollingUpdate": rolling} if rolling else {"type": "OnDelete"}
    )
    assert rendered(values)["DaemonSet"]["spec"]["updateStrategy"] == expected


def test_an_update_that_could_never_finish_is_refused():
    done = template("hostState.enabled=true,updateStrategy.rollingUpdate.maxSurge=10%")
    assert done.returncode != 0
    assert "second daemon" in done.said

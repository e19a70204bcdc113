import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from gisagent import __version__
from gisagent.owners.kubelet import DEFAULT_SOCKET, POD_LOGS
from tests.deploy.grafana import DASHBOARDS
from tests.deploy.prometheus import Prometheus
from tests.deploy.tools import DEPLOY, passes, run, serving, spoil, unknown_settings
from tests.support import ROOT, gisagent

pytestmark = pytest.mark.rig

CHART = DEPLOY / "helm/gisagent"
STRESS = "hostState.enabled=true,stress.gpus=3,stress.nodes={gpu1.example.org}"
MONITORING = "serviceMonitor.enabled=true,prometheusRule.enabled=true,dashboards.enabled=true"
EVERYTHING = (
    f"{STRESS},{MONITORING},podAttribution.enabled=true,exposeNames=true,webConfigSecret=web,"
    "extraArgs={--interval=5s},extraEnv[0].name=A,extraEnv[0].value=b,priorityClassName=high,"
    "podLabels.team=7,podAnnotations.scrape=true,imagePullSecrets[0].name=pull,"
    "extraVolumes[0].name=more,extraVolumes[0].configMap.name=more,"
    "extraVolumeMounts[0].name=more,extraVolumeMounts[0].mountPath=/more,"
    "stress.resources.limits.memory=64Gi,stress.extraArgs={--fp16},serviceMonitor.labels.release=x,"
    "gpuOperator.nri=true,gpuOperator.registerAsClient=true,updateStrategy.type=OnDelete"
)
VARIANTS = {
    "default": "",
    "everything": EVERYTHING,
    "privileged": "privileged=true,hostState.enabled=true,gpuOperator.waitForDriver=true",
    "bare": "runtimeClassName=,nodeSelector=null,tolerations=null,resources=null,image.tag=7,"
    "tolerateAllTaints=false,gpuOperator.leaveWhilePaused=false",
}


def template(values, *flags, chart=CHART, release="gisagent"):
    return run("helm", "template", release, chart, "--set", values, *flags)


class StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node, deep=False):
        keys = [key.value for key, _ in node.value]
        assert len(keys) == len(set(keys)), f"a key is rendered twice: {keys}"
        return super().construct_mapping(node, deep)


def objects(values="", *flags, **options):
    done = template(values, *flags, **options)
    assert done.returncode == 0, done.said
    return [item for item in yaml.load_all(done.stdout, StrictLoader) if item]


def rendered(values="", *flags):
    return {item["kind"]: item for item in objects(values, *flags)}


def pod(workload):
    spec = workload["spec"]["template"]["spec"]
    return spec, spec["containers"][0]


def variables(container):
    return {item["name"]: item.get("value", "gpu1") for item in container["env"]}


def validate(items, folder, version="1.37"):
    """The checker has no schemas for the Prometheus Operator's kinds."""
    path = folder / "objects.yaml"
    path.write_text(yaml.safe_dump_all(i for i in items if "coreos.com" not in i["apiVersion"]))
    checker = Path(sys.executable).with_name("kubernetes-validate")
    return run(checker, "--strict", "--kubernetes-version", version, path)


@pytest.mark.parametrize("values", VARIANTS.values(), ids=VARIANTS)
def test_helm_and_the_kubernetes_schemas_accept_the_chart(values, tmp_path):
    passes("helm", "lint", "--strict", CHART, "--set", values)
    items = objects(values)
    for version in ("1.25", "1.37"):
        done = validate(items, tmp_path, version)
        assert done.returncode == 0, done.said
    for workload in (item for item in items if item["kind"] in ("DaemonSet", "Job")):
        spec, _ = pod(workload)
        containers = (*spec["containers"], *spec.get("initContainers", ()))
        mounts = {mount["name"] for one in containers for mount in one.get("volumeMounts", ())}
        assert mounts == {volume["name"] for volume in spec["volumes"]}


def test_a_resource_quota_admits_the_daemons_pod():
    spec, container = pod(rendered("hostState.enabled=true")["DaemonSet"])
    assert [one["resources"] for one in spec["initContainers"]] == [container["resources"]]


def test_the_checkers_refuse_a_misspelt_field_and_a_broken_template(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "gisagent")
    spoil(chart / "templates/daemonset.yaml", "livenessProbe", "livelinessProbe")
    done = validate(objects(chart=chart), tmp_path)
    assert done.returncode != 0
    assert "livelinessProbe" in done.said
    spoil(chart / "templates/service.yaml", ".Values.port", ".Values.port.number")
    assert run("helm", "lint", "--strict", chart).returncode != 0


@pytest.mark.parametrize(
    ("values", "flags", "said"),
    [
        ("podAtribution.enabled=true", [], "podAtribution"),
        ("port=99999", [], "port"),
        ("stress.nodes={a},hostState.enabled=true", [], "stress.gpus is not set"),
        ("stress.nodes={a},stress.gpus=8", [], "hostState.enabled=true"),
        (STRESS, ["--is-upgrade"], "at every upgrade"),
    ],
)
def test_a_wrong_value_is_refused_by_name(values, flags, said):
    done = template(values, *flags)
    assert done.returncode != 0
    assert said in done.said


def test_the_values_in_the_manual_give_a_daemon_and_then_its_stress_job():
    values = re.findall(r"--set '?([^\s'`]+)", (ROOT / "docs/deploy.md").read_text())
    assert {"DaemonSet", "ServiceMonitor", "Job"} <= rendered(",".join(values)).keys()


def test_by_default_the_pod_has_no_privilege_and_takes_no_gpu():
    found = rendered()
    assert found.keys() == {"DaemonSet", "Service"}
    spec, container = pod(found["DaemonSet"])
    assert not {"hostPID", "hostNetwork", "hostIPC", "initContainers"} & spec.keys()
    assert spec["automountServiceAccountToken"] is False
    assert all("emptyDir" in volume for volume in spec["volumes"])
    assert container["securityContext"] == {
        "runAsUser": 65532,
        "runAsGroup": 65532,
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "seccompProfile": {"type": "RuntimeDefault"},
        "capabilities": {"drop": ["ALL"]},
    }
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    assert container["image"] == f"gisagent:{__version__}"


def test_the_first_releases_values_give_what_todays_defaults_do(tmp_path):
    released = ROOT / "tests/data/helm-values-0.1.0.yaml"
    # With --reuse-values, they take the place of the chart's own.
    chart = shutil.copytree(CHART, tmp_path / "gisagent")
    shutil.copy(released, chart / "values.yaml")
    values = f"{STRESS},serviceMonitor.enabled=true,prometheusRule.enabled=true"
    ways = (objects(values), objects(values, "-f", released), objects(values, chart=chart))
    today, given, reused = ([item["spec"] for item in items] for items in ways)
    assert given == reused == today


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        ("stress.extraArgs={--engine=builtin,--memory,8G}", ""),
        ("stress.diagLevel=2", ""),
        ("stress.diagLevel=3", "-torch"),
        ("stress.extraArgs={--fp16}", "-torch"),
        ("stress.extraArgs={--json,--dtype=bf16}", "-torch"),
        ("stress.extraArgs={--size,8192}", "-torch"),
        ("stress.extraArgs={--engine,torch}", "-torch"),
        (f"stress.extraArgs={{--fp16}},stress.image=gisagent:{__version__}-own", "-own"),
    ],
)
def test_the_stress_job_takes_the_daemons_image_unless_it_uses_torch(values, suffix):
    _, job = pod(rendered(f"{STRESS},{values}")["Job"])
    assert job["image"] == f"gisagent:{__version__}{suffix}"


def test_a_sites_keys_join_the_service_monitors_endpoint():
    (ours,) = rendered(MONITORING)["ServiceMonitor"]["spec"]["endpoints"]
    step = {"targetLabel": "cluster", "replacement": "a"}
    theirs = {"relabelings": [step], "interval": "1m", "honorLabels": False, "scheme": "https"}
    found = rendered(MONITORING, "--set-json", f"serviceMonitor.endpoint={json.dumps(theirs)}")
    (joined,) = found["ServiceMonitor"]["spec"]["endpoints"]
    assert joined == {**ours, **theirs, "relabelings": [*ours["relabelings"], step]}


def test_host_state_keeps_a_cards_history_for_the_next_pod(short_tmp, monkeypatch):
    monkeypatch.delenv("GISAGENT_NODE_NAME")
    spec, daemon = pod(rendered("hostState.enabled=true")["DaemonSet"])
    dockerfile = (DEPLOY / "container/Dockerfile").read_text()
    (folder,) = set(re.findall(r"GISAGENT_STATE_DIR=(\S+)", dockerfile))
    (name,) = (mount["name"] for mount in daemon["volumeMounts"] if mount["mountPath"] == folder)
    assert "hostPath" in next(volume for volume in spec["volumes"] if volume["name"] == name)
    env = {**variables(daemon), "GISAGENT_SOCKET": str(short_tmp / "control.sock")}
    with serving(short_tmp, daemon["args"], variables(daemon)):
        done = gisagent(
            "diag", "--level=1", "--simulate", "--state-dir", short_tmp / "job", env=env
        )
        assert done.returncode == 0, done.stderr
    with serving(short_tmp, daemon["args"], variables(daemon)):
        done = gisagent("history", "--json", "--simulate", env=env)
    cards = json.loads(done.stdout)["gpus"]
    assert [[e["code"] for e in card["events"] if e["kind"] == "diag"] for card in cards] == [
        ["pass"]
    ] * 3


def test_pod_attribution_mounts_what_the_daemon_reads():
    spec, container = pod(rendered("podAttribution.enabled=true")["DaemonSet"])
    read_only = {mount["mountPath"] for mount in container["volumeMounts"] if mount.get("readOnly")}
    assert read_only == {str(DEFAULT_SOCKET.parent), POD_LOGS}
    assert spec["hostPID"]
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_selectors_find_the_daemons_and_not_the_stress_job():
    found = rendered(EVERYTHING)
    daemon, job = (found[k]["spec"]["template"]["metadata"]["labels"] for k in ("DaemonSet", "Job"))
    selector = found["Service"]["spec"]["selector"]
    assert selector == found["DaemonSet"]["spec"]["selector"]["matchLabels"]
    assert selector.items() <= daemon.items()
    assert not selector.items() <= job.items()
    wanted = found["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert wanted.items() <= found["Service"]["metadata"]["labels"].items()


def test_long_and_alike_names_give_valid_and_distinct_jobs():
    nodes = ",".join(f"{'N' * 37}-{'x' * 20}{number}.example.org" for number in range(2))
    items = objects(f"{STRESS},stress.nodes={{{nodes}}}", release="r" * 53)
    assert all(re.fullmatch(r"[a-z0-9-]{0,62}[a-z0-9]", i["metadata"]["name"]) for i in items)
    assert len({item["metadata"]["name"] for item in items if item["kind"] == "Job"}) == 2


def test_the_runbook_links_lead_to_the_sites_copy_of_the_docs():
    found = rendered(f"{MONITORING},prometheusRule.docsUrl=https://example.org/docs/")
    alerts = [
        rule for rule in found["PrometheusRule"]["spec"]["groups"][0]["rules"] if "alert" in rule
    ]
    assert {rule["annotations"]["runbook_url"].split("#")[0] for rule in alerts} == {
        "https://example.org/docs/alerts.md"
    }


def test_the_rules_and_dashboards_come_through_helm_unchanged():
    found = rendered(MONITORING)
    rules = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())
    assert found["PrometheusRule"]["spec"] == rules
    maps = [item for item in objects(MONITORING) if item["kind"] == "ConfigMap"]
    shipped = {name: json.loads(text) for each in maps for name, text in each["data"].items()}
    assert shipped == {f"gisagent-{name}.json": value for name, value in DASHBOARDS.items()}
    # kubectl apply keeps a copy in an annotation.
    assert all(len(json.dumps(each, separators=(",", ":"))) < 256 * 1024 for each in maps)


def test_the_chart_is_whole_in_the_sdist_and_once_packaged(tmp_path):
    passes(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=ROOT)
    passes("tar", "xf", *tmp_path.glob("*.tar.gz"), "-C", tmp_path)
    (chart,) = tmp_path.glob("*/deploy/helm/gisagent")
    expected = objects(MONITORING)
    assert objects(MONITORING, chart=chart) == expected
    passes("helm", "package", chart, "-d", tmp_path)
    shutil.rmtree(chart.parents[2])
    assert objects(MONITORING, chart=next(tmp_path.glob("*.tgz"))) == expected


def test_the_daemons_command_runs_with_every_option(short_tmp):
    assert not unknown_settings(template(EVERYTHING).stdout)
    _, container = pod(rendered(EVERYTHING)["DaemonSet"])
    (short_tmp / "web.yml").write_text("")
    arguments = [word.replace("/etc/gisagent/web", str(short_tmp)) for word in container["args"]]
    with serving(short_tmp, arguments, variables(container)) as daemon:
        assert daemon.scrape().value("interval_seconds") == 5


@pytest.mark.parametrize(("level", "metric"), [(0, "stress"), (1, "diag"), (4, "diag")])
def test_the_stress_job_publishes_its_verdict_to_its_nodes_daemon(
    short_tmp, monkeypatch, level, metric
):
    monkeypatch.delenv("GISAGENT_NODE_NAME")
    # A diagnosis needs a steady load to judge the clock.
    seconds = 12 if level else 1
    found = rendered(f"{STRESS},stress.duration={seconds}s,stress.diagLevel={level}")
    (daemons, daemon), (jobs, job) = pod(found["DaemonSet"]), pod(found["Job"])
    assert jobs["volumes"][0]["hostPath"]["path"] == daemons["volumes"][0]["hostPath"]["path"]
    assert job["resources"] == {"limits": {"nvidia.com/gpu": 3}}
    assert f"--publish-group={job['securityContext']['runAsGroup']}" in daemon["args"]
    in_image = re.search(r"GISAGENT_SOCKET=(\S+)", (DEPLOY / "container/Dockerfile").read_text())
    assert in_image[1] == f"{daemon['volumeMounts'][0]['mountPath']}/control.sock"
    shared = job["volumeMounts"][0]["mountPath"]
    env = {name: value.replace(shared, str(short_tmp)) for name, value in variables(job).items()}
    with serving(short_tmp, daemon["args"], variables(daemon)) as running:
        for probe in ("livenessProbe", "readinessProbe"):
            assert running.get(daemon[probe]["httpGet"]["path"]).status == 200
        done = gisagent(*job["args"], "--simulate", "--state-dir", short_tmp / "job", env=env)
        assert done.returncode == 0, done.stderr
        scrape = running.scrape()
    assert [sample.value for sample in scrape.all(f"{metric}_result", result="pass")] == [1, 1, 1]
    assert scrape.labels("node_info")["host"] == "gpu1"


def test_the_service_monitor_names_the_node_and_not_the_daemons_own_pod(short_tmp):
    (endpoint,) = rendered(MONITORING)["ServiceMonitor"]["spec"]["endpoints"]
    relabelings = [
        {re.sub("Label", "_label", key): value for key, value in step.items()}
        for step in endpoint["relabelings"]
    ]
    # As the Prometheus Operator labels a target.
    labels = {"__meta_kubernetes_pod_node_name": "gpu1", "namespace": "monitoring"}
    labels |= {"pod": "gisagent-x7", "container": "gisagent"}
    with serving(short_tmp, ["serve"], {}) as daemon:
        targets = [{"targets": [f"127.0.0.1:{daemon.port}"], "labels": labels}]
        job = {"job_name": "gisagent", "static_configs": targets, "relabel_configs": relabelings}
        prometheus = Prometheus(short_tmp, jobs=[job])
        try:
            (series,) = prometheus.wait_for("gisagent_jobs + 0")
        finally:
            prometheus.stop()
    assert series["metric"] == {"job": "gisagent", "instance": "gpu1"}

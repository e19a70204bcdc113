"""Who may see names, and that a hostile name stays text."""

import json
from dataclasses import replace

import pytest

from gisagent.daemon.agent import Agent
from gisagent.daemon.http.routes import Routes
from gisagent.daemon.http.web import HttpRequest
from gisagent.daemon.metrics.dcgm_exporter.metrics import DcgmExporter
from gisagent.health.watched_node import WatchedNode
from gisagent.model.job_info import JobInfo
from gisagent.model.report import Report
from gisagent.tracking.view import JobGpuRow, JobRow, JobsView
from tests.daemon.http.test_web_config import login, users
from tests.daemon.running import Scrape

pytestmark = pytest.mark.slow

HOSTILE = '<img src=x onerror="document.title=1">"} 9\nforged 1\x1b[2J\\'
CGROUP = "0::/system.slice/slurmstepd.scope/job_42/step_0/user/task_0"
PAGES = ("/metrics", "/", "/api/v1/jobs", "/api/v1/jobs/42")


def start_job(node, name):
    environ = {"SLURM_JOB_ID": "42", "SLURM_JOB_NAME": name, "TOKEN": "hunter2"}
    environ |= {"SLURM_JOB_ACCOUNT": name, "SLURM_JOB_PARTITION": "gpu"}
    load = {"name": name, "uid": 1, "cgroup": CGROUP, "environ": environ}
    node.simulation.set_load(node.cards[1].uuid, 5_000_001, 0.8, 6 * 2**30, **load)


@pytest.mark.parametrize(
    ("listen", "allowed_by", "shown"),
    [
        ("127.0.0.1:0", None, True),
        (":0", None, False),
        (":0", "setting", True),
        (":0", "login", True),
    ],
)
def test_names_are_served_beyond_loopback_only_with_a_login_or_the_setting(
    node, serve, tmp_path, listen, allowed_by, shown
):
    start_job(node, "moonshot")
    (tmp_path / "web.yml").write_text(users(ann="x"))
    flags = {"setting": ["--expose-names"], "login": ["--web-config-file", tmp_path / "web.yml"]}
    daemon = serve("--process-metrics", *flags.get(allowed_by, ()), listen=listen, ready=False)
    asked = {"headers": login("ann", "x")}
    scrape = daemon.until(lambda s: s.all("job_gpu_info") and s.all("process_info"), **asked)
    assert scrape.labels("job_gpu_info", job_id="42")["user"] == ("daemon" if shown else "")
    assert scrape.labels("job_gpu_info", job_id="42")["partition"] == "gpu"
    for path in PAGES:
        response = daemon.get(path, **asked)
        assert response.status == 200
        assert (b"moonshot" in response.body) == shown, path
        assert b"hunter2" not in response.body
    job = daemon.json("/api/v1/jobs/42", **asked)["job"]
    assert (job["user"], job["uid"]) == (("daemon", 1) if shown else (None, None))


def test_a_hostile_name_stays_text_in_metrics_json_and_the_log(node, serve):
    start_job(node, HOSTILE)
    daemon = serve("--process-metrics", "--dcgm-exporter-metrics", "--hpc-job-mapping-dir", HOSTILE)
    scrape = daemon.until(lambda scrape: scrape.all("process_info") and scrape.all("job_gpu_info"))
    assert scrape.labels("process_info")["name"].startswith('<img src=x onerror="')
    assert all(name.startswith(("gisagent_", "DCGM_FI_")) for name in scrape.names)
    assert "<img" not in daemon.get("/").body.decode()
    assert daemon.json("/api/v1/jobs")["jobs"][0]["job"]["name"].startswith("<img")
    assert "\x1b" not in daemon.log + scrape.text
    assert "9\\nforged 1\\x1b" in daemon.log


class OnePod:
    """A job tracker that knows one pod."""

    def __init__(self, uuid):
        held = (JobGpuRow(uuid, 1.0, container="trainer"),)
        pod = JobRow("lab/moonshot", "pod", True, 0.0, held, namespace="lab", pod="moonshot")
        self.view = JobsView((pod,))

    def reports(self):
        return [Report(JobInfo("lab/moonshot", "moonshot", labels={"pod": "moonshot"}))]

    def report(self, job_id):
        return self.reports()[0] if job_id == "lab/moonshot" else None


def test_a_pods_name_is_hidden_in_its_id_too_but_labels_dcgm_exporters_series(node):
    settings = replace(node.settings, dcgm_exporter_metrics=True, kubernetes=True)
    with WatchedNode(replace(settings, kubelet_socket=node.folder / "none.sock")) as opened:
        agent = Agent(opened, lambda *_: None, DcgmExporter(settings, pytest.fail))
        agent.take_round()
        agent.jobs.close()
        agent.jobs = OnePod(node.cards[0].uuid)
        routes = Routes(agent, private=False)

        def get(path):
            return routes(HttpRequest("GET", path, {}), False)

        scrape = Scrape(get("/metrics").body.decode())
        assert "moonshot" not in str([s for s in scrape.samples if "gisagent" in s.name])
        pod = {"pod": "moonshot", "namespace": "lab", "container": "trainer"}
        assert scrape.labels("DCGM_FI_DEV_GPU_TEMP", **pod)["UUID"] == node.cards[0].uuid
        public = scrape.labels("job_running")["job_id"]
        assert json.loads(get(f"/api/v1/jobs/{public}").body)["job"]["id"] == public
        assert get("/api/v1/jobs/lab/moonshot").status == 404
        assert b"moonshot" not in get("/").body + get("/api/v1/jobs").body

"""Real processes on simulated cards: the host's side reaches the report, daemon or not."""

import json
import os
import sys

import pytest

from gisagent.tracking import series
from tests.support import eventually
from tests.tracking.scene import PID, slurm

pytestmark = pytest.mark.slow

# It keeps cuda:0 busy for a third of the time, until its record has seen enough of that.
JOB = """
import json, os, pathlib, sys, time
import gisagent
from gisagent.settings import load_settings
from gisagent.simulator.simulation import Simulation

uuid = gisagent.resolve(cuda=0).uuid
if (worker := os.fork()) == 0:
    while os.getppid() != 1 and not os.path.exists("done"):
        time.sleep(0.05) if sys.argv[1] == "sleeps" else sum(range(10**5))
    os._exit(0)
Simulation.open(load_settings()).set_load(uuid, os.getpid(), 0.3)
while not os.path.exists("done"):
    time.sleep(0.2)
os.waitpid(worker, 0)
"""


@pytest.mark.parametrize(("worker", "code"), [("computes", "input"), ("sleeps", "waiting")])
def test_job_run_tells_busy_workers_from_idle_ones(simulate, worker, code):
    node = simulate("h100")
    job = node.start("job", "run", "--id", "x", "--", sys.executable, "-c", JOB, worker)

    def worked():
        shown = node.run("job", "show", "x", "--json")
        budget = shown.returncode == 0 and json.loads(shown.stdout)["time_budget"]
        return budget and budget["seconds"]["working"] > 8

    try:
        eventually(worked, 120)
    finally:
        (node.folder / "done").touch()
        assert job.wait(60) == 0
    (report,) = node.json("report")["jobs"]
    assert report["bottleneck"]["code"] == code, report["bottleneck"]
    assert {each["role"] for each in report["host_usage"]["processes"]} >= {"gpu_process", "worker"}
    assert report["total"]["estimated_flops_per_second"] > 1e14


def test_the_daemon_serves_a_jobs_cpu_time_and_budget(simulate, serve):
    node = simulate("h100")
    daemon = serve()
    assert node.run("job", "start", "x").returncode == 0
    node.simulation.set_load(node.cards[0].uuid, os.getpid())

    def counted(scrape):
        sum(range(10**6))
        return any(each.value for each in scrape.all("job_cpu_seconds_total", role="gpu_process"))

    scrape = daemon.until(counted)
    assert scrape.value("job_time_budget_seconds", job_id="x", part="working") > 0
    assert scrape.value("job_hung", job_id="x") == 0
    assert node.json("job", "stop", "x")["host_usage"]["gpu_process_cpu_seconds"] > 0


def test_the_daemon_shows_a_hang_only_while_no_gpu_of_the_job_works(simulate, monkeypatch):
    from tests.tracking.conftest import Tracking

    monkeypatch.setattr(series, "HUNG_SECONDS", 0.5)
    node = simulate({"cards": [{"model": "h100"}, {"model": "h100"}]})
    for number, card in enumerate(node.cards):
        node.simulation.set_load(card.uuid, PID + number, cgroup=slurm(42))
    quiet = ("tensor_activity_ratio", "dram_activity_ratio", "fp32_activity_ratio")
    quiet += ("pcie_rx_bytes_per_second", "pcie_tx_bytes_per_second")

    def spin(card):
        for name, value in {**dict.fromkeys(quiet, 0), "sm_activity_ratio": 0.1}.items():
            node.simulation.inject("reading", card.uuid, name=name, value=value)

    def paused():
        return max(gpu.no_progress_seconds or 0 for gpu in tracking.round()["42"].gpus) > 1

    tracking = Tracking(node.settings)
    try:
        spin(node.cards[0])
        eventually(paused)
        assert tracking.jobs["42"].hung is False
        spin(node.cards[1])
        eventually(lambda: tracking.round()["42"].hung)
        node.simulation.clear_fault("reading")
        eventually(lambda: tracking.round()["42"].hung is False)
    finally:
        tracking.close()

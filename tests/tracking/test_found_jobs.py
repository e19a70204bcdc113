"""Jobs that nobody tells the daemon of."""

import gc
import os
import weakref

import pytest

from gisagent.simulator.dcgm.engine import HostEngine
from tests.support import eventually
from tests.tracking.scene import CONTAINER, DOCKER, ENERGY, GIB, PID, SCOPE, held, records, slurm

pytestmark = pytest.mark.slow

SLUID = "s5K1KKYAYG5D00"


@pytest.fixture
def node(simulate):
    return simulate("server")


@pytest.mark.case("J2", "J9")
def test_jobs_are_found_by_cgroup_alone(node, serve):
    cgroups = {
        "42": "0::/system.slice/node01_slurmstepd.scope/job_42/step_batch/user/task_0",
        "43": "4:devices:/slurm_node01/uid_0/job_43/step_0",
        f"docker-{CONTAINER[:12]}": DOCKER,
        None: "0::/user.slice/user-1000.slice/session-1.scope",
    }
    for n, cgroup in enumerate(cgroups.values()):
        node.simulation.set_load(node.cards[n].uuid, PID + n, 1, GIB, cgroup=cgroup, uid=61_234)
    scrape = serve().until(lambda scrape: len(scrape.all(ENERGY)) == 3)
    assert scrape.value("jobs") == 3
    for job_id, card in zip(filter(None, cgroups), node.cards, strict=False):
        assert held(scrape, job_id) == {card.uuid}
        assert scrape.value("job_gpu_memory_used_bytes", job_id=job_id) == GIB
        assert scrape.value("job_gpu_shared", job_id=job_id) == 0
    assert scrape.labels("job_gpu_info", job_id="42")["user"] == "61234"
    assert scrape.labels("job_gpu_info", job_id="43")["user"] == "root"
    assert not scrape.all("process_info")


@pytest.mark.case("J1")
@pytest.mark.parametrize(
    ("title", "environ", "job_id"),
    [
        ("slurmstepd: [42.0]", {"SLURM_JOB_ID": "7"}, "42"),
        ("slurmstepd: [42.extern stepmgr]", {}, "42"),
        (None, {"SLURM_JOB_ID": "42"}, "42"),
        (None, {"SLURM_JOB_ID": "7", "SLURM_JOB_SLUID": "s0000000000000"}, SLUID),
        (None, {}, SLUID),
    ],
)
def test_a_sluid_is_resolved_or_else_stands_for_the_job(node, serve, title, environ, job_id):
    if title:
        procs = f"/sys/fs/cgroup{SCOPE}/{SLUID}/step_0/slurm/cgroup.procs"
        node.simulation.put_file(procs, f"{PID + 1}\n")
        node.simulation.put_file(f"/proc/{PID + 1}/cmdline", f"{title}\0")
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=slurm(SLUID), environ=environ)
    assert serve().until_value("jobs", 1).labels("job_running") == {"job_id": job_id}


def test_a_job_is_recorded_then_its_series_expire_and_its_report_stays(node, serve):
    daemon, uuid = serve("--job-series-expiry", "3s"), node.cards[2].uuid
    environ = {"SLURM_JOB_ID": "42", "SLURM_JOB_NAME": 'a"\n<b>', "SLURM_STEP_ID": "3"}
    node.simulation.set_load(uuid, PID, 1, GIB, cgroup=slurm(42), name="train", environ=environ)
    scrape = daemon.until(lambda scrape: scrape.value(ENERGY, job_id="42"))
    assert scrape.labels("job_gpu_info")["job_name"] == 'a"\n<b>'
    assert daemon.json("/api/v1/jobs/42")["job"]["complete"] is False
    node.simulation.clear_load(PID)
    daemon.until(lambda scrape: 'job_id="42"' not in scrape.text)
    daemon.stop()

    again = serve()
    report = again.json("/api/v1/jobs/42")
    (gpu,) = report["gpus"]
    assert (report["job"]["complete"], gpu["uuid"], gpu["shared"]) == (True, uuid, False)
    assert gpu["energy_share_joules"] == gpu["energy_joules"] >= scrape.value(ENERGY) - 0.01
    assert (gpu["index"]["nvml"], gpu["index"]["cuda"]) == (2, None)
    assert [(p["pid"], p["name"]) for p in gpu["processes"]] == [(PID, "train")]
    assert [job["job"]["id"] for job in again.json("/api/v1/jobs")["jobs"]] == ["42"]
    folder = node.settings.state_folder / "daemon-jobs"
    assert node.json("report", folder)["jobs"][0]["total"] == report["total"]


def test_a_job_keeps_its_gpu_between_two_programs(node, tracking):
    run, simulation, uuid = tracking(node), node.simulation, node.cards[0].uuid
    for job in (42, 43):
        simulation.put_file(f"/sys/fs/cgroup{SCOPE}/job_42/cgroup.procs", "")
        simulation.set_load(uuid, PID + job, cgroup=slurm(job))
    run.round()
    for job in (42, 43):
        simulation.clear_load(PID + job)
    jobs = run.round()
    assert (jobs["42"].running, jobs["42"].gpus[0].processes) == (True, 0)
    assert not jobs["43"].running


def test_the_counters_of_a_job_that_returns_count_on(node, tracking):
    run, energies = tracking(node), []
    for pid in (PID, PID + 1):
        node.simulation.set_load(node.cards[0].uuid, pid, cgroup=DOCKER)
        for _ in range(3):
            energies += (row.gpus[0].energy_joules or 0 for row in run.round().values())
        node.simulation.clear_load(pid)
        assert not any(row.running for row in run.round().values())
    assert energies == sorted(energies)
    assert energies[-1] > energies[2] > 0
    assert len(run.tracker.reports()[0].run_ids) == 2


def test_a_card_that_hangs_does_not_end_its_job(node, serve):
    uuid = node.cards[0].uuid
    node.simulation.set_load(uuid, PID, cgroup=slurm(42))
    daemon = serve()
    daemon.until_value("job_running", 1)
    node.simulation.inject("hang", uuid)
    assert daemon.until_value("gpu_up", 0, uuid=uuid).value("job_running") == 1
    node.simulation.clear_fault()
    daemon.until_value("job_gpu_processes", 1)
    assert len(daemon.json("/api/v1/jobs/42")["run_ids"]) == 1


def test_only_the_newest_records_are_kept(node, tracking):
    run = tracking(node, max_job_records=3)
    for job in range(1, 7):
        node.simulation.set_load(node.cards[0].uuid, PID + job, cgroup=slurm(job))
        run.round()
        node.simulation.clear_load(PID + job)
        run.round()
    run.close()
    assert sorted(name.split("-")[1] for name in records(node)) == ["4", "5", "6"]
    assert len(list((node.settings.state_folder / "daemon-jobs").glob("*/"))) == 3


def test_records_past_their_retention_go_at_the_next_start(node, tracking):
    run = tracking(node)
    for job in (1, 2):
        node.simulation.set_load(node.cards[job].uuid, PID + job, cgroup=slurm(job))
    run.round()
    run.close()
    for job in (1, 2):
        node.simulation.clear_load(PID + job)
    (old,) = node.settings.state_folder.glob("daemon-jobs/*/gisagent-1-*")
    os.utime(old, (0, old.stat().st_mtime - 31 * 86_400))
    tracking(node).close()
    assert [name.split("-")[1] for name in records(node)] == ["2"]


def test_a_folder_that_cannot_be_written_costs_one_warning_and_no_metric(node, tracking):
    node.settings.state_folder.mkdir(parents=True, exist_ok=True)
    (node.settings.state_folder / "daemon-jobs").write_text("in the way")
    run = tracking(node)
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=slurm(42))
    eventually(lambda: run.round()["42"].gpus[0].energy_joules and run.warnings)
    node.simulation.clear_load(PID)
    run.round()
    assert run.tracker.report("42").job.complete
    (node.settings.state_folder / "daemon-jobs").unlink()
    run.close()
    assert len(run.warnings) == len(records(node)) == 1


def test_each_job_gets_a_dcgm_group_of_its_own_cards(simulate, serve):
    node = simulate("workstation")
    engine, daemon = HostEngine(node.simulation), serve("--dcgm-group")
    for job, card in zip((41, 42), node.cards[::2], strict=True):
        node.simulation.set_load(card.uuid, PID + job, cgroup=slurm(job))
    eventually(lambda: len(engine.jobs()) == 2)
    groups = {name: list(ids) for name, ids in engine.groups().values()}
    assert (groups["gisagent-41"], groups["gisagent-42"]) == ([2], [0])
    node.simulation.clear_load(PID + 41)
    eventually(lambda: daemon.json("/api/v1/jobs/41")["gpus"][0]["dcgm"])
    assert len(engine.jobs()) == 1
    daemon.stop()
    assert not engine.jobs()
    assert not engine.groups()


def test_a_frozen_engine_does_not_hold_up_the_jobs(node, serve):
    daemon = serve("--dcgm-group")
    daemon.until_value("source_up", 1, source="dcgm")
    node.simulation.inject("dcgm_frozen")
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=slurm(42))
    daemon.until(lambda scrape: scrape.value(ENERGY))
    node.simulation.clear_load(PID)
    daemon.until_value("job_running", 0)
    assert daemon.json("/api/v1/jobs/42")["job"]["complete"]
    node.simulation.clear_fault()


def test_process_series_are_capped_to_the_largest(node, serve):
    for n in range(5):
        node.simulation.set_load(node.cards[n].uuid, PID + n, 0.5, (n + 1) * GIB, uid=0)
    daemon = serve("--process-metrics", "--max-process-series", "2")
    scrape = daemon.until_value("processes_omitted", 3)
    found = {(s.labels["pid"], s.labels["user"]) for s in scrape.all("process_info")}
    assert found == {(str(PID + 3), "root"), (str(PID + 4), "root")}


def test_errors_between_two_slow_readings_go_to_the_job_that_ran_then(simulate, serve):
    node = simulate("server")
    daemon, uuid, simulation = serve(), node.cards[0].uuid, node.simulation
    for job, amount in ((41, 1), (42, 2)):
        simulation.inject("count", uuid, name="correctable_ecc_errors", amount=100)
        simulation.set_load(uuid, PID + job, cgroup=slurm(job))
        daemon.until(lambda scrape, job=job: held(scrape, str(job)))
        simulation.inject("count", uuid, name="correctable_ecc_errors", amount=amount)
        simulation.clear_load(PID + job)
        route = f"/api/v1/jobs/{job}"
        eventually(lambda route=route: daemon.json(route)["job"]["complete"])
        total = daemon.json(route)["total"]
        assert (total["correctable_ecc_errors"], total["unseen_seconds"]) == (amount, {})


def test_an_array_tasks_account_and_partition_are_served_and_it_is_shown_by_name(node, serve):
    environ = {"SLURM_JOB_ID": "11", "SLURM_ARRAY_JOB_ID": "3", "SLURM_ARRAY_TASK_ID": "7"}
    environ |= {"SLURM_JOB_ACCOUNT": "lab", "SLURM_JOB_PARTITION": "gpu"}
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=slurm(11), environ=environ)
    labels = serve().until(lambda scrape: scrape.all("job_gpu_info")).labels("job_gpu_info")
    assert (labels["account"], labels["partition"]) == ("lab", "gpu")
    # From another state folder, as a user asks: only the daemon has the job.
    asked = {"GISAGENT_STATE_DIR": str(node.folder)}
    job = node.json("job", "show", "3_7", env=asked)["job"]
    assert (job["id"], job["running"]) == ("11", True)


def test_an_ended_job_is_freed_without_the_garbage_collector(node, tracking):
    """The daemon runs it seldom, and thousands of short jobs would pile up."""
    node.simulation.set_load(node.cards[0].uuid, PID, 1, cgroup=slurm(1))
    daemon = tracking(node)
    gc.disable()
    try:
        (job,) = map(weakref.ref, daemon.tracker._registry.running.values())
        node.simulation.clear_load(PID)
        node.simulation.set_load(node.cards[0].uuid, PID + 1, 1, cgroup=slurm(2))
        eventually(lambda: daemon.round() and job() is None, 20)
    finally:
        gc.enable()
    assert not daemon.jobs["1"].running

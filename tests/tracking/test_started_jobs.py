"""Jobs that a Slurm hook or a user starts through the daemon."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.jobs.requests import Start
from gisagent.node.control import Peer, request
from gisagent.tracking.control import MAX_JOBS_PER_USER, parse_request
from gisagent.util.errors import GisagentError, UnavailableError, UsageError
from tests.support import eventually
from tests.tracking.scene import ENERGY, PID, SCOPE, held, hook, records, slurm

pytestmark = pytest.mark.slow

ANN, BOB = 61_001, 61_002
PROLOG = {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd", "SLURM_JOB_ID": "42", "SLURM_JOB_UID": str(ANN)}
EPILOG = {**PROLOG, "SLURM_SCRIPT_CONTEXT": "epilog_slurmd", "SLURM_JOB_EXIT_CODE2": "3:0"}
HELD, START = "job_gpu_held_seconds_total", "job_start_timestamp_seconds"
AS_USER = """
import json, os, sys
from gisagent.node.control import request
from gisagent.settings import load_settings
settings, (uid, op, arguments) = load_settings(), sys.argv[1:]
os.setgid(int(uid)), os.setuid(int(uid))
print(json.dumps(request(settings, op, **json.loads(arguments))))
"""


@pytest.fixture
def node(simulate):
    return simulate("server")


@pytest.mark.case("I4")
@pytest.mark.parametrize("form", ["numbers", "cards", "slice", "old slice"])
def test_a_prolog_adds_idle_gpus_however_slurm_names_them(simulate, serve, form):
    node = simulate("mig" if "slice" in form else "server")
    card = node.cards[1]
    uuids = {card.slices[1].uuid} if card.slices else {card.uuid, node.cards[2].uuid}
    visible = "1,2" if form == "numbers" else ",".join(uuids)
    if form == "old slice":
        part = card.slices[1]
        visible = f"MIG-{card.uuid}/{part.gpu_instance_id}/{part.compute_instance_id}"
    daemon = serve("--slurm-numbering", "nvml")
    done = node.run("job", "start", env={**PROLOG, "CUDA_VISIBLE_DEVICES": visible})
    assert done.returncode == 0, done.stderr
    scrape = daemon.until(lambda scrape: len(scrape.all(ENERGY)) == len(uuids))
    assert held(scrape, "42") == uuids
    assert {s.value for s in scrape.all("job_gpu_processes")} == {0}
    assert {s.labels["user"] for s in scrape.all("job_gpu_info")} == {str(ANN)}
    assert node.run("job", "stop", env=EPILOG).returncode == 0
    job = daemon.json("/api/v1/jobs/42")["job"]
    assert (job["complete"], job["exit_code"]) == (True, 3)


def test_an_index_that_could_mean_two_cards_is_not_guessed_and_the_process_decides(node, serve):
    daemon = serve()
    assert hook(node, "job_start", 42, visible="0", indices=[0], uid=ANN) == {"started": True}
    assert not held(daemon.scrape(), "42")
    assert "--slurm-numbering" in daemon.log
    node.simulation.set_load(node.cards[2].uuid, PID, cgroup=slurm(42))
    daemon.until(lambda scrape: held(scrape, "42") == {node.cards[2].uuid})


@pytest.mark.case("J1")
def test_a_prolog_tells_which_job_a_sluid_is(node, tracking):
    run, uuid = tracking(node), node.cards[0].uuid
    run.ask(0, "job_start", id="42", hook=True, uuids=[uuid], sluid="s5K1KKYAYG5D00")
    environ = {"SLURM_JOB_ID": "42", "SLURM_JOB_NAME": "train"}
    node.simulation.set_load(uuid, PID, cgroup=slurm("s5K1KKYAYG5D00"), environ=environ)
    node.simulation.set_load(uuid, PID + 1, cgroup=slurm("s0000000000001"), environ=environ)
    jobs = run.round()
    assert jobs.keys() == {"42", "s0000000000001"}
    assert (jobs["42"].name, jobs["42"].gpus[0].processes) == ("train", 1)
    run.close()
    assert sum("-42-" in name for name in records(node)) == 1


def test_a_repeated_start_a_stray_stop_and_a_requeue(node, tracking):
    run, job = tracking(node), {"id": "42", "hook": True}
    uuids = [node.cards[0].uuid]
    assert run.ask(0, "job_stop", **job) == {"stopped": False, "report": None}
    assert run.ask(0, "job_start", **job, uuids=uuids)["started"]
    assert not run.ask(0, "job_start", **job, uuids=uuids)["started"]
    assert run.ask(0, "job_start", **job, uuids=uuids, job={"id": "42", "restart": 1})["started"]
    assert len(run.ask(0, "job_stop", **job)["report"]["run_ids"]) == 2


def test_a_process_that_outlives_the_epilog_does_not_bring_the_job_back(node, tracking):
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=slurm(42))
    run = tracking(node)
    assert run.ask(0, "job_stop", id="42", hook=True)["stopped"]
    assert not run.round()["42"].running


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_job_carries_on_through_a_restart_of_the_daemon(node, serve, ending):
    first, uuid = serve(), node.cards[3].uuid
    hook(node, "job_start", 42, uuids=[uuid], uid=ANN)
    saved = node.settings.state_folder / "daemon-jobs/.running.json"
    eventually(lambda: records(node) and saved.exists())
    getattr(first.process, ending)()
    first.process.wait(60)
    second = serve()
    assert held(second.until(lambda scrape: scrape.value(ENERGY)), "42") == {uuid}
    report = hook(node, "job_stop", 42, exit_code=0)["report"]
    assert (len(report["run_ids"]), report["job"]["exit_code"]) == (2, 0)
    assert "restarted" in report["notes"][0]
    assert report["job"]["complete"] == (ending == "terminate")
    assert [job["running"] for job in request(node.settings, "job_list")] == [False]


@pytest.mark.parametrize("prolog", [True, False])
def test_counters_carry_on_after_an_orderly_restart_but_never_from_older_figures(
    node, serve, prolog
):
    daemon, uuid = serve(), node.cards[0].uuid
    if prolog:
        hook(node, "job_start", 42, uuids=[uuid])
    node.simulation.set_load(uuid, PID, cgroup=slurm(42))
    before = daemon.until(lambda scrape: (scrape.value(HELD) or 0) > 1 and scrape.value(ENERGY))
    daemon.stop()
    daemon = serve(interval="1h")
    after = daemon.until(lambda scrape: scrape.all(HELD))
    assert after.value(HELD) >= before.value(HELD)
    assert after.value(ENERGY) >= before.value(ENERGY)
    assert after.value(START) == before.value(START)
    saved = node.settings.state_folder / "daemon-jobs/.running.json"
    eventually(lambda: not json.loads(saved.read_text())["handovers"])
    daemon.process.kill()
    daemon.process.wait(60)
    assert serve(interval="1h").until(lambda scrape: scrape.all(HELD)).value(HELD) == 0


@pytest.mark.parametrize(("limit", "complete"), [(3_600, True), (0, False)])
def test_only_a_short_stop_leaves_a_report_complete(node, tracking, monkeypatch, limit, complete):
    monkeypatch.setattr("gisagent.tracking.restart.HANDOVER_SECONDS", limit)
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=slurm(42))
    tracking(node).close()
    run = tracking(node)
    node.simulation.clear_load(PID)
    run.round()
    run.close()
    (job,) = node.json("report", node.settings.state_folder / "daemon-jobs")["jobs"]
    assert (job["job"]["complete"], len(job["run_ids"])) == (complete, 2)
    assert "The daemon restarted" in job["notes"][0]


@pytest.mark.parametrize("sign", ["cgroup is gone", "GPU goes to another", "node rebooted"])
def test_a_job_whose_epilog_was_missed_does_not_run_for_ever(node, tracking, sign):
    run, simulation, uuids = tracking(node), node.simulation, [node.cards[0].uuid]
    run.ask(0, "job_start", id="42", hook=True, uuids=uuids)
    simulation.set_load(uuids[0], PID, cgroup=slurm(42))
    run.round()
    run.close()
    simulation.clear_load(PID)
    if sign == "cgroup is gone":
        simulation.put_file(f"/sys/fs/cgroup{SCOPE}/system/cgroup.procs", "")
    elif sign == "node rebooted":
        simulation.put_file("/proc/sys/kernel/random/boot_id", "another")
    run = tracking(node)
    if sign == "GPU goes to another":
        assert run.jobs["42"].running
        run.ask(0, "job_start", id="43", hook=True, uuids=uuids)
    assert not any(row.running and row.job_id == "42" for row in run.round().values())
    assert not run.tracker.report("42").job.complete


def test_a_job_waits_for_its_epilog_until_its_gpu_goes_to_another(node, tracking):
    run, simulation, uuids = tracking(node), node.simulation, [node.cards[0].uuid]
    simulation.put_file(f"/sys/fs/cgroup{SCOPE}/system/cgroup.procs", "")
    run.ask(0, "job_start", id="42", hook=True, uuids=uuids)
    simulation.set_load(uuids[0], PID, cgroup=slurm(42))
    run.round()
    simulation.clear_load(PID)
    run.round()
    assert run.round()["42"].running
    run.ask(0, "job_start", id="43", hook=True, uuids=uuids)
    assert not run.jobs["42"].running


@pytest.mark.parametrize("text", ["", "[1]", '{"format_version": 2}', "[" * 100_000])
def test_a_damaged_list_of_running_jobs_is_named_and_passed_over(node, tracking, text):
    folder = node.settings.state_folder / "daemon-jobs"
    folder.mkdir(parents=True)
    (folder / ".running.json").write_text(text)
    (warning,) = tracking(node).warnings
    assert ".running.json" in warning


def test_a_user_records_a_span_with_the_commands(node, serve):
    daemon, uuid = serve(), node.cards[1].uuid
    assert node.json("job", "start", "../a b", "--uuid", uuid)["started"]
    assert held(daemon.until(lambda scrape: scrape.value(ENERGY)), "../a b") == {uuid}
    assert node.json("job", "list")["jobs"][0]["running"]
    assert node.json("job", "stop", "../a b")["total"]["energy_joules"] > 0
    assert node.json("job", "show", "../a b")["job"]["complete"]


def test_users_start_see_and_stop_only_their_own_jobs(node, tracking):
    run, uuids = tracking(node), [node.cards[0].uuid]
    run.ask(ANN, "job_start", id="test", uuids=uuids, uid=0, job={"id": "test", "user": "root"})
    assert run.jobs["test"].user == str(ANN)
    assert run.ask(BOB, "job_show", id="test") is None
    assert run.ask(BOB, "job_list") == []
    with pytest.raises(UnavailableError, match="another user's"):
        run.ask(BOB, "job_stop", id="test")
    for op in ("job_start", "job_stop"):
        with pytest.raises(UnavailableError, match="only root"):
            run.ask(BOB, op, id="42", hook=True, uuids=uuids)

    assert run.ask(BOB, "job_start", id="test", uuids=uuids)["started"]
    assert run.jobs.keys() == {"test", f"test@{BOB}"}
    assert run.ask(BOB, "job_stop", id="test")["report"]["job"]["uid"] == BOB
    assert run.ask(0, "job_stop", id="test")["report"]["job"]["uid"] == ANN


def test_a_users_name_for_a_job_takes_nothing_from_a_slurm_job(node, tracking):
    run = tracking(node)
    run.ask(BOB, "job_start", id="42", uuids=[node.cards[1].uuid])
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=slurm(42), uid=ANN)
    assert run.round()["42"].kind == "slurm"
    assert [gpu.uuid for gpu in run.tracker.report("42").gpus] == [node.cards[0].uuid]
    run.ask(BOB, "job_stop", id="42")
    assert run.round()["42"].running
    run.close()
    jobs = node.json("report", node.settings.state_folder / "daemon-jobs")["jobs"]
    assert sorted((job["job"]["uid"], len(job["gpus"])) for job in jobs) == [(ANN, 1), (BOB, 1)]


def test_a_series_stays_one_jobs_when_its_namesake_ends(node, tracking):
    run = tracking(node, process_metrics=True)
    for card, uid in enumerate((ANN, BOB)):
        node.simulation.set_load(node.cards[card].uuid, PID + card, uid=uid)
        run.ask(uid, "job_start", id="test", uuids=[node.cards[card].uuid])
    assert [row.job_id for row in run.tracker.view.processes] == ["test", f"test@{BOB}"]
    run.ask(ANN, "job_stop", id="test")
    users = {name: row.user for name, row in run.round().items()}
    assert users == {"test": str(ANN), f"test@{BOB}": str(BOB)}


def test_a_user_cannot_put_a_pods_name_on_a_gpu(node, tracking):
    run, job = tracking(node), {"id": "x", "labels": {"pod": "train", "namespace": "ml"}}
    run.ask(BOB, "job_start", id="x", uuids=[node.cards[0].uuid], job=job)
    assert (run.jobs["x"].pod, run.jobs["x"].namespace) == (None, None)


def test_a_users_many_jobs_do_not_push_out_slurms_records(node, tracking):
    run, uuids = tracking(node, max_job_records=4), [node.cards[0].uuid]
    jobs = [(0, {"id": "42", "hook": True}), *((BOB, {"id": f"mine{n}"}) for n in range(8))]
    for uid, job in jobs:
        run.ask(uid, "job_start", **job, uuids=uuids)
        run.ask(uid, "job_stop", **job)
    run.close()
    assert {report.job.id for report in run.tracker.reports()} == {"42", "mine5", "mine6", "mine7"}


def test_a_job_that_ran_only_during_a_pause_still_says_where_it_ran(node, tracking):
    run = tracking(node)
    run.tracker.paused = True
    run.ask(ANN, "job_start", id="x", uuids=[node.cards[0].uuid])
    report = run.ask(ANN, "job_stop", id="x")["report"]
    assert (report["simulated"], report["hosts"]) == (True, [node.settings.host])
    assert report["total"]["energy_joules"] is None


def test_what_a_user_says_of_a_job_cannot_swell_the_daemons_replies(node, tracking):
    run, labels = tracking(node), {str(n): "x" * 1_000 for n in range(50)}
    job = {"id": "x", "nodes": ["gpu[1-99999]"], "labels": labels}
    run.ask(BOB, "job_start", id="x", uuids=[node.cards[0].uuid], job=job)
    (report,) = run.ask(BOB, "job_list")
    assert len(json.dumps(report)) < 20_000
    assert "one node's part of a job on 'gpu[1-99999]'" in report["notes"][0]
    run.close()
    (job,) = node.json("report", node.settings.state_folder / "daemon-jobs")["jobs"]
    assert len(job["missing_nodes"]) == 99_999


def test_a_peak_at_a_jobs_end_is_not_lost(node, serve):
    daemon, uuid = serve(interval="1h"), node.cards[0].uuid
    # Not from a hook, which gives up on its reading when the machine is busy.
    request(node.settings, "job_start", id="x", uuids=[uuid])
    node.simulation.inject("reading", uuid, name="power_watts", value=444)
    request(node.settings, "job_stop", id="x")
    assert daemon.until(lambda s: s.value("gpu_peak_power_watts", uuid=uuid) == 444)


@pytest.mark.rig
def test_real_users_reach_only_their_own_jobs(node, serve, short_tmp):
    daemon, uuids = serve(), [node.cards[0].uuid]
    short_tmp.chmod(0o755)

    def ask(caller, op, **arguments):
        command = [sys.executable, "-c", AS_USER, str(caller), op, json.dumps(arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    hook(node, "job_start", 42, uuids=uuids, uid=ANN)
    assert ask(ANN, "job_start", id="fit", uuids=uuids, uid=0) == {"started": True}
    assert "another user's" in ask(BOB, "job_stop", id="fit")
    assert "only root" in ask(ANN, "job_stop", id="42", hook=True)
    assert ask(BOB, "job_stop", id="42") == {"stopped": False, "report": None}
    assert (ask(BOB, "job_show", id="42"), ask(BOB, "job_list")) == (None, [])
    assert daemon.scrape().value("jobs") == 2
    assert ask(ANN, "job_show", id="42")["job"]["uid"] == ANN
    assert ask(ANN, "job_stop", id="fit")["report"]["job"]["uid"] == ANN


def test_two_array_tasks_may_use_one_name(node, tracking):
    for job in (1, 2):
        node.simulation.set_load(node.cards[job].uuid, PID + job, cgroup=slurm(job), uid=ANN)
    run = tracking(node)
    for job in (1, 2):
        uuids = [node.cards[job].uuid]
        assert run.ask(ANN, "job_start", pid=PID + job, id="fit", uuids=uuids)["started"]
    with pytest.raises(UsageError, match="several"):
        run.ask(ANN, "job_stop", id="fit")
    report = run.ask(ANN, "job_stop", pid=PID + 2, id="fit")["report"]
    assert [gpu["uuid"] for gpu in report["gpus"]] == uuids


def test_a_job_that_is_never_stopped_ends_with_its_script(node, tracking):
    run = tracking(node)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as script:
        arguments = {"id": "x", "uuids": [node.cards[0].uuid], "anchor": script.pid}
        run.ask(ANN, "job_start", pid=script.pid, **arguments)
        assert run.round()["x"].running
    assert not run.round()["x"].running


def test_one_user_cannot_fill_the_daemon_with_jobs(node, tracking):
    run, uuids = tracking(node), [node.cards[0].uuid]
    run.tracker.paused = True
    for n in range(MAX_JOBS_PER_USER):
        run.ask(ANN, "job_start", id=str(n), uuids=uuids)
    with pytest.raises(UnavailableError, match="Stop some"):
        run.ask(ANN, "job_start", id="more", uuids=uuids)
    assert run.ask(BOB, "job_start", id="more", uuids=uuids)["started"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id"]), inner),
)


@given(st.dictionaries(st.sampled_from([*Start.__dataclass_fields__]), JSON, max_size=3))
def test_any_arguments_are_taken_or_refused_in_words(arguments):
    try:
        request = parse_request(Start, {"id": "x", **arguments}, Peer(1, ANN, ANN))
    except GisagentError as error:
        assert str(error).endswith(".")
    else:
        assert request.id
        assert not request.hook

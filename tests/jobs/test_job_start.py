"""`job start`, `stop`, `show` and `list`, with a daemon and without."""

import json
import os
import shlex
import signal
import subprocess

import pytest

from tests.jobs.jobs_support import LOAD, answers, finished, processes, records, send, titled, uuids
from tests.support import GISAGENT, eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tidy")]

JOB = shlex.join([*GISAGENT, "job"])


@pytest.fixture(params=["alone", "daemon"])
def either(request, node):
    if request.param == "daemon":
        daemon = node.start("serve", "--listen", "127.0.0.1:0", "--interval", "0.1")
        eventually(lambda: answers(node.settings))
        yield node
        daemon.terminate()
        daemon.wait()
    else:
        yield node


def script(node, text, **options):
    options = {"cwd": node.folder, "capture_output": True, "text": True, **options}
    return subprocess.run(["sh", "-ec", text], timeout=180, **options)


def hook(context, **more):
    job = {"SLURM_JOB_ID": "42", "SLURM_JOB_UID": "1000", "SLURM_JOB_USER": "ada"}
    return {**job, "SLURM_SCRIPT_CONTEXT": f"{context}_slurmd", **more}


def test_a_recording_runs_from_start_to_stop_and_is_kept(either):
    card = either.cards[1].uuid
    assert either.json("job", "start", "a/../b", "--uuid", card)["started"]
    assert not either.json("job", "show", "a/../b")["job"]["complete"]
    assert "running" in either.run("job", "list").stdout
    stopped = either.json("job", "stop", "a/../b", "--exit-code", "3")
    assert (stopped["job"]["complete"], stopped["job"]["exit_code"]) == (True, 3)
    assert uuids(stopped) == {card}
    assert either.json("job", "show", "a/../b")["total"] == stopped["total"]
    assert [job["running"] for job in either.json("job", "list")["jobs"]] == [False]
    eventually(lambda: not titled("gisagent-record"))


def test_a_repeated_start_or_stop_changes_nothing(either):
    either.json("job", "start", "x")
    run_ids = either.json("job", "show", "x")["run_ids"]
    again = either.run("job", "start", "x")
    assert (again.returncode, "already" in again.stderr) == (0, True)
    first, second = either.json("job", "stop", "x"), either.json("job", "stop", "x")
    assert first["run_ids"] == second["run_ids"] == run_ids
    assert first["job"]["seconds"] == second["job"]["seconds"]


def test_an_unknown_id_fails_show_and_not_stop(either):
    shown, stopped = either.run("job", "show", "ghost"), either.run("job", "stop", "ghost")
    assert (shown.returncode, "no job 'ghost'" in shown.stderr) == (2, True)
    assert (stopped.returncode, "never started" in stopped.stderr) == (0, True)
    assert either.run("job", "start").returncode == 2


def test_a_recording_that_is_never_stopped_ends_with_its_script(either):
    assert script(either, f"{JOB} start forgotten; true").returncode == 0
    eventually(lambda: either.json("job", "show", "forgotten")["job"]["complete"])
    eventually(lambda: not titled("gisagent-record"))


def test_a_requeued_job_adds_up_under_its_id(either):
    for restart in "01":
        slurm = {"SLURM_JOB_ID": "9", "SLURM_RESTART_COUNT": restart}
        assert either.json("job", "start", env=slurm)["started"]
        either.json("job", "stop", env=slurm)
    assert len(either.json("job", "show", "9")["run_ids"]) == 2


def test_the_work_between_start_and_stop_is_the_jobs_even_from_a_subshell(node):
    card = node.cards[0].uuid
    lines = [
        f"said=$(timeout 100 {JOB} start x -o out; true)",
        f"{shlex.join(LOAD)} out {card} >&2",
        f"{JOB} stop x --json",
    ]
    done = script(node, "\n".join(lines))
    gpu = next(gpu for gpu in json.loads(done.stdout)["gpus"] if gpu["uuid"] == card)
    assert [process["pid"] for process in gpu["processes"]] == [int(done.stderr.split()[0])]
    assert len(list((node.folder / "out").glob("gisagent-x-*.txt"))) == 1


def test_two_slurm_jobs_on_a_node_may_use_one_id(node):
    jobs = [{"SLURM_JOB_ID": str(n), "CUDA_VISIBLE_DEVICES": node.cards[n].uuid} for n in (1, 2)]
    assert all(node.json("job", "start", "train", env=job)["started"] for job in jobs)
    for job in jobs:
        assert uuids(node.json("job", "stop", "train", env=job)) == {job["CUDA_VISIBLE_DEVICES"]}


def test_a_killed_recorder_leaves_an_incomplete_record_and_a_free_id(node):
    node.json("job", "start", "x", "-o", "out")
    eventually(lambda: records(node.folder / "out"))
    send(titled("gisagent-record"))
    eventually(lambda: not processes())
    assert "incomplete" in node.run("job", "list", "-o", "out").stdout
    assert node.json("job", "start", "x")["started"]


def test_a_recorder_that_is_asked_to_end_finishes_its_record(node):
    node.json("job", "start", "x", "-o", "out")
    send(titled("gisagent-record"), signal.SIGTERM)
    assert "SIGTERM" in " ".join(finished(node.folder / "out")[0]["notes"])


def test_old_records_leave_the_state_folder(node):
    for name in "abc":
        node.json("job", "start", name, env={"GISAGENT_MAX_JOB_RECORDS": "2"})
        node.json("job", "stop", name)
    assert [job["job"]["id"] for job in node.json("job", "list")["jobs"]] == ["b", "c"]


def test_start_says_why_it_cannot_record(node):
    assert node.run("job", "start", "x", "--cuda", "9").returncode == 2
    node.simulation.inject("no_driver")
    assert node.run("job", "start", "x").returncode == 3


@pytest.mark.case("I4")
@pytest.mark.parametrize("spelling", ["index", "uuid"])
def test_hooks_record_the_allocated_card_for_the_jobs_user(monkeypatch, request, spelling):
    monkeypatch.setenv("GISAGENT_SLURM_NUMBERING", "minor")
    node = request.getfixturevalue("node")
    card = next(card for card in node.cards if card.minor == 1)
    gpus = {
        "SLURM_JOB_GPUS": "1",
        "CUDA_VISIBLE_DEVICES": "1" if spelling == "index" else card.uuid,
    }
    node.json("job", "start", env=hook("prolog", **gpus))
    report = node.json("job", "stop", env=hook("epilog", SLURM_JOB_EXIT_CODE2="3:0"))
    assert uuids(report) == {card.uuid}
    assert [report["job"][key] for key in ("id", "user", "exit_code")] == ["42", "ada", 3]


def test_hooks_are_silent_for_a_job_without_gpus(node):
    for verb, context in (("start", "prolog"), ("stop", "epilog")):
        done = node.run("job", verb, env=hook(context))
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("path", ["open/reports", "open/link", "link-to-open"])
def test_a_hook_never_writes_where_a_user_can_plant_a_link(node, path):
    (node.folder / "safe").mkdir()
    (node.folder / "open").mkdir()
    os.chmod(node.folder / "open", 0o777)
    (node.folder / "open/link").symlink_to(node.folder / "safe")
    (node.folder / "link-to-open").symlink_to("open")
    refused = node.run("job", "stop", "-o", path, env=hook("epilog"))
    assert (refused.returncode, "other users can change" in refused.stderr) == (2, True)
    assert node.run("job", "stop", "-o", "safe/new", env=hook("epilog")).returncode == 0

"""Sweeps, arrays and nested recordings, by the commands that a researcher types."""

import json
import shlex
import subprocess
import sys

import pytest

from gisagent.jobs.labels import MAX_COMMAND_CHARACTERS, MAX_LABELS
from tests.jobs.jobs_support import answers, finished, records
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("tidy")

TASK = {"SLURM_JOB_ID": "11", "SLURM_ARRAY_JOB_ID": "3", "SLURM_ARRAY_TASK_ID": "7"}
BLOCK = """
import gisagent, gisagent.jobs.track
gisagent.jobs.track._patience = lambda: 60
with gisagent.track(output="."):
    print(flush=True)
    input()
"""


def test_labels_are_kept_as_text_and_the_command_only_on_request(node):
    command = ["sh", "-c", "true # --token hunter2"]
    labels = ["--label", " lr = 0.1 ", "--label", "opt=a=1,b=2", "--label", "seed="]
    node.run("job", "run", "-o", "plain", *labels, "--", *command)
    node.run("job", "run", "-o", "kept", "--record-command", "--", *command)
    [plain], [kept] = (finished(node.folder / name) for name in ("plain", "kept"))
    assert plain["job"]["labels"] == {"lr": "0.1", "opt": "a=1,b=2", "seed": ""}
    assert not any("hunter2" in path.read_text() for path in (node.folder / "plain").iterdir())
    assert shlex.split(kept["job"]["command"]) == command
    assert "hunter2" in node.run("report", "kept").stdout


def test_a_list_of_labels_in_one_flag_gets_a_warning_and_the_command_runs(node):
    labels = ["--label", "lr=0.1,bs=32", "--label", "layers=64,32", "--label", "opt=a=1,b=2"]
    done = node.run("job", "run", *labels, "--", "echo", "ran")
    warning = "warning: 'lr=0.1,bs=32' is kept as one label. For several, repeat --label.\n"
    assert (done.returncode, done.stdout, done.stderr) == (0, "ran\n", warning)
    assert finished(node.folder)[0]["job"]["labels"]["lr"] == "0.1,bs=32"


def test_a_long_command_runs_and_is_kept_in_part(node):
    assert node.run("job", "run", "--record-command", "--", "true", "x" * 10**5).returncode == 0
    assert len(finished(node.folder)[0]["job"]["command"]) == MAX_COMMAND_CHARACTERS + len("...")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["lr"], "has no value"),
        (["=1"], "1 to 64 characters"),
        ([f"{'k' * 65}=1"], "1 to 64 characters"),
        ([f"k={'v' * 257}"], "256 characters"),
        (["Account=x"], "sets the label 'account' itself"),
        (["owner=slurm"], "sets the label 'owner' itself"),
        (["a=1", "a=2"], "two values"),
        ([f"k{n}=1" for n in range(MAX_LABELS + 1)], "16 labels at most"),
    ],
)
def test_a_bad_label_is_refused_before_the_command_runs(node, labels, message):
    done = node.run("job", "run", *(f"--label={label}" for label in labels), "--", "echo", "ran")
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)


def test_the_summary_goes_to_a_batch_log_only_when_asked_for(node):
    command = ["--id", "7", "--", "sh", "-c", "echo out; sleep 1; exit 5"]
    quiet, asked = node.run("job", "run", *command), node.run("job", "run", "--summary", *command)
    assert (quiet.stderr, asked.stdout, asked.returncode) == ("", "out\n", 5)
    summary, where = asked.stderr.splitlines()
    assert summary.startswith("gisagent: Job 7 (sh): 3 GPUs for ")
    assert (node.folder / where.split()[-1]).read_text().startswith("Job 7 (sh)")


def test_an_array_task_is_shown_and_listed_by_its_name_with_each_of_its_runs(node):
    for count, (name, command) in enumerate([("bs32", "true"), ("bs4096", "false")], 1):
        node.run("job", "run", "--name", name, "--", command, env=TASK)
        finished(node.folder, count)
    assert node.run("job", "show", "3_7").stdout.startswith("Job 3_7 (bs32, bs4096)\n")
    job, *runs = (line.split() for line in node.run("job", "list").stdout.splitlines()[1:])
    assert job[0] == "3_7"
    assert [run[2:5] for run in runs] == [["bs32", "exit", "0"], ["bs4096", "exit", "1"]]


def test_the_daemon_keeps_as_many_labels_as_a_job_may_have(node, serve):
    serve()
    eventually(lambda: answers(node.settings))
    labels = {f"{n:064}": "v" * 256 for n in range(MAX_LABELS)}
    flags = [f"--label={key}={value}" for key, value in labels.items()]
    assert node.run("job", "start", "x", *flags, env=TASK).returncode == 0
    kept = node.json("job", "stop", "x", env=TASK)["job"]["labels"]
    assert kept["recorded_by"] == "daemon"
    assert labels.items() <= kept.items()


def test_a_block_inside_job_run_is_a_part_and_adds_nothing_to_the_total(node):
    # The block begins after the outer record's first reading, however slow that is.
    script = 'until ls gisagent-*.json; do sleep 0.1; done; "$@"; sleep 1'
    command = ["sh", "-c", script, "sh", sys.executable, "-c", BLOCK]
    node.run("job", "run", "--id", "outer", "--", *command, input="\n")
    finished(node.folder, 2)
    shown = node.json("report", "--by", "job")
    outer, inner = shown["groups"]
    assert (outer["part_of"], inner["part_of"]) == (None, "outer")
    assert shown["total"]["gpu_seconds"] == outer["gpu_seconds"] > inner["gpu_seconds"] > 0


@pytest.mark.parametrize(("scheduler", "runs"), [({}, 2), (TASK, 1)])
def test_the_ranks_of_torchrun_are_parts_and_count_each_card_once(node, scheduler, runs):
    ranks = []
    for rank in "01":
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", **scheduler}
        command = ["env", *map("=".join, variables.items()), sys.executable, "-c", BLOCK]
        ranks.append(subprocess.Popen(command, cwd=node.folder, stdin=-1, stdout=-1))
        ranks[-1].stdout.readline()
    for process in reversed(ranks):
        process.communicate(b"\n")
    parts = finished(node.folder, 2)
    assert {(r["job"]["part_of"], r["job"]["task"]) for r in parts} == {
        ("torchrun", n) for n in (0, 1)
    }
    total = node.json("report", "--by", "run")["total"]
    longest = max(part["total"]["gpu_seconds"] for part in parts)
    assert (total["runs"], total["gpu_seconds"]) == (runs, pytest.approx(longest))


def test_a_job_that_runs_is_shown_as_running_from_a_login_node(node, tmp_path):
    with node.start("job", "run", "--id", "7", "--", "cat", stdin=subprocess.PIPE):
        eventually(lambda: records(node.folder))
        login = {"GISAGENT_NODE_NAME": "login", "GISAGENT_STATE_DIR": str(tmp_path / "elsewhere")}
        for command in (
            ["report"],
            ["job", "show", "7"],
            ["job", "list"],
            ["report", "--by", "job"],
        ):
            shown = node.run(*command, env=login).stdout
            assert ("running" in shown, "incomplete" in shown) == (True, False), shown
        assert json.loads(node.run("job", "list", "--json", env=login).stdout)["jobs"][0]["running"]
    assert finished(node.folder)[0]["job"]["running"] is False

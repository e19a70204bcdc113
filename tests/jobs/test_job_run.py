"""What `job run` records, and where."""

import os
import subprocess

import pytest

from gisagent.simulator.dcgm.engine import HostEngine
from tests.jobs.jobs_support import LOAD, finished, records, uuids
from tests.jobs.load import MEMORY_BYTES
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("tidy")

BATCH = {
    "SLURM_JOB_ID": "4242",
    "SLURM_JOB_NAME": "train",
    "SLURM_JOB_NODELIST": "node[1-3]",
    "SLURM_CLUSTER_NAME": "alps",
}


def test_a_job_gets_a_record_and_a_text_report_of_its_own_process(node):
    card = node.cards[0].uuid
    node.simulation.set_load(card, 5_000_001, memory_bytes=2**30, name="neighbour")
    done = node.run("job", "run", "--id", "7", "--name", "fit", "-o", "out", *LOAD, "out", card)
    (record,) = finished(node.folder / "out")
    gpu = next(gpu for gpu in record["gpus"] if gpu["uuid"] == card)
    (process,) = gpu["processes"]
    assert process["pid"] == int(done.stdout.split()[0])
    assert process["max_memory_used_bytes"] == MEMORY_BYTES
    assert gpu["shared"] is True
    assert 0 < gpu["energy_share_joules"] < gpu["energy_joules"]
    (report,) = eventually(lambda: list((node.folder / "out").glob("gisagent-fit-7-*.txt")))
    assert "fit" in report.read_text()


def test_only_the_gpus_that_the_job_may_use_are_recorded(node):
    card = node.cards[1].uuid
    node.run("job", "run", "--", "true", env={"CUDA_VISIBLE_DEVICES": card})
    assert uuids(finished(node.folder)[0]) == {card}


def test_without_cuda_slurms_allocation_says_which_gpus(node):
    node.simulation.inject("cuda_fails")
    slurm = {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "1", "CUDA_VISIBLE_DEVICES": "1"}
    node.run("job", "run", "--slurm-numbering", "minor", "--", "true", env=slurm)
    assert uuids(finished(node.folder)[0]) == {c.uuid for c in node.cards if c.minor == 1}


@pytest.mark.parametrize(
    "usage",
    [
        ["--cuda", "9"],
        ["--cuda", "x"],
        ["--id", " "],
        ["--simulate-node", "nowhere"],
        ["--cuda", "0", "--use-dcgm-group", "g"],
    ],
)
def test_bad_usage_exits_2_before_the_command_runs(node, usage):
    done = node.run("job", "run", *usage, "--", "touch", "ran")
    assert done.returncode == 2
    assert done.stderr.startswith("error: ")
    assert not (node.folder / "ran").exists()


def test_two_runs_never_overwrite_each_other_and_an_id_is_never_a_path(node):
    for _ in range(2):
        node.run("job", "run", "--id", "../../x", "--name", "/etc/y", "-o", "a/b", "--", "true")
    assert [record["job"]["id"] for record in finished(node.folder / "a/b", 2)] == ["../../x"] * 2
    assert {path.parent for path in node.folder.rglob("*.json")} == {node.folder / "a/b"}


def test_a_run_is_listed_as_running_and_job_stop_leaves_it_alone(node):
    wrapper = node.start("job", "run", "--id", "x", "-o", "far", "cat", stdin=subprocess.PIPE)
    eventually(lambda: [job["running"] for job in node.json("job", "list")["jobs"]] == [True])
    assert "cannot be stopped" in node.run("job", "stop", "x").stderr
    wrapper.communicate()
    assert finished(node.folder / "far")[0]["job"]["exit_code"] == 0


def test_a_commands_arguments_are_not_recorded(node):
    node.run("job", "run", "--", "true", "--token=hunter2")
    (record,) = finished(node.folder)
    assert record["job"]["name"] == "true"
    assert "hunter2" not in str(record)


@pytest.mark.case("I3")
def test_the_dcgm_group_holds_the_jobs_card_and_goes_with_the_job(node):
    card, engine = node.cards[1], HostEngine(node.simulation)
    options = ["--dcgm-group", "--dcgm-group-name", "mine", "--uuid", card.uuid]
    wrapper = node.start("job", "run", *options, "--", "cat", stdin=subprocess.PIPE)
    eventually(engine.jobs)
    assert list(engine.groups().values()) == [("mine", [card.dcgm_id])]
    wrapper.communicate()
    assert "dcgm" in finished(node.folder)[0]["gpus"][0]["recorders"]
    assert (engine.groups(), engine.jobs()) == ({}, [])


def test_an_existing_dcgm_group_selects_its_cards_and_is_left_alone(node):
    card, engine = node.cards[2], HostEngine(node.simulation)
    engine.add_group("theirs", [card.dcgm_id])
    node.run("job", "run", "--use-dcgm-group", "theirs", "--", "true")
    assert uuids(finished(node.folder)[0]) == {card.uuid}
    assert list(engine.groups().values()) == [("theirs", [card.dcgm_id])]


def test_an_engine_that_does_not_answer_is_a_warning_and_the_job_is_recorded(node):
    node.simulation.inject("dcgm_stopped")
    options = ["--dcgm-group", "--dcgm-host", "localhost"]
    done = node.run("job", "run", *options, "--", "sh", "-c", "exit 5")
    assert (done.returncode, done.stderr.count("warning:")) == (5, 1)
    assert finished(node.folder)[0]["gpus"][0]["recorders"] == ["nvml"]


def test_with_no_driver_the_command_still_runs(node):
    node.simulation.inject("no_driver")
    done = node.run("job", "run", "--", "sh", "-c", "echo ran; exit 5")
    assert (done.returncode, done.stdout) == (5, "ran\n")
    assert "warning: no GPU to record" in done.stderr
    assert records(node.folder) == []


def test_a_driver_that_hangs_neither_fails_nor_keeps_the_job(node):
    for card in node.cards:
        node.simulation.inject("hang", card.uuid)
    done = node.run("job", "run", "--", "sh", "-c", "echo ran; exit 5")
    assert (done.returncode, done.stdout) == (5, "ran\n")


def test_wrapping_a_launcher_of_several_nodes_warns_and_names_the_rest(node):
    done = node.run("job", "run", "--", "true", env=BATCH)
    assert "only node1 is recorded, not node2, node3" in done.stderr
    assert "--all-nodes" in done.stderr
    finished(node.folder)
    (job,) = node.json("report", ".")["jobs"]
    assert (job["job"]["id"], job["missing_nodes"]) == ("4242", ["node2", "node3"])
    assert "node3" in eventually(lambda: list(node.folder.glob("*.txt")))[0].read_text()


def test_a_task_of_srun_is_silent_about_the_other_nodes(node):
    task = {**BATCH, "SLURM_STEP_ID": "0", "SLURM_PROCID": "3", "SLURM_STEP_NODELIST": "node[1-2]"}
    assert node.run("job", "run", "--", "true", env=task).stderr == ""
    job = finished(node.folder)[0]["job"]
    assert (job["step"], job["task"], job["nodes"]) == ("0", 3, ["node[1-2]"])


def test_a_rank_of_mpirun_is_silent_about_the_other_nodes(node):
    rank = {**BATCH, "OMPI_COMM_WORLD_RANK": "1"}
    assert node.run("job", "run", "--", "true", env=rank).stderr == ""
    assert finished(node.folder)[0]["job"]["task"] == 1


def test_a_task_of_an_array_is_found_by_the_name_that_squeue_shows(node):
    array = {"SLURM_JOB_ID": "4250", "SLURM_ARRAY_JOB_ID": "4242", "SLURM_ARRAY_TASK_ID": "7"}
    node.run("job", "run", "--", "true", env=array)
    eventually(lambda: list(node.folder.glob("*.txt")))
    done = node.run("report", "--job", "4242_7", *node.folder.iterdir())
    assert (done.stdout.split("\n")[0], done.stderr) == ("Job 4242_7 (true)", "")
    assert node.run("report", preexec_fn=lambda: os.close(1)).returncode == 0


def test_all_nodes_falls_back_on_this_node_where_there_is_no_srun(node):
    done = node.run("job", "run", "--all-nodes", "--", "/bin/true", env={**BATCH, "PATH": "/none"})
    assert done.returncode == 0
    assert "cannot run srun" in done.stderr
    assert finished(node.folder)[0]["hosts"] == ["node1"]

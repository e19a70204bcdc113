"""A job's identity and nodes, from what Slurm really sets."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.jobs.identity import identify
from gisagent.jobs.launch.allocation import step_environment, steps_for
from gisagent.jobs.launch.hooks import epilog_status
from gisagent.jobs.launch.messages import Finished
from gisagent.util.channel import Channel
from gisagent.util.hostlist import expand_hostlist

JOB = {"SLURM_JOB_ID": "42", "SLURM_JOB_UID": "1000", "SLURM_JOB_USER": "ada"}
BATCH = {**JOB, "ENVIRONMENT": "BATCH", "SLURM_JOB_NODELIST": "gpu[1-2]", "SLURM_PROCID": "0"}
SHOWN = "JobId=1\n   JOB_GRES=gpu:4\n{}\n   MinCPUsNode=1\n"


def test_a_batch_script_is_no_task_and_expects_every_node():
    job = identify(environ={**BATCH, "SLURM_JOB_NAME": "fit", "SLURM_RESTART_COUNT": "2"})
    assert (job.id, job.name, job.user, job.uid, job.restart) == ("42", "fit", "ada", 1000, 2)
    assert (job.step, job.task, job.nodes) == ("batch", None, ("gpu[1-2]",))


def test_sallocs_shell_is_no_step():
    assert identify(environ={**JOB, "SLURM_STEP_ID": "4294967290"}).step is None


def test_a_hook_has_the_jobs_user_and_restart_count():
    job = identify(environ={**JOB, "SLURM_JOB_RESTART_COUNT": "1", "SLURM_NODELIST": "gpu7"})
    assert (job.user, job.restart, job.nodes) == ("ada", 1, ("gpu7",))


def test_an_id_of_ones_own_keeps_slurms_as_a_label():
    job = identify(" epoch 1 ", environ=BATCH)
    assert (job.id, job.labels["slurm_job_id"]) == ("epoch 1", "42")


def test_outside_slurm_each_run_has_a_new_id():
    assert identify(environ={}).id != identify(environ={}).id


@pytest.mark.parametrize(
    ("text", "status"),
    [("3:0", (3, None)), ("0:9", (None, 9)), ("0:0", (None, None)), ("", (None, None))],
)
def test_the_epilog_never_takes_a_cancelled_job_for_a_success(text, status):
    assert epilog_status({"SLURM_JOB_EXIT_CODE2": text}) == status


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[08-10,3],login", ("gpu08", "gpu09", "gpu10", "gpu3", "login")),
        ("r[1-2]n[9-10]-ib", ("r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib")),
        (" a, b a\n", ("a", "b")),
        *((bad, None) for bad in ("a[1", "a]", "a[]", "a[2-1]", "a[x]", "a[[1]]")),
        ("a[0-999999999999]", None),
        ("a[0-999]b[0-999]", None),
    ],
)
def test_node_lists_expand_as_in_slurm(text, names):
    assert expand_hostlist(text) == names


@given(st.text("ab019[],- \n", max_size=14), st.text(max_size=12))
def test_no_variable_breaks_the_identity(nodes, junk):
    names = ("SLURM_JOB_UID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_RESTART_COUNT")
    job = identify(environ={**dict.fromkeys(names, junk), **JOB, "SLURM_JOB_NODELIST": nodes})
    assert job.id == "42"
    assert not set("".join(expand_hostlist("".join(job.nodes)))) & set("[], \n")


@pytest.mark.parametrize(
    ("lines", "asked"),
    [
        ("  Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:a100:2(IDX:0,3)", [("n1,n2", "--gres=gpu:2")]),
        (
            "  Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:a:1(IDX:0),gpu:b:2(IDX:1-2),nic:1(IDX:0)",
            [("n1,n2", "--gres=gpu:3")],
        ),
        (
            "  Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:3(IDX:0-2)\n"
            "  Nodes=n2 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)",
            [("n1", "--gpus=3"), ("n2", "--gpus=1")],
        ),
        ("  Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=shard:1(0/4,1/4)", [("n1,n2",)]),
        ("slurm_load_jobs error", [("n1,n2",)]),
    ],
)
def test_the_overlapping_step_asks_for_all_the_jobs_gpus(lines, asked):
    steps = steps_for(SHOWN.format(lines), ["n1", "n2"])
    assert [(",".join(step.nodes), *step.gres_options) for step in steps] == asked


@given(st.text("n12[]-,:() \ngpu", max_size=30))
def test_whatever_scontrol_says_no_strange_node_is_asked_for(junk):
    steps = steps_for(f"  Nodes={junk} CPU_IDs=0 Mem=0 GRES={junk}", ["n1", "n2"])
    assert {name for step in steps for name in step.nodes} == {"n1", "n2"}


def test_the_overlapping_step_does_not_take_the_shape_of_the_jobs_tasks():
    shape = dict.fromkeys(("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS"), "1")
    assert step_environment({**JOB, **shape}) == JOB


@given(st.binary(max_size=200) | st.sampled_from([b"[" * 5_000, b"3", b"{}"]))
def test_lines_that_a_task_prolog_prints_hide_no_message_of_a_node(junk):
    ours, node = Channel.pair()
    os.write(node.fileno(), junk + b"\n")
    node.send(Finished())
    node.close()
    assert [*map(type, iter(lambda: ours.receive([Finished]), None))] == [Finished]
    ours.close()

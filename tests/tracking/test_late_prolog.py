"""A hook goes on in the background after 1.5 s, so a short job's epilog can overtake its prolog."""

import os
import shlex
import subprocess
import sys

import pytest

from gisagent.tracking import control
from gisagent.util.errors import UnavailableError
from tests.support import GISAGENT, ROOT, eventually


def test_a_prolog_that_comes_after_its_epilog_starts_nothing_but_a_requeues_does(node, serve):
    daemon = serve()
    job = {"SLURM_JOB_ID": "42", "CUDA_VISIBLE_DEVICES": node.cards[0].uuid}
    prolog = {**job, "SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}
    slowed = "import os, sys; input(); os.execv(sys.argv[1], sys.argv[1:])"
    command = ["env", *map("=".join, prolog.items()), sys.executable, "-c", slowed, *GISAGENT]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "job", "start"], **pipes) as late:
        epilog = node.run("job", "stop", env={**job, "SLURM_SCRIPT_CONTEXT": "epilog_slurmd"})
        said = late.communicate("\n", timeout=120)[1]
    assert epilog.returncode == 0
    assert daemon.json("/api/v1/jobs")["jobs"] == []
    assert "ended before its prolog" in said
    assert node.json("job", "start", env={**prolog, "SLURM_JOB_RESTART_COUNT": "1"})["started"]


def test_only_the_latest_epilogs_are_remembered(node, tracking, monkeypatch):
    monkeypatch.setattr(control, "MAX_EPILOGS", 2)
    run, start = tracking(node), {"hook": True, "launched": 5, "uuids": [node.cards[0].uuid]}
    for job in "123":
        run.ask(0, "job_stop", id=job, hook=True, launched=9)
    assert run.ask(0, "job_start", id="1", **start)["started"]
    with pytest.raises(UnavailableError):
        run.ask(0, "job_start", id="2", **start)


def test_a_user_cannot_keep_a_slurm_job_from_being_recorded(node, tracking):
    run, uuids = tracking(node), [node.cards[0].uuid]
    run.ask(61_001, "job_stop", id="42", launched=9)
    assert run.ask(0, "job_start", id="42", hook=True, launched=5, uuids=uuids)["started"]


def test_an_epilog_that_comes_after_the_requeues_prolog_ends_nothing(node, tracking):
    run, start = tracking(node), {"id": "42", "hook": True, "uuids": [node.cards[0].uuid]}
    run.ask(0, "job_start", launched=5, **start)
    assert run.ask(0, "job_start", launched=9, job={"id": "42", "restart": 1}, **start)["started"]
    assert not run.ask(0, "job_stop", id="42", hook=True, launched=7, exit_code=7)["stopped"]
    ended = run.ask(0, "job_stop", id="42", hook=True, launched=11)["report"]["job"]
    assert (ended["restart"], ended["exit_code"]) == (1, None)


def test_a_hook_is_as_old_as_its_script_also_behind_a_slow_wrapper(node, serve, tmp_path):
    daemon = serve()
    scripts = {
        "wrapper": f"""touch "$HERE/began-$2"
            until [ "$2" = stop ] || [ -e "$HERE/done-stop" ]; do sleep 0.1; done
            {shlex.join(map(str, GISAGENT))} "$@"; touch "$HERE/done-$2"
        """,
        "logger": 'echo "$@" >>"$HERE/syslog"',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {**os.environ, "SLURM_JOB_ID": "42", "CUDA_VISIBLE_DEVICES": node.cards[0].uuid}
    env |= {"GISAGENT": f"{tmp_path}/wrapper", "HERE": str(tmp_path)}
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    for hook, verb in (("prolog", "start"), ("epilog", "stop")):
        script = (ROOT / f"deploy/slurm/{hook}.sh").read_text()
        script = script.replace("/etc/default/", f"{tmp_path}/")
        env["SLURM_SCRIPT_CONTEXT"] = f"{hook}_slurmd"
        subprocess.run(["sh", "-c", script], env=env, check=True)
        eventually((tmp_path / f"began-{verb}").exists)
    eventually((tmp_path / "done-start").exists)
    assert daemon.json("/api/v1/jobs")["jobs"] == []
    log = tmp_path / "syslog"
    eventually(lambda: log.exists() and "ended before its prolog" in log.read_text())

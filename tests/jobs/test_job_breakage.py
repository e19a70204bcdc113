"""Whatever happens to the monitoring, the job is unharmed and nothing is lost or left."""

import random
import resource
import shlex
import signal
import subprocess
import sys
import time

import pytest

from gisagent.simulator.dcgm.engine import HostEngine
from tests.jobs.jobs_support import PIPES, finished, processes, records, send, titled
from tests.support import GISAGENT, eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tidy")]

ECHO = ["sh", "-c", "echo up; read line; echo $line; exit 3"]
VICTIMS = {
    "wrapper": "gisagent job run",
    "witness": "signal-witness",
    "recorder": "gisagent-record",
    "collector": "child_main",
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("victim", VICTIMS)
def test_killing_any_of_our_processes_at_any_moment_harms_no_job(node, victim, seed):
    engine, chance = HostEngine(node.simulation), random.Random(f"{victim}{seed}")
    stranger = engine.add_group("another user's", [node.cards[0].dcgm_id])
    wrapper = node.start("job", "run", "--dcgm-group", "--interval", "0.05", "--", *ECHO, **PIPES)
    assert wrapper.stdout.readline() == "up\n"
    time.sleep(chance.random() * 0.5)
    found = eventually(lambda: [p for p, words in processes().items() if VICTIMS[victim] in words])
    send([chance.choice(found)])
    assert wrapper.communicate("unharmed\n")[0] == "unharmed\n"
    assert wrapper.returncode == (-9 if victim == "wrapper" else 3)
    eventually(lambda: not processes())
    if victim != "recorder":
        assert records(node.folder)[0]["job"]["complete"]
    if records(node.folder):
        assert node.run("report", ".").stderr == ""

    node.run("job", "run", *["--dcgm-group"][:seed], "-o", "next", "--", "true")
    eventually(lambda: not processes())
    assert (list(engine.groups()), engine.jobs()) == ([stranger], [])


def test_after_everything_is_killed_the_record_opens_as_incomplete(node):
    wrapper = node.start("job", "run", "--", *ECHO, **PIPES)
    eventually(lambda: any(record["total"]["energy_joules"] for record in records(node.folder)))
    send(titled("gisagent-record"))
    killed = time.time()
    send(processes())
    wrapper.communicate()
    (job,) = node.json("report", ".")["jobs"]
    assert job["job"]["complete"] is False
    assert job["job"]["start_timestamp_seconds"] < job["job"]["end_timestamp_seconds"] < killed


def test_the_next_run_sweeps_a_dead_ones_dcgm_job_though_it_makes_no_group(node):
    engine = HostEngine(node.simulation)
    wrapper = node.start("job", "run", "--dcgm-group", "--", *ECHO, **PIPES)
    eventually(engine.jobs)
    send(processes(), signal.SIGSTOP)
    send(processes())
    wrapper.communicate()
    eventually(lambda: not processes())
    assert engine.jobs()
    wrapper = node.start("job", "run", "--", *ECHO, **PIPES)
    eventually(lambda: not engine.jobs())
    wrapper.communicate()


def test_behind_a_frozen_engine_the_record_is_finished_and_the_thaw_leaves_nothing(node):
    engine = HostEngine(node.simulation)
    wrapper = node.start("job", "run", "--dcgm-group", "--", *ECHO, **PIPES)
    eventually(lambda: engine.jobs() and records(node.folder))
    node.simulation.inject("dcgm_frozen")
    # The wrapper is waited for later: on a busy machine it stays almost until the last write.
    wrapper.stdin.write("\n")
    wrapper.stdin.flush()
    # Before DCGM is given up on, which the last write notes: Slurm may not wait for that.
    (record,) = finished(node.folder)
    wrapper.communicate()
    assert record["job"]["exit_code"] == 3
    assert not any("DCGM" in note for note in record["notes"])
    eventually(lambda: list(node.folder.glob("*.txt")))
    time.sleep(3)  # A recorder that does not wait for the thaw is gone by now.
    node.simulation.clear_fault("dcgm_frozen")
    eventually(lambda: not processes())
    assert (engine.groups(), engine.jobs()) == ({}, [])


def test_the_time_before_a_late_first_reading_is_a_gap_in_the_record(node):
    node.simulation.inject("dcgm_frozen")
    wrapper = node.start("job", "run", "--dcgm-group", "--", *ECHO, **PIPES)
    wrapper.stdout.readline()
    began = time.monotonic()
    eventually(lambda: records(node.folder))
    ran = time.monotonic() - began
    wrapper.communicate()
    (record,) = finished(node.folder)
    assert record["job"]["seconds"] >= ran
    assert "low_coverage" in [finding["code"] for finding in record["findings"]]


def test_a_recorder_that_is_stuck_for_good_is_left_behind(node):
    wrapper = node.start("job", "run", "--", *ECHO, **PIPES)
    send(eventually(lambda: titled("gisagent-record")), signal.SIGSTOP)
    out, errors = wrapper.communicate("unharmed\n", timeout=120)
    assert (wrapper.returncode, out) == (3, "up\nunharmed\n")
    assert "slow or stuck" in errors


def test_a_disk_that_takes_no_byte_costs_a_warning_and_leaves_no_scrap(node):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    done = node.run("job", "run", "-o", "out", "--", *ECHO, input="fine\n", preexec_fn=no_room)
    assert (done.returncode, done.stdout) == (3, "up\nfine\n")
    assert "warning:" in done.stderr
    assert list(node.folder.glob("out/*")) == []


@pytest.mark.rig
def test_a_record_is_written_once_a_full_disk_has_room_again(node):
    job = "until grep -q space ../errors; do sleep 0.1; done; rm filler; exit 3"
    lines = [
        "mkdir disk; mount -t tmpfs -o size=256k none disk; cd disk",
        "cat /dev/zero >filler 2>/dev/null",
        shlex.join([*GISAGENT, "job", "run", "--", "sh", "-c", job]) + " 2>../errors",
        "status=$?; cp ./* ..; exit $status",
    ]
    done = subprocess.run(["unshare", "-m", "sh", "-c", "\n".join(lines)], cwd=node.folder)
    assert done.returncode == 3
    assert finished(node.folder)[0]["job"]["exit_code"] == 3


@pytest.mark.parametrize("step", [-86_400, 86_400])
def test_a_clock_that_is_stepped_changes_no_duration(node, step):
    stepped = f"""
import os, time
from gisagent.cli.main import main
true_time = time.time
time.time = lambda: true_time() + {step} * os.path.exists("stepped")
main()
"""
    began = time.monotonic()
    job = "until ls | grep -q json; do sleep 0.1; done; touch stepped"
    subprocess.run([sys.executable, "-c", stepped, "job", "run", "sh", "-c", job], cwd=node.folder)
    (record,) = finished(node.folder)
    elapsed = time.monotonic() - began
    assert 0 < record["job"]["seconds"] < elapsed
    assert all(0 < gpu["seconds"] < elapsed for gpu in record["gpus"])


@pytest.mark.parametrize("trouble", ["dcgm_stopped", "dcgm_frozen"])
def test_a_group_that_cannot_be_looked_up_is_said_to_record_nothing(node, trouble):
    node.simulation.inject(trouble)
    wrapper = node.start("job", "run", "--use-dcgm-group", "0", "--", *ECHO, **PIPES)
    assert wrapper.stdout.readline() == "up\n"
    said = wrapper.stderr.readline() + wrapper.stderr.readline()
    assert "cannot look up the DCGM group" in said
    assert "Nothing is recorded" in said
    wrapper.communicate("\n")
    assert (wrapper.returncode, records(node.folder)) == (3, [])


def test_a_frozen_engine_is_waited_for_at_neither_end_of_the_job(node):
    engine = HostEngine(node.simulation)
    # With these limits, any wait for the engine would outlast the test.
    patient = """
from gisagent.cli.main import main
from gisagent.jobs import recorder
from gisagent.jobs.launch import run
from gisagent.node import dcgm
run.LONGEST_SECONDS = run.SELECTOR_CHECK_SECONDS = run.LAST_READING_SECONDS = 9_999
recorder.DCGM_FINISH_SECONDS = dcgm.DEADLINE_SECONDS = 9_999
main()
"""
    command = [sys.executable, "-c", patient, "job", "run"]
    wrapper = subprocess.Popen([*command, "--dcgm-group", "cat"], cwd=node.folder, **PIPES)
    eventually(lambda: engine.jobs() and records(node.folder))
    node.simulation.inject("dcgm_frozen")
    assert wrapper.communicate(timeout=120) == (b"", b"")
    assert records(node.folder)[0]["job"]["complete"]
    assert list(node.folder.glob("*.txt"))

    slow = patient.replace("main()", "from gisagent.node import discovery as d\n")
    slow += "d._AUTO_DCGM_SECONDS = 9_999; main()"
    command = [sys.executable, "-c", slow, "job", "run", "--use-dcgm-group", "0", *ECHO]
    with subprocess.Popen(command, cwd=node.folder, **PIPES) as wrapper:
        try:
            assert wrapper.stdout.readline() == b"up\n"
            wrapper.stdin.close()
            assert wrapper.wait(timeout=120) == 3
        finally:
            wrapper.kill()


@pytest.mark.parametrize("victim", ["gisagent job run", "gisagent-record"])
def test_a_process_of_ours_that_was_stopped_adds_no_time_to_the_job(node, victim):
    # Its own session, so that nothing but this test continues the stopped process.
    wrapper = node.start("job", "run", "--", *ECHO, **PIPES, start_new_session=True)
    wrapper.stdout.readline()
    eventually(lambda: records(node.folder))
    send(stopped := [pid for pid, words in processes().items() if victim in words], signal.SIGSTOP)
    wrapper.stdin.write("last\n")
    wrapper.stdin.flush()
    wrapper.stdout.readline()
    time.sleep(3)
    continued = time.time()
    send(stopped, signal.SIGCONT)
    wrapper.communicate()
    (record,) = finished(node.folder)
    assert record["job"]["end_timestamp_seconds"] < continued - 1
    assert all(gpu["end_timestamp_seconds"] < continued - 1 for gpu in record["gpus"])

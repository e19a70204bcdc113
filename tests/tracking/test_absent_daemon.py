"""Jobs whose daemon is down, doubled or starved."""

import errno
import json
import os
import shutil
import time

import pytest

from gisagent.daemon.control_server import listen_for_control
from gisagent.jobs.client import JobClient
from gisagent.model.job_info import JobInfo
from gisagent.node import mailbox
from gisagent.node.control import listening_path
from gisagent.records.files import read_records
from gisagent.records.store import write_record
from gisagent.records.totals.running import LATE_SECONDS
from gisagent.util.threads import in_background
from tests.support import DATA, eventually
from tests.tracking.scene import ENERGY, PID, SCOPE, held, records, slurm

pytestmark = pytest.mark.slow

ANN, BOB = 61_001, 61_002
PROLOG = {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd", "SLURM_JOB_ID": "42"}
EPILOG = {**PROLOG, "SLURM_SCRIPT_CONTEXT": "epilog_slurmd", "SLURM_JOB_EXIT_CODE2": "3:0"}


@pytest.mark.parametrize(("who", "ending"), [("user", "terminate"), ("hook", "kill")])
def test_a_stop_holds_though_the_daemon_is_down(node, serve, who, ending):
    daemon, uuid = serve(), node.cards[1].uuid
    if who == "user":
        node.json("job", "start", "42", "--uuid", uuid, "--pid", os.getpid())
    else:
        node.json("job", "start", env={**PROLOG, "CUDA_VISIBLE_DEVICES": uuid})
    saved = node.settings.state_folder / "daemon-jobs/.running.json"
    eventually(lambda: records(node) and saved.exists())
    getattr(daemon.process, ending)()
    daemon.process.wait(60)
    before = time.time()
    user, epilog = ("42", "--exit-code", "3"), {} if who == "user" else EPILOG
    stopped = node.run("job", "stop", *(() if epilog else user), env=epilog)
    after = time.time()
    assert (stopped.returncode, "the daemon is not running" in stopped.stderr) == (0, True)
    serve()
    (job,) = node.json("job", "list")["jobs"]
    assert (job["running"], job["job"]["exit_code"]) == (False, 3)
    assert before - 0.1 < job["job"]["end_timestamp_seconds"] < after + 0.1
    assert job["total"]["coverage_ratio"] < 1
    assert "stopped while the daemon was not running" in " ".join(job["notes"])


def test_a_stop_holds_though_the_daemon_ends_before_it_answers(node, tracking):
    run = tracking(node)
    run.ask(os.getuid(), "job_start", id="x", uuids=[node.cards[0].uuid])
    run.close()
    listener = listen_for_control(listening_path(node.settings), named=True)

    def end():
        with listener.accept()[0] as connection, listener:
            connection.recv(2**16)

    in_background(end)
    warnings = []
    JobClient(node.settings, warnings.append).stop(JobInfo("x"), 3, None)
    assert "the daemon is not running" in warnings[0]
    assert tracking(node).tracker.report("x").job.exit_code == 3


def test_mail_for_an_earlier_job_does_not_stop_the_next_of_its_name(node, tracking):
    run = tracking(node)
    assert mailbox.post(node.settings, {"id": "x", "monotonic": time.monotonic() - 1})
    run.ask(os.getuid(), "job_start", id="x", uuids=[node.cards[0].uuid])
    run.close()
    assert tracking(node).jobs["x"].running


def test_a_stop_that_waited_for_a_stalled_daemon_ends_the_job_when_it_was_sent(node, tracking):
    run = tracking(node)
    run.ask(ANN, "job_start", id="x", uuids=[node.cards[0].uuid])
    sent, wall = time.monotonic(), time.time()
    time.sleep(LATE_SECONDS + 0.1)
    report = run.ask(ANN, "job_stop", id="x", monotonic=sent)["report"]
    assert report["job"]["end_timestamp_seconds"] == pytest.approx(wall, abs=LATE_SECONDS)
    assert "found out late" in " ".join(report["notes"])


def test_a_stop_holds_though_the_new_daemon_has_no_driver_yet(node, tracking):
    run = tracking(node)
    run.ask(ANN, "job_start", id="x", uuids=[node.cards[0].uuid])
    run.close()
    node.simulation.inject("no_driver")
    run = tracking(node)
    run.ask(ANN, "job_stop", id="x", exit_code=3)
    node.simulation.clear_fault()
    assert not eventually(run.round)["x"].running
    assert run.tracker.report("x").job.exit_code == 3


@pytest.mark.rig
@pytest.mark.parametrize(("sender", "stops"), [(ANN, {"x"}), (BOB, set()), (0, {"x", "42"})])
def test_mail_stops_only_what_its_sender_may_stop(node, tracking, short_tmp, sender, stops):
    run, uuids = tracking(node), [node.cards[0].uuid]
    run.ask(ANN, "job_start", id="x", uuids=uuids)
    run.ask(0, "job_start", id="42", hook=True, uuids=uuids)
    run.close()
    for request in ({"id": "x"}, {"id": "42", "hook": True}, {"id": []}):
        assert mailbox.post(node.settings, {**request, "monotonic": time.monotonic()})
    folder = short_tmp / "control.sock.mailbox"
    (folder / "junk").write_text("[" * 100_000)
    os.mkfifo(folder / "pipe")
    for letter in folder.iterdir():
        os.chown(letter, sender, sender)
    assert {name for name, row in tracking(node).jobs.items() if not row.running} == stops
    assert os.listdir(folder) == []


def test_a_daemon_that_leaves_no_job_leaves_no_mailbox(node, serve):
    serve().stop()
    assert "never started" in node.run("job", "stop", "x").stderr


def test_a_second_daemon_refuses_the_first_ones_state_folder(node, serve, short_tmp):
    first = serve()
    second = node.run("serve", "--listen", "127.0.0.1:0", "--socket", short_tmp / "other.sock")
    assert (second.returncode, "another daemon uses the state folder" in second.stderr) == (3, True)
    first.process.kill()
    first.process.wait(60)
    serve()


def test_a_daemon_out_of_file_descriptors_ends_no_job(node, tracking, monkeypatch):
    node.simulation.put_file(f"/sys/fs/cgroup{SCOPE}/job_42/cgroup.procs", "")
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=slurm(42))
    run = tracking(node)
    uuids, pid = [node.cards[1].uuid], os.getpid()
    run.ask(ANN, "job_start", pid=pid, id="x", uuids=uuids, anchor=pid)

    def starved(path):
        raise OSError(errno.EMFILE, "Too many open files")

    for _ in range(2):
        snapshot = run.node.snapshot(everything=True, wait=60)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="Too many"):
            patch.setattr(run.node.machine, "read", starved)
            patch.setattr(run.node.machine, "listdir", starved)
            run.tracker.observe(snapshot, full=True)
        node.simulation.clear_load(PID)
    assert {name for name, row in run.round().items() if row.running} == {"42", "x"}
    assert [len(run.tracker.report(name).run_ids) for name in ("42", "x")] == [1, 1]


def test_a_report_without_its_series_cannot_be_written_as_a_record(tmp_path):
    path = DATA / "format1/record-job.json"
    write_record(tmp_path, *read_records([path], pytest.fail, series=True))
    with pytest.raises(ValueError, match="without its series"):
        write_record(tmp_path, *read_records([path], pytest.fail))


def test_a_state_folder_of_format_1_opens_whole(simulate, serve):
    node, stored = simulate("server"), DATA / "format1/state"
    shutil.copytree(
        stored, node.settings.state_folder, dirs_exist_ok=True, copy_function=shutil.copy
    )
    saved = json.loads((stored / "daemon-jobs/.running.json").read_text())
    node.simulation.put_file("/proc/sys/kernel/random/boot_id", saved["boot_id"])
    daemon = serve()
    scrape = daemon.until(lambda scrape: len(scrape.all(ENERGY)) == 2)
    for handover in saved["handovers"]:
        name, (gpu,) = handover["row"]["job_id"], handover["row"]["gpus"]
        assert held(scrape, name) == {gpu["uuid"]}
        assert scrape.value(ENERGY, job_id=name) >= gpu["energy_joules"] > 0
    assert scrape.all("stress_result")
    jobs = {job["job"]["id"]: job for job in node.json("job", "list")["jobs"]}
    assert {name for name, job in jobs.items() if job["running"]} == {"42", "named"}
    for path in stored.rglob("gisagent-*.json"):
        record = json.loads(path.read_text())
        job = jobs[record["job"]["id"]]
        assert record["run_ids"][0] in job["run_ids"]
        assert job["total"]["energy_joules"] >= record["total"]["energy_joules"] > 0
    assert "warning" not in daemon.log


@pytest.mark.parametrize("paused_at", ["job_start", "job_stop"])
def test_a_jobs_time_in_a_pause_is_unseen(simulate, tracking, paused_at):
    node = simulate("server")
    uuid = node.cards[0].uuid
    run = tracking(node)
    node.simulation.inject("xid", uuid, code=13)
    eventually(lambda: run.round() is not None and run.snapshot.xids[uuid])
    for op in ("job_start", "job_stop"):
        run.tracker.paused = op == paused_at
        if op == "job_stop":
            time.sleep(1)
        reply = run.ask(ANN, op, id="x", uuids=[uuid])
        run.tracker.paused = False
        if (op, paused_at) == ("job_start", "job_stop"):
            run.round()
    total = reply["report"]["total"]
    assert total["seconds"] >= 1
    assert (total["health"]["state"], total["uncorrectable_ecc_errors"]) == ("unknown", None)
    assert not total["xid_errors"]

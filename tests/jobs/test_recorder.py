"""The recorder on the simulator, with the real adapters under it."""

import os
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
from pytest import approx

from gisagent.jobs.lifecycle import recording
from gisagent.jobs.plan import Plan
from gisagent.mapping.selector import Selector
from gisagent.model.job_info import JobInfo
from gisagent.records import store
from gisagent.records.files import read_records
from tests.records.scripted import GIB, codes
from tests.support import eventually

STRANGER = 5_000_001


@pytest.fixture
def start(node, stack):
    def start(uuid, folder=node.folder, **settings):
        settings, warnings = replace(node.settings, **{"interval": 0.1, **settings}), []
        selector = Selector.parse({"uuid": [uuid]})
        plan = Plan(settings, JobInfo("42"), selector, folder, root_pid=os.getpid())
        recorder = stack.enter_context(recording(plan, warnings.append))
        recorder.warnings = warnings
        return recorder

    return start


@pytest.fixture
def card(node):
    return next(card for card in node.cards if "energy_joules" in card.readings)


def let_run(recorder, rounds=5):
    wanted = recorder.report().total.samples + rounds
    eventually(lambda: recorder.report().total.samples >= wanted)


def test_the_energy_is_the_counters_and_the_record_is_the_report(node, card, start):
    def counter():
        return node.simulation.readings(card)["energy_joules"]

    node.simulation.set_load(card.uuid, os.getpid(), 0.8, GIB)
    before = counter()
    recorder = start(card.uuid)
    begun = counter()
    let_run(recorder)
    ending = counter()
    report = recorder.stop(exit_code=0)
    assert ending - begun - 1 <= report.total.energy_joules <= counter() - before + 1
    [process] = report.gpus[0].processes
    assert (process.pid, process.max_memory_used_bytes) == (os.getpid(), GIB)
    assert process.sm_utilization_ratio == approx(0.8, abs=0.02)
    assert (report.simulated, report.job.complete, recorder.warnings) == (True, True, [])
    assert read_records([recorder.path], pytest.fail) == [report] == [recorder.stop()]


def test_the_card_with_no_counter_says_that_it_integrated(node, start):
    plain = next(card for card in node.cards if "energy_joules" not in card.readings)
    recorder = start(plain.uuid)
    let_run(recorder)
    [gpu] = recorder.stop().gpus
    assert (gpu.energy_source, gpu.power_watts.avg) == ("integrated", plain.readings["power_watts"])


@pytest.mark.case("J4")
def test_dcgms_figures_stand_beside_ours_without_its_false_zeros(node, card, start):
    node.simulation.set_load(card.uuid, os.getpid(), 1, GIB)
    recorder = start(card.uuid, dcgm_group=True)
    eventually(lambda: recorder.report().job.seconds > 3)
    [gpu] = recorder.stop().gpus
    assert gpu.dcgm.power_watts.avg == approx(gpu.power_watts.avg, rel=0.05)
    assert gpu.dcgm.max_memory_used_bytes != 0
    assert (gpu.max_memory_used_bytes >= GIB, gpu.process_count) == (True, 1)


@pytest.mark.case("J6")
def test_a_neighbours_process_makes_the_card_shared(node, card, start):
    node.simulation.set_load(card.uuid, os.getpid(), 0.2, GIB)
    node.simulation.set_load(card.uuid, STRANGER, 0.6, GIB)
    recorder = start(card.uuid)
    let_run(recorder, 10)
    [gpu] = recorder.stop().gpus
    assert (gpu.shared, [process.pid for process in gpu.processes]) == (True, [os.getpid()])
    assert gpu.energy_share_joules == approx(gpu.energy_joules / 4, rel=0.1)


@pytest.mark.case("J7")
def test_in_a_container_the_hosts_pid_is_not_matched_to_our_process_of_that_number(
    node, card, start
):
    node.simulation.put_file("/proc/self/ns/pid", "pid:[4026532999]")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as namesake:
        node.simulation.set_load(card.uuid, namesake.pid, 1, GIB)
        recorder = start(card.uuid)
        let_run(recorder)
        report = recorder.stop()
    [gpu] = report.gpus
    assert [(p.pid, p.attributed, p.name) for p in gpu.processes] == [(namesake.pid, False, None)]
    assert gpu.process_count is gpu.shared is gpu.energy_share_joules is None
    assert "unattributed" in codes(report)


@pytest.mark.case("J8")
def test_a_dead_pid_that_the_driver_still_lists_is_dropped(node, card, start):
    node.simulation.set_load(card.uuid, STRANGER, 1, GIB)
    node.simulation.put_file(f"/proc/{STRANGER}/stat", "")
    recorder = start(card.uuid)
    let_run(recorder)
    assert [p.pid for p in recorder.latest.samples[card.uuid].processes] == [STRANGER]
    [gpu] = recorder.stop().gpus
    assert (gpu.processes, gpu.process_count, gpu.shared) == ((), 0, False)


def test_a_card_that_is_lost_keeps_its_totals(node, card, start):
    recorder = start(card.uuid)
    let_run(recorder)
    node.simulation.inject("lost", card.uuid)
    eventually(lambda: recorder.report().gpus[0].state == "lost")
    report = recorder.stop()
    assert report.total.energy_joules > 0
    assert report.total.health.state == "failure"


def test_a_folder_that_cannot_be_written_is_one_warning_and_the_report_stands(node, card, start):
    (node.folder / "file").touch()
    recorder = start(card.uuid, folder=node.folder / "file" / "out")
    let_run(recorder)
    assert recorder.stop().total.energy_joules > 0
    [warning] = recorder.warnings
    assert "cannot write the record" in warning


def test_a_file_system_that_hangs_stops_neither_the_readings_nor_the_end(card, start, monkeypatch):
    thaw = threading.Event()
    monkeypatch.setattr(store, "replace_file", lambda *_, **__: thaw.wait())
    monkeypatch.setattr("gisagent.jobs.recorder.LAST_WRITE_SECONDS", 0.1)
    recorder = start(card.uuid)
    let_run(recorder)
    assert recorder.stop().job.complete
    assert "does not answer" in recorder.warnings[0]
    thaw.set()


@pytest.mark.parametrize(("left", "most"), [(3, 2), (-1, 0.5), (60, 5)])
def test_the_last_reading_ends_before_the_job_stops_waiting(card, start, monkeypatch, left, most):
    recorder, waits = start(card.uuid), []
    snapshot = recorder._node.snapshot

    def noting(*uuids, **options):
        waits.append(options["wait"])
        return snapshot(*uuids, **options)

    monkeypatch.setattr(recorder._node, "snapshot", noting)
    assert recorder.stop(awaited_until=time.monotonic() + left).job.complete
    assert 0.5 <= waits[-1] <= most


def test_after_kill_9_the_record_opens_marked_incomplete_whatever_the_interval(node):
    program = """if True:
        import pathlib, sys
        from gisagent.jobs.lifecycle import recording
        from gisagent.jobs.plan import JobInfo, Plan, Selector
        from gisagent.settings import load_settings
        plan = Plan(load_settings({"interval": "1h"}), JobInfo("42"), Selector(), pathlib.Path())
        with recording(plan, print):
            sys.stdin.read()
    """

    def checkpointed():
        return any(record.job.seconds for record in read_records([node.folder], pytest.fail))

    with subprocess.Popen([sys.executable, "-c", program], cwd=node.folder, stdin=-1) as process:
        eventually(checkpointed)
        process.kill()
    [job] = node.json("report", ".")["jobs"]
    assert (job["job"]["complete"], job["findings"][0]["code"]) == (False, "incomplete")
    assert job["total"]["energy_joules"] > 0
    assert job["job"]["end_timestamp_seconds"] <= time.time()

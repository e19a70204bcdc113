"""The software checks of `diag`: each row fires, passes, and says when it cannot tell."""

import os
from dataclasses import replace

import pytest

from gisagent.diagnose.checks import CHECKS, run_checks
from gisagent.diagnose.facts import Facts, Host
from gisagent.diagnose.software import DEBUG_VARIABLES
from gisagent.model.report import GpuReport
from gisagent.model.sighting import SourceStatus
from gisagent.simulator.state import FIRST_MADE_UP_PID

NOUVEAU = "/sys/bus/pci/drivers/nouveau"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in DEBUG_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def check(open_node):
    """Each device's results by name. ``persistence`` is the reading that every card gives."""

    def run(node=None, persistence=1, **sources):
        node = node or open_node(dcgm_host="off")
        snapshot = node.snapshot(everything=True, wait=20)
        samples = {}
        for uuid, sample in snapshot.samples.items():
            values = {**sample.values, "persistence_mode": persistence}
            known = {name: value for name, value in values.items() if value is not None}
            samples[uuid] = replace(sample, values=known)
        gpu_map = replace(snapshot.map, sources={**snapshot.map.sources, **sources})
        snapshot = replace(snapshot, samples=samples, map=gpu_map)
        found = {}
        for gpu in gpu_map.devices():
            host = Host(node.machine, snapshot, gpu_map.card_of(gpu))
            rows = run_checks(Facts(GpuReport("n", gpu.uuid), host=host), 1)
            found[gpu.uuid] = {row.name: row for row in rows}
        return found

    return run


def not_passed(rows):
    return {name: row.result for name, row in rows.items() if row.result != "pass"}


@pytest.mark.parametrize("name", ["workstation", "mig", "b200"])
def test_a_sound_node_passes_every_row(simulate, check, name):
    cards = simulate(name).cards
    results = check()
    assert results.keys() == {part.uuid for card in cards for part in (card, *card.slices)}
    for rows in results.values():
        assert list(rows) == [row.name for row in CHECKS if row.level == 1]
        assert not_passed(rows) == {}
        assert all(row.basis and not row.message for row in rows.values())


def test_cards_that_an_allocation_hides_raise_no_alarm(simulate, check):
    simulation = simulate("slurm").simulation
    results = check()
    (own,) = simulation.visible_cards()
    assert results[own.uuid]["device_count"].value == 1
    assert not_passed(results.pop(own.uuid)) == {}
    assert len(results) == 3
    for rows in results.values():
        assert rows["device_permissions"].result == "skipped"
        assert set(not_passed(rows).values()) == {"skipped"}


def test_a_card_whose_device_file_is_taken_away_warns(node, open_node, check):
    opened = open_node(dcgm_host="off")
    opened.map()
    taken, kept = node.cards[:2]
    node.simulation.inject("no_access", taken.uuid)
    results = check(opened)
    row = results[taken.uuid]["device_permissions"]
    assert row.result == "warning"
    assert row.message == f"this process may not open /dev/nvidia{taken.minor}"
    assert not_passed(results[kept.uuid]) == {"device_count": "warning"}
    row = results[kept.uuid]["device_count"]
    assert (row.value, row.expected) == (2, 3)


def test_a_container_without_devices_is_told_so_and_the_library_is_not_blamed(node, check):
    node.simulation.inject("no_access")
    rows = check()[node.cards[0].uuid]
    assert "/dev/nvidiactl" in rows["device_permissions"].message
    assert rows["nvml_library"].result == rows["device_count"].result == "skipped"


def test_a_driver_without_device_files_as_on_wsl_is_skipped(node, check):
    rows = check(minor=SourceStatus("absent", "cannot read"))[node.cards[0].uuid]
    assert not_passed(rows) == {"device_permissions": "skipped", "device_count": "skipped"}


def test_nouveau_fails_only_if_it_holds_a_card_that_is_not_the_display(node, open_node, check):
    opened = open_node(dcgm_host="off")

    def denylist():
        return check(opened)[node.cards[0].uuid]["denylisted_driver"]

    node.simulation.put_file(f"{NOUVEAU}/bind", "")
    assert denylist().result == "pass"
    node.simulation.put_file(f"{NOUVEAU}/0000:f1:00.0", "")
    node.simulation.put_file("/sys/bus/pci/devices/0000:f1:00.0/boot_vga", "1\n")
    assert (denylist().result, denylist().action) == ("warning", "none")
    node.simulation.put_file(f"{NOUVEAU}/0000:f2:00.0", "")
    row = denylist()
    assert (row.result, row.action) == ("fail", "inspect")
    assert "0000:f2:00.0" in row.message


def test_drivers_that_cannot_be_listed_are_no_pass(node, open_node, check, monkeypatch):
    opened = open_node(dcgm_host="off")
    opened.map()
    monkeypatch.setattr(opened.machine, "listdir", lambda path: os.listdir(node.folder / "none"))
    row = check(opened)[node.cards[0].uuid]["denylisted_driver"]
    assert row.result == "skipped"
    assert "No such file" in row.basis


def test_a_half_done_driver_upgrade_fails_the_nvml_library(node, check):
    node.simulation.inject("version_mismatch")
    rows = check()[node.cards[0].uuid]
    assert rows["nvml_library"].result == "fail"
    assert rows["persistence_mode"].result == rows["graphics_processes"].result == "skipped"


def test_a_missing_nvml_library_fails(node, check):
    missing = SourceStatus("absent", "libnvidia-ml.so.1 was not found")
    row = check(nvml=missing)[node.cards[0].uuid]["nvml_library"]
    assert (row.result, row.message) == ("fail", missing.reason)


@pytest.mark.parametrize(("code", "expected"), [(34, {"cuda_library": "warning"}), (802, {})])
def test_the_toolkits_stub_warns_and_a_real_library_passes(node, check, code, expected):
    node.simulation.inject("cuda_fails", code=code)
    assert not_passed(check()[node.cards[0].uuid]) == expected


def test_a_cuda_probe_without_an_answer_is_no_pass(node, check):
    rows = check(cuda=SourceStatus("down", "the CUDA driver does not answer"))[node.cards[0].uuid]
    assert not_passed(rows) == {"cuda_library": "skipped"}


@pytest.mark.parametrize(("mode", "result"), [(0, "warning"), (None, "skipped")])
def test_persistence_mode_that_is_off_warns_without_rejecting_the_card(node, check, mode, result):
    rows = check(persistence=mode)[node.cards[0].uuid]
    assert not_passed(rows) == {"persistence_mode": result}
    assert rows["persistence_mode"].action == "none"


def test_a_profiler_variable_warns_by_name_and_its_value_is_not_shown(node, check, monkeypatch):
    monkeypatch.setenv("CUDA_INJECTION64_PATH", "/home/ann/tool.so")
    rows = check()[node.cards[0].uuid]
    assert not_passed(rows) == {"debug_variables": "warning"}
    assert "CUDA_INJECTION64_PATH" in rows["debug_variables"].message
    assert "/home/ann" not in repr(rows)


def test_a_desktop_warns_on_its_own_card_and_a_compute_job_does_not(node, check):
    desktop, job = node.cards[:2]
    node.simulation.set_load(desktop.uuid, FIRST_MADE_UP_PID, 0.1, compute=False)
    node.simulation.set_load(job.uuid, FIRST_MADE_UP_PID + 1)
    results = check()
    assert not_passed(results[desktop.uuid]) == {"graphics_processes": "warning"}
    assert str(FIRST_MADE_UP_PID) in results[desktop.uuid]["graphics_processes"].message
    assert not_passed(results[job.uuid]) == {}


def test_a_lost_card_passes_nothing_that_needs_a_reading(node, check):
    node.simulation.inject("lost", node.cards[0].uuid)
    rows = check()[node.cards[0].uuid]
    assert rows["persistence_mode"].result == rows["graphics_processes"].result == "skipped"


def test_a_card_that_is_not_in_the_map_passes_no_software_check():
    rows = run_checks(Facts(GpuReport("n", None)), 1)
    assert [row.name for row in rows if row.result != "skipped"] == ["health", "node"]

import json
import os
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

from gisagent.sources.nvml.identity import identify
from tests.support import GISAGENT, gisagent


def column(listing, kind):
    return [gpu["index"][kind] for gpu in listing["gpus"]]


def test_the_default_node_has_every_numbering_in_another_order():
    listing = json.loads(
        gisagent("list", "--simulate", "--dcgm-host", "auto", "--json").stdout,
    )
    assert (listing["format_version"], listing["simulated"], listing["host"]) == (1, True, "node1")
    assert {kind: column(listing, kind) for kind in listing["gpus"][0]["index"]} == {
        "nvml": [0, 1, 2],
        "nvidia_smi": [0, 1, 2],
        "cuda": [2, 0, 1],
        "torch": [2, 0, 1],
        "dcgm": [2, 1, 0],
        "minor": [1, 2, 0],
        "slurm": [None] * 3,
    }
    assert listing["sources"]["dcgm"]["mode"] == "host_engine"


@pytest.mark.case("I1")
def test_orders_that_differ_are_both_shown_and_said_to_differ(simulate):
    names, ranks = ["GTX 1080", *["GTX 1080 Ti"] * 3], [1, 0, 2, 3]
    node = simulate(
        {"cards": [{"name": n, "cuda_rank": r} for n, r in zip(names, ranks, strict=True)]}
    )
    assert column(node.json("list"), "cuda") == ranks
    text = node.run("list").stdout
    assert text.splitlines()[2].split()[3:7] == ["0", "0", "1*", "1*"]
    assert "cuda:0 = nvidia-smi 1" in text
    assert "agree" in node.run("list", env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).stdout


@pytest.mark.case("I3")
def test_in_a_job_the_other_cards_are_hidden_and_dcgm_keeps_its_own_number(simulate):
    listing = simulate("slurm").json("list", env={"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "1"})
    assert [gpu["state"] for gpu in listing["gpus"]] == ["hidden", "ok", "hidden", "hidden"]
    assert listing["gpus"][1]["index"] == {
        **dict.fromkeys(("nvml", "nvidia_smi", "cuda", "torch"), 0),
        **dict.fromkeys(("dcgm", "minor", "slurm"), 1),
    }


@pytest.mark.case("I6")
@pytest.mark.parametrize(
    ("visible", "indices", "note"),
    [
        ("", [None, None, None], "is empty"),
        ("0,0", [None, None, None], "repeats '0'"),
        ("1-2", [None, None, 0], "reads '1-2' in CUDA_VISIBLE_DEVICES as 1 alone"),
        ("2,foo,0", [0, None, None], "ends at item 2, 'foo'"),
    ],
)
def test_an_odd_cuda_variable_gets_the_drivers_answer_and_a_note(node, visible, indices, note):
    listing = node.json("list", env={"CUDA_VISIBLE_DEVICES": visible})
    assert column(listing, "cuda") == indices
    assert note in listing["notes"][0]
    assert column(listing, "dcgm") == [2, 1, 0]


@pytest.mark.case("I7")
def test_slices_stand_under_their_card_with_their_own_cuda_index(simulate):
    node = simulate("mig")
    chosen = node.cards[1].slices[1]
    listing = node.json("list", env={"CUDA_VISIBLE_DEVICES": chosen.uuid})
    assert column(listing, "cuda") == [None] * 3
    assert listing["conflicts"] == []
    assert [len(gpu["mig"]) for gpu in listing["gpus"]] == [3, 2, 0]
    numbered = [s for gpu in listing["gpus"] for s in gpu["mig"] if s["index"]["cuda"] == 0]
    assert [(s["uuid"], s["profile"]) for s in numbered] == [(chosen.uuid, "3g.71gb")]


def test_a_driver_too_old_to_name_a_slice_numbers_none_of_several(simulate):
    node = simulate({"driver_version": "460.1", "cards": [{"slices": ["1g.5gb", "1g.5gb"]}]})
    card = node.json("list")["gpus"][0]
    assert [gpu["index"]["cuda"] for gpu in (card, *card["mig"])] == [None] * 3


@pytest.mark.case("I11")
def test_a_lost_gpu_keeps_its_row_and_renumbers_nothing(node):
    before = node.json("list")
    node.simulation.inject("lost", node.cards[1].uuid)
    after = node.json("list")
    assert [gpu["state"] for gpu in after["gpus"]] == ["ok", "lost", "ok"]
    assert after["gpus"][::2] == before["gpus"][::2]
    assert column(after, "nvml") == column(after, "nvidia_smi") == [0, 1, 2]
    assert after["gpus"][1]["uuid"] == node.cards[1].uuid


def test_a_hung_gpu_is_listed_as_unresponsive_beside_the_others(node):
    node.simulation.inject("hang", node.cards[0].uuid)
    assert [gpu["state"] for gpu in node.json("list")["gpus"]] == ["unresponsive", "ok", "ok"]


@pytest.mark.case("T9")
def test_a_name_that_is_not_utf8_keeps_its_row_and_stays_text(simulate):
    node = simulate({"cards": [{"name": "Tesla \udcff\x1b[2J"}]})
    (gpu,) = node.json("list")["gpus"]
    assert (gpu["name"], gpu["state"], gpu["index"]["nvml"]) == ("Tesla \ufffd\x1b[2J", "ok", 0)
    assert "\x1b" not in node.run("list").stdout


@pytest.mark.case("D3")
def test_a_driver_that_differs_from_its_library_is_said_plainly(node):
    node.simulation.inject("version_mismatch")
    status = node.json("list")["sources"]["nvml"]
    assert status["state"] == "down"
    assert "(580.178.04) and its library differ in version" in status["reason"]


@pytest.fixture
def other_binding(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    return tmp_path / "site/pynvml.py"


@pytest.mark.case("D1")
def test_another_packages_pynvml_is_named_with_the_cure(node, other_binding):
    other_binding.write_text("def nvmlInit(): pass\n")
    listing = node.json("list")
    assert str(other_binding) in listing["sources"]["nvml"]["reason"]
    assert "pip uninstall pynvml" in listing["sources"]["nvml"]["reason"]
    assert column(listing, "cuda") == [2, 0, 1]


@pytest.mark.case("D1")
def test_an_old_binding_that_returns_bytes_works(simulate, other_binding):
    node = simulate("mig")
    before = node.json("list")
    other_binding.write_text(Path(pynvml.__file__).read_text().replace("res.decode()", "res"))
    assert node.json("list") == before


@pytest.mark.case("D1")
def test_a_binding_that_lacks_a_call_is_blamed_and_the_cards_are_not(node, other_binding):
    other_binding.write_text(Path(pynvml.__file__).read_text() + "\ndel nvmlDeviceGetTemperature")
    listing = node.json("list")
    assert "nvmlDeviceGetTemperature" in listing["sources"]["nvml"]["reason"]
    assert [gpu["state"] for gpu in listing["gpus"]] == ["ok"] * 3


def test_a_module_in_the_working_folder_never_stands_in_for_the_binding(node):
    (node.folder / "pynvml.py").write_text("raise SystemExit(1)\n")
    assert node.json("list")["sources"]["nvml"]["state"] == "up"


def test_with_no_driver_it_exits_3_says_why_and_points_to_the_simulator(simulate):
    node = simulate({"cards": [{}], "faults": [{"kind": "no_driver"}]})
    done = node.run("list", "--json")
    assert done.returncode == 3
    assert {status["state"] for status in json.loads(done.stdout)["sources"].values()} == {"absent"}
    assert "--simulate" in done.stderr


def test_with_the_libraries_installed_and_no_driver_loaded_it_exits_3(simulate):
    faults = [{"kind": "no_driver"}, {"kind": "cuda_fails", "code": 100}]
    done = simulate({"cards": [{}], "faults": faults}).run("list")
    assert done.returncode == 3
    assert "modprobe nvidia" in done.stderr


def test_numberings_are_not_said_to_agree_just_because_nvidia_smi_is_down(node):
    node.simulation.inject("version_mismatch")
    assert "The numberings differ." in node.run("list").stdout


@pytest.mark.parametrize("closed", [(1,), (0, 2)])
def test_closed_standard_streams_cost_no_source(node, closed):
    done = node.run("list", preexec_fn=lambda: [os.close(number) for number in closed])
    assert done.returncode == 0
    assert 1 in closed or "Sources: NVML" in done.stdout


@pytest.mark.parametrize("code", [4, 17])
def test_a_card_that_the_system_denies_us_is_not_called_lost(code):
    class Denying:
        NVMLError = pynvml.NVMLError

        def nvmlDeviceGetHandleByIndex(self, index):
            raise pynvml.NVMLError(code)

    assert identify(Denying(), 0, {}) == []


def test_a_named_engine_that_does_not_answer_is_an_error(node):
    done = node.run("list", "--dcgm-host", "unix:///nowhere")
    assert (done.returncode, done.stdout) == (3, "")


def test_listing_imports_nothing_heavy(node):
    command = [sys.executable, "-X", "importtime", "-m", "gisagent", "list"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "gisagent.node.node" in imported
    assert not imported & {"torch", "pynvml", "rich", "prometheus_client", "pydantic"}


def test_a_node_with_a_hung_card_can_be_captured_for_a_bug_report(node):
    node.simulation.inject("hang", node.cards[1].uuid)
    captured = node.json("capture", "--dcgm-host", "off")
    assert captured["faults"] == [{"kind": "hang", "gpu": 1}]
    assert [bool(card["readings"]) for card in captured["cards"]] == [True, False, True]


def test_a_capture_says_when_it_cannot_replay_the_drivers_fault(node):
    node.simulation.inject("version_mismatch")
    assert "cannot replay this fault of NVML: the loaded driver" in node.run("capture").stderr


def test_a_capture_that_cannot_be_written_names_the_users_own_path(node):
    done = node.run("capture", "--output", "/proc/node.yaml")
    assert done.returncode == 3
    assert "'/proc/node.yaml'" in done.stderr


def test_a_command_that_never_reads_the_driver_leaves_no_process():
    adopting = (
        "import ctypes, os, subprocess, sys; ctypes.CDLL(None).prctl(36, 1); "  # A subreaper.
        "subprocess.run(sys.argv[1:], check=True); os.wait()"
    )
    line = [sys.executable, "-c", adopting, *GISAGENT, "list", "--help"]
    assert "No child processes" in subprocess.run(line, capture_output=True, text=True).stderr

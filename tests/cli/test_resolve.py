import os
import subprocess
import sys

import pytest

import gisagent
from gisagent.mapping.select import select
from gisagent.mapping.selector import Selector
from gisagent.model.gpu_map import Gpu, GpuMap

pytestmark = pytest.mark.slow


def resolved(node, *arguments, **options):
    done = node.run("resolve", *arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def refusal(node, *arguments, status=2, **options):
    done = node.run("resolve", *arguments, **options)
    assert (done.returncode, done.stdout) == (status, "")
    return done.stderr


@pytest.mark.parametrize(
    ("selector", "kind", "answer"),
    [
        (["--pytorch", "0"], "nvidia-smi", "1"),
        (["--torch", "2,0"], "dcgm-id", "2,1"),
        (["--cuda", "0-2"], "minor", "2,0,1"),
        (["--nvml", "2", "--nvml", "0"], "PCI", "0000:af:00.0,0000:01:00.0"),
        (["--nvidia-smi", " 1 , 1 "], "torch", "0"),
        (["--dcgm-id", "0"], "nvidia_smi", "2"),
        (["--minor", "0"], "cuda", "1"),
        (["--torch", "cuda:1"], "nvml", "2"),
        (["--minor", "/dev/nvidia0", "--nvidia-smi", "GPU 0"], "cuda", "1,2"),
        (["--use-dcgm-group", "0"], "dcgm", "0,1,2"),
        ([], "nvml", "1,2,0"),
    ],
)
def test_every_selector_translates_in_the_order_asked(node, selector, kind, answer):
    assert resolved(node, *selector, "--to", kind) == answer


def test_different_selectors_keep_the_order_in_which_they_were_typed(node):
    assert resolved(node, "--minor", "0", "--torch", "0", "--to", "nvml") == "2,1"


@pytest.mark.case("I9")
def test_every_spelling_of_a_bus_id_is_one_card(simulate):
    node = simulate("server")
    spellings = "00000000:0B:00.0,0000:0b:00.0,0b:00.0,0B:00,PCI:0000:0b:00"
    assert resolved(node, "--pci", spellings, "--to", "nvml") == "1"


@pytest.mark.case("I10")
def test_wide_domains_are_kept_and_a_short_form_must_fit_one_card(simulate):
    buses = ["0001:00:00.0", "10001:00:00.0", "0002:05:00.0"]
    node = simulate({"cards": [{"bus_id": bus} for bus in buses]})
    assert resolved(node, "--pci", "00010001:00:00.0,05:00", "--to", "pci") == ",".join(buses[1:])
    assert "0001:00:00.0 and 10001:00:00.0" in refusal(node, "--pci", "00:00.0", "--to", "nvml")


@pytest.mark.case("I5")
def test_a_uuid_may_be_a_prefix_in_capitals_or_bare(simulate):
    uuids = [f"GPU-ab{n}00000-0000-0000-0000-00000000000f" for n in (1, 2)]
    node = simulate({"cards": [{"uuid": uuid} for uuid in uuids]})
    for typed in ("GPU-ab2", uuids[1].upper(), uuids[1][4:], "gpu-AB2"):
        assert resolved(node, "--uuid", typed, "--to", "nvml") == "1"
    assert f"{uuids[0]} and {uuids[1]}" in refusal(node, "--uuid", "ab", "--to", "nvml")


@pytest.mark.case("I2")
def test_a_bare_slurm_index_is_ambiguous_until_a_setting_or_a_job_decides(simulate):
    node = simulate("server")
    question = ("--slurm", "0", "--to", "pci")
    error = refusal(node, *question)
    assert "0000:07:00.0" in error and "0000:48:00.0" in error and "--slurm-numbering" in error
    assert resolved(node, *question, "--slurm-numbering", "minor") == "0000:48:00.0"
    assert resolved(node, *question, "--slurm-numbering", "NVML") == "0000:07:00.0"
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0", "GISAGENT_SIMULATE_VISIBLE": "0"}
    assert resolved(node, *question, env=job) == "0000:48:00.0"


def test_a_task_on_another_node_does_not_believe_the_batch_nodes_gpus(simulate):
    task = {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "5", "SLURM_STEP_ID": "0", "SLURM_NODEID": "1"}
    listing = simulate("server").json("list", env={**task, "GISAGENT_SIMULATE_VISIBLE": "0"})
    assert {gpu["index"]["slurm"] for gpu in listing["gpus"]} == {None}


def test_a_slice_has_its_own_uuid_and_its_cards_dcgm_id(simulate):
    node = simulate("mig")
    part = node.cards[1].slices[0]
    assert resolved(node, "--uuid", part.uuid[:12], "--to", "uuid") == part.uuid
    assert resolved(node, "--uuid", part.uuid, "--to", "dcgm") == "1"


def test_a_card_that_is_cut_up_points_to_its_slices(simulate):
    assert "only slices" in refusal(simulate("mig"), "--nvml", "0", "--to", "torch", status=3)


@pytest.mark.case("I5")
def test_an_old_drivers_slices_do_not_make_their_cards_prefix_ambiguous():
    uuid = "GPU-ab100000-0000-0000-0000-00000000000f"
    slices = tuple(Gpu(f"MIG-{uuid}/{n}/0", None, None, parent_uuid=uuid) for n in (1, 13))
    gpu_map = GpuMap((Gpu(uuid, None, None, mig=slices),))
    chosen = select(gpu_map, Selector.parse({"uuid": ["GPU-ab1", slices[0].uuid]}))
    assert [gpu.uuid for gpu in chosen] == [uuid, slices[0].uuid]


def test_a_missing_index_names_the_cause_and_the_way_out(node):
    error = refusal(node, "--torch", "2", "--to", "nvml", env={"CUDA_VISIBLE_DEVICES": "1,2"})
    assert "CUDA_VISIBLE_DEVICES=1,2 leaves indices 0 and 1" in error
    assert "--nvidia-smi 2" in error


def test_an_unknown_number_is_never_printed_as_a_guess(node):
    assert "DCGM" in refusal(node, "--torch", "0", "--to", "dcgm", "--dcgm-host", "off", status=3)


@pytest.mark.parametrize(
    "typed", ["", "x", "2-1", "0 1", "-1", "0-999999999", "1,,2", "٣", "cuda:0"]
)
def test_a_bad_selector_is_refused_before_the_driver_is_asked(node, typed):
    node.simulation.inject("no_driver")
    assert "--nvml" in refusal(node, f"--nvml={typed}", "--to", "cuda")


def test_a_misspelt_numbering_gets_a_suggestion(node):
    assert "Did you mean 'nvidia-smi'?" in refusal(node, "--to", "nvidia-sim")


def test_the_python_api_gives_the_same_map(node):
    assert [gpu.index.torch for gpu in gisagent.gpus()] == [2, 0, 1]
    assert gisagent.resolve(torch=1).index.dcgm == 0
    assert gisagent.resolve(pci="AF:00").uuid == node.cards[2].uuid
    for bad in ({}, {"torch": 9}, {"torch": "0,1"}, {"tourch": 0}):
        with pytest.raises(gisagent.GisagentError):
            gisagent.resolve(**bad)


def test_importing_the_package_starts_and_loads_nothing():
    program = "import sys, gisagent; print(*[m for m in sys.modules if 'gisagent.' in m])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"


@pytest.mark.case("I8")
def test_a_program_that_changed_its_variables_after_cuda_started_gets_its_real_numbers(
    node, monkeypatch
):
    from gisagent.simulator.machine import SimulatedMachine

    started = SimulatedMachine(node.simulation).ask_cuda({"CUDA_VISIBLE_DEVICES": "2"})
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "0")
    assert gisagent.resolve(torch=0).index.nvml == 1
    monkeypatch.setattr(SimulatedMachine, "ask_started_cuda", lambda self: started)
    assert gisagent.resolve(torch=0).index.nvml == 0

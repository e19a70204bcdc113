"""Which GPUs a run gives a verdict on."""

from dataclasses import replace

import pytest

from gisagent.model.gpu_map import Gpu, GpuMap, Indices
from gisagent.node.node import Node
from gisagent.stress import targets
from tests.stress.support import ONE, THREE, TWO, by_uuid, codes, stress

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_workers")]


@pytest.mark.parametrize(
    "env", [{}, {"CUDA_VISIBLE_DEVICES": "0,1,2"}, {"SLURM_JOB_GPUS": "0,1,2"}], ids=str
)
def test_a_card_that_was_lost_before_the_run_fails_it_and_the_others_are_tested(simulate, env):
    node = simulate(THREE)
    node.simulation.inject("lost", node.cards[1].uuid)
    status, report, _ = stress(node, env=env)
    found = {
        gpu["bus_id"]: [r["code"] for r in gpu["verdict"]["reasons"]] for gpu in report["gpus"]
    }
    assert (status, [found[card.bus_id] for card in node.cards]) == (1, [[], ["lost"], []])


@pytest.mark.parametrize("state", ["lost", "unresponsive"])
def test_a_broken_card_that_cuda_still_offers_gets_a_verdict(state):
    cards = tuple(
        Gpu(f"GPU-{n}", None, None, Indices(nvml=n, cuda=n, torch=n), each)
        for n, each in enumerate(("ok", state))
    )
    gpu_map = GpuMap(cards, cuda_environment={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert targets.loadable(targets.all_ours(gpu_map, cards)) == cards


def test_a_card_that_does_not_answer_before_the_run_fails_it(simulate):
    node = simulate(TWO)
    node.simulation.inject("hang", node.cards[1].uuid)
    status, report, _ = stress(node)
    assert (status, "unresponsive" in codes(report)) == (1, True)


@pytest.mark.case("S6")
@pytest.mark.parametrize(
    "env",
    [{"CUDA_VISIBLE_DEVICES": "0"}, {"SLURM_JOB_GPUS": "0"}, {"GISAGENT_SIMULATE_VISIBLE": "0"}],
    ids=str,
)
def test_a_lost_card_outside_the_jobs_allocation_does_not_matter(simulate, env):
    node = simulate(TWO)
    node.simulation.inject("lost", node.cards[1].uuid)
    status, report, _ = stress(node, env=env)
    assert (status, list(by_uuid(report))) == (0, [node.cards[0].uuid])


@pytest.mark.case("S6")
@pytest.mark.parametrize(("given", "status"), [("0", 3), ("2", 1), ("0,1,2", 1)])
def test_a_hung_card_fails_only_the_job_that_it_is_known_to_belong_to(simulate, given, status):
    node = simulate(THREE)
    node.simulation.inject("hang", node.cards[2].uuid)
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": given, "CUDA_VISIBLE_DEVICES": given}
    done = node.run("run-stress", "--duration", "1", env=env)
    assert done.returncode == status
    assert node.cards[2].bus_id in done.stderr
    assert "Unset" not in done.stderr


@pytest.mark.case("S6")
def test_a_lost_card_of_another_container_does_not_matter():
    theirs = Gpu("GPU-1", None, None, Indices(dcgm=1), "lost")
    assert targets.all_ours(GpuMap((theirs,)), ()) == []


@pytest.mark.case("S6")
def test_cards_that_were_not_selected_may_be_lost_or_in_mig_mode(simulate):
    node = simulate("mig")
    node.simulation.inject("lost", node.cards[1].uuid)
    status, report, _ = stress(node, "--pci", "b3:00")
    assert (status, list(by_uuid(report))) == (0, [node.cards[2].uuid])


def test_a_named_card_that_is_lost_fails(simulate):
    node = simulate(ONE)
    node.simulation.inject("lost", node.cards[0].uuid)
    status, report, _ = stress(node, "--pci", node.cards[0].bus_id)
    assert (status, "lost" in codes(report)) == (1, True)


def test_a_card_in_mig_mode_is_loaded_through_all_its_slices(simulate):
    node = simulate("mig")
    status, report, _ = stress(node, "--pci", "65:00", "--util", "50")
    assert (status, set(by_uuid(report))) == (0, {part.uuid for part in node.cards[1].slices})
    assert codes(report, "warnings") == {"no_feedback"}


def test_a_busy_card_is_skipped_unless_named_and_a_desktop_does_not_count(simulate):
    node = simulate(TWO)
    busy, desktop = (card.uuid for card in node.cards)
    node.simulation.set_load(busy, 5_000_001, 0.3, 2**30, name="train.py")
    node.simulation.set_load(desktop, 5_000_002, 0.0, 2**27, compute=False, name="sway")
    node.simulation.set_load(desktop, 5_000_003, 0.0, 2**27, name="gnome-remote-de")
    node.simulation.set_load(desktop, 5_000_004, 0.0, 2**27, name="chrome")
    status, report, said = stress(node)
    assert (status, [*map(codes, report["gpus"])]) == (3, [{"skipped"}, set()])
    assert "5000001" in said
    status, report, _ = stress(node, "--uuid", busy)
    assert (status, codes(report, "warnings")) == (0, {"shared"})


def test_a_card_outside_cuda_visible_devices_is_left_alone(node):
    status, report, _ = stress(node, "--nvidia-smi", "2", env={"CUDA_VISIBLE_DEVICES": "0"})
    assert (status, codes(report), report["gpus"][0]["stress"]) == (3, {"skipped"}, None)


def test_with_no_selector_every_slice_and_card_is_loaded_though_cuda_offers_one(simulate):
    node = simulate("mig")
    status, report, _ = stress(node)
    assert status == 0
    assert set(by_uuid(report)) == {g.uuid for card in node.cards for g in card.slices or [card]}


def test_a_job_that_was_given_two_slices_tests_both(simulate):
    node = simulate("mig")
    given = [part.uuid for part in node.cards[0].slices[1:]]
    status, report, _ = stress(node, env={"CUDA_VISIBLE_DEVICES": ",".join(given)})
    assert (status, list(by_uuid(report))) == (0, given)


def test_compute_instances_that_share_memory_divide_it(simulate):
    with Node(simulate("mig").settings) as node:
        first, second, third = node.map()[0].mig
        gpus = [first, replace(second, gpu_instance_id=first.gpu_instance_id), third, node.map()[2]]
        chosen = targets.choose(gpus, node.snapshot(), node.machine, named=True)
    assert [target.memory_sharers for target in chosen] == [2, 2, 1, 1]


def test_slices_of_an_old_driver_are_told_apart():
    parts = [Gpu(f"MIG-GPU-0a1b2c3d-4e/{n}/0", None, "A100", parent_uuid="GPU-0a") for n in (1, 2)]
    assert len({targets.label(part) for part in parts}) == 2

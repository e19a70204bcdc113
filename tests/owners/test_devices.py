"""Which devices of a pod or a Slurm job are GPUs, and which GPUs."""

from dataclasses import replace

import pytest

from gisagent.jobs.plan import Plan
from gisagent.jobs.selection import job_gpus
from gisagent.mapping.selector import Selector
from gisagent.model.gpu_map import Gpu, GpuMap, Indices
from gisagent.model.job_info import JobInfo
from gisagent.node.node import Node
from gisagent.owners.devices import slurm_allocation
from gisagent.owners.pod_resources import parse_grants
from gisagent.util.errors import UsageError
from tests.tracking.scene import POD_UID
from tests.tracking.test_kubernetes import pod


@pytest.mark.parametrize(
    ("resource", "device_id", "is_gpu"),
    [
        ("nvidia.com/gpu", "0", True),
        ("nvidia.com/gpu.shared", "0::1", True),
        ("nvidia.com/mig-1g.10gb", "nvidia0/gi7", True),
        ("nvidia.com/a100", f"GPU-{POD_UID}", True),
        ("nvidia.com/rdma_shared_device_a", "0", False),
        ("nvidia.com/gpu_rdma", "0", False),
        ("nvidia.com/hostdev", "0", False),
        ("amd.com/gpu", "0", False),
    ],
)
def test_a_number_is_a_gpus_only_under_a_gpu_resource(resource, device_id, is_gpu):
    grants = parse_grants(pod("p", device_id, resource=resource))
    assert [grant.device_id for grant in grants] == [device_id] * is_gpu


def node(*slices_of_each):
    """Cards GPU-0, GPU-1 and so on in PCI order, whose slices are MIG-0a, MIG-0b and so on."""
    cards = []
    for place, count in enumerate(slices_of_each):
        uuid = f"GPU-{place}"
        parts = tuple(Gpu(f"MIG-{place}{x}", None, None, parent_uuid=uuid) for x in "abc"[:count])
        index = Indices(minor=len(slices_of_each) - 1 - place)
        cards.append(Gpu(uuid, None, None, index, mig_enabled=bool(parts), mig=parts))
    return GpuMap(host="n1", gpus=tuple(cards))


def allocation(gpu_map, visible, indices):
    return {gpu.uuid for gpu in slurm_allocation(gpu_map, visible, indices, None)}


@pytest.mark.parametrize(
    ("visible", "indices", "card"),
    [
        pytest.param("MIG-0b,2", [1, 2], "GPU-1", id="Slurm 22.05"),
        pytest.param("2,MIG-0b", [2, 4], "GPU-3", id="Slurm 23.02"),
        pytest.param("0,MIG-0b", [2, 4], "GPU-3", id="renumbered in the job"),
        pytest.param("0,MIG-0b", [], "GPU-1", id="no SLURM_JOB_GPUS"),
        pytest.param("GPU-2,MIG-0b", [1, 4], "GPU-2", id="Slurm 25.11"),
    ],
)
def test_a_slurm_job_has_its_slice_and_its_whole_card(visible, indices, card):
    assert allocation(node(2, 0, 0, 0), visible, indices) == {"MIG-0b", card}


def test_a_job_that_sees_only_its_own_devices_has_them_all():
    gpu_map = node(1, 0, 0)
    first, second, third = gpu_map
    confined = replace(gpu_map, gpus=(first, replace(second, state="hidden"), third))
    assert allocation(confined, "0,MIG-0a", [1, 5]) == {"MIG-0a", "GPU-2"}


@pytest.mark.parametrize(
    ("slices", "visible", "indices"),
    [
        pytest.param((2, 0, 0, 0), "2,MIG-0b", [], id="either order fits"),
        pytest.param((2, 0, 0, 0), "7,MIG-0b", [7, 9], id="neither fits"),
        pytest.param((2, 0), "0,MIG-0b", [0, 1, 2], id="changed by the user"),
    ],
)
def test_a_whole_card_that_is_in_doubt_is_not_guessed_or_silently_dropped(slices, visible, indices):
    with pytest.raises(UsageError, match="ambiguous"):
        allocation(node(*slices), visible, indices)


def test_a_run_in_such_a_job_records_both(simulate, monkeypatch):
    simulated = simulate("mig")
    part, card = simulated.cards[0].slices[1], simulated.cards[2]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{part.uuid},5")
    monkeypatch.setenv("SLURM_JOB_GPUS", "1,5")
    with Node(simulated.settings) as opened:
        gpus = job_gpus(opened, Plan(simulated.settings, JobInfo("42"), Selector()))
    assert [gpu.uuid for gpu in gpus] == [part.uuid, card.uuid]

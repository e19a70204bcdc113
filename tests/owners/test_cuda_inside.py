"""Which cuda:N a card is inside another process."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import gisagent
from tests.tracking.scene import DOCKER, PID, slurm

pytestmark = pytest.mark.slow

CVD = "CUDA_VISIBLE_DEVICES"


def inside(node, *flags, pid=PID):
    """CUDA indices by UUID, and the notes."""
    listed = node.json("list", "--pid", pid, *flags)
    gpus = [gpu for card in listed["gpus"] for gpu in (card, *card["mig"])]
    assert all(gpu["index"]["cuda"] == gpu["index"]["torch"] for gpu in gpus)
    indices = {g["uuid"]: g["index"]["cuda"] for g in gpus if g["index"]["cuda"] is not None}
    return indices, " ".join(listed["notes"])


def numbered(node, *positions):
    return {node.cards[position].uuid: index for index, position in enumerate(positions)}


def launch(node, position, environ, cgroup=None, devices=()):
    uuid = node.cards[position].uuid
    node.simulation.set_load(uuid, PID, cgroup=cgroup, environ={"HOME": "/", **environ})
    for device in devices:
        node.simulation.put_file(f"/proc/{PID}/root/dev/nvidia{node.cards[device].minor}", "")


@pytest.mark.parametrize(
    ("environ", "order"),
    [
        ({}, (1, 2, 0)),
        ({CVD: "2,0"}, (0, 1)),
        ({CVD: "2,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, (2, 0)),
    ],
)
def test_its_own_variables_decide_and_not_ours(node, monkeypatch, environ, order):
    monkeypatch.setenv(CVD, "1")
    launch(node, 0, environ)
    indices, notes = inside(node)
    assert indices == numbered(node, *order)
    assert "launch_environment" in notes
    assert "0000:01:00.0, which agrees" in notes


def test_a_real_process_that_uses_no_gpu_yet_is_said_to_be_unchecked(node):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={CVD: "1", "KEY": "secret"}) as cat:
        indices, notes = inside(node, pid=cat.pid)
        assert "secret" not in node.run("list", "--pid", cat.pid, "--json").stdout
    assert indices == numbered(node, 2)
    assert "unchecked" in notes


def test_a_program_that_changed_its_variables_is_unknown(node):
    launch(node, 0, {CVD: "0"})
    indices, notes = inside(node)
    assert indices == {}
    assert "changed its variables" in notes


@pytest.mark.case("J9")
def test_an_empty_environment_is_no_evidence(node):
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=slurm(42))
    indices, notes = inside(node)
    assert indices == {}
    assert "Slurm job 42" in notes
    assert "environment is empty" in notes


@pytest.mark.parametrize(
    ("gres", "visible", "on", "order"),
    [
        # Slurm constrains devices, and counts by minor or by bus: the process shows which.
        ("2,3", "0,1", 1, (0, 1)),
        ("2,3", "0,1", 3, (2, 3)),
        ("2,3", "1", 3, (3,)),
        # It does not, so the variable holds the node's own numbers.
        ("4,6", "4,6", 6, (4, 6)),
    ],
)
def test_a_slurm_job_is_numbered_within_its_allocation(simulate, gres, visible, on, order):
    node = simulate("server")
    launch(node, on, {"SLURM_STEP_GPUS": gres, CVD: visible}, slurm(42))
    assert inside(node)[0] == numbered(node, *order)


def test_readings_of_an_allocation_that_disagree_give_no_index(simulate):
    node = simulate("server")
    launch(node, 2, {"SLURM_STEP_GPUS": "0,2", CVD: "0,1"}, slurm(42))
    # By bus the job has cards 0 and 2, by minor 2 and 0: the same two.
    assert inside(node)[0] == numbered(node, 0, 2)
    launch(node, 2, {"SLURM_STEP_GPUS": "0,1,2", CVD: "0,1,2"}, slurm(42))
    indices, notes = inside(node)
    assert indices == {}
    assert "--slurm-numbering" in notes
    assert inside(node, "--slurm-numbering", "nvml")[0] == numbered(node, 0, 1, 2)


@pytest.mark.parametrize(
    ("environ", "order"),
    [({}, (4, 6)), ({CVD: "1"}, (6,)), ({CVD: "1,2,0"}, (6,)), ({CVD: "1x"}, ())],
)
def test_a_container_is_numbered_within_its_devices(simulate, environ, order):
    node = simulate("server")
    launch(node, 6, environ, DOCKER, devices=(6, 4))
    indices, notes = inside(node)
    assert indices == numbered(node, *order)
    assert ("container_devices" if order else "unknown") in notes


def test_the_order_of_some_mixed_cards_is_not_predicted(node):
    launch(node, 0, {}, DOCKER, devices=(0, 2))
    assert inside(node)[0] == {}
    launch(node, 0, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, DOCKER)
    assert inside(node)[0] == numbered(node, 0, 2)
    launch(node, 0, {CVD: f"{node.cards[2].uuid},{node.cards[0].uuid}"}, DOCKER)
    assert inside(node)[0] == numbered(node, 2, 0)


def test_a_containers_link_is_not_followed(node):
    launch(node, 0, {}, DOCKER, devices=(0,))
    assert inside(node)[0] == numbered(node, 0)
    node.simulation.put_file(f"/proc/{PID}/root/dev", "/dev")
    assert inside(node)[0] == {}


@pytest.mark.parametrize(
    ("cgroup", "variable"), [(slurm(4), CVD), (DOCKER, "NVIDIA_VISIBLE_DEVICES")]
)
def test_a_slice_has_its_own_index(simulate, cgroup, variable):
    node = simulate("mig")
    uuid = node.cards[1].slices[1].uuid
    node.simulation.set_load(uuid, PID, cgroup=cgroup, environ={variable: uuid})
    node.simulation.put_file(f"/proc/{PID}/root/dev/nvidia{node.cards[1].minor}", "")
    assert inside(node)[0] == {uuid: 0}


def test_from_inside_one_job_nothing_is_claimed_of_a_process_outside(simulate):
    node = simulate("slurm")
    node.simulation.set_load(node.simulation.visible_cards()[0].uuid, PID, environ={CVD: "0"})
    assert inside(node)[0] == {}


def test_a_pid_that_is_not_there_is_bad_input(node):
    done = node.run("list", "--pid", PID)
    assert done.returncode == 2
    assert f"no process {PID}" in done.stderr


def test_the_process_metrics_give_the_index_and_its_basis(simulate, serve):
    node = simulate("server")
    launch(node, 6, {}, DOCKER, devices=(4, 6))
    node.simulation.set_load(node.cards[0].uuid, PID + 1, environ={CVD: "1"})
    daemon = serve("--process-metrics")
    scrape = daemon.until(lambda s: s.all("process_info", cuda_index_basis="container_devices"))
    assert scrape.labels("process_info", pid=str(PID))["cuda_index"] == "1"
    changed = scrape.labels("process_info", pid=str(PID + 1))
    assert (changed.get("cuda_index", ""), changed["cuda_index_basis"]) == ("", "unknown")


@pytest.mark.gpu
def test_on_a_real_gpu_a_torch_process_is_numbered_as_torch_numbers_it():
    code = (
        "import torch; torch.ones(1, device='cuda:0'); "
        "print(torch.cuda.get_device_properties(0).uuid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", code], env={**os.environ, CVD: "0"}, **pipes
    ) as job:
        try:
            uuid = f"GPU-{job.stdout.readline().strip()}"
            listed = json.loads(gisagent("list", "--pid", job.pid, "--json").stdout)
        finally:
            job.kill()
    print(listed["notes"])
    assert {g["uuid"] for g in listed["gpus"] if g["index"]["torch"] == 0} == {uuid}

"""What `top` reads of a simulated node, and of a real one."""

import re
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from gisagent.health.check import check_health
from gisagent.node.control import request
from gisagent.settings import load_settings
from gisagent.sources.fields import FIELDS
from gisagent.top import health
from gisagent.top.fields import TOP_FIELDS
from gisagent.top.reader import Reader
from gisagent.top.view import ProcessView
from tests.daemon.test_real_gpu import LOAD
from tests.support import ROOT, eventually

PID = 5_000_000
SLURM = "0::/system.slice/slurmstepd.scope/job_4242/step_0/user/task_0"
POD_UID = "0f8fad5b-d9cb-469f-a165-70867728950e"


@pytest.fixture
def open_reader():
    with ExitStack() as stack:
        yield lambda settings: stack.enter_context(closing(Reader(settings)))


def until(reader, condition):
    return eventually(lambda: condition(view := reader.read()) and view)


def states(view):
    return [card.health.state for card in view.cards]


def test_it_takes_every_reading_that_the_health_rules_judge_and_few_others():
    rules = ("rules", "card_watch", "monitor", "dcgm_incidents", "watched_node")
    source = "".join((ROOT / f"gisagent/health/{name}.py").read_text() for name in rules)
    named = set(re.findall(r'"(\w+)"', source)) & FIELDS.keys()
    # These names are put together from parts.
    parts = ("_nvlink_errors", "_nvlink_bit_error_ratio")
    named |= {n for n in FIELDS if n.endswith(parts) or n.startswith("pcie_link_max_")}
    named |= {"memory_temperature_celsius", "memory_temperature_limit_celsius"}
    assert named - TOP_FIELDS.keys() == set()
    shown_only = {"memory_used_bytes", "sm_activity_ratio", "tensor_activity_ratio"}
    assert TOP_FIELDS.keys() - named == shown_only


def test_each_process_has_its_user_its_owner_and_its_own_number_for_the_card(node, open_reader):
    slow, fast, middle = (card.uuid for card in node.cards)
    simulation = node.simulation
    simulation.set_load(slow, PID, 0.5, 2**30, uid=0, environ={"CUDA_VISIBLE_DEVICES": "2"})
    simulation.put_file(f"/proc/{PID}/cmdline", "/opt/env/bin/python\0train.py\0")
    pinned = {"CUDA_VISIBLE_DEVICES": f"{middle},{fast}"}
    simulation.set_load(fast, PID + 1, 1, 2**31, uid=0, cgroup=SLURM, environ=pinned)
    simulation.set_load(middle, PID + 2, uid=0, cgroup=f"0::/kubepods/pod{POD_UID}/{'c' * 64}")
    simulation.put_file(f"/var/log/pods/ml_trainer-0_{POD_UID}/main/0.log", "")
    simulation.set_load(middle, PID + 3, 0, compute=False, name="Xorg", uid=0)
    view = open_reader(node.settings).read_settled()
    assert [(c.gpu.index.nvidia_smi, c.gpu.index.cuda) for c in view.cards] == [
        (0, 2),
        (1, 0),
        (2, 1),
    ]
    assert [card.processes for card in view.cards] == [
        (ProcessView(PID, "python train.py", "root", None, 0, 2**30),),
        (ProcessView(PID + 1, "python", "root", "job 4242", 1, 2**31),),
        (
            ProcessView(PID + 2, "python", "root", "pod ml/trainer-0", None, 0),
            ProcessView(PID + 3, "Xorg", "root", None, None, 0, compute=False),
        ),
    ]
    assert view.cards[0].values["utilization_ratio"] == 0.5
    assert [note[:9] for note in view.notes[-2:]] == ["SM and te", "cuda:? is"]


def test_it_names_the_source_that_answers_now(node, open_reader):
    reader = open_reader(node.settings)
    until(reader, lambda view: "DCGM 4.6.0" in view.sources)
    node.simulation.inject("dcgm_stopped")
    until(reader, lambda v: "DCGM is down" in "".join(v.notes) and "NVML 580.178.04" in v.sources)


def test_a_slice_has_its_own_activity_and_processes(simulate, open_reader):
    node = simulate("mig")
    node.simulation.set_load(node.cards[0].slices[1].uuid, PID, 0.5)
    card = open_reader(node.settings).read_settled().cards[0]
    assert [part.values["graphics_activity_ratio"] for part in card.slices] == [0, 0.5, 0]
    assert [len(gpu.processes) for gpu in (card, *card.slices)] == [0, 0, 1, 0]


def test_in_a_slurm_job_the_other_jobs_cards_are_only_counted(simulate, open_reader):
    view = open_reader(simulate("slurm").settings).read_settled()
    assert states(view) == ["healthy"]
    assert "Not shown: 3 GPUs that this shell may not use" in view.notes


def test_its_verdicts_are_those_of_gisagent_health(simulate, open_reader):
    faults = ({}, {"row_remap_pending": 1}, {"uncorrectable_ecc_errors": 1}, {"inforom_corrupt": 1})
    node = simulate({"cards": [{"model": "h100", "readings": readings} for readings in faults]})
    view = open_reader(node.settings).read_settled()
    assert states(view) == ["healthy", "warning", "failure", "warning"]
    report = check_health(node.settings, None, clear=False, warn=pytest.fail)
    assert [[p.message for p in card.health.problems] for card in view.cards] == [
        [p.message for p in card.health.problems] for card in report.gpus
    ]


@pytest.mark.slow
def test_a_hung_card_keeps_its_row_while_the_others_are_read(simulate, open_reader):
    node = simulate({"cards": [{"model": "h100"}] * 2})
    reader = open_reader(node.settings)
    until(reader, lambda view: states(view) == ["healthy", "healthy"])
    node.simulation.inject("hang", node.cards[0].uuid)
    node.simulation.set_load(node.cards[1].uuid, PID, 0.5)
    hung, other = until(reader, lambda view: states(view) == ["failure", "healthy"]).cards
    assert (hung.values, hung.gpu.index.nvidia_smi) == ({}, 0)
    assert "does not return" in hung.reason
    assert other.values["utilization_ratio"] == 0.5


def test_beside_a_daemon_it_knows_earlier_xids_and_lets_go_for_a_reset(
    simulate, serve, open_reader, monkeypatch
):
    monkeypatch.setattr(health, "_ASK_SECONDS", 0)
    node = simulate({"cards": [{"model": "h100"}] * 2})
    serve()
    node.simulation.inject("xid", node.cards[1].uuid, code=95)
    # Its own state folder, as another user's would, holds nothing that the daemon has saved.
    reader = open_reader(replace(node.settings, state_dir=node.folder))
    view = until(reader, lambda view: states(view) == ["healthy", "failure"])
    assert view.health_from_daemon
    assert [problem.xid for problem in view.cards[1].health.problems] == [95]

    request(node.settings, "pause")
    assert until(reader, lambda view: "paused" in "".join(view.notes)).cards == ()
    eventually(lambda: reader._node._nvml.gone)
    request(node.settings, "resume")
    until(reader, lambda view: states(view) == ["healthy", "healthy"])


@pytest.mark.gpu
def test_a_real_process_is_shown_on_its_card_with_its_own_number(open_reader):
    with subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE) as load:
        try:
            assert load.stdout.readline()
            reader = open_reader(load_settings())
            until(
                reader, lambda v: any(c.values.get("utilization_ratio", 0) > 0.9 for c in v.cards)
            )
            view = reader.read_settled()
        finally:
            load.kill()
    (card,) = (card for card in view.cards if card.gpu.index.cuda == 0)
    assert card.health.state != "unknown"
    assert {"power_watts", "temperature_celsius", "memory_used_bytes"} <= card.values.keys()
    # In a container, the driver may give the host's PID, which names no process here.
    ours = [p for p in card.processes if p.pid == load.pid or p.command is None]
    assert any(process.memory_bytes > 2**28 for process in ours)
    assert all(p.cuda_index == 0 and "python" in p.command for p in ours if p.command)

"""A group and job statistics around a recording: the right cards, and nothing left behind."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from gisagent.jobs.dcgm.group import DcgmGroup, sweep
from gisagent.jobs.dcgm.lookup import group_gpus
from gisagent.model.job_info import JobInfo
from gisagent.node import dcgm as client_module
from gisagent.settings import load_settings
from gisagent.simulator.dcgm.engine import HostEngine
from gisagent.util.errors import UnavailableError, UsageError
from tests.support import GISAGENT, eventually, gisagent

pytestmark = pytest.mark.slow

_HOLD_A_GROUP = """
import sys
from gisagent.jobs.dcgm.group import DcgmGroup
from gisagent.model.job_info import JobInfo
from gisagent.node.node import Node
from gisagent.settings import load_settings
node = Node(load_settings())
group = DcgmGroup(node, node.map()[:1], JobInfo("held"), warn=sys.exit)
group.start()
print(node.dcgm._child.pid, flush=True)
sys.stdin.read()
"""


def ledger():
    return sorted((load_settings().state_folder / "dcgm-jobs").glob("*"))


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def group_of(warnings):
    def make(node, gpus=None, **options):
        gpus = node.map()[:1] if gpus is None else gpus
        return DcgmGroup(node, gpus, JobInfo("42"), warn=warnings.append, **options)

    return make


@pytest.fixture
def holder(stack):
    """Another gisagent in mid-job: its process, its DCGM child's PID and its DCGM job's ID."""

    def start():
        line = [sys.executable, "-c", _HOLD_A_GROUP]
        process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(process)
        child = int(process.stdout.readline())
        (entry,) = ledger()
        return process, child, entry.name

    return start


def kill_outright(process, child):
    """As the out-of-memory killer does to a whole job: nobody gets to clean up."""
    os.kill(child, signal.SIGSTOP)
    process.kill()
    process.wait()
    os.kill(child, signal.SIGKILL)


@pytest.mark.case("I3", "J4")
def test_a_one_gpu_job_gets_a_group_of_dcgms_id_for_that_card(engine, stack, tmp_path):
    uuid = engine.confine_to_second_card()
    line = [*GISAGENT, "job", "run", "--nvml", "0", "--dcgm-group", "--dcgm-group-name", "mine"]
    job = subprocess.Popen([*line, "--output", tmp_path, "--", "cat"], stdin=subprocess.PIPE)
    with job:
        eventually(lambda: list(engine.groups().values()) == [("mine", [1])])
        (entry,) = ledger()
        eventually(lambda: engine.has_job(entry.name))
        # DCGM's window is wall-clock time, with a sample each second.
        time.sleep(4)
    assert job.returncode == 0
    assert (engine.groups(), engine.has_job(entry.name), ledger()) == ({}, False, [])
    (report,) = json.loads(gisagent("report", tmp_path, "--json").stdout)["jobs"]
    (gpu,) = report["gpus"]
    assert (gpu["uuid"], gpu["index"]["nvml"], gpu["index"]["dcgm"]) == (uuid, 0, 1)
    assert "dcgm" in gpu["recorders"]
    assert gpu["dcgm"]["power_watts"]["avg"] == pytest.approx(gpu["power_watts"]["avg"], rel=0.1)
    assert 0 < gpu["dcgm"]["energy_joules"] < gpu["energy_joules"] * 1.1
    assert gpu["dcgm"]["max_memory_used_bytes"] is gpu["dcgm"]["process_count"] is None
    assert gpu["max_memory_used_bytes"] is not None


@pytest.mark.parametrize("host", [None, "embedded"])
def test_one_job_ending_does_not_cut_anothers_samples(engine, open_node, group_of, warnings, host):
    node = open_node(dcgm_host=host)
    short, long = group_of(node), group_of(node, node.map())
    assert long.start()
    assert short.start()
    short.finish()
    time.sleep(4)
    figures = long.finish()
    assert figures.keys() == engine.ids().keys()
    readings = node.snapshot(wait=30).samples
    for uuid, card in figures.items():
        assert card.power_watts.avg == pytest.approx(readings[uuid].values["power_watts"], rel=0.15)
        assert card.energy_joules > 0
        assert card.health.state in ("healthy", "warning")
    assert long.finish() == figures
    assert (warnings, engine.groups(), ledger()) == ([], {}, [])


@pytest.mark.case("J4")
def test_a_job_too_short_for_two_samples_has_no_false_zero(engine, open_node, group_of):
    group = group_of(open_node())
    assert group.start()
    (card,) = group.finish().values()
    assert card.energy_joules != 0
    assert card.sm_clock_hertz is None or card.sm_clock_hertz.max > 0
    assert (card.utilization_ratio is None) == (card.sm_clock_hertz is None)


def test_what_a_killed_gisagent_left_is_swept_by_the_next(engine, holder, open_node, group_of):
    theirs = engine.add_group("gisagent-held", [0])
    process, child, job_id = holder()
    node = open_node()
    node.map()
    sweep(node)
    assert engine.has_job(job_id), "its process is alive"
    kill_outright(process, child)
    eventually(lambda: engine.groups().keys() == {theirs})
    assert engine.has_job(job_id), "DCGM keeps a dead client's jobs"
    group = group_of(node)
    assert group.start()
    group.finish()
    assert (engine.has_job(job_id), ledger(), engine.groups().keys()) == (False, [], {theirs})


def test_the_child_of_a_killed_gisagent_cleans_up_at_once(engine, holder):
    process, _, job_id = holder()
    process.kill()
    eventually(lambda: not engine.has_job(job_id) and engine.groups() == {})


def test_a_sweep_takes_no_other_users_job_and_follows_no_link(node, holder, open_node, tmp_path):
    process, child, job_id = holder()
    kill_outright(process, child)
    (entry,) = ledger()
    target = entry.rename(tmp_path / "target")
    entry.symlink_to(target)
    others = f"gisagent-{os.geteuid() + 1}-{'0' * 16}"
    (entry.parent / others).write_text(target.read_text())
    engine = HostEngine(node.simulation)
    with engine.tables() as tables:
        tables.jobs[others] = tables.jobs[job_id]
    opened = open_node()
    opened.dcgm.require()
    sweep(opened)
    assert engine.jobs() == [job_id, others]


@pytest.mark.case("T5")
def test_after_a_restart_the_old_group_id_is_a_strangers(engine, open_node, group_of, warnings):
    group = group_of(open_node())
    assert group.start()
    (ours,) = engine.groups()
    engine.kill()
    engine.start()
    assert engine.add_group("stranger", [0]) == ours
    assert group.finish() == {}
    assert len(warnings) == 1
    assert "job statistics are lost" in warnings[0]
    assert engine.groups() == {ours: ("stranger", [0])}


def test_a_frozen_engine_holds_up_no_job_and_is_cleaned_when_it_thaws(
    engine, open_node, group_of, warnings, monkeypatch
):
    group = group_of(open_node())
    assert group.start()
    (entry,) = ledger()
    engine.freeze()
    monkeypatch.setattr(client_module, "DEADLINE_SECONDS", 0.2)
    assert group.finish() == {}
    assert "stopped answering" in warnings[0]
    engine.thaw()
    eventually(lambda: not engine.has_job(entry.name) and engine.groups() == {})


def test_a_full_table_falls_back_to_nvml_and_is_never_overrun(
    engine, open_node, group_of, warnings
):
    made = [engine.add_group(f"full-{n}", [0]) for n in range(62)]
    node = open_node()
    group = group_of(node)
    assert not group.start()
    assert (group.finish(), ledger(), len(warnings)) == ({}, [], 1)
    assert "NVML alone records: DCGM's table of groups is full" in warnings[0]
    assert list(engine.groups()) == made
    assert group_gpus(node, "full-3")[0].index.dcgm == 0
    if engine.version.startswith("3."):
        engine.add_group("one too many to list", [0])
        with pytest.raises(UnavailableError, match="Give the group's ID"):
            group_gpus(node, "full-3")
        assert group_gpus(node, str(made[3]))[0].index.dcgm == 0


def test_no_job_starts_before_its_id_is_written_down(node, open_node, group_of, warnings):
    opened = open_node()
    opened.settings.state_folder.mkdir(parents=True, exist_ok=True)
    (opened.settings.state_folder / "dcgm-jobs").touch()
    assert not group_of(opened).start()
    assert "GISAGENT_STATE_DIR" in warnings[0]
    assert HostEngine(node.simulation).jobs() == []


def test_any_name_will_do_for_a_group(engine, open_node, group_of, warnings):
    group = group_of(open_node(), name="é" * 300 + "\udcff\0")
    assert group.start()
    assert len(group.finish()) == 1
    assert warnings == []


@pytest.mark.parametrize(
    ("limit", "seconds"), [(None, 86_400), (60, 3_600), (7_200, 7_260), (10**6, 86_400)]
)
def test_samples_are_kept_from_an_hour_to_a_day(node, open_node, group_of, limit, seconds):
    assert group_of(open_node(), time_limit=limit).start()
    with HostEngine(node.simulation).tables() as tables:
        ((watch,), (group,)) = tables.field_groups.values(), tables.groups.values()
    assert watch["keep"] == group["health_keep"] == seconds
    assert 205 not in watch["fields"], "it would turn accounting mode on"


def test_dcgm_fails_only_the_card_that_fell_ill_during_the_job(node, open_node, group_of):
    sick, scarred, capped = (card.uuid for card in node.cards)
    node.simulation.inject("dcgm_incident", scarred)
    node.simulation.inject("dcgm_value", capped, field=112, value=4)
    opened = open_node()
    group = group_of(opened, opened.map())
    group.start()
    node.simulation.inject("dcgm_incident", sick, message="1 volatile double-bit ECC error")
    health = {uuid: card.health for uuid, card in group.finish().items()}
    assert [health[uuid].state for uuid in (sick, scarred, capped)] == [
        "failure",
        "warning",
        "healthy",
    ]
    assert "double-bit" in health[sick].problems[0].message


def test_slices_share_their_cards_group(simulate, open_node, group_of):
    engine = HostEngine(simulate("mig").simulation)
    node = open_node()
    card = next(gpu for gpu in node.map() if len(gpu.mig) > 1)
    group = group_of(node, card.mig)
    assert group.start()
    assert list(engine.groups().values()) == [("gisagent-42", [card.index.dcgm])]
    assert group.finish().keys() == {card.uuid}


def test_an_existing_group_selects_its_cards_and_is_left_alone(engine, open_node):
    gpu_ids = sorted(engine.ids().values())[-2:]
    number = engine.add_group("Team A", gpu_ids)
    node = open_node()
    for typed in (str(number), "Team A", " team a "):
        assert [gpu.index.dcgm for gpu in group_gpus(node, typed)] == gpu_ids
    assert len(group_gpus(node, "0")) == len(engine.ids())
    assert engine.groups() == {number: ("Team A", gpu_ids)}


def test_a_group_that_cannot_be_used_says_why(engine, open_node):
    twins = [engine.add_group("twin", [0]) for _ in range(2)]
    engine.add_group("empty", [])
    node = open_node()
    for typed, words in {
        "twin": f"groups {twins[0]}, {twins[1]} are all called",
        "empty": "is empty",
        "nobody's": "has no group",
        "99": "has no group",
        str(2**32 + twins[0]): "has no group",
        " ": "is empty",
    }.items():
        with pytest.raises(UsageError, match=words):
            group_gpus(node, typed)
    engine.kill()
    with pytest.raises(UnavailableError, match="cannot look up"):
        group_gpus(node, "twin")


@pytest.mark.case("I3")
def test_a_group_with_another_jobs_card_is_refused(engine, open_node):
    uuid = engine.confine_to_second_card()
    ours, both = engine.add_group("ours", [1]), engine.add_group("both", [1, 0])
    node = open_node()
    assert [gpu.uuid for gpu in group_gpus(node, str(ours))] == [uuid]
    with pytest.raises(UsageError, match="GPU 0, which this process cannot see"):
        group_gpus(node, str(both))


def test_without_dcgm_a_job_is_warned_once_and_recorded_by_nvml(node):
    node.simulation.inject("dcgm_no_library")
    done = node.run("job", "run", "--dcgm-group", "--", "sh", "-c", "exit 7")
    assert done.returncode == 7
    (line,) = done.stderr.splitlines()
    assert "NVML alone records" in line
    gpus = node.json("report", node.folder)["jobs"][0]["gpus"]
    assert {(*gpu["recorders"], gpu["dcgm"]) for gpu in gpus} == {("nvml", None)}


def test_with_no_host_engine_a_job_gets_an_embedded_one(node):
    node.simulation.inject("dcgm_stopped")
    done = node.run("job", "run", "--torch", "0", "--dcgm-group", "--", "sleep", "4")
    assert (done.returncode, done.stderr) == (0, "")
    (gpu,) = node.json("report", node.folder)["jobs"][0]["gpus"]
    assert gpu["dcgm"]["power_watts"]["avg"] > 0
    assert gpu["index"]["dcgm"] is None


def test_links_that_go_down_in_a_job_fail_it_and_one_that_was_down_does_not(node, tmp_path):
    def go_down(card, link):
        message = f"GPU 0's NvLink link {link} is currently down"
        node.simulation.inject("dcgm_incident", card.uuid, system=2, code=14, message=message)

    for card in node.cards:
        go_down(card, 0)
    line = [*GISAGENT, "job", "run", "--dcgm-group", "--output", tmp_path, "--", "cat"]
    with subprocess.Popen(line, stdin=subprocess.PIPE):
        eventually(HostEngine(node.simulation).jobs)
        for link in range(1, 18):
            go_down(node.cards[0], link)
        time.sleep(2)
    [job] = node.json("report", tmp_path)["jobs"]
    gpus = {gpu["uuid"]: gpu for gpu in job["gpus"]}
    sick, *others = (gpus[card.uuid] for card in node.cards)
    assert (sick["health"]["state"], len(sick["health"]["problems"])) == ("failure", 17)
    assert job["total"]["health"]["state"] == "failure"
    assert [gpu["dcgm"]["health"]["problems"] for gpu in others] == [[], []]

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest

from gisagent.daemon.agent import Agent
from gisagent.health.watched_node import WatchedNode
from gisagent.node import control
from gisagent.node.control import Peer, request
from gisagent.util.errors import UnavailableError, UsageError
from tests.support import gisagent

pytestmark = pytest.mark.slow

JOB = "0::/system.slice/slurmstepd.scope/job_42/step_0/user/task_0"
STRANGER, OPERATORS = Peer(1, 54_321, 54_321), 54_000
PAUSE_AS_NOBODY = """
import os
from gisagent.node.control import request
from gisagent.settings import load_settings
settings = load_settings()
os.setgid(65534), os.setuid(65534)
print(request(settings, "status")["ready"])
request(settings, "pause")
"""


@pytest.mark.case("D7")
def test_pause_lets_go_of_the_driver_and_a_jobs_totals_survive_the_reset(node, serve):
    daemon, uuid = serve(), node.cards[1].uuid
    node.simulation.set_load(uuid, 5_000_001, cgroup=JOB)
    node.simulation.inject("xid", uuid, code=48)
    energy = "job_gpu_energy_joules_total"
    daemon.until(lambda scrape: scrape.value(energy) and scrape.all("gpu_problem"))
    assert daemon.children()

    assert node.json("pause")["changed"] is True
    assert daemon.children() == []
    paused = daemon.scrape()
    assert paused.value("paused") == 1
    assert paused.all("gpu_power_watts") == paused.all("gpu_up") == []
    assert (daemon.get("/health").status, daemon.get("/ready").body) == (200, b"paused\n")
    assert "already" in node.run("pause").stdout
    node.simulation.inject("counter_reset", uuid)
    assert daemon.children() == []

    assert node.run("resume").returncode == 0
    resumed = daemon.scrape()
    assert resumed.value("gpu_health", uuid=uuid, state="healthy") == 1
    assert resumed.value("gpu_xid_errors_total") == 1
    assert resumed.value(energy) >= paused.value(energy)
    daemon.until(lambda scrape: scrape.value(energy) > resumed.value(energy))


def test_pause_without_a_daemon_says_how_to_start_one(node):
    done = node.run("pause")
    assert done.returncode == 3
    assert "gisagent serve" in done.stderr


def test_a_real_command_never_reaches_a_simulated_daemon(node, serve):
    daemon = serve()
    done = gisagent("pause", env={"GISAGENT_SIMULATE_NODE": ""})
    assert done.returncode == 2
    assert "Add --simulate" in done.stderr
    assert daemon.scrape().value("paused") == 0


def test_simulated_commands_find_their_own_daemon_in_a_private_folder(
    node, serve, monkeypatch, short_tmp
):
    monkeypatch.delenv("GISAGENT_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(short_tmp))
    daemon = serve()
    assert (short_tmp / "gisagent").stat().st_mode & 0o777 == 0o700
    assert node.run("pause", "--simulate-node", "server").returncode == 3
    assert node.run("pause").returncode == 0
    assert daemon.scrape().value("paused") == 1


def test_a_socket_folder_that_is_a_link_is_not_used(node, serve, monkeypatch, short_tmp, tmp_path):
    monkeypatch.delenv("GISAGENT_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(short_tmp))
    (short_tmp / "gisagent").symlink_to(tmp_path)
    assert "its folder is a link" in serve().log
    assert not list(tmp_path.glob("*.sock"))


def test_a_file_in_the_sockets_place_is_left_alone(node):
    node.settings.socket.write_text("kept")
    assert node.run("serve", "--listen", "127.0.0.1:0").returncode == 3
    assert node.settings.socket.read_text() == "kept"


def test_the_kernel_names_the_caller():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        peer = Peer.of(ours)
    assert (peer.pid, peer.uid, peer.gid) == (os.getpid(), os.geteuid(), os.getegid())
    assert set(peer.groups) == set(os.getgroups())


def test_a_client_sends_nothing_to_a_strangers_socket(node, monkeypatch):
    with socket.create_server(str(node.settings.socket), family=socket.AF_UNIX) as impostor:
        monkeypatch.setattr(Peer, "of", lambda _: STRANGER)
        with pytest.raises(control.NoDaemonError, match="belongs to uid 54321"):
            request(node.settings, "status")
        with impostor.accept()[0] as connection:
            assert connection.recv(1) == b""


@pytest.fixture
def agent(node):
    with WatchedNode(replace(node.settings, publish_group=str(OPERATORS))) as opened:
        agent = Agent(opened, lambda *_: None)
        agent.take_round()
        yield agent
        agent.jobs.close()


def test_a_stranger_may_ask_but_neither_pause_nor_publish(node, agent):
    verdict = {"gpus": {node.cards[0].uuid: {"result": "pass"}}}
    assert agent.operate("status", {}, STRANGER)["ready"]
    for op in ("pause", "resume", "stress_result", "stress_progress", "bench_result"):
        with pytest.raises(UnavailableError, match="only root"):
            agent.operate(op, verdict, STRANGER)
    operator = replace(STRANGER, groups=(OPERATORS,))
    agent.operate("stress_result", verdict, operator)
    assert agent.published.verdict(node.cards[0].uuid) == "pass"
    with pytest.raises(UnavailableError, match="only root"):
        agent.operate("pause", {}, operator)


@pytest.mark.rig
def test_another_real_user_is_refused_by_the_running_daemon(node, serve, short_tmp):
    daemon = serve()
    short_tmp.chmod(0o755)
    done = subprocess.run([sys.executable, "-c", PAUSE_AS_NOBODY], capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr
    assert "only root or the daemon's own user may pause" in done.stderr
    assert daemon.scrape().value("paused") == 0


@pytest.mark.case("D7")
@pytest.mark.parametrize("holder", ["collector", "DCGM", "probe"])
def test_pause_does_not_claim_to_have_let_go_while_a_child_lives_on(agent, monkeypatch, holder):
    root = Peer(1, 0, 0)
    with monkeypatch.context() as patch:
        patch.setattr("gisagent.node.node.RELEASE_SECONDS", 0.2)
        if holder == "probe":
            patch.setattr("gisagent.sources.machine._running", {Mock(poll=lambda: None)})
        else:
            link = agent._node.dcgm if holder == "DCGM" else agent._node._nvml
            # Only a process that is inside a real driver outlives SIGKILL.
            patch.setattr(link._child._process, "poll", lambda: None)
        for _ in range(2):
            with pytest.raises(UnavailableError, match="stuck in the driver"):
                agent.operate("pause", {}, root)
        assert agent.state.paused
    assert agent.operate("pause", {}, root) == {"paused": True, "changed": False}


def test_a_stress_run_is_exported_while_it_lasts_and_its_verdict_past_a_restart(node, serve):
    daemon, uuid = serve(), node.cards[0].uuid
    load = {"dtype": "bf16", "flops_per_second": 6.5e14, "wrong_results": 0}
    request(node.settings, "stress_progress", gpus={uuid: {**load, "progress_ratio": 0.25}})
    scrape = daemon.scrape()
    assert (scrape.value("stress_running"), scrape.value("stress_progress_ratio")) == (1, 0.25)
    assert not scrape.all("stress_result")

    verdict = {**load, "result": "fail", "reasons": ["wrong_result"], "seconds": 60, "later": 1}
    request(node.settings, "stress_result", gpus={uuid: verdict})
    rates = {"flops_per_second": {"fp32": 5e13, "fp8": None}, "bytes_per_second": {"memory": 4e12}}
    request(node.settings, "bench_result", gpus={uuid: rates})
    daemon.stop()
    scrape = serve().scrape()
    results = {s.labels["result"]: s.value for s in scrape.all("stress_result", uuid=uuid)}
    assert results == {"pass": 0, "fail": 1, "inconclusive": 0}
    assert scrape.value("stress_running") == 0
    assert scrape.value("stress_reason", reason="wrong_result") == 1
    assert scrape.value("stress_flops_per_second", dtype="bf16") == 6.5e14
    assert scrape.value("bench_flops_per_second") == 5e13
    assert scrape.value("bench_bytes_per_second", path="memory") == 4e12
    assert scrape.value("stress_finished_timestamp_seconds") > 1e9


def test_a_faulty_result_is_refused_whole_and_a_corrupt_file_costs_only_its_verdicts(node, serve):
    node.settings.state_folder.mkdir(parents=True, exist_ok=True)
    (node.settings.state_folder / "published.json").write_text(json.dumps([1]))
    daemon, good, other = serve(), node.cards[0].uuid, node.cards[1].uuid
    assert "unreadable" in daemon.log
    for faulty in (
        {other: {}},
        {other: {"result": "great"}},
        {other: {"result": "pass", "dtype": 'x"} 1\n'}},
        {other: {"result": "pass", "seconds": "60"}},
        {other: {"result": "pass", "reasons": ["a"] * 100}},
        {other: []},
        {"GPU-of-another-node": {"result": "pass"}},
    ):
        with pytest.raises(UsageError):
            request(node.settings, "stress_result", gpus={good: {"result": "pass"}, **faulty})
    assert not daemon.scrape().all("stress_result")


@pytest.mark.torch
def test_run_stress_and_bench_publish_by_themselves(node, serve):
    daemon, uuid = serve(), node.cards[1].uuid
    stress = node.run("run-stress", "--uuid", uuid, "--duration", "1")
    assert stress.returncode == 0, stress.stderr
    assert daemon.scrape().value("stress_result", uuid=uuid, result="pass") == 1
    assert node.run("bench", "--uuid", uuid).returncode == 0
    assert daemon.scrape().value("bench_flops_per_second", uuid=uuid, dtype="fp32") > 0


def test_resume_tells_of_a_card_that_the_reset_did_not_mend(node, serve):
    serve()
    node.json("pause")
    node.simulation.inject("lost", node.cards[1].uuid)
    assert f"warning: {node.cards[1].bus_id} is lost" in node.run("resume").stderr
    node.json("pause")
    node.simulation.clear_fault()
    assert node.json("resume")["problems"] == []

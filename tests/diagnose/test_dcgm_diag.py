"""DCGM's own diagnostic: on which cards it runs, what its results become, and how it stops."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from gisagent.diagnose import dcgm_diag
from gisagent.diagnose.dcgm_diag import run_dcgm_diag
from gisagent.model.gpu_map import Gpu
from gisagent.node import dcgm as dcgm_client
from gisagent.simulator.dcgm.diag import diag_reply
from gisagent.simulator.dcgm.engine import HostEngine
from gisagent.sources.dcgm import errors
from gisagent.sources.dcgm.diag import _stop
from gisagent.sources.dcgm.diag_reply import outcomes
from gisagent.util.threads import in_background
from tests.sources.engines import installed
from tests.support import eventually

VERSIONS = pytest.mark.parametrize("version", ["3.3.9", "4.6.0"])
# A program that starts the diagnostic on the first card, and waits for it.
RUN_DIAG = """
from gisagent.diagnose import dcgm_diag
from gisagent.node.node import Node
from gisagent.settings import load_settings
import sys
dcgm_diag.LOCAL_ENGINE = sys.argv[1]
node = Node(load_settings())
dcgm_diag.run_dcgm_diag(node, node.map()[:1], 1, lambda: False)
"""


@pytest.fixture
def three_cards(simulate):
    """Three cards of one model. DCGM's ID of each is neither its position nor its minor."""

    def start(version="4.6.0", host_engine=True, **more):
        cards = [{"model": "v100", "minor": n, "dcgm_id": (n + 1) % 3} for n in range(3)]
        dcgm = {"version": version, "host_engine": host_engine}
        return simulate({"dcgm": dcgm, "cards": cards, **more})

    return start


def run(node, cards, level=1, should_stop=lambda: False):
    """Each card's results by name, in the order of ``cards``."""
    gpus = [node.map().find(card.uuid) for card in cards]
    found = run_dcgm_diag(node, gpus, level, should_stop)
    assert list(found) == [card.uuid for card in cards]
    return [{row.name: row for row in rows} for rows in found.values()]


def not_passed(rows):
    assert rows
    return {name: row.result for name, row in rows.items() if row.result != "pass"}


def why_not_run(rows):
    assert not_passed(rows) == {"dcgm_diag": "skipped"}
    assert len(rows) == 1
    assert rows["dcgm_diag"].next_step
    return rows["dcgm_diag"].basis


@VERSIONS
def test_each_level_adds_its_tests_and_a_sound_card_passes_them(three_cards, open_node, version):
    cards, node = three_cards(version).cards, open_node()
    earlier = set()
    for level, test in enumerate(["memory", "targeted_power", "memtest", None], start=1):
        (rows,) = run(node, cards[:1], level)
        assert not_passed(rows) == {}
        assert rows.keys() > earlier
        assert f"dcgm_{test}" not in rows
        earlier = set(rows)
    assert earlier > {"dcgm_memory", "dcgm_targeted_power", "dcgm_memtest"}


@VERSIONS
def test_a_failure_a_warning_and_a_skip_reach_the_right_card(three_cards, open_node, version):
    faults = [
        {"kind": "dcgm_diag", "gpu": 0, "test": "memory", "code": 80, "message": "No\x1b row."},
        {"kind": "dcgm_diag", "gpu": 1, "test": "pcie", "result": "warn"},
        {"kind": "dcgm_diag", "gpu": 1, "test": "memory", "result": "skip", "message": "No ECC."},
        {"kind": "dcgm_diag", "gpu": 2, "test": "pcie"},
    ]
    cards = three_cards(version, faults=faults).cards
    first, second, third = run(open_node(), cards, 2)
    assert not_passed(first) == {"dcgm_memory": "fail"}
    assert first["dcgm_memory"].action == "replace"
    assert "\x1b" not in first["dcgm_memory"].message
    assert not_passed(second) == {"dcgm_memory": "skipped", "dcgm_pcie": "warning"}
    assert "No ECC." in second["dcgm_memory"].basis
    assert second["dcgm_pcie"].action == "none"
    assert third["dcgm_pcie"].action == "inspect"
    assert f"-i {cards[2].dcgm_id} " in third["dcgm_pcie"].next_step


def test_persistence_mode_alone_does_not_fail_a_card(three_cards, open_node):
    cards = three_cards(faults=[{"kind": "dcgm_diag", "code": 29}]).cards
    row = run(open_node(), cards[:1])[0]["dcgm_software"]
    assert (row.result, row.action) == ("warning", "none")


@VERSIONS
def test_one_cards_software_failure_is_not_charged_to_the_others(three_cards, open_node, version):
    cards = three_cards(version, faults=[{"kind": "dcgm_diag", "gpu": 1}]).cards
    results = run(open_node(), cards, 2)
    assert [list(not_passed(rows).values()) for rows in results] == [[], ["fail"], []]
    assert all("dcgm_memory" in rows for rows in results)


@VERSIONS
def test_only_the_selected_cards_are_tested_and_a_stop_ends_it(three_cards, open_node, version):
    simulated = three_cards(version, faults=[{"kind": "dcgm_diag_slow"}])
    engine, tested = HostEngine(simulated.simulation), set()

    def once_it_runs():
        tested.update(engine.diagnosed())
        return bool(tested)

    for rows in run(open_node(), simulated.cards[1:], 3, once_it_runs):
        assert "stopped before its end" in why_not_run(rows)
    assert tested == {card.uuid for card in simulated.cards[1:]}
    assert engine.diagnosed() == []


def test_the_deadline_ends_it(three_cards, open_node, monkeypatch):
    simulated = three_cards(faults=[{"kind": "dcgm_diag_slow"}])
    monkeypatch.setitem(dcgm_diag.DEADLINE_SECONDS, 2, 1)
    (rows,) = run(open_node(), simulated.cards[:1], 2)
    assert "deadline of 1 s" in why_not_run(rows)
    assert HostEngine(simulated.simulation).diagnosed() == []


def test_an_interrupt_ends_it(three_cards, open_node):
    simulated = three_cards("3.3.9", faults=[{"kind": "dcgm_diag_slow"}])
    engine = HostEngine(simulated.simulation)

    def interrupt():
        if engine.diagnosed():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(open_node(), simulated.cards, 2, interrupt)
    assert engine.diagnosed() == []


@VERSIONS
def test_it_ends_when_gisagent_is_killed(three_cards, stack, version):
    engine = HostEngine(three_cards(version, faults=[{"kind": "dcgm_diag_slow"}]).simulation)
    command = [sys.executable, "-c", RUN_DIAG, dcgm_client.LOCAL_ENGINE]
    process = stack.enter_context(subprocess.Popen(command))
    stack.callback(process.kill)
    eventually(engine.diagnosed)
    process.kill()
    eventually(lambda: not engine.diagnosed(), 10)


def test_another_users_diagnostic_outlives_our_stop(three_cards, open_node):
    simulated = three_cards("3.3.9")
    engine, theirs = HostEngine(simulated.simulation), [simulated.cards[0].uuid]
    with engine.tables() as tables:
        tables.diag = {"id": "x", "owner": None, "uuids": theirs, "ends": time.monotonic() + 600}
    node = open_node()
    assert "another diagnostic" in why_not_run(*run(node, simulated.cards[1:2]))
    answers = iter([False])
    why_not_run(*run(node, simulated.cards[1:2], 1, lambda: next(answers, True)))
    assert engine.diagnosed() == theirs


def test_no_stop_is_sent_while_the_engine_may_still_refuse_our_request():
    """On a slow engine, a stop that followed the request at once would end the other's run."""
    sent, refused_at = [], time.monotonic() + 1.5

    def wait_until(moment):
        time.sleep(max(0, moment - time.monotonic()))

    connection = SimpleNamespace(call=lambda _: wait_until(refused_at), call_library=sent.append)
    assert not _stop(connection, in_background(wait_until, refused_at + 0.05))
    assert sent == []


def test_an_engine_that_freezes_is_not_waited_for_for_ever(three_cards, open_node, monkeypatch):
    simulated = three_cards(faults=[{"kind": "dcgm_diag_slow"}])
    monkeypatch.setattr(dcgm_client, "DIAG_STOP_SECONDS", 0.5)

    def freeze():
        if running := HostEngine(simulated.simulation).diagnosed():
            simulated.simulation.inject("dcgm_frozen")
        return bool(running)

    assert "may still run" in why_not_run(*run(open_node(), simulated.cards[:1], 1, freeze))


def test_with_no_card_that_dcgm_knows_nothing_runs(three_cards, open_node):
    simulated = three_cards(faults=[{"kind": "dcgm_diag_error"}])
    node = open_node()
    assert run_dcgm_diag(node, [Gpu(None, None, None)], 2, lambda: False) == {}
    node.map()
    # The engine comes back without the last card. Any run would give the fault's error.
    simulated.simulation.inject("dcgm_restart", ids=[0, 1])
    node.dcgm.survey().result()
    assert "does not list" in why_not_run(*run(node, simulated.cards[2:]))


def test_ids_are_read_afresh_after_the_engine_restarts(three_cards, open_node):
    simulated = three_cards(faults=[{"kind": "dcgm_diag", "gpu": 0}])
    node = open_node()
    assert node.map().find(simulated.cards[0].uuid).index.dcgm == 1
    simulated.simulation.inject("dcgm_restart", ids=[2, 1, 0])
    (rows,) = run(node, simulated.cards[:1])
    assert not_passed(rows) == {"dcgm_software": "fail"}
    assert rows["dcgm_software"].basis.endswith("its GPU 2")


def test_an_embedded_engine_runs_it_where_there_is_no_host_engine(three_cards, open_node):
    cards = three_cards(host_engine=False, visible=[2]).cards
    assert not_passed(*run(open_node(dcgm_host="embedded"), cards[2:])) == {}


def test_an_embedded_engines_ids_are_never_given_to_the_host_engine(three_cards, open_node):
    cards = three_cards(visible=[1]).cards
    rows = run(open_node(dcgm_host="embedded"), cards[1:2])
    assert "numbers the cards differently" in why_not_run(*rows)


def test_cards_of_different_models_are_tested_in_turn(node, open_node):
    assert len({card.name for card in node.cards}) > 1
    assert [not_passed(rows) for rows in run(open_node(), node.cards, 2)] == [{}, {}, {}]


def test_a_slice_does_not_get_its_neighbours_loaded(simulate, open_node):
    slices = next(card.slices for card in simulate("mig").cards if len(card.slices) > 1)
    node = open_node()
    assert not_passed(*run(node, slices[:1], 1)) == {}
    assert "only a part" in why_not_run(*run(node, slices[:1], 2))
    assert all("dcgm_memory" in rows for rows in run(node, slices, 2))


def test_another_jobs_card_is_not_tested(three_cards, open_node):
    cards = three_cards(visible=[0]).cards
    own, hidden = run(open_node(), cards[:2], 2)
    assert not_passed(own) == {}
    assert "hidden" in why_not_run(hidden)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"kind": "dcgm_stopped"}, "no host engine answers"),
        ({"kind": "dcgm_diag_error"}, "module cannot be loaded"),
        ({"kind": "dcgm_diag_error", "code": errors.NO_NVVS}, "nvvs"),
        ({"kind": "dcgm_diag_error", "code": errors.MIXED_MODELS}, "error -23"),
    ],
)
def test_a_diagnostic_that_cannot_run_says_why(three_cards, open_node, fault, cause):
    cards = three_cards(faults=[fault]).cards
    assert all(cause in why_not_run(rows) for rows in run(open_node(), cards))


def test_what_dcgm_leaves_out_of_its_reply_is_no_pass(three_cards):
    simulated = three_cards()
    reply = diag_reply(simulated.simulation, "4.6.0", {1: simulated.cards[0]}, 1)
    results = {each.test: each.result for each in outcomes(reply, 1, 2)}
    assert results == {"software": "pass", "memory": "skipped", "pcie": "skipped"}
    assert [each.result for each in outcomes(reply, 0, 1)] == ["skipped"]


def test_an_error_of_a_whole_test_fails_its_cards(three_cards):
    simulated = three_cards(faults=[{"kind": "dcgm_diag"}])
    reply = diag_reply(simulated.simulation, "4.6.0", {1: simulated.cards[0]}, 1)
    reply.results[0].result = 0
    reply.errors[0].entity = SimpleNamespace(entityGroupId=0, entityId=0)
    assert [each.result for each in outcomes(reply, 1, 1)] == ["fail"]


@pytest.fixture(params=[3, 4])
def real(request, real_engine, monkeypatch):
    """Starts a real engine, and takes it for the default one, so that no other is asked."""

    def start():
        engine = real_engine(request.param)
        monkeypatch.setattr(dcgm_diag, "LOCAL_ENGINE", engine.address)
        return engine

    return start


@pytest.fixture
def endless(real, short_tmp, monkeypatch, open_node):
    """A real engine whose nvvs never ends. ``running()`` gives the arguments of one that runs."""
    short_tmp.chmod(0o777)
    script, pid_file = short_tmp / "nvvs", short_tmp / "pid"
    script.write_text(f'#!/bin/sh\necho $$ "$@" > {pid_file}\nexec sleep 120\n')
    script.chmod(0o755)
    monkeypatch.setenv("NVVS_BIN_PATH", str(short_tmp))

    def running():
        words = pid_file.read_text().split() if pid_file.exists() else []
        return words[1:] if words and os.path.exists(f"/proc/{words[0]}/fd/1") else []

    engine, node, seen = real(), open_node(), []
    (rows,) = run(node, node.map()[-1:], 2, lambda: seen.extend(running()) or bool(seen))
    if "module" in why_not_run(rows):
        pytest.skip("this DCGM has no diagnostic module")
    return SimpleNamespace(
        engine=engine,
        node=node,
        running=running,
        pid=lambda: int(pid_file.read_text().split()[0]),
        arguments=seen,
        rows=rows,
    )


@pytest.mark.dcgm
def test_real_dcgm_without_its_diagnostic_module_says_so(real, open_node):
    real().dcgmi("modules", "--denylist", 7, check=False)
    node = open_node()
    assert "module cannot be loaded" in why_not_run(*run(node, node.map()[:1]))


@pytest.mark.dcgm
def test_real_dcgm_gets_the_level_and_the_cards_id_and_stops(endless):
    words = endless.arguments
    listed = words[words.index("--entity-id" if "--entity-id" in words else "--indexes") + 1]
    assert int(listed) == endless.engine.ids()[endless.node.map()[-1].uuid]
    assert "medium" in words
    assert "stopped before its end" in why_not_run(endless.rows)
    assert not endless.running()


@pytest.mark.dcgm
def test_real_dcgm_keeps_anothers_diagnostic_and_ends_it_when_they_are_killed(endless, stack):
    command = [sys.executable, "-c", RUN_DIAG, endless.engine.address]
    other = stack.enter_context(subprocess.Popen(command))
    stack.callback(other.kill)
    theirs = eventually(endless.running)
    node = endless.node
    assert "another diagnostic" in why_not_run(*run(node, node.map()[-1:]))
    answers = iter([False])
    why_not_run(*run(node, node.map()[-1:], 1, lambda: next(answers, True)))
    assert endless.running() == theirs
    other.kill()
    eventually(lambda: not endless.running(), 20)


@pytest.mark.dcgm
def test_a_real_engine_that_dies_in_the_run_gives_no_pass(endless):
    def kill_engine():
        if pid := endless.running() and endless.pid():
            endless.engine.kill()
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return False

    assert "was lost" in why_not_run(*run(endless.node, endless.node.map()[:1], 1, kill_engine))


@pytest.mark.dcgm
@pytest.mark.parametrize("major", [3, 4])
def test_real_nvvs_runs_level_1_under_ids_that_match(real_engine, open_node, monkeypatch, major):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("nvvs connects to 127.0.0.1:5555, so this needs a network namespace of its own")
    monkeypatch.setenv("NVVS_BIN_PATH", str(installed(major).programs))
    engine, node = real_engine(major), open_node()
    card = node.map()[-1]
    (rows,) = run(node, [card])
    if "dcgm_diag" in rows and "module" in rows["dcgm_diag"].basis:
        pytest.skip("this DCGM has no diagnostic module")
    row = rows["dcgm_software" if major == 4 else "dcgm_denylist"]
    assert row.result == "pass"
    assert row.basis.endswith(f"its GPU {engine.ids()[card.uuid]}")

"""Finding an engine, reading from it, and outliving it."""

import json
import os
from pathlib import Path

import pytest

from gisagent.node import dcgm as client_module
from gisagent.sources.dcgm import install
from gisagent.sources.fields import FIELDS
from gisagent.util.errors import UnavailableError
from tests.sources.engines import installed
from tests.support import eventually, gisagent

pytestmark = pytest.mark.slow

POWER, TEMPERATURE, SM_ACTIVITY = 155, 150, 1002


def ids(link):
    return {sighting.uuid: sighting.index for sighting in link.survey().result().sightings}


def dcgm_children():
    mine = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            if parent == os.getpid() and b"DcgmService" in (process / "cmdline").read_bytes():
                mine.append(int(process.name))
        except OSError:
            continue
    return mine


def test_every_card_has_the_id_that_dcgmi_shows(engine):
    done = gisagent("list", "--json")
    listed = json.loads(done.stdout)
    assert {gpu["uuid"]: gpu["index"]["dcgm"] for gpu in listed["gpus"]} == engine.ids()
    assert listed["sources"]["dcgm"] == {
        "state": "up",
        "mode": "host_engine",
        "version": engine.version,
    }
    assert listed["conflicts"] == []


@pytest.mark.dcgm
@pytest.mark.parametrize("major", [3, 4])
def test_an_engine_is_reached_by_tcp_named_or_found(major, real_engine, connect, monkeypatch):
    engine = real_engine(major, tcp=True)
    assert ids(connect()) == engine.ids()
    monkeypatch.setattr(client_module, "LOCAL_ENGINE", engine.address)
    assert ids(connect(dcgm_host="auto")) == engine.ids()


@pytest.mark.case("T3")
def test_every_field_is_possible_or_left_out(engine, connect):
    link = connect()
    fields = {field.dcgm.id: field for field in FIELDS.values() if field.dcgm}
    for uuid in ids(link):
        values = link.read(uuid, list(fields)).result(60)
        assert {POWER, TEMPERATURE} <= values.keys() < fields.keys()
        assert values.get(140) != 0, "DCGM's memory temperature for a card with no such sensor"
        for number, value in values.items():
            assert fields[number].accepts(value * fields[number].dcgm.scale), fields[number].name


def test_an_unknown_card_or_field_is_not_a_zero(engine, connect):
    link = connect()
    assert link.read(next(iter(ids(link))), [POWER, 999]).result(60).keys() == {POWER}
    assert link.read("GPU-00000000", [POWER]).result(60) == {}


@pytest.mark.case("T3")
@pytest.mark.parametrize(
    ("number", "blank"),
    [(155, 140737488355328.0), (156, 9223372036854775792), (156, 2**63 - 1), (150, 2147483634)],
)
def test_a_blank_is_no_reading(node, connect, number, blank):
    first, second = (card.uuid for card in node.cards[:2])
    node.simulation.inject("dcgm_value", first, field=number, value=blank)
    node.simulation.inject("dcgm_value", second, field=156, value=3 * 10**9)
    link = connect()
    link.require()
    assert link.read(first, [number]).result(60) == {}
    assert link.read(second, [156]).result(60) == {156: 3 * 10**9}


@pytest.mark.case("T5")
def test_a_restarted_engine_is_rejoined_and_its_ids_are_read_again(engine, connect):
    link = connect()
    before = ids(link)
    engine.restart_reversed()
    with pytest.raises(UnavailableError, match=r"connection .* was lost"):
        link.read(next(iter(before)), [POWER]).result(90)
    eventually(lambda: not link.connected)
    assert ids(link) == engine.ids() != before
    assert link.connected
    assert POWER in link.read(next(iter(before)), [POWER]).result(60)


@pytest.mark.case("T5")
def test_nvml_leaves_no_gap_while_the_engine_is_away(engine, open_node):
    node = open_node()
    uuid = node.map()[0].uuid

    def source():
        return node.snapshot(wait=30).samples[uuid].sources["power_watts"]

    eventually(lambda: source() == "dcgm")
    engine.kill()
    assert source() == "nvml"
    eventually(lambda: source() and node.map().sources["dcgm"].state == "down")
    engine.start()
    eventually(lambda: source() == "dcgm")


@pytest.mark.case("T5")
def test_an_engine_that_knows_no_gpu_is_down_until_it_is_restarted(engine, connect):
    engine.restart_without_gpus()
    link = connect()
    status = link.survey().result().status
    assert (status.state, link.connected) == ("down", False)
    assert "knows no GPU" in status.reason
    engine.kill()
    engine.start()
    assert ids(link) == engine.ids()


def test_a_frozen_engine_costs_one_deadline_and_one_child(engine, connect, monkeypatch):
    link = connect()
    link.require()
    children = dcgm_children()
    engine.freeze()
    with monkeypatch.context() as patch:
        patch.setattr(client_module, "DEADLINE_SECONDS", 0.2)
        for _ in range(3):
            assert "stopped answering" in link.survey().result().status.reason
    assert not link.connected
    assert dcgm_children() == children != []
    engine.thaw()
    assert ids(link) == engine.ids()


def test_a_crashed_child_is_replaced_and_a_closed_link_leaves_none(node, connect):
    link = connect()
    before = ids(link)
    (child,) = dcgm_children()
    os.kill(child, 9)
    eventually(lambda: ids(link) == before and dcgm_children() not in ([], [child]))
    link.close()
    assert dcgm_children() == []
    assert ids(link) == before


def test_a_named_engine_that_is_away_is_an_error_and_starts_no_child(engine, connect):
    engine.kill()
    link = connect(embed_if_absent=True)
    assert link.survey().result().status.state == "down"
    assert dcgm_children() == []
    done = gisagent("list")
    assert done.returncode == 3
    assert "no host engine answers" in done.stderr


def test_an_engine_embedded_unasked_gives_no_ids(engine, connect, monkeypatch):
    expected = engine.ids()
    engine.kill()
    monkeypatch.setattr(client_module, "LOCAL_ENGINE", engine.address)
    assert connect(dcgm_host="auto").survey().result().status.state == "absent"
    link = connect(embed_if_absent=True, dcgm_host="auto")
    assert ids(link) == dict.fromkeys(expected)
    assert link.survey().result().status.mode == "embedded"


@pytest.mark.case("I12")
@pytest.mark.parametrize("host", [None, "embedded"])
def test_cuda_visible_devices_hides_nothing_from_dcgm(engine, connect, monkeypatch, tmp_path, host):
    expected = engine.ids()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    link = connect(dcgm_host=host)
    found = ids(link)
    assert found.keys() == expected.keys()
    assert sorted(found.values()) == list(range(len(expected)))
    link.close()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.case("T12")
def test_profiling_fields_are_watched_only_when_asked_for(simulate, connect):
    uuid = simulate("server").cards[0].uuid
    plain, profiling = connect(), connect(dcgm_profiling=True)
    plain.require()
    assert plain.read(uuid, [POWER, SM_ACTIVITY]).result(60).keys() == {POWER}
    profiling.require()
    assert profiling.read(uuid, [POWER, SM_ACTIVITY]).result(60).keys() == {POWER, SM_ACTIVITY}


@pytest.mark.case("T12")
def test_profiling_costs_no_other_reading_and_leaves_no_group(engine, connect):
    if engine.simulation:
        engine.simulation.inject("dcgm_no_profiling")
    link = connect(dcgm_profiling=True)
    survey = link.survey().result()
    uuid = survey.sightings[0].uuid
    assert POWER in link.read(uuid, [POWER, SM_ACTIVITY]).result(60)
    if survey.status.reason:
        assert survey.status.reason.startswith("no profiling fields: ")
    else:
        eventually(lambda: link.read(uuid, [SM_ACTIVITY]).result(60))
    link.close()
    eventually(lambda: engine.groups() == {})


@pytest.mark.case("D5")
def test_version_skew_is_said_plainly_and_nvml_carries_on(engine, monkeypatch, open_node):
    other = 7 - int(engine.version[0])
    if engine.simulation:
        versions = (engine.version, f"{other}.1.0")
        engine.simulation.inject("dcgm_skew", version=versions[1])
    else:
        versions = (installed(other).version, engine.version)
        monkeypatch.setenv("GISAGENT_DCGM_BINDINGS", str(installed(other).bindings))
    node = open_node()
    status = node.map().sources["dcgm"]
    assert status.state == "down"
    assert "library is version {}, but its host engine is {}".format(*versions) in status.reason
    assert node.snapshot(wait=30).samples[node.map()[0].uuid].sources["power_watts"] == "nvml"


@pytest.mark.case("D5")
@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "there is no pydcgm.py in"),
        ({"pydcgm.py": "", "dcgm_structs.py": "print 'Python 2'"}, "cannot be imported"),
        (
            {
                "pydcgm.py": "",
                "dcgm_agent.py": "",
                "dcgm_structs.py": "DCGMError = KeyError\ndef _dcgmInit(path): raise DCGMError",
            },
            "no libdcgm of their own major version",
        ),
    ],
)
def test_broken_bindings_are_named(connect, tmp_path, files, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    status = connect(dcgm_host="embedded", dcgm_bindings=tmp_path).survey().result().status
    assert status.state == "down"
    assert words in status.reason
    assert str(tmp_path) in status.reason


def test_without_dcgm_no_child_starts(connect, monkeypatch):
    monkeypatch.setattr(install, "PACKAGE_FOLDERS", ())
    monkeypatch.setenv("PYTHONPATH", "")
    assert connect(dcgm_host="off").survey().result().status.state == "off"
    status = connect(dcgm_host="auto", embed_if_absent=True).survey().result().status
    assert status.state == "absent"
    assert "GISAGENT_DCGM_BINDINGS" in status.reason
    assert dcgm_children() == []


@pytest.mark.parametrize("typed", ["bindings", "bindings/python3", "bindings/python3/pydcgm.py"])
def test_the_bindings_may_be_named_by_their_folder_its_parent_or_the_file(tmp_path, typed):
    (tmp_path / "bindings/python3").mkdir(parents=True)
    (tmp_path / "bindings/pydcgm.py").touch()
    (tmp_path / "bindings/python3/pydcgm.py").touch()
    assert install.find_bindings(tmp_path / typed).folder == tmp_path / "bindings/python3"

import json
from dataclasses import replace

import pytest

from gisagent.node.node import Node
from gisagent.settings import load_settings
from gisagent.simulator.cuda import SimulatedCuda
from gisagent.simulator.machine import SimulatedMachine

pytestmark = pytest.mark.slow


@pytest.fixture
def look(monkeypatch, tmp_path):
    """Maps the node, and says whether the CUDA driver had to be asked."""
    asked, ask = [], SimulatedMachine.ask_cuda
    monkeypatch.setattr(SimulatedMachine, "ask_cuda", lambda *a: asked.append(1) or ask(*a))
    monkeypatch.setenv("GISAGENT_MAPPING_FILE", str(tmp_path / "cache.json"))

    def look(**changes):
        asked.clear()
        with Node(replace(load_settings(), **changes)) as node:
            return node.map(), bool(asked)

    return look


def test_a_second_look_comes_from_the_cache_unless_told_otherwise(node, look):
    first, asked = look()
    assert asked
    assert look() == (first, False)
    assert look(force_detection=True) == (first, True)
    assert look(no_cache=True) == (first, True)


def test_no_cache_writes_nothing(node, look, tmp_path):
    look(no_cache=True)
    assert not (tmp_path / "cache.json").exists()


CARD = {"uuid": "GPU-00000000-0000-0000-0000-000000000001"}


@pytest.mark.parametrize(
    "change",
    [
        "reboot",
        "cgroup",
        "card",
        "driver",
        "mig",
        "visible",
        "order",
        "host",
        "access",
        "mps",
        "smi",
    ],
)
def test_the_cache_is_never_stale(simulate, look, monkeypatch, tmp_path, change):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    node = simulate({"cards": [CARD]})
    look()
    assert not look()[1]
    {
        "reboot": lambda: node.simulation.put_file("/proc/sys/kernel/random/boot_id", "new"),
        "cgroup": lambda: node.simulation.put_file("/proc/self/cgroup", "0::/job_2"),
        "card": lambda: simulate({"cards": [{}]}),
        "driver": lambda: simulate({"cards": [CARD], "driver_version": "590.1"}),
        "mig": lambda: node.simulation.inject("repartition", CARD["uuid"], slices=["1g.5gb"]),
        "visible": lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0"),
        "order": lambda: monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
        "host": lambda: monkeypatch.setenv("GISAGENT_NODE_NAME", "node2"),
        "access": lambda: monkeypatch.setenv("GISAGENT_SIMULATE_VISIBLE", "none"),
        "mps": (tmp_path / "control").touch,
        "smi": (tmp_path / "nvidia-smi").touch,
    }[change]()
    assert look()[1]


def test_another_folder_for_compiled_code_keeps_the_cache(node, look, monkeypatch, tmp_path):
    look()
    monkeypatch.setenv("CUDA_CACHE_PATH", str(tmp_path))
    assert not look()[1]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "",
        lambda text: text[:200],
        lambda text: "[" * 100_000,
        lambda text: json.dumps({"pytorch_to_cuda": {"0": 1}}),
        lambda text: text.replace('"index": 0', '"index": 7'),
        lambda text: json.dumps({**json.loads(text), "entries": 3}),
    ],
)
def test_a_corrupt_cache_costs_only_time(node, look, monkeypatch, spoil):
    monkeypatch.delenv("GISAGENT_MAPPING_FILE")
    first, _ = look()
    path = node.settings.state_folder / "map-cache.json"
    path.write_text(spoil(path.read_text()))
    assert look() == (first, True)
    assert look() == (first, False)


@pytest.mark.parametrize("path", ["/proc/nowhere/cache.json", "/dev/null", "/"])
def test_an_unwritable_cache_costs_only_time(node, path):
    done = node.run("list", "--mapping-file", path)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_file_that_is_not_our_cache_is_never_overwritten(node, tmp_path):
    (tmp_path / "notes.txt").write_text("my notes")
    assert node.run("list", "--mapping-file", tmp_path / "notes.txt").returncode == 0
    assert (tmp_path / "notes.txt").read_text() == "my notes"


def test_a_failure_of_cuda_is_not_remembered(node, look):
    node.simulation.inject("cuda_fails", code=802)
    assert "fabricmanager" in look()[0].sources["cuda"].reason
    node.simulation.clear_fault()
    assert look()[0].sources["cuda"].state == "up"


def test_an_answer_in_which_cuda_could_not_name_a_device_is_not_remembered(node, look, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SimulatedCuda, "cuDeviceGet", lambda self, out, ordinal: ordinal)
        assert [gpu.index.cuda for gpu in look()[0]] == [None, 0, None]
    assert [gpu.index.cuda for gpu in look()[0]] == [2, 0, 1]

import json

import pytest

from gisagent import __version__
from tests.support import gisagent


@pytest.fixture(autouse=True)
def quick_torch(tmp_path, monkeypatch):
    """A torch that imports at once."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/torch.py").write_text("__version__ = '2.0'\nclass version: cuda = '12.1'\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")


def checks(node, **options):
    found = json.loads(node.run("doctor", "--json", **options).stdout)["checks"]
    for check in found:
        assert check["state"] == "ok" or (check["lost"] and check["next_step"])
        assert check["mend"] == check["next_step"]
    return {check["name"]: check for check in found}


def test_a_sound_node_lacks_only_its_daemon(node):
    found = checks(node)
    assert [name for name, check in found.items() if check["state"] != "ok"] == ["daemon"]
    assert found["torch"]["found"] == "2.0, for CUDA 12.1"
    assert "fix: gisagent serve" in node.run("doctor").stdout


@pytest.mark.parametrize(
    ("fault", "name", "state", "words"),
    [
        ("version_mismatch", "nvml", "problem", "differ in version"),
        ("no_driver", "driver", "absent", "no NVIDIA driver"),
        ("cuda_fails", "cuda", "problem", "error 999"),
        ("lost", "gpus", "problem", "0000:01:00.0"),
        ("dcgm_stopped", "dcgm-engine", "absent", "no host engine"),
        ("dcgm_no_library", "dcgm-library", "problem", "libdcgm"),
    ],
)
def test_each_broken_part_is_named(node, fault, name, state, words):
    node.simulation.inject(fault)
    check = checks(node)[name]
    assert check["state"] == state
    assert words in check["found"]


def test_on_a_login_node_the_first_advice_is_a_job_and_none_is_to_install(node):
    node.simulation.inject("no_driver")
    first, *later = (check["next_step"] or "" for check in checks(node).values())
    assert first.startswith("run it in a job") and "install" not in " ".join(later)
    said = node.run("health").stdout
    assert 0 < said.index("run this in a job") < said.index("If this machine has a GPU")


def test_a_broken_driver_is_not_mended_by_asking_for_a_gpu(simulate):
    node = simulate({"cards": [{"model": "h200"}], "faults": [{"kind": "version_mismatch"}]})
    assert "nvml first" in checks(node)["gpus"]["mend"]


def test_bad_variables_a_missing_torch_and_a_container_are_named(node, tmp_path):
    (tmp_path / "site/torch.py").write_text("raise ImportError(\"No module named 'torch'\")")
    node.simulation.put_file("/proc/self/ns/pid", "pid:[1]")
    found = checks(node, env={"CUDA_DEVICE_ORDER": "pci_bus_id"})
    assert "in capitals" in found["cuda-variables"]["found"]
    assert "pip install torch" in found["torch"]["mend"]
    assert "hostPID" in found["pid-namespace"]["mend"]


def test_version_and_shell_completion():
    assert gisagent("--version").stdout == f"gisagent {__version__}\n"
    asking = {
        "_GISAGENT_COMPLETE": "complete_bash",
        "COMP_WORDS": "gisagent list --no",
        "COMP_CWORD": "2",
    }
    assert gisagent(env=asking).stdout.split() == ["--no-cache"]


def test_a_daemon_that_lacks_some_access_is_not_called_absent(simulate, serve):
    node = simulate({"cards": [{}], "faults": [{"kind": "no_kernel_log"}]})
    serve()
    daemon = checks(node)["daemon"]
    assert daemon["state"] == "ok" and "CAP_SYSLOG" in daemon["lost"]
    assert "fix: grant it" in node.run("doctor").stdout

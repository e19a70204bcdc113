"""Which GPUs are the caller's, and how `list` and `resolve` say so."""

from dataclasses import replace

import pytest

import gisagent
from gisagent.cli.map_table import map_table
from gisagent.mapping.allocation import allocation
from gisagent.mapping.select import number_of, require_driver, select
from gisagent.mapping.selector import Selector
from gisagent.model.bus_id import BusId
from gisagent.model.gpu_map import Gpu, GpuMap, Indices

CVD = "CUDA_VISIBLE_DEVICES"


def cards(visible=None, cuda=(0, 1, 2), minors=(0, 1, 2)):
    """Three cards. ``cuda``: those that CUDA numbers, in its order."""
    gpus = []
    for n, minor in enumerate(minors):
        number = cuda.index(n) if n in cuda else None
        index = Indices(n, n, number, number, minor=minor)
        gpus.append(Gpu(f"GPU-{n}", BusId(f"0000:0{n}:00.0"), "NVIDIA H100", index))
    return GpuMap(tuple(gpus), cuda_environment={} if visible is None else {CVD: visible})


@pytest.mark.parametrize(
    ("gpu_map", "slurm", "ours"),
    [
        (cards(), None, [0, 1, 2]),
        (cards("2,0", cuda=(2, 0)), None, [0, 2]),
        (cards("", cuda=()), None, []),
        pytest.param(cards("GPU-1", cuda=()), None, [1], id="a UUID needs no CUDA"),
        pytest.param(cards("1", cuda=()), None, [], id="a number needs CUDA"),
        pytest.param(cards("1", cuda=(2,)), "1", [2], id="as Slurm set it"),
        pytest.param(cards(), "1", [1], id="unset in a job"),
        pytest.param(cards("0,1,2"), "1", [1], id="widened in a job"),
        pytest.param(cards(minors=(1, 2, 0)), "1", [], id="unset and ambiguous"),
        pytest.param(cards("0,1,2", minors=(1, 2, 0)), "1", [], id="widened and ambiguous"),
    ],
)
def test_the_allocation_is_what_every_limit_allows(gpu_map, slurm, ours):
    environ = {} if slurm is None else {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": slurm}
    assert [gpu.index.nvml for gpu in allocation(gpu_map, environ)] == ours


def test_a_card_outside_the_variable_is_called_hidden_and_in_a_job_not_yours(monkeypatch):
    gpu_map = cards("1", cuda=(1,))
    with pytest.raises(gisagent.GisagentError, match=f"{CVD}=1 hides this GPU"):
        number_of(gpu_map, gpu_map[2], "torch")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_GPUS", "1")
    with pytest.raises(gisagent.GisagentError, match="not in your job; yours is nvidia-smi 1 "):
        number_of(gpu_map, gpu_map[2], "torch")
    with pytest.raises(gisagent.GisagentError, match=r"only index 0\.\nYour job has nvidia-smi 1 "):
        select(gpu_map, Selector.parse({"torch": [2]}))


def test_list_marks_the_callers_cards_unless_all_are(simulate):
    node = simulate("slurm")
    rows = [line for line in node.run("list").stdout.splitlines() if line.startswith(">")]
    assert ("1c:00.0" in rows[0], rows[1:]) == (True, ["> yours to use"])
    assert node.json("list")["own_uuids"] == [node.cards[1].uuid]
    assert ">" not in map_table(cards(), allocation(cards()))


@pytest.mark.parametrize("name", ["workstation", "server", "mig", "slurm"])
def test_the_list_fits_80_columns_and_keeps_every_number(simulate, monkeypatch, name):
    simulate(name)
    monkeypatch.setenv("GISAGENT_SLURM_NUMBERING", "nvml")
    found = gisagent.gpus()
    long = {"name": "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"}
    hung = replace(found[0], **long, state="unresponsive", reason="it does not answer; " * 6)
    for gpu_map in (found, replace(found, gpus=(hung, *found[1:]))):
        tables = []
        for columns in ("80", "200"):
            monkeypatch.setenv("COLUMNS", columns)
            tables.append(map_table(gpu_map, allocation(gpu_map)[-1:]))
        assert max(map(len, tables[0].splitlines())) <= 80
        narrow, wide = ([w for w in table.split() if w.endswith("*")] for table in tables)
        assert narrow == wide
        assert all(gpu.bus_id in tables[1] and gpu.uuid[:12] in tables[1] for gpu in gpu_map)


def test_a_login_node_first_hears_of_a_job_and_the_simulator(simulate):
    simulate({"cards": [{}], "faults": [{"kind": "no_driver"}]})
    gpu_map = gisagent.gpus()
    assert map_table(gpu_map) == "node1 (simulated)\nNo GPU was found."
    with pytest.raises(gisagent.GisagentError, match=r"(?s)in a job.*--simulate.*has a GPU: "):
        require_driver(gpu_map)

"""What we rely on a driver for. The same tests run on the simulator and on a real GPU."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from gisagent.node.node import Node
from gisagent.settings import load_settings
from gisagent.sources.fields import FIELDS
from tests.support import DATA, gisagent

RECORDED = json.loads((DATA / "recordings/h200-cuda-visible-devices.json").read_text())


@pytest.fixture(params=["simulator", pytest.param("driver", marks=pytest.mark.gpu)])
def live(request, simulate):
    if request.param == "simulator":
        simulate({"cards": [{"uuid": "GPU-3f1c9a52-7be4-4d06-a8c3-5e20d7b91f64"}]})
    with Node(replace(load_settings(), dcgm_host="off")) as node:
        yield node


def test_every_source_sees_the_same_cards(live):
    gpu_map = live.map()
    assert gpu_map.conflicts == ()
    assert {gpu_map.sources[name].state for name in ("nvml", "cuda", "nvidia_smi", "minor")} == {
        "up"
    }
    usable = [gpu for gpu in gpu_map if gpu.state == "ok"]
    assert usable
    for gpu in usable:
        assert gpu.index.nvml == gpu.index.nvidia_smi
        assert None not in (gpu.uuid, gpu.bus_id, gpu.name, gpu.index.cuda, gpu.index.minor)


def test_readings_are_possible_and_consistent(live):
    first = live.snapshot(everything=True, wait=30)
    time.sleep(1)
    second = live.snapshot(everything=True, wait=30)
    assert second.errors == {}
    for uuid, sample in second.samples.items():
        values, before = sample.values, first.samples[uuid].values
        parts = (values[f"memory_{part}_bytes"] for part in ("used", "free", "reserved"))
        assert sum(parts) == values["memory_total_bytes"]
        assert 0 < values["power_watts"] < 1.2 * values["power_limit_watts"]
        assert values["temperature_celsius"] < values["slowdown_temperature_celsius"]
        assert values["energy_joules"] > before["energy_joules"]
        assert all(
            values[name] >= before[name] for name in before if FIELDS[name].kind == "counter"
        )
        assert "sm_activity_ratio" not in before
        assert "sm_activity_ratio" in values
        assert sample.processes is not None
        assert second.xids[uuid] == {}


def test_cuda_reads_its_variables_as_recorded_on_a_real_driver(live):
    card = next(gpu for gpu in live.map() if gpu.state == "ok")
    if sum(gpu.state == "ok" for gpu in live.map()) > 1:
        pytest.skip("the recording is of a machine with one GPU")
    whole, digits = card.uuid, card.uuid[4:]
    spellings = {
        "U": whole,
        "u_upper": whole.upper(),
        "u_lower": whole.lower(),
        "U8": whole[:12],
        "U5": whole[:5],
        "bare": digits,
        "nodash": "GPU-" + digits.replace("-", ""),
    }
    for variable, cases in RECORDED.items():
        for template, recorded in cases.items():
            answer = live.machine.ask_cuda({variable: template.format(**spellings)})
            found = (answer.get("error", 0), len(answer.get("devices", [])))
            assert found == (recorded["cuInit"], recorded["count"]), (variable, template)


def test_a_capture_replays_as_the_same_node_without_its_uuids(live, tmp_path):
    path = tmp_path / "node.yaml"
    assert gisagent("capture", "--output", path).returncode == 0
    replayed = json.loads(gisagent("list", "--simulate-node", path, "--json").stdout)["gpus"]
    for gpu, copy in zip(live.map(), replayed, strict=True):
        assert (copy["name"], copy["bus_id"]) == (gpu.name, gpu.bus_id)
        assert copy["index"] == gpu.index.to_json()
        assert gpu.uuid[4:12] not in path.read_text()


@pytest.mark.gpu
@pytest.mark.case("I8")
def test_the_api_never_starts_cuda_and_follows_it_once_it_has():
    program = """
import ctypes, os, gisagent
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
uuid = gisagent.resolve(torch=0).uuid
assert cuda.cuDeviceGetCount(ctypes.byref(count)) == 3, "CUDA was started"
assert cuda.cuInit(0) == 0
os.environ["CUDA_VISIBLE_DEVICES"] = ""
assert gisagent.resolve(torch=0).uuid == uuid
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ, check=True)


def test_the_simulated_h200_has_the_recorded_cards_readings(simulate):
    recorded = json.loads((DATA / "recordings/h200-nvml.json").read_text())
    calls = {
        name.removeprefix("nvmlDeviceGet"): r.get("value") for name, r in recorded["calls"].items()
    }
    node = simulate({"cards": [{"model": "h200"}]})
    readings = node.simulation.readings(node.cards[0])
    assert readings["power_watts"] == calls["PowerUsage"] / 1000
    assert readings["memory_free_bytes"] == calls["MemoryInfo"]["free"]
    assert readings["slowdown_temperature_celsius"] == calls["TemperatureThreshold[1]"]
    assert readings["uncorrectable_lifetime_ecc_errors"] == calls["TotalEccErrors[1, 1]"]
    assert readings["memory_bus_width_bytes"] * 8 == calls["MemoryBusWidth"]
    assert readings["cuda_cores"] == calls["NumGpuCores"]
    assert readings["max_memory_clock_hertz"] == calls["MaxClockInfo[2]"] * 1e6
    assert calls["FanSpeed"] is None and "fan_speed_ratio" not in readings

"""The main commands against a real, unprivileged engine over a real GPU, and on the simulator."""

import json
import signal
import statistics
import time

import pytest

from gisagent.settings import load_settings
from gisagent.sources.fields import FIELDS
from tests.sources.engines import SimulatedEngine
from tests.support import eventually, gisagent

pytestmark = pytest.mark.torch

REAL = [pytest.mark.gpu, pytest.mark.dcgm]
# Gauges that move between two reads under load, and by what share.
RESTLESS = {"power_watts": 0.05, "sm_clock_hertz": 0.05, "memory_utilization_ratio": 0.2}


@pytest.fixture(params=["simulated", *(pytest.param(n, marks=REAL, id=f"dcgm{n}") for n in (3, 4))])
def engine(request, simulate, real_engine, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if request.param == "simulated":
        return SimulatedEngine(simulate(), monkeypatch)
    return real_engine(request.param, stub=None)


def test_a_verified_list_holds_dcgms_ids(engine):
    done = gisagent("list", "--verify", "--json")
    assert done.returncode == 0, done.stderr
    assert {g["uuid"]: g["index"]["dcgm"] for g in json.loads(done.stdout)["gpus"]} == engine.ids()


def test_a_stress_run_has_dcgms_figures_beside_ours_and_leaves_nothing(engine):
    done = gisagent("run-stress", "--torch", "0", "--dcgm-group", "--duration", "8s", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    (gpu,) = json.loads(done.stdout)["gpus"]
    theirs = gpu["dcgm"]
    print(f"DCGM {engine.version}: {theirs}; ours: {gpu['energy_joules']} J {gpu['power_watts']}")
    assert "dcgm" in gpu["recorders"]
    # DCGM misses up to a second at each end.
    unseen = 2 * gpu["power_watts"]["max"]
    assert theirs["energy_joules"] == pytest.approx(gpu["energy_joules"], abs=unseen)
    assert theirs["utilization_ratio"]["max"] > 0.8
    assert theirs["health"]["state"] in ("healthy", "warning")
    assert engine.groups() == {}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_stress_run_leaves_nothing(engine, background, number):
    run = background("run-stress", "--torch", "0", "--dcgm-group", "--duration", "10m")
    eventually(engine.groups)
    (entry,) = (load_settings().state_folder / "dcgm-jobs").iterdir()
    eventually(lambda: engine.has_job(entry.name))
    run.send_signal(number)
    run.wait(120)
    assert (engine.groups(), engine.has_job(entry.name), entry.exists()) == ({}, False, False)


def test_under_load_each_reading_agrees_with_dcgms(engine, background, open_node, connect):
    node, link = open_node(dcgm_host="off"), connect()
    link.require()
    uuid = next(gpu.uuid for gpu in node.map() if gpu.index.torch == 0)
    background("run-stress", "--uuid", uuid, "--duration", "10m", "--dcgm-host", "off")
    fields = {field.dcgm.id: field for field in FIELDS.values() if field.dcgm}

    def ours():
        return node.snapshot([uuid], everything=True, wait=30).samples[uuid].values

    eventually(lambda: ours()["utilization_ratio"] > 0.8, 120)
    excess = {}
    for _ in range(7):
        # The driver renews power and utilization only a few times a second.
        time.sleep(0.4)
        before, theirs, after = ours(), link.read(uuid, list(fields)).result(60), ours()
        for number, raw in theirs.items():
            name, unit = fields[number].name, fields[number].dcgm.scale
            if name in before and name in after:
                low, high = sorted((before[name], after[name]))
                # DCGM rounds to its unit, such as a mebibyte.
                allowed = RESTLESS.get(name, 0) * high + (0 if unit == 1 else unit * 1.01)
                beyond = max(low - raw * unit, raw * unit - high) - allowed
                excess.setdefault(name, []).append((beyond, low, raw * unit, high))
    middle = {name: statistics.median_low(rounds) for name, rounds in excess.items()}
    print(f"DCGM {engine.version}: {len(middle)} readings compared: {sorted(middle)}")
    assert {"power_watts", "temperature_celsius", "memory_used_bytes"} <= middle.keys()
    assert {name: found[1:] for name, found in middle.items() if found[0] > 1e-6} == {}

"""The daemon's readings on a real card under load, beside nvidia-smi's and DCGM's."""

import re
import statistics
import subprocess
import sys
import time
from contextlib import closing

import pytest

from gisagent.node.dcgm import DcgmClient
from gisagent.settings import load_settings
from gisagent.sources.fields import FIELDS, MIB
from tests.daemon.metrics.test_beside_dmon import ZERO_FOR_NONE
from tests.sources.engines import RealEngine
from tests.support import eventually

pytestmark = pytest.mark.gpu

LOAD = """
import torch
a = torch.randn(8192, 8192, device="cuda")
torch.mm(a, a).sum().item()
print("loaded", flush=True)
while True:
    torch.mm(a, a)
    torch.cuda.synchronize()
"""
# Our reading: nvidia-smi's property, and the factor from its unit to ours.
NVIDIA_SMI = {
    "power_watts": ("power.draw", 1),
    "power_limit_watts": ("enforced.power.limit", 1),
    "temperature_celsius": ("temperature.gpu", 1),
    "memory_temperature_celsius": ("temperature.memory", 1),
    "fan_speed_ratio": ("fan.speed", 0.01),
    "sm_clock_hertz": ("clocks.sm", 1e6),
    "memory_clock_hertz": ("clocks.mem", 1e6),
    "performance_state": ("pstate", 1),
    "utilization_ratio": ("utilization.gpu", 0.01),
    "memory_utilization_ratio": ("utilization.memory", 0.01),
    "encoder_utilization_ratio": ("utilization.encoder", 0.01),
    "decoder_utilization_ratio": ("utilization.decoder", 0.01),
    "memory_total_bytes": ("memory.total", MIB),
    "memory_used_bytes": ("memory.used", MIB),
    "memory_free_bytes": ("memory.free", MIB),
    "memory_reserved_bytes": ("memory.reserved", MIB),
    "correctable_ecc_errors": ("ecc.errors.corrected.volatile.total", 1),
    "uncorrectable_ecc_errors": ("ecc.errors.uncorrected.volatile.total", 1),
    "correctable_lifetime_ecc_errors": ("ecc.errors.corrected.aggregate.total", 1),
    "uncorrectable_lifetime_ecc_errors": ("ecc.errors.uncorrected.aggregate.total", 1),
    "correctable_retired_pages": ("retired_pages.sbe", 1),
    "uncorrectable_retired_pages": ("retired_pages.dbe", 1),
    "correctable_remapped_rows": ("remapped_rows.correctable", 1),
    "uncorrectable_remapped_rows": ("remapped_rows.uncorrectable", 1),
    "pcie_link_generation": ("pcie.link.gen.current", 1),
    "pcie_link_max_generation": ("pcie.link.gen.max", 1),
    "pcie_link_width": ("pcie.link.width.current", 1),
    "pcie_link_max_width": ("pcie.link.width.max", 1),
}
# What sampling explains, by unit. All else must be equal.
SLACK = {"watts": 25, "celsius": 3, "ratio": 0.05, "hertz": 1e8, "bytes": 2 * MIB}


@pytest.fixture
def load():
    with subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline(), "the load needs torch with CUDA"
            yield
        finally:
            process.kill()


def busy_card(daemon):
    def find():
        gpus = daemon.json("/api/v1/readings")["gpus"]
        return next(
            (g["uuid"] for g in gpus if g["values"].get("utilization_ratio", 0) > 0.9), None
        )

    return eventually(find)


def served(daemon, uuid):
    scrape, values = daemon.scrape(), {}
    for name, field in FIELDS.items():
        family = dict([field.family[1:]]) if field.family else {}
        values[name] = scrape.value(field.metric.removeprefix("gisagent_"), uuid=uuid, **family)
    return values


def nvidia_smi(uuid, properties):
    query = f"--query-gpu={','.join(properties)}"
    command = ["nvidia-smi", "-i", uuid, query, "--format=csv,noheader,nounits"]
    done = subprocess.run(command, capture_output=True, text=True)
    cells = done.stdout.strip().split(", ") if done.returncode == 0 else [""]
    return [float(n[1]) if (n := re.fullmatch(r"P?([0-9.]+)", cell)) else None for cell in cells]


def disagreements(ours, theirs):
    """Of several rounds from each side, the gauges whose medians are too far apart."""
    found = {}
    for name in theirs[0]:
        own, other = ([row.get(name) for row in rounds] for rounds in (ours, theirs))
        if None not in other:
            pair = None if None in own else statistics.median(own), statistics.median(other)
            print(f"{name}: ours {pair[0]}, theirs {pair[1]}")
            if pair[0] is None or abs(pair[0] - pair[1]) > SLACK.get(name.rpartition("_")[2], 0):
                found[name] = pair
    return found


def test_each_reading_agrees_with_nvidia_smi_under_load(load, serve):
    daemon = serve()
    uuid = busy_card(daemon)
    known = {name: row for name, row in NVIDIA_SMI.items() if nvidia_smi(uuid, row[:1]) != [None]}
    assert len(known) >= 12
    ours, theirs = [], []
    for _ in range(9):
        time.sleep(0.3)
        values = nvidia_smi(uuid, [name for name, _ in known.values()])
        theirs.append({n: v * known[n][1] for n, v in zip(known, values, strict=True)})
        ours.append(served(daemon, uuid))
    assert disagreements(ours, theirs) == {}


def dcgm_values(link, uuid, fields):
    """Not by dcgmi dmon, which cuts long numbers short."""
    raw = link.read(uuid, [field.dcgm.id for field in fields]).result(60)
    return {f.name: raw[f.dcgm.id] * f.dcgm.scale for f in fields if f.dcgm.id in raw}


@pytest.mark.dcgm
@pytest.mark.parametrize("major", [3, 4])
def test_each_reading_through_nvml_agrees_with_dcgms_own_under_load(
    request, serve, monkeypatch, major
):
    fields = [f for f in FIELDS.values() if f.dcgm and not f.dcgm.profiling]
    counters = [field for field in fields if field.kind == "counter"]
    # The mask changes from one moment to the next at the power limit. The daemon reads the margin
    # once a minute, and the card heats up meanwhile.
    restless = ("clock_event_reasons", "thermal_margin_celsius")
    gauges = [f for f in fields if f.kind == "gauge" and f.name not in restless]
    with (
        closing(RealEngine(major, monkeypatch)) as engine,
        closing(DcgmClient(load_settings(), None)) as link,
    ):
        link.require()
        request.getfixturevalue("load")
        before = {uuid: dcgm_values(link, uuid, counters) for uuid in engine.ids()}
        daemon = serve("--dcgm-host", "off")
        uuid = busy_card(daemon)
        ours, theirs = [], []
        for _ in range(9):
            time.sleep(0.3)
            theirs.append(dcgm_values(link, uuid, gauges))
            ours.append(served(daemon, uuid))
        after = dcgm_values(link, uuid, counters)
    for values in ours:
        values |= {f.name: 0 for f in fields if f.dcgm.id in ZERO_FOR_NONE and not values[f.name]}
    faults = disagreements(ours, theirs)
    for name, last in after.items():
        first, own = before[uuid].get(name, 0), ours[-1][name]
        print(f"{name}: ours {own}, theirs {first} to {last}")
        if own is None or not first - 1e-6 <= own <= last + 1e-6:
            faults[name] = own, (first, last)
    assert faults == {}
    assert len(theirs[-1]) >= 10

"""A counters file that names all of DCGM's fields, beside ``dcgmi dmon`` on an idle node.

NVSwitches, MIG instances and links are compared where the driver, or DCGM_TEST_NVML's, has them.
Only an engine that runs as root lists MIG instances.
"""

import json
import subprocess
import sys
from collections import defaultdict

import pytest

from gisagent.daemon.metrics.dcgm_exporter import counters
from gisagent.sources.dcgm.catalogue import PROFILING_IDS

# In a process of its own: the bindings of two versions cannot share one.
_DESCRIBE = """
import json, sys
from pathlib import Path
from gisagent.sources.dcgm import entities
from gisagent.sources.dcgm.catalogue import look_up
from gisagent.sources.dcgm.connection import Connection
from gisagent.sources.dcgm.install import find_bindings

dcgm = Connection(find_bindings(Path(sys.argv[1])).load(), sys.argv[2])
dcgm.discover()
names = [name for name in vars(dcgm.fields_module) if name.startswith("DCGM_FI_")]
fields = {name: vars(found) for name in names if (found := look_up(dcgm.fields_module, name))}
instances = entities.instances(dcgm)
whole = dcgm.gpu_ids.keys() - {part.device for part in instances}
rows = [(str(dcgm.gpu_ids[uuid]), (0, 1, 4, 5), {"UUID": uuid}) for uuid in whole]
for part, (_, number) in instances.items():
    rows.append((f"i:{number}", (4, 5), {"UUID": part.device, "GPU_I_ID": str(part.part)}))
for number in dcgm.call_if_supported("GetEntityGroupEntities", entities.SWITCH, 0) or ():
    rows.append((f"n:{number}", (3,), {"nvswitch": f"nvswitch{number}"}))
# One link of each device is enough to show that its ID is packed as DCGM reads it.
for link in {(link.kind, link.device): link for link in entities.links_up(dcgm)}.values():
    if link.kind == "switch_link":
        name, labels = f"switch_link:{link.device}", {"nvswitch": f"nvswitch{link.device}"}
    else:
        name, labels = f"gpu_link:{dcgm.gpu_ids[link.device]}", {"gpu_uuid": link.device}
    rows.append((f"{name}:{link.part}", (entities.LINK,), {**labels, "nvlink": str(link.part)}))
print(json.dumps([fields, rows]))
"""
# DCGM says 0 where a card has no such thing, and we serve nothing.
ZERO_FOR_NONE = (140, 174, 409, 419, 429, 439, 449, 526)
# An H200's driver says "not supported" for these. Among many fields, dmon sometimes shows 0.
POWER_SMOOTHING = range(1425, 1443)
# An idle card's PCIe traffic comes in bursts, and the engine counts XIDs from before the daemon.
_UNSTEADY = (230, 1009, 1010)


def dmon_samples(output, ids):
    """By field: its numbers. dmon ends one that is too long for its column with dots."""
    samples = defaultdict(list)
    for line in output.splitlines():
        cells = line.split()
        if len(cells) > len(ids) + 1 and not line.startswith(("#", "ID")):
            for number, cell in zip(ids, cells[-len(ids) :], strict=True):
                if cell.lstrip("-").replace(".", "", 1).isdecimal():
                    samples[number].append(float(cell))
    return samples


def dmon(engine, entity, ids):
    """The profiling fields go apart: an engine may refuse them."""
    samples = {}
    for some in (sorted(ids - PROFILING_IDS), sorted(ids & PROFILING_IDS)):
        for chunk in (some[start : start + 60] for start in range(0, len(some), 60)):
            flags = "-i", entity, "-e", ",".join(map(str, chunk)), "-c", 3, "-d", 500
            samples |= dmon_samples(engine.dcgmi("dmon", *flags, check=False), chunk)
    return samples


def is_a_series(name, source):
    known = counters.KNOWN.get(counters.ALIASES.get(name, name))
    return known.kind != counters.LABEL if known else source == "dcgm"


def test_dmons_blank_and_cut_values_are_no_samples():
    output = (
        "#Entity   TMPTR  POWER   TOTEC\nID        C      W       mJ\n"
        "GPU 0     N/A    78.951  218...\nGPU 0     35     79.000  218...\n"
    )
    assert dmon_samples(output, [150, 155, 156]) == {150: [35], 155: [78.951, 79]}


@pytest.mark.dcgm
@pytest.mark.parametrize("source", ["dcgm", pytest.param("nvml", marks=pytest.mark.gpu)])
def test_each_served_field_equals_dmons(real_engine, serve, tmp_path, source):
    engine = real_engine(4)
    line = [sys.executable, "-c", _DESCRIBE, engine.copy.bindings, engine.address]
    fields, entities = json.loads(subprocess.check_output(line))
    (tmp_path / "all.csv").write_text("\n".join(fields))
    numeric = {n: f for n, f in fields.items() if f["type"] in "di" and is_a_series(n, source)}

    def samples():
        def ids(levels):
            return {field["id"] for field in numeric.values() if field["level"] in levels}

        return {entity: dmon(engine, entity, ids(levels)) for entity, levels, _ in entities}

    def faults_of(scrape, *rounds):
        faults = {}
        for entity, _, labels in entities:
            for name, field in numeric.items():
                theirs = [v for each in rounds for v in each[entity].get(field["id"], ())]
                if not theirs or field["id"] in _UNSTEADY:
                    continue
                ours = scrape.value(name, **labels)
                margin = 0.05 if name.endswith("_RATIO") and field["type"] == "d" else 2
                margin += 0.1 * max(theirs) if min(theirs) < max(theirs) else 0
                if ours is None:
                    right = field["id"] in (*ZERO_FOR_NONE, *POWER_SMOOTHING) and not any(theirs)
                else:
                    right = min(theirs) - margin <= ours <= max(theirs) + margin
                if not right:
                    faults[entity, name] = ours, theirs
        return faults

    before = samples()
    flags = ("--dcgm-host", "off") if source == "nvml" else ()
    daemon = serve("-f", tmp_path / "all.csv", *flags, env={"GISAGENT_DCGM_PROFILING": "true"})
    # The engine may have a profiling value only at its third turn, which the daemon reads at its
    # own fourth, after 30 s.
    scrape = daemon.until(lambda scrape: scrape.value("rounds_total") > 175)
    assert faults_of(scrape, before, samples()) == {}
    assert sum(map(len, before.values())) >= 20
    # An older dcgmi cannot name a link.
    assert [entity for entity in before if not before[entity] and "link" not in entity] == []

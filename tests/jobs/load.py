"""A command for tests: it computes on simulated GPUs until a record in a folder shows it.

Usage: load.py FOLDER [UUID...]. With no UUID it uses cuda:0.
"""

import json
import os
import sys
import time
from pathlib import Path

import gisagent
from gisagent.settings import load_settings
from gisagent.simulator.simulation import Simulation

MEMORY_BYTES = 3 * 2**30


def recorded(folder):
    records = (json.loads(path.read_text()) for path in Path(folder).rglob("gisagent-*.json"))
    return any(
        # A first sample covers no time, so it gives the process no energy.
        process["pid"] == os.getpid() and gpu["samples"] > 1
        for record in records
        for gpu in record["gpus"]
        for process in gpu["processes"]
    )


if __name__ == "__main__":
    simulation = Simulation.open(load_settings())
    for uuid in sys.argv[2:] or [gisagent.resolve(cuda=0).uuid]:
        simulation.set_load(uuid, os.getpid(), memory_bytes=MEMORY_BYTES)
        print(os.getpid(), uuid, flush=True)
    deadline = time.monotonic() + 120
    while not recorded(sys.argv[1]):
        if time.monotonic() > deadline:
            sys.exit("no record ever showed this process")
        time.sleep(0.1)

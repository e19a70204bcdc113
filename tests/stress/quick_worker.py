"""Speaks as a sound worker does, without torch, for tests of what the parent makes of a node.

QUICK_WORKER_PEER is what becomes of the copy from the second GPU to the third.
QUICK_WORKER_BAD_UPLOAD is the turn, from 1, in which the copy from the host is wrong.
QUICK_WORKER_SUSPENDED is the seconds for which the job stood still under load.
QUICK_WORKER_NO_MEMORY leaves no room for the memory test.
"""

import itertools
import json
import os
import runpy
import sys
import time
from pathlib import Path

entry, plan = Path(sys.argv[1]), json.loads(sys.argv[2])
channel = runpy.run_path(str(entry.with_name("channel.py")))["open_to_parent"]()


def load():
    totals = dict.fromkeys(("seconds", "products", "flops", "wrong_products", "wrong_words"), 0)
    totals |= {"dtype": "fp32", "shape": [1, 1, 1], "product_seconds": 0.001, "unproven": None}
    memory = 0 if "QUICK_WORKER_NO_MEMORY" in os.environ else 2**23
    totals |= dict.fromkeys(("memory_bytes", "memory_moved_bytes"), memory)
    channel.send("ready", **totals, memory_seconds=1, memory_passes=2)
    order, began, products = channel.receive(), time.monotonic(), 0
    began -= float(os.environ.get("QUICK_WORKER_SUSPENDED", 0))
    while not order.get("stop") and not 0 < plan["duration"] <= totals["seconds"]:
        order, products = channel.receive(0.1) or {}, products + 1
        totals |= {"seconds": time.monotonic() - began, "products": products, "flops": products}
        channel.send("progress", **totals)
    channel.send("done")


def bench():
    channel.send("ready")
    turns, bad_turn = itertools.count(1), int(os.environ.get("QUICK_WORKER_BAD_UPLOAD", 0))
    while order := channel.receive():
        trouble = os.environ.get("QUICK_WORKER_PEER")
        if "keep_copying" in order:
            channel.send("copying")
        elif order["measure"] == "host_to_device" and next(turns) == bad_turn:
            channel.send("wrong", text="a copy differs from its source")
        elif trouble and (order.get("source"), order.get("target")) == (1, 2):
            channel.send("wrong" if "differs" in trouble else "unmeasured", text=trouble)
        else:
            channel.send("measured", rates=[1], began=0, ended=0)


{"load": load, "bench": bench}[plan["task"]]()
channel.receive()

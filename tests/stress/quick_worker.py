"""The worker, with troubles that the simulator has no fault for.

QUICK_WORKER_PEER is what becomes of the copy from the second GPU to the third.
QUICK_WORKER_BAD_UPLOAD is the turn, from 1, in which the copy from the host is wrong.
QUICK_WORKER_ERROR is the error that measuring the memory's speed raises.
QUICK_WORKER_NO_MEMORY leaves no room for the memory test.
"""

import itertools
import os
import runpy
import sys

runpy.run_path(sys.argv[1])["load_package"]()

from gisagent_worker import tasks  # noqa: E402
from gisagent_worker.builtin.engine import BuiltinEngine  # noqa: E402
from gisagent_worker.errors import WrongResultError  # noqa: E402

measure, uploads = BuiltinEngine.measure, itertools.count(1)
bad_upload = int(os.environ.get("QUICK_WORKER_BAD_UPLOAD", 0))


def troubled(engine, order):
    trouble = None
    if order.name == "host_to_device" and next(uploads) == bad_upload:
        trouble = "a copy differs from its source"
    elif (order.source, order.target) == (1, 2):
        trouble = os.environ.get("QUICK_WORKER_PEER")
    elif order.name == "memory":
        trouble = os.environ.get("QUICK_WORKER_ERROR")
    if trouble:
        raise (WrongResultError if "differs" in trouble else RuntimeError)(trouble)
    return measure(engine, order)


BuiltinEngine.measure = troubled
if "QUICK_WORKER_NO_MEMORY" in os.environ:
    BuiltinEngine.free_bytes = lambda _: 0
tasks.main(sys.argv[2])

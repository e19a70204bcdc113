"""Runs the task that the plan names, and reports the error that ends it."""

import importlib
import os

from .channel import open_to_parent
from .errors import as_failure, starting
from .protocol import WorkerPlan


def main(plan_text: str) -> None:
    plan, channel = WorkerPlan.from_json(plan_text), open_to_parent()
    # torch's own default, which the driver reads as it starts.
    os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")
    try:
        if plan.task in ("probe", "all_reduce"):
            with starting("import"):
                task = importlib.import_module(".pytorch." + plan.task, __package__)
        else:
            task = importlib.import_module("." + plan.task, __package__)
        task.run(plan, channel)
    except Exception as error:
        channel.send(as_failure(error))
    # CUDA's teardown can hang on a faulty card, and the kernel frees everything anyway.
    os._exit(0)

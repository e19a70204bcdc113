"""Entry point: `python __main__.py PLAN`, where PLAN is a JSON object that names a `task`."""

import gc
import importlib
import json
import os
import sys
import types

PACKAGE = "gisagent_worker"


def main() -> None:
    # Load this folder as a package of its own: the interpreter may not have gisagent.
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [
        entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)
    ]
    package = types.ModuleType(PACKAGE)
    package.__path__ = [folder]
    sys.modules[PACKAGE] = package

    plan = json.loads(sys.argv[1])
    channel = importlib.import_module(PACKAGE + ".channel").open_to_parent()
    # The probe must start with nothing on any card.
    if plan["task"] != "probe" and not plan["simulated"]:
        importlib.import_module(PACKAGE + ".context").make_early()
    stage = "import"
    try:
        gc.disable()  # Importing torch creates many objects, but almost no garbage.
        task = importlib.import_module(PACKAGE + "." + plan["task"])
        gc.freeze()
        gc.enable()
        stage = "run"
        task.run(plan, channel)
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        channel.send("error", stage=stage, text=text, python=sys.executable)
    # CUDA's teardown can hang on a faulty card, and the kernel frees everything anyway.
    os._exit(0)


if __name__ == "__main__":
    main()

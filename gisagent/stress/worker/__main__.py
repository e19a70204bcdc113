"""Entry point: `python __main__.py PLAN`, where PLAN is a `WorkerPlan` as JSON."""

import importlib
import os
import sys
import types

PACKAGE = "gisagent_worker"


def load_package() -> None:
    """Load this folder as a package of its own: the interpreter may not have gisagent."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [
        entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)
    ]
    package = types.ModuleType(PACKAGE)
    package.__path__ = [folder]
    sys.modules[PACKAGE] = package


if __name__ == "__main__":
    load_package()
    importlib.import_module(PACKAGE + ".tasks").main(sys.argv[1])

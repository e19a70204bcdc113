"""Keeps a job's PYTHONPATH and working folder from shadowing the modules that we need.

It runs before any other import, so it uses only what the interpreter has loaded already.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from gisagent.util.installation import PACKAGE


def standard_library() -> list[str]:
    folder = os.path.dirname(os.__file__)
    return [entry for entry in sys.path if entry == folder or entry.endswith("/lib-dynload")]


def prefer_own_modules() -> None:
    """Look for a module where gisagent is installed, and only then along the whole path.

    `sys.path` stays as it is, so that a site's own pynvml or grpc still reaches our children.
    """
    standard, home = standard_library(), os.path.dirname(PACKAGE)
    if not standard or PathFinder not in sys.meta_path:
        return
    # Python puts the user's folders before the standard library, and site-packages after it.
    start = sys.path.index(standard[0])
    users, installed = sys.path[:start], sys.path[start:]
    if home in map(os.path.abspath, users) and home not in installed:
        # A module, Spack or `pip --target` provides us, and so our dependencies too.
        installed = [home]

    class Finder:
        @staticmethod
        def find_spec(name: str, path: object, target: object = None) -> ModuleSpec | None:
            spec = None if path else PathFinder.find_spec(name, [*standard, *installed])
            # A namespace package may have parts anywhere.
            return spec if spec and spec.origin else None

    sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder)

"""Starts the process of a `Child`. It imports little, so that a command can do it first."""

import atexit
import contextlib
import os
import socket
import sys

from gisagent.util import installation, processes
from gisagent.util.import_order import standard_library

_HOME = os.path.dirname(installation.PACKAGE)
# The package comes from where ours did, even if the path holds another version.
_START = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[2:3]; import gisagent; "
    "sys.path[:] = sys.argv[3:]; "
    "from gisagent.node.child_main import serve; serve()"
)
COLLECTOR = "gisagent.sources.nvml.collector:Collector"
Spawned = tuple[socket.socket, processes.Process]
_started_early: dict[str, Spawned] = {}


def start_early(service: str) -> None:
    """Have the next `Child` of ``service`` do its imports while we do ours. Do not fork between."""
    with contextlib.suppress(OSError):
        _started_early[service] = _start(service)
        atexit.register(_end_unused)


def _end_unused() -> None:
    for ours, process in _started_early.values():
        ours.close()
        process.kill()
        processes.ends(process, 0.5)


def take(service: str) -> Spawned:
    """A socket to a new process that serves ``service``, and the process."""
    return _started_early.pop(service) if service in _started_early else _start(service)


def _start(service: str) -> Spawned:
    installation.require_unchanged()
    ours, theirs = processes.socket_pair()
    command = [sys.executable, "-S", "-c", _START, service, _HOME, *_path()]
    with theirs:
        try:
            return ours, processes.start(command, os.environ, stdin=theirs.fileno())
        except OSError:
            ours.close()
            raise


def _path() -> list[str]:
    """Our import path without the user's own folders, whose modules could shadow a vendor's."""
    own = {"."}
    # The working folder may have been deleted.
    with contextlib.suppress(OSError):
        own.add(os.path.dirname(os.path.realpath(sys.argv[0] if sys.argv else "")))
        own.add(os.getcwd())
    # Under Jupyter or `python -m timeit`, the program itself lies among the libraries.
    own = {folder for folder in own if not folder.endswith("-packages")}
    kept = (entry for entry in sys.path if os.path.normpath(entry) not in own)
    return [*dict.fromkeys([*standard_library(), *kept, _HOME])]

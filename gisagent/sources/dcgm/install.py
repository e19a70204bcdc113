"""Finds and loads DCGM on this machine. The simulator provides its own `Installation`."""

import importlib
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from gisagent.util.errors import UnavailableError
from gisagent.util.text import printable

# Where NVIDIA's packages put the bindings, outside site-packages: version 4, then 3.
PACKAGE_FOLDERS = (
    "/usr/share/datacenter-gpu-manager-4/bindings/python3",
    "/usr/local/dcgm/bindings/python3",
)
DEFAULT_PORT = 5555
_CONNECT_SECONDS = 2


class Installation(Protocol):
    """A DCGM installation. It has no open resources, so it can be sent to a child process."""

    def load(self) -> tuple[Any, Any]:
        """The modules ``dcgm_agent`` and ``dcgm_structs``, with their library loaded."""

    def refusal(self, address: str) -> str | None:
        """The error from connecting to ``unix://PATH`` or ``HOST[:PORT]``; None on success."""


def find_bindings(named: Path | None) -> "Bindings | None":
    """The bindings in the folder that the user named, else the first in the usual places."""
    if named is None:
        folders = [Path(folder) for folder in (*PACKAGE_FOLDERS, *_python_path())]
    else:
        # In 2.x and 3.x packages the folder "bindings" itself may hold a Python 2 copy.
        folders = [named / "python3", named.parent if named.suffix == ".py" else named]
    for folder in folders:
        if os.path.isfile(folder / "pydcgm.py"):
            return Bindings(folder.absolute())
    return None


def _python_path() -> list[str]:
    # Environment modules put a site's DCGM here. A relative entry would trust the working folder.
    return [entry for entry in os.environ.get("PYTHONPATH", "").split(":") if os.path.isabs(entry)]


@dataclass(frozen=True)
class Bindings:
    folder: Path

    def load(self) -> tuple[Any, Any]:
        # Avoid pydcgm's classes: they destroy groups when garbage-collected (3.x) or never free
        # their handles (from 4.5). The two low-level modules do neither.
        if str(self.folder) not in sys.path:
            sys.path.insert(0, str(self.folder))
        shown = printable(str(self.folder))
        try:
            structs = importlib.import_module("dcgm_structs")
            agent = importlib.import_module("dcgm_agent")
        except Exception as error:
            raise UnavailableError(
                f"DCGM's bindings in {shown} cannot be imported ({error!r}). Reinstall DCGM 3 or 4"
            ) from None
        try:
            structs._dcgmInit(self._library_folder())
        except structs.DCGMError:
            raise UnavailableError(
                f"DCGM's bindings in {shown} found no libdcgm of their own major version. "
                "Install that version's library, or add its folder to LD_LIBRARY_PATH"
            ) from None
        return agent, structs

    def _library_folder(self) -> str | None:
        """Find libdcgm near the bindings, as in an unpacked package. They never look there."""
        for prefix in self.folder.parents[:4]:
            for name in ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu"):
                # Skip world-writable prefixes: anyone could put a library in /tmp/lib.
                if not prefix.stat().st_mode & 0o002 and any((prefix / name).glob("libdcgm.so.?")):
                    return str(prefix / name)
        return None

    def refusal(self, address: str) -> str | None:
        # Probe with a plain socket: if nothing listens, DCGM itself retries for seconds.
        try:
            if address.startswith("unix://"):
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.settimeout(_CONNECT_SECONDS)
                    probe.connect(address.removeprefix("unix://"))
            else:
                socket.create_connection(host_and_port(address), _CONNECT_SECONDS).close()
        except (OSError, ValueError) as error:
            return str(getattr(error, "strerror", None) or error)
        return None


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if host and port.isdecimal():
        return host.strip("[]"), int(port)
    return address.strip("[]"), DEFAULT_PORT

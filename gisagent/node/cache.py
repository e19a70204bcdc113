"""Caches the results of the slow sources. The key covers everything that could change them.

NVML and DCGM are never cached: they are fast, and NVML's result is part of the key.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gisagent import __version__
from gisagent.model.bus_id import BusId
from gisagent.model.sighting import Sighting, SourceStatus, Survey
from gisagent.sources.machine import Machine
from gisagent.util.errors import UsageError
from gisagent.util.files import replace_file
from gisagent.util.text import read_bytes

MAX_BYTES, MAX_ENTRIES = 2**20, 8
_MARK = "gisagent_map_cache"
_START = f'{{"{_MARK}"'.encode()


def cache_key(machine: Machine, host: str, nvml: Survey, minors: Survey) -> str:
    prefixes = ("CUDA_", "NVIDIA_", "LD_LIBRARY_PATH", "LD_PRELOAD", "PATH")
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    facts = [
        __version__,
        host,
        machine.simulated,
        os.geteuid(),
        # Without a boot ID we cannot detect a reboot, so the key must never match.
        machine.boot_id() or os.urandom(8),
        _cgroup(machine),
        # Where CUDA keeps compiled code changes no number, and each job may have its own folder.
        sorted(item for item in variables.items() if not item[0].startswith("CUDA_CACHE_")),
        [os.path.exists(os.path.join(folder, "nvidia-smi")) for folder in os.get_exec_path()],
        _mps_daemon(),
        nvml,
        minors,
    ]
    try:
        # hashlib would load OpenSSL, which is 3 MB in the daemon.
        from _blake2 import blake2b
    except ImportError:
        from hashlib import blake2b
    return blake2b(ascii(facts).encode(), digest_size=20).hexdigest()


class MapCache:
    """The cache file. A missing or damaged file is a cache miss, never an error."""

    def __init__(self, named: Path | None, folder: Path) -> None:
        self._path, self._own = named or folder / "map-cache.json", named is None

    @property
    def absent(self) -> bool:
        return not os.path.exists(self._path)

    def load(self, key: str) -> dict[str, Survey] | None:
        try:
            entry = self._entries()[key]
            if entry["check"] != _checksum(entry["surveys"]):
                return None
            return {name: _survey(entry["surveys"][name]) for name in ("cuda", "nvidia_smi")}
        except (KeyError, TypeError, ValueError):
            return None

    def store(self, key: str, surveys: Mapping[str, Survey]) -> None:
        if not self._replaceable():
            return
        plain = json.loads(json.dumps({name: asdict(survey) for name, survey in surveys.items()}))
        others = [item for item in self._entries().items() if item[0] != key][1 - MAX_ENTRIES :]
        entries = {**dict(others), key: {"surveys": plain, "check": _checksum(plain)}}
        with contextlib.suppress(OSError, ValueError, RecursionError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._path, json.dumps({_MARK: 1, "entries": entries}), mode=0o600)

    def _replaceable(self) -> bool:
        """True if we may overwrite the path. A mistyped --mapping-file must destroy nothing."""
        if not os.path.lexists(self._path):
            return True
        try:
            if not self._path.is_file():
                return False
            with self._path.open("rb") as file:
                start = file.read(len(_START))
        except OSError:
            return False
        return self._own or _START.startswith(start)

    def _entries(self) -> dict[str, Any]:
        try:
            if not self._path.is_file():
                return {}
            document = json.loads(read_bytes(self._path, "cache", MAX_BYTES))
            return dict(document["entries"]) if document[_MARK] == 1 else {}
        except (UsageError, OSError, ValueError, KeyError, TypeError, RecursionError):
            return {}


def _checksum(surveys: object) -> int:
    return zlib.crc32(json.dumps(surveys, sort_keys=True).encode())


def _survey(plain: Mapping[str, Any]) -> Survey:
    rows = ({**row, "bus_id": BusId.parse(row["bus_id"] or "")} for row in plain["sightings"])
    return Survey(SourceStatus(**plain["status"]), tuple(Sighting(**row) for row in rows))


def _mps_daemon() -> int | None:
    """When the MPS daemon started. It decides which cards its clients see, and their order."""
    folder = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    try:
        return os.lstat(os.path.join(folder, "control")).st_ctime_ns
    except OSError:
        return None


def _cgroup(machine: Machine) -> bytes:
    try:
        return machine.read("/proc/self/cgroup")
    except OSError:
        return b""

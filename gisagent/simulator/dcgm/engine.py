"""A simulated engine's tables: connections, groups, field groups and jobs."""

import contextlib
import fcntl
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Card
from gisagent.simulator.state import is_running
from gisagent.util.files import replace_file

BUILT_IN_GROUPS = ("DCGM_ALL_SUPPORTED_GPUS", "DCGM_ALL_SUPPORTED_NVSWITCHES")


@dataclass
class Tables:
    """An engine's state. Keys are strings, for JSON. "owner" is a connection; None for dcgmi."""

    started: float = 0
    next_group: int = len(BUILT_IN_GROUPS)
    # The PID of each connection's process.
    connections: dict[str, int] = field(default_factory=dict)
    groups: dict[str, Any] = field(default_factory=dict)
    field_groups: dict[str, Any] = field(default_factory=dict)
    jobs: dict[str, Any] = field(default_factory=dict)
    # The diagnostic that runs: its "id", its "owner", its cards' "uuids", and when it "ends".
    diag: dict[str, Any] | None = None

    def add_group(self, name: str, gpu_ids: Sequence[int], owner: str | None) -> int:
        self.groups[str(self.next_group)] = {"name": name, "gpus": list(gpu_ids), "owner": owner}
        self.next_group += 1
        return self.next_group - 1

    def disconnect(self, connection: str) -> None:
        """Remove a client and its groups. Its jobs stay, as in DCGM."""
        del self.connections[connection]
        if self.diag and self.diag["owner"] == connection:
            self.diag = None
        for table in (self.groups, self.field_groups):
            for key in [key for key, row in table.items() if row["owner"] == connection]:
                del table[key]


class EmbeddedEngine:
    """An engine inside one process. It sees the same GPUs as that process."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self._tables, self._lock = Tables(), threading.Lock()

    @property
    def version(self) -> str:
        assert self.simulation.spec.dcgm is not None
        return self.simulation.spec.dcgm.version

    def cards(self) -> dict[int, Card]:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        return {} if hidden else dict(enumerate(self.simulation.visible_cards()))

    @contextlib.contextmanager
    def tables(self) -> Iterator[Tables]:
        with self._lock:
            yield self._tables


class HostEngine(EmbeddedEngine):
    """An engine that sees the whole node. All processes share its state through a file."""

    @property
    def version(self) -> str:
        skews = self.simulation.faults("dcgm_skew")
        return str(skews[-1].details.get("version", "3.3.9")) if skews else super().version

    @property
    def running(self) -> bool:
        dcgm = self.simulation.spec.dcgm
        if self.simulation.faults("dcgm_stopped"):
            with self.tables():
                return False
        return dcgm is not None and dcgm.host_engine

    def cards(self) -> dict[int, Card]:
        cards = self.simulation.spec.cards
        restarts = self.simulation.faults("dcgm_restart")
        ids = restarts[-1].details.get("ids") if restarts else None
        return dict(zip(ids or [card.dcgm_id for card in cards], cards, strict=False))

    @contextlib.contextmanager
    def tables(self) -> Iterator[Tables]:
        path = self.simulation.folder / "dcgm.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        # Lock a separate file: the state file gets replaced, and reading faults may lock the
        # folder.
        lock = os.open(path.with_suffix(".lock"), os.O_RDONLY | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            saved = path.read_text() if path.exists() else "{}"
            tables = self._current(Tables(**json.loads(saved)))
            yield tables
            if (text := json.dumps(vars(tables))) != saved:
                replace_file(path, text)
        finally:
            os.close(lock)

    def groups(self) -> dict[int, tuple[str, list[int]]]:
        """The groups that ``dcgmi group -l`` would show, without the built-in ones."""
        with self.tables() as tables:
            return {int(key): (row["name"], row["gpus"]) for key, row in tables.groups.items()}

    def jobs(self) -> list[str]:
        with self.tables() as tables:
            return list(tables.jobs)

    def diagnosed(self) -> list[str]:
        """The UUIDs of the cards that a diagnostic is testing now."""
        with self.tables() as tables:
            return list(tables.diag["uuids"]) if tables.diag else []

    def add_group(self, name: str, gpu_ids: Sequence[int]) -> int:
        """Add a group that outlives its creator, as dcgmi does."""
        with self.tables() as tables:
            return tables.add_group(name, gpu_ids, None)

    def _current(self, tables: Tables) -> Tables:
        ends = [*self.simulation.faults("dcgm_restart"), *self.simulation.faults("dcgm_stopped")]
        if (started := max((fault.start for fault in ends), default=0)) > tables.started:
            return Tables(started)
        for connection, pid in list(tables.connections.items()):
            if not is_running(pid):
                tables.disconnect(connection)
        if tables.diag and time.monotonic() > tables.diag["ends"]:
            tables.diag = None
        return tables

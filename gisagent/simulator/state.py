"""The mutable state of a simulated node, in one file that all its processes share."""

import contextlib
import fcntl
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gisagent.simulator.physics import History
from gisagent.simulator.spec import Fault, Load
from gisagent.util.files import replace_file

FIRST_MADE_UP_PID = 5_000_000


@dataclass
class State:
    # Each load with its card's UUID, since the load itself may name a slice.
    loads: list[tuple[str, Load]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    histories: dict[str, History] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)

    @cached_property
    def by_card(self) -> dict[str, list[Load]]:
        loads = defaultdict(list)
        for card, load in self.loads:
            loads[card].append(load)
        return dict(loads)

    @cached_property
    def by_pid(self) -> dict[int, Load]:
        return {load.pid: load for _, load in self.loads}

    @cached_property
    def demand(self) -> dict[str, tuple[float, int]]:
        """How busy each card or slice is, and how many bytes are allocated on it."""
        totals: dict[str, tuple[float, int]] = {}
        for card, load in self.loads:
            for uuid in {card, load.uuid}:
                busy, allocated = totals.get(uuid, (0, 0))
                totals[uuid] = min(1, busy + load.utilization), allocated + load.memory_bytes
        return totals

    @cached_property
    def real_pids(self) -> list[int]:
        return [pid for pid in self.by_pid if pid < FIRST_MADE_UP_PID]

    def history(self, card: str, now: float) -> History:
        return self.histories.get(card, History()).after(now, self.demand.get(card, (0, 0))[0])


class StateFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "node.json"
        self._cached: tuple[object, State] = (None, State())
        self._reaped = 0.0

    def read(self) -> State:
        state = self._load()
        if state.real_pids and time.monotonic() - self._reaped > 0.02:
            self._reaped = time.monotonic()
            if not all(map(is_running, state.real_pids)):
                with contextlib.suppress(OSError), self.edit():
                    pass
                state = self._load()
        return state

    @contextlib.contextmanager
    def edit(self) -> Iterator[State]:
        """Lock the state for editing. It is advanced to now, and exited processes are removed."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(self._path.parent, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            old, now = self._parse(), time.monotonic()
            ended = {pid for pid in old.real_pids if not is_running(pid)}
            state = State(
                [(card, load) for card, load in old.loads if load.pid not in ended],
                old.faults,
                {card: old.history(card, now) for card in {*old.histories, *old.by_card}},
                old.files,
            )
            yield state
            for card, _ in state.loads:
                state.histories.setdefault(card, History(now))
            document = {key: getattr(state, key) for key in State.__dataclass_fields__}
            replace_file(self._path, json.dumps({**document, "boot": _boot_id()}, default=vars))
        finally:
            os.close(lock)

    def _load(self) -> State:
        try:
            status = os.stat(self._path)
            version: object = (status.st_ino, status.st_mtime_ns, status.st_size)
            # Timestamps are coarse and inodes are reused, so always re-read a very recent file.
            if 0 <= time.time() - status.st_mtime < 0.02:
                version = object()
        except OSError:
            version = None
        if version != self._cached[0]:
            self._cached = (version, self._parse())
        return self._cached[1]

    def _parse(self) -> State:
        try:
            document = json.loads(self._path.read_bytes())
            if document["boot"] != _boot_id():
                return State()
            return State(
                [(card, Load(**load)) for card, load in document["loads"]],
                [Fault(**fault) for fault in document["faults"]],
                {card: History(**row) for card, row in document["histories"].items()},
                document["files"],
            )
        except (OSError, ValueError, KeyError, TypeError):
            return State()


def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()


def is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] != b"Z"
    except OSError:
        return False

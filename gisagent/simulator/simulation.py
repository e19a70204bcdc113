"""A running simulated node: its cards, their loads and their faults."""

import os
import time
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gisagent.model.field import COUNTER
from gisagent.settings import Settings
from gisagent.simulator import physics
from gisagent.simulator.spec import FAULT_FAMILIES, FAULT_KINDS, Card, Fault, Load, NodeSpec, Slice
from gisagent.simulator.state import StateFile
from gisagent.sources.optional_fields import ALL_FIELDS
from gisagent.util import parsers
from gisagent.util.errors import UsageError
from gisagent.util.files import nearest_existing

_UNKNOWN_ERROR = 999


class Simulation:
    def __init__(self, spec: NodeSpec, folder: Path, started: float) -> None:
        self.spec, self.folder, self.started = spec, folder, started
        self._file = StateFile(folder)
        self._scripted = [
            replace(f, start=started + f.start, end=None if f.end is None else started + f.end)
            for f in spec.faults
        ]

    @classmethod
    def open(cls, settings: Settings) -> "Simulation":
        from gisagent.simulator.description import load_node

        spec = load_node(settings.simulate_node or "workstation", settings.host)
        if settings.simulate_visible is not None:
            spec = replace(spec, visible=_minors(settings.simulate_visible))
        return cls(spec, _writable(settings.state_folder.absolute()), time.monotonic())

    def __reduce__(self) -> tuple[Any, ...]:
        return Simulation, (self.spec, self.folder, self.started)

    def present_cards(self) -> list[Card]:
        """The cards that the driver lists now, with their current slices."""
        return [
            self._repartitioned(c) for c in self.spec.cards if not self.faults("vanished", c.uuid)
        ]

    def visible_cards(self) -> list[Card]:
        """The cards that this process may open."""
        return [
            card
            for card in self.present_cards()
            if (self.spec.visible is None or card.minor in self.spec.visible)
            and not self.faults("no_access", card.uuid)
        ]

    def readings(self, card: Card) -> dict[str, float]:
        state = self._file.read()
        busy, allocated = state.demand.get(card.uuid, (0, 0))
        history = state.history(card.uuid, time.monotonic())
        values = physics.card_readings(card, history, busy, allocated)
        if not (self._scripted or state.faults):
            return values
        for fault in self.faults("counter_reset", card.uuid)[-1:]:
            past = physics.card_readings(card, state.history(card.uuid, fault.start), busy, 0)
            for name in values:
                if ALL_FIELDS[name].kind == COUNTER and "lifetime" not in name:
                    values[name] = max(0, values[name] - fault.details.get(name, past[name]))
        for fault in self.faults("count", card.uuid):
            name = fault.details["name"]
            values[name] = values.get(name, 0) + fault.details["amount"]
        for fault in self.faults("reading", card.uuid):
            values.pop(fault.details["name"], None)
            if fault.details.get("value") is not None:
                values[fault.details["name"]] = fault.details["value"]
        return values

    def failing(self, card: Card) -> dict[str, int]:
        """NVML's error code for each reading whose call fails now."""
        faults = self.faults("call_fails", card.uuid)
        return {f.details["name"]: f.details.get("code") or _UNKNOWN_ERROR for f in faults}

    def slice_readings(self, card: Card, part: Slice) -> dict[str, float]:
        busy, allocated = self._file.read().demand.get(part.uuid, (0, 0))
        used = min(allocated, part.memory_bytes)
        return {
            "memory_total_bytes": part.memory_bytes,
            "memory_used_bytes": used,
            "memory_free_bytes": part.memory_bytes - used,
            **(physics.activity(busy) if card.gpm else {}),
        }

    def profiled(self, card: Card, part: Slice) -> dict[str, float]:
        """A slice's activity as DCGM measures it, which needs no GPM."""
        return physics.activity(self._file.read().demand.get(part.uuid, (0, 0))[0])

    def processes(self, card: Card) -> list[Load]:
        return self._file.read().by_card.get(card.uuid, [])

    def process(self, pid: int) -> Load | None:
        return self._file.read().by_pid.get(pid)

    def set_load(
        self, uuid: str, pid: int, utilization: float = 1.0, memory_bytes: int = 0, **more: Any
    ) -> None:
        """Put a process on a card or slice, until it ends or is cleared. ``more``: see `Load`."""
        self.set_loads([Load(uuid, pid, utilization, memory_bytes, **more)])

    def set_loads(self, loads: Iterable[Load]) -> None:
        cards = {
            uuid: card.uuid
            for card in map(self._repartitioned, self.spec.cards)
            for uuid in (card.uuid, *(part.uuid for part in card.slices))
        }
        new = {(load.uuid, load.pid): (cards[load.uuid], load) for load in loads}
        with self._file.edit() as state:
            kept = [row for row in state.loads if (row[1].uuid, row[1].pid) not in new]
            state.loads = [*kept, *new.values()]

    def clear_load(self, pid: int | None, uuid: str | None = None) -> None:
        """Remove one process's load, or all loads if ``pid`` is None."""
        with self._file.edit() as state:
            state.loads = [
                (card, load)
                for card, load in state.loads
                if pid not in (None, load.pid) or uuid not in (None, load.uuid)
            ]

    def put_file(self, path: str, text: str) -> None:
        """Have the simulated machine serve a file of /proc or /sys."""
        with self._file.edit() as state:
            state.files[path] = text

    def files(self) -> dict[str, str]:
        return self._file.read().files

    def inject(self, kind: str, uuid: str | None = None, **details: Any) -> None:
        """Start a fault now, on one card or on all."""
        if kind not in FAULT_KINDS and not kind.startswith(FAULT_FAMILIES):
            raise ValueError(f"unknown fault {kind!r}")
        if kind == "counter_reset" and uuid is None:
            for card in self.spec.cards:
                self.inject(kind, card.uuid)
            return
        with self._file.edit() as state:
            now = time.monotonic()
            if kind == "counter_reset":
                card = next(card for card in self.spec.cards if card.uuid == uuid)
                history = state.histories.get(card.uuid, physics.History()).after(now, 0)
                details = physics.card_readings(card, history, 0, 0)
            state.faults.append(Fault(kind, uuid, details, now))

    def clear_fault(self, kind: str | None = None, uuid: str | None = None) -> None:
        with self._file.edit() as state:
            state.faults = [
                fault
                for fault in state.faults
                if kind not in (None, fault.kind) or uuid not in (None, fault.uuid)
            ]

    def faults(self, kind: str, uuid: str | None = None) -> list[Fault]:
        """The active faults of a kind, on one card or on any."""
        now = time.monotonic()
        return [
            fault
            for fault in (*self._scripted, *self._file.read().faults)
            if fault.kind == kind
            and (uuid is None or fault.uuid in (None, uuid))
            and fault.start <= now
            and (fault.end is None or now < fault.end)
        ]

    def has_had(self, kinds: Container[str]) -> bool:
        """A quick test before `faults`, which looks at the state file once for each kind."""
        return any(fault.kind in kinds for fault in (*self._scripted, *self._file.read().faults))

    def follow(self, *kinds: str, since: float) -> Callable[[], list[Fault]]:
        """Return a function that reports each fault starting at or after ``since``, once."""
        reported: list[Fault] = []

        def new_faults() -> list[Fault]:
            active = (fault for kind in kinds for fault in self.faults(kind))
            new = [fault for fault in active if fault.start >= since and fault not in reported]
            reported.extend(new)
            return new

        return new_faults

    def hangs(self, uuid: str | None = None) -> bool:
        return bool(self.faults("hang", uuid) or self.faults("driver_hang"))

    def wait_out_hang(self, uuid: str) -> None:
        while self.hangs(uuid):
            time.sleep(0.1)

    def wait_for_driver(self) -> None:
        while self.faults("driver_hang"):
            time.sleep(0.1)

    def _repartitioned(self, card: Card) -> Card:
        for fault in self.faults("repartition", card.uuid)[-1:]:
            from gisagent.simulator.description import parse_slices

            return replace(card, slices=parse_slices(fault.details["slices"], f"{card.uuid}/new"))
        return card


def _minors(text: str) -> tuple[int, ...] | None:
    if text.lower() in ("all", "none"):
        return None if text.lower() == "all" else ()
    try:
        return tuple(map(parsers.count, text.replace(",", " ").split()))
    except UsageError as error:
        raise UsageError(f"simulate_visible: {error}") from None


def _writable(folder: Path) -> Path:
    """The folder, or a temporary one if the user's home is read-only."""
    nearest = nearest_existing(folder)
    if nearest == folder or os.access(nearest, os.W_OK):
        return folder
    import tempfile

    own = Path(tempfile.gettempdir()) / f"gisagent-simulated-{os.geteuid()}"
    own.mkdir(mode=0o700, exist_ok=True)
    if own.lstat().st_uid != os.geteuid():
        raise UsageError(f"cannot write to {folder}. Name another folder with --state-dir.")
    return own.joinpath(*folder.parts[-3:])

"""Finds the free GPUs of the caller's allocation, and says why each of the others is not free."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gisagent.jobs.launch.reservations import Reservations
from gisagent.mapping.allocation import allocation, job_names_no_gpu, title, why_none
from gisagent.mapping.select import require_driver
from gisagent.model.gpu_map import Gpu
from gisagent.model.health import Health
from gisagent.model.snapshot import Snapshot
from gisagent.settings import Settings
from gisagent.util.errors import UnavailableError
from gisagent.util.words import plural, size, some

if TYPE_CHECKING:
    from gisagent.node.node import Node

POLL_SECONDS = 2.0
# The first round also starts the child that reads the driver.
_ROUND_SECONDS = 10.0
_MOST_LINES = 16
# The temperature tells that a card answers.
_READINGS = ("memory_free_bytes", "compute_mode", "temperature_celsius")
_COMPUTE_PROHIBITED = 1


@dataclass(frozen=True)
class Wanted:
    # None: all that are free.
    count: int | None = None
    min_free_bytes: int = 0
    wait: bool = False


@dataclass(frozen=True)
class Candidate:
    gpu: Gpu
    title: str
    # Why it is not free, apart from a reservation.
    obstacle: str | None = None
    # False if no waiting can make it free.
    possible: bool = True


@dataclass(frozen=True)
class Look:
    """The allocation at one moment, the freest GPU first."""

    candidates: tuple[Candidate, ...]
    warnings: tuple[str, ...] = ()


def choose_free(
    look: Callable[[], Look],
    wanted: Wanted,
    reservations: Reservations,
    say: Callable[[str, str], None],
    *,
    reserve: bool,
) -> list[Candidate]:
    """The freest GPUs that nobody has reserved. Raises `UnavailableError` if there are too few."""
    said: set[str] = set()
    waiting = False
    while True:
        seen = look()
        for warning in set(seen.warnings) - said:
            said.add(warning)
            say("warning", warning)
        idle = {str(each.gpu.uuid): each for each in seen.candidates if not each.obstacle}
        if reserve and wanted.count:
            chosen = reservations.reserve_free(idle, wanted.count)
        else:
            chosen = [uuid for uuid in idle if reservations.holder(uuid) is None][: wanted.count]
        if wanted.count in (None, len(chosen)):
            return [idle[uuid] for uuid in chosen]

        count = wanted.count or 0
        lines = _obstacles(seen.candidates, reservations)
        possible = [str(each.gpu.uuid) for each in seen.candidates if each.possible]
        if len(possible) < count:
            said_first = f"asked for {plural(count, 'GPU')}, and you can have {len(possible)} here."
            step = "Ask for less. `gisagent list` shows which GPUs are yours."
            raise UnavailableError("\n".join([said_first, *lines, step]))
        if not wanted.wait:
            free = sum(reservations.holder(uuid) is None for uuid in idle)
            said_first = f"too few GPUs are free: {min(free, count - 1)} of the {count} asked for."
            step = "Add --wait (in Python: wait=True), or ask for less."
            raise UnavailableError("\n".join([said_first, *lines, step]))
        if not waiting:
            waiting = True
            say("note", "\n".join([f"waiting for {plural(count, 'free GPU')}.", *lines]))
        time.sleep(POLL_SECONDS)
        # Reservations cost nothing to read, so a long queue leaves the driver alone.
        while sum(reservations.holder(uuid) is None for uuid in possible) < count:
            time.sleep(POLL_SECONDS)


def look_at_node(settings: Settings, wanted: Wanted) -> Look:
    # Imported late: `exec` calls this in a child, and never needs the driver's code itself.
    from gisagent.health.check import check_health
    from gisagent.node.node import Node
    from gisagent.sources.optional_fields import ALL_FIELDS

    fields = {name: replace(ALL_FIELDS[name], optional=False) for name in _READINGS}
    warnings: list[str] = []
    with Node(settings, fields=fields) as node:
        node.require_named_engine()
        require_driver(node.map())
        ours = () if job_names_no_gpu(node.map()) else allocation(node.map())
        if not ours and wanted.count:
            raise UnavailableError(why_none(node.map()))
        candidates = _by_use(_snapshot(node, ours), ours, wanted)
        idle = [node.map().card_of(each.gpu) for each in candidates if not each.obstacle]
        if not idle or (wanted.wait and len(idle) < (wanted.count or 0)):
            return Look(tuple(candidates))
        cards = {str(node.map().card_of(gpu).uuid) for gpu in ours}
        report = check_health(settings, cards, clear=False, warn=warnings.append)
        # The check can take seconds, in which a process may have started.
        candidates = _by_use(_snapshot(node, ours), ours, wanted)
    health = {card.uuid: (card.health, card.reason) for card in report.gpus}
    return Look(tuple(_by_health(candidates, health, report.reason)), tuple(warnings))


def _snapshot(node: "Node", gpus: Sequence[Gpu]) -> Snapshot:
    uuids = [gpu.uuid for gpu in gpus if gpu.uuid]
    return node.snapshot(uuids, everything=True, wait=_ROUND_SECONDS)


def _by_use(snapshot: Snapshot, gpus: Sequence[Gpu], wanted: Wanted) -> list[Candidate]:
    def free_bytes(gpu: Gpu) -> float:
        sample = snapshot.samples.get(gpu.uuid or "")
        return sample.values.get("memory_free_bytes", 0) if sample else 0

    candidates = []
    for gpu in sorted(gpus, key=free_bytes, reverse=True):
        never = _never_fits(gpu, wanted)
        obstacle = never or _in_use(snapshot, gpu, wanted.min_free_bytes)
        candidates.append(Candidate(gpu, title(snapshot.map, gpu), obstacle, never is None))
    return candidates


def _never_fits(gpu: Gpu, wanted: Wanted) -> str | None:
    if gpu.parent_uuid and (wanted.count or 0) > 1:
        return "a slice is chosen only alone"
    if gpu.memory_total_bytes is not None and gpu.memory_total_bytes < wanted.min_free_bytes:
        return f"it has only {size(gpu.memory_total_bytes)} of memory"
    return None


def _in_use(snapshot: Snapshot, gpu: Gpu, min_free_bytes: int) -> str | None:
    now = snapshot.map.find(gpu.uuid or "") or gpu
    if now.state != "ok":
        return f"it is {now.state}: {now.reason}"
    sample = snapshot.samples.get(gpu.uuid or "")
    if sample is None or sample.processes is None:
        nvml = snapshot.map.sources["nvml"]
        cause = "the driver does not say" if nvml.state == "up" else nvml.reason
        return f"it is unknown whether a process uses it: {cause}"
    if sample.values.get("compute_mode") == _COMPUTE_PROHIBITED:
        return "its compute mode is Prohibited"
    if pids := sorted({process.pid for process in sample.processes if process.compute}):
        return f"in use by PID {some(list(map(str, pids)), 4)}"
    free = sample.values.get("memory_free_bytes")
    if min_free_bytes and free is None:
        return "its free memory is unknown"
    return f"only {size(free)} of its memory is free" if (free or 0) < min_free_bytes else None


def _by_health(
    candidates: Sequence[Candidate],
    cards: Mapping[str | None, tuple[Health, str | None]],
    why_unknown: str | None,
) -> list[Candidate]:
    """Rule out the cards that fail or cannot be judged, and put those with a warning last."""
    healthy: list[Candidate] = []
    others: list[Candidate] = []
    for each in candidates:
        card = each.gpu.card_uuid
        health, reason = cards.get(card, (Health("unknown"), why_unknown))
        obstacle = None
        if failures := [p.message for p in health.problems if p.severity == "failure"]:
            obstacle = f"it is failing: {failures[0]}"
        elif reason or health.state == "unknown":
            obstacle = f"its health is unknown: {reason or 'the daemon does not see it'}"
        judged = replace(each, obstacle=each.obstacle or obstacle)
        (healthy if health.state == "healthy" else others).append(judged)
    return [*healthy, *others]


def _obstacles(candidates: Sequence[Candidate], reservations: Reservations) -> list[str]:
    lines = []
    for each in candidates:
        if each.obstacle:
            lines.append(f"{each.title}: {each.obstacle}.")
        elif (pid := reservations.holder(str(each.gpu.uuid))) is not None:
            lines.append(f"{each.title}: reserved by {f'PID {pid}' if pid else 'a container'}.")
    if len(lines) > _MOST_LINES + 1:
        lines[_MOST_LINES:] = [f"And {len(lines) - _MOST_LINES} more."]
    return lines

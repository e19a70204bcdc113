"""gisagent history"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gisagent.cli.map_table import aligned
from gisagent.cli.options import NODE, Json, options
from gisagent.cli.output import print_json, say, warn
from gisagent.health.history import lookup
from gisagent.health.history.card import CardHistory, join, public_json
from gisagent.health.history.events import Event, Identity
from gisagent.jobs.selection import choose
from gisagent.mapping.select import select
from gisagent.mapping.selector import Selector
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.node.node import Node
from gisagent.settings import Settings
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import printable, quoted
from gisagent.util.times import parse_since
from gisagent.util.words import local_time

_LABELS = {
    "serial": "serial",
    "part_number": "part",
    "vbios": "VBIOS",
    "driver_version": "driver",
    "host": "host",
    "bus_id": "bus ID",
    "module_id": "module",
}


@options(*(name for name in NODE if name != "state_dir"), "socket")
def command(
    settings: Settings,
    selector: Selector,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only the events since then: 30d, or a date.")
    ] = None,
    state_dirs: Annotated[
        list[Path] | None,
        typer.Option(
            "--state-dir", metavar="DIR", help="Read every node in this state folder. Repeatable."
        ),
    ] = None,
    bundle: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the evidence for a vendor to this .tar.gz file."),
    ] = None,
    reports: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="For the bundle: also read the records here. Repeatable."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show each card's identity and what has happened to it."""
    oldest = 0 if since is None else parse_since(since)
    _check_bundle(bundle, reports or ())
    warn_once = _once(warn)
    if state_dirs:
        folders = lookup.node_folders(state_dirs, settings.simulated)
        found = lookup.of_nodes(folders, settings.simulated, warn_once)
        settings = replace(settings, state_dir=state_dirs[0] if len(state_dirs) == 1 else None)
    else:
        folders = lookup.own_folders(settings)
        found = lookup.of_this_node(settings, warn_once)
    cards = _selected(join(found), settings, selector, with_present=not state_dirs)
    for card in cards:
        card.events = [event for event in card.events if event.last >= oldest]
    if bundle:
        _write_bundle(bundle, settings, cards, folders, reports or (), oldest)
    if as_json:
        print_json(public_json(cards, settings.simulated))
        return
    if settings.simulated:
        say("note", "this node is simulated")
    if not found:
        say("note", "no history was found. `gisagent serve`, `run-stress` and `bench` write it.")
    if cards:
        print("\n\n".join("\n".join(_lines(card)) for card in cards))


def _check_bundle(path: Path | None, reports: Sequence[Path]) -> None:
    if reports and not path:
        raise UsageError("--reports names the records for a bundle. Add --bundle FILE.")
    if path and (not path.parent.is_dir() or (path.exists() and not path.is_file())):
        raise UsageError(f"--bundle: cannot write {quoted(path)}. Name a file in a folder.")
    if path and path.suffix.lower() == ".zip":
        raise UsageError("--bundle writes a gzipped tar archive. Name a .tar.gz file.")
    for place in reports:
        if not place.exists():
            raise UsageError(f"--reports: there is no {quoted(place)}. Check the path.")


def _write_bundle(
    path: Path,
    settings: Settings,
    cards: Sequence[CardHistory],
    folders: Sequence[Path],
    reports: Sequence[Path],
    oldest: float,
) -> None:
    from gisagent.diagnose.bundle import Bundle

    if not cards:
        raise UnavailableError("there is no card to make a bundle of, here or in the history.")
    bundle = Bundle(settings, cards)
    with Node(settings) as node:
        bundle.add_node(node.machine)
    bundle.add_reports(folders, reports, oldest, warn)
    bundle.write(path)
    for what, reason in bundle.missing:
        warn(f"the bundle lacks {what}: {reason}.")
    say("note", f"the bundle is {path}")


def _once(say_it: Callable[[str], None]) -> Callable[[str], None]:
    """The daemon may read the same folder as we do, and meet the same trouble."""
    said: set[str] = set()

    def say_if_new(message: str) -> None:
        if message not in said:
            said.add(message)
            say_it(message)

    return say_if_new


def _selected(
    histories: Sequence[CardHistory], settings: Settings, selector: Selector, *, with_present: bool
) -> list[CardHistory]:
    """A UUID is looked up in the histories too. Any other number means a card that is here now."""
    if not selector and not with_present:
        return list(histories)
    known = {history.uuid: history for history in histories}
    with Node(settings) as node:
        here = node.map()
        gone = (Gpu(uuid, None, None) for uuid in known if not here.find(uuid))
        every = GpuMap((*here, *gone))
        if not selector:
            chosen = list(every)
        elif selector.dcgm_group is not None:
            chosen = list(choose(node, selector))
        else:
            chosen = [_one(every, here, item) for item in selector.items]
    cards: dict[str, CardHistory] = {}
    for card in map(every.card_of, chosen):
        if card.uuid:
            history = cards[card.uuid] = known.get(card.uuid) or CardHistory(card.uuid)
            if here.find(card.uuid):
                history.identity = history.identity.updated(Identity.of(card, here))
        else:
            warn(f"{card.bus_id} gives no UUID. Find its history by --uuid, or with no selector.")
    return list(cards.values())


def _one(every: GpuMap, here: GpuMap, item: tuple[str, int | str]) -> Gpu:
    if item[0] != "uuid":
        return select(here, Selector((item,)))[0]
    try:
        return select(every, Selector((item,)))[0]
    except UsageError as error:
        if not str(error).startswith("no GPU"):
            raise
        raise UsageError(
            f"no GPU has UUID {item[1]}, here or in the history.\n"
            "With no selector all are shown. --state-dir reads another node's folder."
        ) from None


def _lines(card: CardHistory) -> Iterator[str]:
    identity = vars(card.identity)
    known = (
        f"{word} {identity[key]}" for key, word in _LABELS.items() if identity[key] is not None
    )
    yield printable(f"{card.uuid}  {card.identity.name or ''}".rstrip())
    yield printable(f"  {', '.join(known) or 'its identity is unknown'}")
    rows = aligned([*map(_row, card.events)]) if card.events else ["no events"]
    yield from (f"  {row}" for row in rows)


def _row(event: Event) -> list[str]:
    message = event.message
    if event.count > 1:
        message += f" ({event.count:,} times, the last at {_time(event.last)})"
    return [_time(event.timestamp_seconds), event.host, event.kind.replace("_", " "), message]


def _time(seconds: float) -> str:
    return local_time(seconds, unknown="unknown time")

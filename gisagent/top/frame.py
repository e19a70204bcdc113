"""A whole frame, as a pure function of a view, a size and a place in the list."""

from collections import Counter
from dataclasses import dataclass

from gisagent.top.look import Line, Look, cells
from gisagent.top.table import Table
from gisagent.top.view import NodeView
from gisagent.util.words import local_time, plural

_WORST_FIRST = ("failure", "warning", "unknown", "healthy")
# A lower screen has no room for the title and the keys.
_LOWEST_FULL_SCREEN = 8


@dataclass(frozen=True)
class Viewport:
    """What the user has chosen to see."""

    # The lines that are scrolled off the top.
    offset: int = 0
    cards_only: bool = False


@dataclass(frozen=True)
class Frame:
    lines: list[str]
    # The offset that was possible, and how many lines of the list fit.
    offset: int
    page: int


def single_frame(view: NodeView, width: int, look: Look) -> str:
    """Everything, however many lines it takes."""
    table = Table(view.cards, width, look)
    lines = _head(view, table, width, look) + _spaced(_blocks(view, table, cards_only=False))
    return "\n".join(look.paint(line, width) for line in lines)


def live_frame(
    view: NodeView, size: tuple[int, int], look: Look, viewport: Viewport, *, stale: bool = False
) -> Frame:
    """Exactly as many lines as ``size`` has. ``stale``: the next view is long overdue."""
    width, height = size
    table = Table(view.cards, width, look)
    head, full = _head(view, table, width, look, stale), height >= _LOWEST_FULL_SCREEN
    if not full:
        head = head[: min(1, height - 1)]
    page = height - len(head) - full
    blocks = _blocks(view, table, viewport.cards_only)
    if len(body := _spaced(blocks)) > page:
        body = [line for block in blocks for line in block]
    offset = max(0, min(viewport.offset, len(body) - page))
    shown = body[offset : offset + page]
    lines = head + shown + [[]] * (page - len(shown))
    if full:
        place = f"lines {offset + 1}-{offset + page} of {len(body)}" if len(body) > page else ""
        lines.append(_foot(view, viewport, place, width, look))
    return Frame([look.paint(line, width) for line in lines], offset, page)


def _head(view: NodeView, table: Table, width: int, look: Look, stale: bool = False) -> list[Line]:
    states = Counter[str](card.health.state for card in view.cards)
    health: Line = []
    for state in (state for state in _WORST_FIRST if state in states):
        health += [("  ", ""), (f"{states[state]} {state}", state)]
    if view.problems:
        health[:0] = [("  ", ""), (plural(len(view.problems), "node problem"), "failure")]
    clock = "" if view.time is None else local_time(view.time, "%H:%M:%S")
    right = (f"no reading since {clock}", "warning") if stale and clock else (clock, "dim")
    after = [(" (simulated)" * view.simulated, ""), *health]
    # A long host name gives way to the health and the clock.
    room = max(8, width - sum(cells(text) for text, _ in (*after, right)) - 2)
    title = _with_right([(look.fit(view.host, room).rstrip(), "bold"), *after], right, width)
    if not view.cards:
        return [title, []]
    sources = f"Readings from {' and '.join(view.sources)}" if view.sources else "No readings"
    judge = "from the daemon" if view.health_from_daemon else "without a daemon"
    return [title, [(f"{sources}; health {judge}", "dim")], [], table.heading()]


def _blocks(view: NodeView, table: Table, cards_only: bool) -> list[list[Line]]:
    blocks = [
        [line for problem in view.problems for line in table.problem(problem)],
        *(list(table.card(card, cards_only=cards_only)) for card in view.cards),
        [line for note in view.notes for line in table.sentence(note, "dim")],
    ]
    return [block for block in blocks if block]


def _spaced(blocks: list[list[Line]]) -> list[Line]:
    return [line for block in blocks for line in ([], *block)][1:]


def _foot(view: NodeView, viewport: Viewport, place: str, width: int, look: Look) -> Line:
    keys = {"q": "quit", "c": "show all" if viewport.cards_only else "cards only"}
    if place:
        keys[f"{look.sign('↑ ↓', 'j k')} PgUp PgDn"] = "scroll"
    line = [span for key, does in keys.items() for span in ((key, "bold"), (f" {does}   ", "dim"))]
    scale = f"each bar is {view.bar_seconds:.3g} s" if view.bar_seconds else ""
    return _with_right(line, (place or scale, "dim"), width)


def _with_right(line: Line, right: tuple[str, str], width: int) -> Line:
    gap = width - sum(cells(text) for text, _ in (*line, right))
    return [*line, (" " * gap, ""), right] if gap >= 0 else line

"""A stress run as it goes: a live table on a terminal, plain lines elsewhere."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING

from gisagent.stress.pacing import Every
from gisagent.stress.runner import CardProgress, Progress
from gisagent.stress.targets import label
from gisagent.util.text import printable
from gisagent.util.words import scaled

if TYPE_CHECKING:
    from rich.console import RenderableType

# Hours of lines from a node's GPUs end up in a batch job's log.
SHORTEST_LINE_SECONDS = 5.0
_STYLES = {"loading": "green", "failed": "bold red", "stopped": "yellow", "skipped": "yellow"}


class Lines:
    """A line for each GPU at each interval, and whenever one changes state."""

    def __init__(self, interval: float, write: Callable[[str], None]) -> None:
        self._every, self._write = Every(interval), write
        self._states: list[str] = []

    def add(self, progress: Progress) -> None:
        states: list[str] = [card.state for card in progress.cards]
        if self._every.due(progress.snapshot.monotonic) or states != self._states:
            self._states = states
            for card in progress.cards:
                cells = _cells(card, progress.values(card))
                figures = ", ".join(f"{name} {cell}" for name, cell in cells.items() if cell)
                line = f"{_clock(progress)} {label(card.gpu)}: {card.state}, {figures}"
                self._write(printable(line.rstrip(", ")))


def has_terminal() -> bool:
    streams = (sys.stdout, sys.stderr)
    return all(s and s.isatty() for s in streams) and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def live(draw: Callable[[], "RenderableType"]) -> Iterator[None]:
    """It draws in a thread of its own, so a stopped terminal cannot stall the guards."""
    from rich.console import Console
    from rich.live import Live

    display = Live(
        console=Console(stderr=True), get_renderable=draw, redirect_stdout=False, transient=True
    )
    display.start()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # The terminal may have hung up.
            display.stop()


@contextlib.contextmanager
def open_view(interval: float) -> Iterator[Callable[[Progress], None]]:
    if not has_terminal():
        yield Lines(max(interval, SHORTEST_LINE_SECONDS), _to_stderr).add
        return
    latest: deque[Progress] = deque(maxlen=1)
    with live(lambda: table(latest[0]) if latest else ""):
        yield latest.append


def progress_line(time: str, ratio: float | None, note: str = "") -> "RenderableType":
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    line = Table.grid(padding=(0, 2))
    bar = ProgressBar(total=1, completed=ratio or 0, width=30, pulse=ratio is None)
    line.add_row(Text(time), bar, Text(f"{note and note + '; '}Ctrl-C ends the run", "dim"))
    return line


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def table(progress: Progress) -> "RenderableType":
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    note = "simulated" if progress.snapshot.map.simulated else ""
    heading = progress_line(_clock(progress), progress.ratio, note)
    grid = Table(box=None, pad_edge=False, collapse_padding=True)
    for title in ("torch", "smi", "name", "state", *_cells(progress.cards[0], {})):
        words = title in ("name", "state")
        grid.add_column(title, justify="left" if words else "right", no_wrap=title != "name")
    for card in progress.cards:
        host = progress.snapshot.map.card_of(card.gpu)
        numbers = (
            "-" if n is None else str(n) for n in (card.gpu.index.torch, host.index.nvidia_smi)
        )
        name = f"MIG {card.gpu.profile}" if card.gpu.profile else card.gpu.name or ""
        name = printable(name).removeprefix("NVIDIA ").removeprefix("GeForce ")
        grid.add_row(
            *numbers,
            Text(name, no_wrap=True, overflow="ellipsis"),
            Text(card.state, _STYLES.get(card.state, "")),
            *(cell or "-" for cell in _cells(card, progress.values(card)).values()),
            style="red" if card.errors else None,
        )
    return Group(heading, grid)


def _cells(card: CardProgress, values: Mapping[str, float]) -> dict[str, str]:
    def reading(name: str, pattern: str) -> str:
        return pattern.format(values[name]) if name in values else ""

    power = reading("power_watts", "{:.0f}")
    rate = card.flops_per_second
    return {
        "temp": reading("temperature_celsius", "{:.0f}C"),
        "mem": reading("memory_temperature_celsius", "{:.0f}C"),
        "power": power and power + reading("power_limit_watts", "/{:.0f}") + "W",
        "busy": reading("utilization_ratio", "{:.0%}"),
        "rate": f"{scaled(rate, 'FLOP/s')} {card.dtype}" if rate else "",
        "errors": "" if card.errors is None else str(card.errors),
    }


def _clock(progress: Progress) -> str:
    seconds = min(progress.seconds or 0, progress.duration or float("inf"))
    times = (seconds, progress.duration) if progress.duration else (seconds,)
    return "/".join(map(clock, times))


def _to_stderr(line: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(line, file=sys.stderr, flush=True)

"""A diagnosis as it goes: a progress bar on a terminal, a line for each step elsewhere."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gisagent.cli.output import say
from gisagent.cli.stress.view import clock, has_terminal, live, progress_line

if TYPE_CHECKING:
    from rich.console import RenderableType


@contextlib.contextmanager
def open_steps(seconds: float) -> Iterator[Callable[[str], None]]:
    """``seconds`` is about how long all steps take."""
    if not has_terminal() or not seconds:
        yield lambda step: say("diag", step)
        return
    began, steps = time.monotonic(), ["starting"]

    def draw() -> "RenderableType":
        spent = time.monotonic() - began
        return progress_line(clock(spent), min(spent / seconds, 0.99), steps[-1])

    with live(draw):
        yield steps.append

"""gisagent top"""

import contextlib
import os
import shutil
import sys
from typing import Annotated

import typer

from gisagent.cli.options import NODE, options
from gisagent.settings import Settings
from gisagent.top.frame import single_frame
from gisagent.top.live import watch
from gisagent.top.look import Look
from gisagent.top.reader import Reader


@options("interval", "dcgm_profiling", *NODE, "socket")
def command(
    settings: Settings,
    once: Annotated[
        bool, typer.Option("--once", help="Print one frame and exit, as it does into a pipe.")
    ] = False,
) -> None:
    """Watch each GPU's numbers, load, health and processes.

    Keys: q quits, c shows only the cards, and the arrows, PgUp and PgDn scroll.
    """
    terminal = os.isatty(1) and os.environ.get("TERM") != "dumb"
    look = Look.of(os.environ, sys.stdout.encoding if sys.stdout else "ascii", terminal=terminal)
    with contextlib.closing(Reader(settings)) as reader:
        if terminal and not once:
            raise typer.Exit(watch(reader, look))
        print(single_frame(reader.read_settled(), shutil.get_terminal_size().columns, look))

"""The entry points. Only the command that runs is imported."""

import gc
import importlib
import io
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from gisagent import __version__
from gisagent.cli.output import say
from gisagent.util.errors import GisagentError

COMMANDS = {
    "list": "list_gpus:command",
    "resolve": "resolve:command",
    "job": "job:app",
    "report": "report:command",
    "run-stress": "run_stress:command",
    "bench": "bench:command",
    "serve": "serve:command",
    "pause": "pause:pause",
    "resume": "pause:resume",
    "doctor": "doctor:command",
    "capture": "capture:command",
}
_READ_THE_DRIVER_AT_ONCE = ("list", "resolve", "run-stress", "bench")


def main() -> None:
    first = "".join(sys.argv[1:2])
    # Imports make little garbage, and looking for it among them is a tenth of the start-up time.
    gc.disable()
    if first in _READ_THE_DRIVER_AT_ONCE:
        from gisagent.node import spawn

        spawn.start_early(spawn.COLLECTOR)
    app = build_app([first] if first in COMMANDS else [] if first == "--version" else COMMANDS)
    gc.freeze()
    gc.enable()
    _run(app, "gisagent")


def gis() -> None:
    from gisagent.cli.gis import app

    _run(app, "gis")


def build_app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        module, _, attribute = COMMANDS[name].partition(":")
        command = getattr(importlib.import_module(f"gisagent.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gisagent {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Which NVIDIA GPU is which, what a job did on it, and whether it is sound."""


def _run(app: typer.Typer, name: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name=name)
    except GisagentError as error:
        say("error", str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        say("error", f"{error}. Check the path, its permissions and the free space.")
        sys.exit(GisagentError.exit_code)

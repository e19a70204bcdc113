"""The entry points. Only the command that runs is imported.

Imports stand inside the functions, because the user's PYTHONPATH could shadow any of them.
"""

import gc
import sys

from gisagent.util.errors import GisagentError
from gisagent.util.import_order import prefer_own_modules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import TracebackType

    import typer

COMMANDS = {
    "list": "list_gpus:command",
    "resolve": "resolve:command",
    "exec": "exec:command",
    "top": "top:command",
    "job": "job:app",
    "report": "report:command",
    "run-stress": "run_stress:command",
    "bench": "bench:command",
    "diag": "diag:command",
    "history": "history:command",
    "serve": "serve:command",
    "pause": "pause:pause",
    "resume": "pause:resume",
    "health": "health:command",
    "doctor": "doctor:command",
    "capture": "capture:command",
}
_READ_THE_DRIVER_AT_ONCE = ("list", "resolve", "run-stress", "bench", "diag")


def main() -> None:
    sys.excepthook = _unless_interrupted
    first = "".join(sys.argv[1:2])
    # Imports make little garbage, and looking for it among them is a tenth of the start-up time.
    gc.disable()
    prefer_own_modules()
    if first in _READ_THE_DRIVER_AT_ONCE:
        from gisagent.node import spawn

        spawn.start_early(spawn.COLLECTOR)
    app = build_app([first] if first in COMMANDS else [] if first == "--version" else COMMANDS)
    gc.freeze()
    gc.enable()
    _run(app, "gisagent")


def gis() -> None:
    sys.excepthook = _unless_interrupted
    prefer_own_modules()
    from gisagent.cli.gis import app

    _run(app, "gis")


def build_app(names: "Iterable[str]") -> "typer.Typer":
    import importlib

    import typer

    from gisagent.cli.help import Command, Group, Version

    def root(version: Version = False) -> None:
        """Which NVIDIA GPU is which, what a job did on it, and whether it is healthy."""

    app = typer.Typer(
        cls=Group,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(root)
    for name in names:
        module, _, attribute = COMMANDS[name].partition(":")
        command = getattr(importlib.import_module(f"gisagent.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            # Whatever follows the name of exec's program is that program's, with or without "--".
            parsing = {"allow_interspersed_args": name != "exec"}
            app.command(name, cls=Command, context_settings=parsing)(command)
    return app


def _unless_interrupted(
    kind: type[BaseException], error: BaseException, traceback: "TracebackType | None"
) -> None:
    """Typer catches Ctrl-C only once the command runs, and the imports before it take a while."""
    if kind is not KeyboardInterrupt:
        sys.__excepthook__(kind, error, traceback)


def _run(app: "typer.Typer", name: str) -> None:
    from gisagent.cli.output import checked_streams, say
    from gisagent.util.limits import conserve_address_space

    conserve_address_space()
    try:
        with checked_streams():
            app(prog_name=name)
    except GisagentError as error:
        say("error", str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        say("error", f"{error}. Check the path, its permissions and the free space.")
        sys.exit(GisagentError.exit_code)

"""Options that several commands share, made from the tables of settings and selectors."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from gisagent.mapping.selector import NUMBERINGS, Selector
from gisagent.settings import ROWS, load_settings

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]

# The settings of every command that reads a node.
NODE = ("simulate", "simulate_node", "dcgm_host", "slurm_numbering", "state_dir", "config")
EXPECTATIONS = tuple(name for name in ROWS if name.startswith("expect_"))
CACHE = ("force_detection", "no_cache", "mapping_file")

Command = Callable[..., None]
_Group = Annotated[
    str | None, typer.Option(metavar="ID|NAME", help="Select an existing DCGM group's GPUs.")
]


def options(*names: str, aliases: Mapping[str, str] | None = None) -> Callable[[Command], Command]:
    """Expand a command's ``settings`` into the named flags, and ``selector`` into its flags."""

    def decorate(command: Command) -> Command:
        own = dict(inspect.signature(command, eval_str=True).parameters)
        selects = own.pop("selector", None) is not None
        del own["settings"]
        added = _selector_options() if selects else []
        added += [_setting_option(name, (aliases or {}).get(name)) for name in names]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            if selects:
                # Click's `params` keeps the order of the command line.
                parsed = given.pop("parsed_as").params
                kinds = [key[7:] for key in parsed if key.startswith("select_")]
                typed = {kind: given.pop(f"select_{kind}") or () for kind in kinds}
                group = given.pop("use_dcgm_group")
                given["selector"] = Selector(Selector.parse(typed).items, group)
            given["settings"] = load_settings({name: given.pop(name) for name in names})
            command(**given)

        parameters = [*(p.replace(kind=p.KEYWORD_ONLY) for p in own.values()), *added]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _selector_options() -> list[inspect.Parameter]:
    return [
        *map(_selector_option, NUMBERINGS),
        _parameter("use_dcgm_group", _Group),
        _parameter("parsed_as", typer.Context),
    ]


def _selector_option(kind: str) -> inspect.Parameter:
    numbering = NUMBERINGS[kind]
    text = f"Select by {numbering.title}."
    option = typer.Option(*numbering.flags, help=text, metavar=numbering.metavar)
    return _parameter(f"select_{kind}", Annotated[list[str] | None, option])


def _setting_option(name: str, alias: str | None) -> inspect.Parameter:
    row = ROWS[name].metadata
    flags = [f"--{name.replace('_', '-')}", *([alias] if alias else [])]
    option = typer.Option(*flags, help=row["help"], metavar=row["metavar"] or None)
    if row["metavar"]:
        return _parameter(name, Annotated[str | None, option])
    return _parameter(name, Annotated[bool | None, option])


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)

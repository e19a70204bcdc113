"""The options that the job commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from gisagent.cli.options import NODE
from gisagent.cli.output import warn
from gisagent.jobs.identity import in_slurm_hook
from gisagent.jobs.labels import parse_labels
from gisagent.jobs.launch.hooks import require_own_folder
from gisagent.util import parsers
from gisagent.util.text import quoted

RECORDING = (*NODE, "interval", "dcgm_group")


def given_labels(labels: list[str] | None) -> dict[str, str]:
    """kubectl takes a=1,b=2 for two labels. Here a value may hold any text."""
    for text in labels or ():
        if re.match(r"[^=]+=[^,=]*, ?[\w.-]+=", text):
            warn(f"{quoted(text)} is kept as one label. For several, repeat --label.")
    return parse_labels(labels or ())


Name = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The job's name (default: Slurm's).")
]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="KEY=VALUE", help="A label for reports. Repeatable."),
]
GroupName = Annotated[
    str | None,
    typer.Option("--dcgm-group-name", metavar="NAME", help="Name of the DCGM group to make."),
]


def output_option(text: str) -> object:
    return typer.Option("--output", "-o", metavar="DIR", help=text)


def output_folder(typed: str | None) -> Path | None:
    if typed is None:
        return None
    folder = parsers.path(typed).absolute()
    if in_slurm_hook():
        require_own_folder(folder)
    return folder

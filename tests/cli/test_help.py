import re
import shlex

import pytest
import typer

from gisagent import __version__
from gisagent.cli import gis
from gisagent.cli.examples import EXAMPLES
from gisagent.cli.main import COMMANDS, build_app

PROGRAMS = {
    "gisagent": typer.main.get_command(build_app(COMMANDS)),
    "gis": typer.main.get_command(gis.app),
}


def paths(command, path):
    yield path
    for name, child in getattr(command, "commands", {}).items():
        yield from paths(child, f"{path} {name}")


def parsed(line):
    """The innermost command of a line, which is parsed and not run."""
    name, *words = shlex.split(line)
    command, context = PROGRAMS[name], None
    while words and words[0] in getattr(command, "commands", {}):
        context = typer.Context(command, context, name, **command.context_settings)
        name = words.pop(0)
        command = command.commands[name]
    return command.make_context(name, words, context)


def printed(line, capsys):
    with pytest.raises(typer.Exit):
        parsed(line)
    return capsys.readouterr().out


@pytest.mark.parametrize("path", [p for n, top in PROGRAMS.items() for p in paths(top, n)])
def test_each_help_fits_80_columns_and_ends_with_examples_that_parse(path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = printed(f"{path} --help", capsys)
    assert max(map(len, text.splitlines())) <= 80
    examples = re.findall(r"(?m)^  (gis.*)", text.partition("\nExamples:\n")[2])
    assert examples == [line for _, line in EXAMPLES[path]] != []
    assert all(parsed(line).command_path.startswith(path) for line in examples)


def test_a_commands_own_options_come_first_and_each_option_is_in_one_group(capsys):
    text = printed("gisagent diag --help", capsys)
    groups = dict(re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", text))
    assert next(iter(groups)) == "Options"
    for flag, title in {
        "--level": "Options",
        "--nvidia-smi": "Selecting GPUs",
        "--dcgm-host": "DCGM",
        "--expect-gpus": "What this site expects",
    }.items():
        assert [t for t, rows in groups.items() if flag in rows and t != "Examples"] == [title]


@pytest.mark.parametrize("program", PROGRAMS)
def test_both_programs_give_their_version(program, capsys):
    assert printed(f"{program} --version", capsys) == f"gisagent {__version__}\n"

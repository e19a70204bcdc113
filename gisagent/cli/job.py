"""`gisagent job`: the ways into a recording from a shell."""

import sys

import typer

from gisagent.cli import job_run
from gisagent.cli.help import Command, Group

app = typer.Typer(
    cls=Group,
    help="Record what a job does on its GPUs.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
# Whatever follows the command's name is the command's, with or without "--".
app.command("run", cls=Command, context_settings={"allow_interspersed_args": False})(job_run.run)
# The start-up of `job run` is added to the user's job.
if sys.argv[1:3] != ["job", "run"]:
    from gisagent.cli import job_commands

    app.command("start", cls=Command)(job_commands.start)
    app.command("stop", cls=Command)(job_commands.stop)
    app.command("show", cls=Command)(job_commands.show)
    app.command("list", cls=Command)(job_commands.list_jobs)

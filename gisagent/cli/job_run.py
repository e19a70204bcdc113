"""`gisagent job run`: run a command and record it, as if we were not there."""

from dataclasses import replace
from typing import Annotated

import typer

from gisagent.cli.job_options import (
    RECORDING,
    GroupName,
    Labels,
    Name,
    given_labels,
    output_folder,
    output_option,
)
from gisagent.cli.options import options
from gisagent.cli.output import say, warn
from gisagent.jobs.identity import with_labels
from gisagent.jobs.labels import command_line
from gisagent.jobs.launch.run import identify_run, run_recorded
from gisagent.jobs.plan import Plan
from gisagent.mapping.selector import Selector
from gisagent.settings import Settings
from gisagent.util.errors import UsageError


@options(*RECORDING)
def run(
    settings: Settings,
    selector: Selector,
    words: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="The command, after --.")
    ],
    job_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="The job's ID (default: Slurm's).")
    ] = None,
    name: Name = None,
    labels: Labels = None,
    output: Annotated[str, output_option("Folder for the record and the report.")] = ".",
    all_nodes: Annotated[
        bool, typer.Option("--all-nodes", help="Record every node of the Slurm job.")
    ] = False,
    summary: Annotated[
        bool, typer.Option("--summary", help="Sum up on stderr, also if that is a batch log.")
    ] = False,
    record_command: Annotated[
        bool, typer.Option("--record-command", help="Keep the command line in the record.")
    ] = False,
    group_name: GroupName = None,
) -> None:
    """Run a command and record its GPUs. Exits as the command does."""
    if not words[0]:
        raise UsageError("the command is empty. Write it after --, as in: -- python train.py")
    job, slurm_job_id = identify_run(words, job_id, name, all_nodes)
    job = with_labels(job, given_labels(labels))
    if record_command:
        job = replace(job, command=command_line(words))
    try:
        folder = output_folder(output)
    except FileNotFoundError:
        folder = None
        warn("the working folder is gone, so no record is kept. Name a folder with --output.")
    plan = Plan(
        settings, job, selector, folder, slurm_job_id=slurm_job_id, dcgm_group_name=group_name
    )
    run_recorded(plan, words, say, all_nodes=all_nodes, summary=summary)

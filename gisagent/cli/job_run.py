"""`gisagent job run`: run a command and record it, as if we were not there."""

from dataclasses import replace
from typing import Annotated

import typer

from gisagent.cli.exec_options import Free, MinFreeMemory, Wait, Words, asked_gpus, require_command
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
    words: Words,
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
    pin: Annotated[
        bool, typer.Option("--pin", help="Give the command only the selected GPUs, as exec does.")
    ] = False,
    free: Free = None,
    min_free_memory: MinFreeMemory = None,
    wait: Wait = False,
) -> None:
    """Run a command and record its GPUs. Exits as the command does."""
    require_command(words)
    pinned = None
    if pin or wait or free is not None or min_free_memory is not None:
        pinned = asked_gpus(selector, free, min_free_memory, wait)
        if all_nodes:
            raise UsageError(
                "--pin and --free choose this node's GPUs, so they do not go with --all-nodes.\n"
                "Put srun first: srun gisagent job run --pin ... -- COMMAND"
            )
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
    run_recorded(plan, words, say, all_nodes=all_nodes, summary=summary, pinned=pinned)

"""gisagent list"""

from typing import Annotated

import typer

from gisagent.cli.map_table import map_table
from gisagent.cli.options import CACHE, NODE, Json, options
from gisagent.cli.output import print_json
from gisagent.mapping.allocation import allocation
from gisagent.mapping.select import require_driver
from gisagent.node.node import Node
from gisagent.settings import Settings
from gisagent.util.errors import UsageError


@options(*NODE, *CACHE, "engine", "python")
def command(
    settings: Settings,
    pid: Annotated[
        int | None, typer.Option(metavar="PID", min=1, help="Number the GPUs as this process does.")
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Have torch confirm each index, by an allocation.")
    ] = False,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="Add each GPU's speed and a relative score.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show every GPU with all its numbers, and mark those that are yours."""
    if pid is not None and (verify or benchmark):
        raise UsageError("--verify and --benchmark run in this process's view. Leave out --pid.")
    extras = None
    with Node(settings) as node:
        node.require_named_engine()
        gpu_map = node.map()
        ours = allocation(gpu_map)
        if pid is not None:
            from gisagent.owners.process_map import map_for_pid

            gpu_map = map_for_pid(node, pid)
        elif verify or benchmark:
            from gisagent.cli.stress.extras import gather

            require_driver(gpu_map)
            extras = gather(node, verify=verify, benchmark=benchmark)
    if as_json:
        listing = {**gpu_map.to_json(), "own_uuids": [gpu.uuid for gpu in ours if gpu.uuid]}
        print_json(extras.added_to(listing) if extras else listing)
    else:
        # With --pid the rows are another process's, and a mark would be taken for its GPUs.
        table = map_table(gpu_map, ours if pid is None else None)
        print(table + (f"\n\n{extras.text}" if extras else ""))
    require_driver(gpu_map)
    raise typer.Exit(extras.exit_code if extras else 0)

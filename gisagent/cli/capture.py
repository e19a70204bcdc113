"""gisagent capture"""

import json
from pathlib import Path
from typing import Annotated

import typer
import yaml

from gisagent.cli.options import NODE, Json, options
from gisagent.cli.output import say, warn, writable_file, write_file
from gisagent.mapping.select import require_driver
from gisagent.node.capture import capture
from gisagent.node.node import Node
from gisagent.settings import Settings


@options(*NODE)
def command(
    settings: Settings,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write it here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Describe this node for --simulate-node, without its serials and UUIDs."""
    if output:
        writable_file(output)
    with Node(settings) as node:
        node.require_named_engine()
        require_driver(node.map())
        if (nvml := node.map().sources["nvml"]).state != "up":
            warn(
                f"the capture cannot replay this fault of NVML: {nvml.reason}. "
                "Add the output of `gisagent doctor` to a bug report."
            )
        document = {**capture(node), "simulated": settings.simulated}
    if as_json:
        text = json.dumps(document, indent=2) + "\n"
    else:
        text = yaml.safe_dump(document, sort_keys=False)
    if output is None:
        print(text, end="")
    else:
        write_file(output, text)
        say("note", f"try it with: gisagent list --simulate-node {output}")

"""gisagent resolve"""

from typing import Annotated

import typer

from gisagent.cli.options import CACHE, NODE, Json, options
from gisagent.cli.output import print_json, say, warn
from gisagent.jobs.selection import choose
from gisagent.mapping.select import number_of, require_driver
from gisagent.mapping.selector import Selector, parse_kind
from gisagent.node.node import Node
from gisagent.settings import Settings
from gisagent.util.errors import UnavailableError


@options(*NODE, *CACHE)
def command(
    settings: Settings,
    selector: Selector,
    to: Annotated[str, typer.Option(metavar="KIND", help="The numbering to print, as dcgm-id.")],
    as_json: Json = False,
) -> None:
    """Translate GPUs from one numbering to another."""
    kind = parse_kind(to)
    with Node(settings) as node:
        node.require_named_engine()
        gpu_map = node.map()
        require_driver(gpu_map)
        chosen = choose(node, selector)
    if not chosen:
        reason = gpu_map.sources["cuda"].reason or "it is not certain which ones CUDA gives"
        cause = " ".join(gpu_map.notes) or f"{reason}."
        raise UnavailableError(f"this process may use no GPU: {cause}\nName one with a selector.")
    values = [number_of(gpu_map, gpu, kind) for gpu in chosen]
    for conflict in gpu_map.conflicts:
        warn(conflict.message)
    if as_json:
        answer = {"to": kind, "values": values, "gpus": [gpu.to_json() for gpu in chosen]}
        print_json({"format_version": 1, "simulated": gpu_map.simulated, **answer})
        return
    if gpu_map.simulated:
        say("note", "this node is simulated")
    print(",".join(map(str, values)))

"""gisagent doctor"""

from dataclasses import asdict

from gisagent.cli.options import NODE, Json, options
from gisagent.cli.output import print_json
from gisagent.diagnose.doctor import Check, run_checks
from gisagent.mapping.select import require_driver
from gisagent.node.node import Node
from gisagent.settings import Settings
from gisagent.util.text import printable


@options(*NODE, "python", "socket")
def command(settings: Settings, as_json: Json = False) -> None:
    """Check this node's setup, and say how to fix what does not work."""
    with Node(settings) as node:
        checks = run_checks(node)
        gpu_map = node.map()
    if as_json:
        about = {"format_version": 1, "host": gpu_map.host, "simulated": gpu_map.simulated}
        print_json({**about, "checks": list(map(_as_json, checks))})
    else:
        title = f"{gpu_map.host}{' (simulated)' if gpu_map.simulated else ''}"
        lines = [title, *(line for check in checks for line in _lines(check))]
        print("\n".join(map(printable, lines)))
    require_driver(gpu_map)


def _as_json(check: Check) -> dict[str, object]:
    # "mend" is the first release's name for it.
    return {**asdict(check), "mend": check.next_step}


def _lines(check: Check) -> list[str]:
    first = f"{check.state:8} {check.name:15} {check.found}"
    if check.next_step is None:
        return [first]
    return [first, f"{'':25}you miss: {check.lost}", f"{'':25}fix: {check.next_step}"]

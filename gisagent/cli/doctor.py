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
    """Say what works here, what is lost without the rest, and how to mend it."""
    with Node(settings) as node:
        checks = run_checks(node)
        gpu_map = node.map()
    if as_json:
        about = {"format_version": 1, "host": gpu_map.host, "simulated": gpu_map.simulated}
        print_json({**about, "checks": [asdict(check) for check in checks]})
    else:
        title = f"{gpu_map.host}{' (simulated)' if gpu_map.simulated else ''}"
        lines = [title, *(line for check in checks for line in _lines(check))]
        print("\n".join(map(printable, lines)))
    require_driver(gpu_map)


def _lines(check: Check) -> list[str]:
    first = f"{check.state:8} {check.name:15} {check.found}"
    if check.state == "ok":
        return [first]
    return [first, f"{'':25}lost: {check.lost}", f"{'':25}mend: {check.mend}"]

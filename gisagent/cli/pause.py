"""``gisagent pause`` and ``gisagent resume``"""

from gisagent.cli.options import Json, options
from gisagent.cli.output import print_json, warn
from gisagent.node.control import request
from gisagent.settings import Settings

_SETTINGS = ("socket", "simulate", "simulate_node", "state_dir", "config")
# Starting the collectors can wake every card in turn.
_WAIT_SECONDS = 120


@options(*_SETTINGS)
def pause(settings: Settings, as_json: Json = False) -> None:
    """Make the daemon release the driver, so that a GPU can be reset."""
    done = "The daemon has released the driver. Run `gisagent resume` afterwards."
    _ask(settings, "pause", as_json, done, "The daemon was paused already.")


@options(*_SETTINGS)
def resume(settings: Settings, as_json: Json = False) -> None:
    """Make a paused daemon read the GPUs again."""
    _ask(settings, "resume", as_json, "The daemon has resumed.", "It was not paused.")


def _ask(settings: Settings, op: str, as_json: bool, changed: str, unchanged: str) -> None:
    result = request(settings, op, timeout=_WAIT_SECONDS)
    for problem in result.get("problems", ()):
        warn(f"{problem} See `gisagent doctor`.")
    if as_json:
        print_json({"format_version": 1, "simulated": settings.simulated, **result})
    else:
        print(changed if result["changed"] else unchanged)

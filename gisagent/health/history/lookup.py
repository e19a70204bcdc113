"""Finds the histories that a command shows: the daemon's, our own, or other nodes'."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from gisagent.health.history.card import CardHistory
from gisagent.health.history.store import FOLDER, Warn, read_folder
from gisagent.node import control
from gisagent.settings import SYSTEM_STATE_DIR, Settings
from gisagent.util.errors import GisagentError, UsageError
from gisagent.util.text import printable

# The systemd unit's. With DynamicUser it is a link into a folder that only root may enter.
UNIT_STATE_DIR = Path("/var/lib/gisagent-daemon")


def own_folders(settings: Settings) -> list[Path]:
    """This node's state folders: ours, and the system's unless the user has named one."""
    system = () if settings.simulated or settings.state_dir else (UNIT_STATE_DIR, SYSTEM_STATE_DIR)
    others = (replace(settings, state_dir=folder).state_folder for folder in system)
    return list(dict.fromkeys([settings.state_folder, *others]))


def of_this_node(settings: Settings, warn: Warn) -> list[CardHistory]:
    served = _ask_daemon(settings, warn)
    found = list(served or ())
    for folder in own_folders(settings):
        try:
            os.stat(folder / FOLDER)
        except PermissionError:
            if served is None:
                warn(
                    "no daemon answers, and you have no permission to read "
                    f"{printable(str(folder))}. Start the daemon, or run this as root."
                )
            continue
        except OSError:
            continue
        found += read_folder(folder / FOLDER, settings.simulated, warn)
    return found


def node_folders(named: Sequence[Path], simulated: bool) -> list[Path]:
    """The nodes' folders in these state folders. Each may also be one node's folder itself."""
    found: list[Path] = []
    for folder in named:
        try:
            inside = sorted(folder.iterdir())
        except OSError as error:
            raise UsageError(
                f"--state-dir: cannot list {printable(str(folder))}: {error.strerror}. "
                "Check the path and its permissions."
            ) from None
        nodes = [folder.parent] if folder.name == FOLDER else []
        nodes += [folder, *filter(os.path.isdir, inside)]
        found += nodes
        if simulated:
            found += [path for node in nodes for path in sorted(node.glob("simulated/*"))]
    return list(dict.fromkeys(found))


def of_nodes(folders: Iterable[Path], simulated: bool, warn: Warn) -> list[CardHistory]:
    return [each for folder in folders for each in read_folder(folder / FOLDER, simulated, warn)]


def _ask_daemon(settings: Settings, warn: Warn) -> list[CardHistory] | None:
    try:
        reply = control.request(settings, "history")
        for warning in reply["warnings"]:
            warn(str(warning))
        return [CardHistory.from_json(history) for history in reply["histories"]]
    except control.NoDaemonError:
        return None
    except (GisagentError, ValueError, KeyError, TypeError) as error:
        warn(f"the daemon's history may be missing: {error}")
        return None

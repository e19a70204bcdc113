"""Support for Slurm's prolog and epilog, which run as root for somebody else's job."""

import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

from gisagent.jobs.identity import in_slurm_hook
from gisagent.owners.process import read_process
from gisagent.sources.machine import Machine
from gisagent.util.errors import UsageError
from gisagent.util.text import printable

_MAX_LINKS = 40


def hook_launched() -> int | None:
    """When this hook began, in ticks since boot: the daemon puts hooks in order by it."""
    # Our scripts name themselves: a site's wrapper may take its time to start us.
    named = os.environ.get("GISAGENT_HOOK_PID", "")
    pid = int(named) if re.fullmatch(r"[0-9]{1,9}", named) else os.getpid()
    process = read_process(Machine(), pid) if in_slurm_hook() else None
    return process.started if process else None


def epilog_status(environ: Mapping[str, str] = os.environ) -> tuple[int | None, int | None]:
    """The exit code and the signal. Slurm says 0:0 also of a job that it cancelled: unknown."""
    found = re.fullmatch(r"([0-9]{1,3}):([0-9]{1,2})", environ.get("SLURM_JOB_EXIT_CODE2", ""))
    code, number = (int(found[1]), int(found[2])) if found else (0, 0)
    return (None, number) if number else (code or None, None)


def require_own_folder(folder: Path) -> None:
    """Refuse a folder that another user could turn into a link, or put one on the way to."""
    place, ahead, links = Path("/"), list(folder.absolute().parts[1:]), 0
    while ahead:
        entry = place / ahead.pop(0)
        try:
            status = entry.lstat()
        except FileNotFoundError:
            break
        if status.st_uid not in (0, os.geteuid()) or links > _MAX_LINKS:
            raise _not_ours(folder, entry)
        if stat.S_ISLNK(status.st_mode):
            place, ahead, links = (
                Path("/"),
                [*(place / entry.readlink()).parts[1:], *ahead],
                links + 1,
            )
            continue
        # In a sticky folder, such as /tmp, nobody else can replace what is ours.
        if _open_to_others(status) and not status.st_mode & stat.S_ISVTX:
            raise _not_ours(folder, entry)
        place = entry
    if _open_to_others(place.stat()):
        raise _not_ours(folder, place)


def _open_to_others(status: os.stat_result) -> bool:
    return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _not_ours(folder: Path, entry: Path) -> UsageError:
    return UsageError(
        f"a hook will not write to {printable(str(folder))}: other users can change "
        f"{printable(str(entry))}. Name a folder that only root can write to."
    )

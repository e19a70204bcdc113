"""The daemon's mailbox: a folder in which `job stop` leaves its request while the daemon is down.

Anyone who can reach the control socket may add a file. Its owner says who sent it, as a socket's
credentials would.
"""

import contextlib
import json
import os
import stat
from pathlib import Path
from typing import Any

from gisagent.node import control
from gisagent.settings import Settings

# systemd deletes the socket's folder when the daemon stops, so our unit makes this one too.
SYSTEM_MAILBOX = Path("/run/gisagent-mailbox")
MAX_REQUESTS = 10_000
_MODE = 0o1733
_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW


def post(settings: Settings, request: dict[str, Any]) -> bool:
    """Leave a request. False if no daemon has left a mailbox here."""
    posted = False
    for folder in (f for path in control.client_paths(settings) for f in _mailboxes(path)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            owner = folder.parent.lstat().st_uid
            if owner not in (0, os.geteuid()) and not control.given_by_root(folder.parent, owner):
                continue
            stack.callback(os.close, opened := os.open(folder, os.O_PATH | _FOLDER))
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(os.urandom(12).hex(), flags, dir_fd=opened), "w") as file:
                # Whatever our umask, the daemon must be able to read it. Nobody else can list it.
                os.fchmod(file.fileno(), 0o644)
                json.dump(request, file)
            posted = True
    return posted


def collect(settings: Settings) -> list[tuple[Any, control.Peer]]:
    """For the daemon, once it listens: take the requests out, and have a mailbox for next time."""
    requests = []
    for folder in _mailboxes(control.listening_path(settings)):
        with contextlib.suppress(OSError):
            folder.mkdir()
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, opened := os.open(folder, os.O_RDONLY | _FOLDER))
            # This also fails for a folder that is not ours.
            os.fchmod(opened, _MODE)
            for name in os.listdir(opened)[:MAX_REQUESTS]:
                with contextlib.suppress(OSError, ValueError, RecursionError):
                    requests.append(_take(opened, name))
    return requests


def remove(settings: Settings) -> None:
    """For a daemon that leaves no job which anyone could stop."""
    for folder in _mailboxes(control.listening_path(settings)):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _take(folder: int, name: str) -> tuple[Any, control.Peer]:
    try:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(name, flags, dir_fd=folder), "rb") as file:
            status = os.fstat(file.fileno())
            # A hard link would carry the name of another file's owner.
            if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
                raise ValueError("not a request")
            request = json.loads(file.read(control.MAX_REQUEST_BYTES))
    finally:
        os.unlink(name, dir_fd=folder)
    return request, control.Peer(0, status.st_uid, status.st_gid)


def _mailboxes(socket: Path) -> list[Path]:
    beside = socket.with_name(f"{socket.name}.mailbox")
    return [beside, SYSTEM_MAILBOX] if socket.parent == control.SYSTEM_FOLDER else [beside]

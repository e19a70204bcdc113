"""The daemon's control socket: where it is, whom to trust on it, and its client.

A request is one line of JSON, and so is its reply.
"""

import json
import os
import socket
import stat
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gisagent.settings import Settings
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import printable

SYSTEM_FOLDER = Path("/run/gisagent")
MAX_REQUEST_BYTES = 64 * 1024
MAX_REPLY_BYTES = 32 * 2**20
_CREDENTIALS = struct.Struct("iII")
_SO_PEERGROUPS = 59


class NoDaemonError(UnavailableError):
    """No daemon listens. Callers that can work without one catch this."""


class NoAnswerError(UnavailableError):
    """The daemon took the connection, and then ended or hung."""


@dataclass(frozen=True)
class Peer:
    """The other end of a Unix socket, as the kernel names it."""

    pid: int
    uid: int
    gid: int
    groups: tuple[int, ...] = ()

    @classmethod
    def of(cls, connection: socket.socket) -> "Peer":
        raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, gid = _CREDENTIALS.unpack(raw)
        try:
            groups = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1_024)
        except OSError:
            # A kernel before 4.13, or more than 256 groups.
            groups = b""
        return cls(pid, uid, gid, tuple(memoryview(groups).cast("I")))

    @property
    def privileged(self) -> bool:
        """Whether it is root or our own user."""
        return self.uid in (0, os.geteuid())


def listening_path(settings: Settings) -> Path:
    """Where this user's daemon listens. systemd may have made the system's folder for it."""
    paths = client_paths(settings)
    system = os.geteuid() == 0 or os.access(SYSTEM_FOLDER, os.W_OK)
    return paths[0] if system else paths[-1]


def client_paths(settings: Settings) -> tuple[Path, ...]:
    """The sockets that a client tries, in order."""
    if settings.socket is not None:
        return (settings.socket,)
    if settings.simulated:
        key = zlib.crc32(os.fsencode(settings.state_folder.absolute()))
        return (_user_folder() / f"simulated-{key:08x}.sock",)
    return (SYSTEM_FOLDER / "control.sock", _user_folder() / "control.sock")


def request(settings: Settings, op: str, *, timeout: float = 30, **arguments: object) -> Any:
    """Have the daemon do ``op``, and return its result. Its refusal is raised here."""
    message = {"format_version": 1, "op": op, "simulated": settings.simulated, "with": arguments}
    line = json.dumps(message, allow_nan=False).encode() + b"\n"
    if len(line) > MAX_REQUEST_BYTES:
        raise UsageError(f"the request is over the limit of {MAX_REQUEST_BYTES:,} bytes.")
    with _connect(client_paths(settings), timeout) as connection:
        try:
            connection.sendall(line, socket.MSG_NOSIGNAL)
            with connection.makefile("rb") as replies:
                reply = dict(json.loads(replies.readline(MAX_REPLY_BYTES)))
        except (OSError, ValueError, TypeError) as error:
            cause = error if isinstance(error, OSError) else "its reply is not ours"
            raise NoAnswerError(f"the daemon did not answer: {cause}. Read its log.") from error
    if "error" in reply:
        kind = UsageError if reply.get("exit_code") == UsageError.exit_code else UnavailableError
        raise kind(reply["error"])
    return reply.get("result")


def _connect(paths: tuple[Path, ...], timeout: float) -> socket.socket:
    causes = []
    for path in paths:
        connection = socket.socket(socket.AF_UNIX)
        # With Python's own timeout, connecting to a full backlog would fail at once.
        wait = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, wait)
        try:
            connection.connect(os.fspath(path))
            peer = Peer.of(connection)
            if peer.privileged or given_by_root(path.parent, peer.uid):
                connection.settimeout(timeout)
                return connection
            cause = f"it belongs to uid {peer.uid}, who is neither root nor you"
        except OSError as error:
            cause = error.strerror or str(error)
        connection.close()
        causes.append(f"{printable(str(path))} ({cause})")
    raise NoDaemonError(
        f"no daemon answers at {' or '.join(causes)}.\n"
        "Start one with `gisagent serve`, or name its socket with --socket."
    )


def given_by_root(folder: Path, uid: int) -> bool:
    """Whether ``uid`` is a service's user: only root can have given it this folder."""
    folder = folder.resolve()
    own, *above = (path.stat() for path in (folder, *folder.parents))
    closed = all(not entry.st_mode & stat.S_IWOTH for entry in (own, *above))
    return closed and own.st_uid in (0, uid) and all(entry.st_uid == 0 for entry in above)


def _user_folder() -> Path:
    # Never the state folder, which may be on NFS. Slurm jobs often inherit a runtime folder
    # that exists on the login node only.
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    if os.path.isabs(runtime) and os.access(runtime, os.W_OK):
        return Path(runtime, "gisagent")
    return Path(f"/tmp/gisagent-{os.geteuid()}")

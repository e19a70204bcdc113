"""The control socket's server. `gisagent.node.control` is its client."""

import contextlib
import errno
import json
import os
import socket
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gisagent.daemon.connections import TooLongError, receive, send
from gisagent.daemon.log import Log, describe_fault
from gisagent.node.control import MAX_REQUEST_BYTES, SYSTEM_FOLDER, Peer
from gisagent.util.errors import GisagentError, UnavailableError, UsageError
from gisagent.util.text import printable

Operate = Callable[[str, dict[str, Any], Peer], object]


def listen_for_control(path: Path, *, named: bool) -> socket.socket:
    """Anyone who can reach the socket may connect: each operation checks the caller's uid."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        shared = named or path.parent == SYSTEM_FOLDER
        path.parent.mkdir(0o755 if shared else 0o700, parents=True, exist_ok=True)
        if not named:
            _require_own(path.parent)
        _remove_stale(path)
        # By the umask, because a chmod afterwards would follow a link put in its place.
        umask = os.umask(0o111)
        try:
            listener.bind(os.fspath(path))
        finally:
            os.umask(umask)
        listener.listen(1_024)
    except OSError as error:
        listener.close()
        raise UnavailableError(
            f"cannot make the control socket {printable(str(path))}: {error.strerror or error}. "
            "Name another with --socket."
        ) from None
    return listener


def _require_own(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid not in (0, os.geteuid()):
        raise OSError(errno.EPERM, "its folder is a link, or another user's")


def _remove_stale(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise OSError(errno.EEXIST, "a file that is not a socket has that name")
        probe.settimeout(1)
        if probe.connect_ex(os.fspath(path)) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "another daemon listens on it")
        path.unlink()


def parse_operation(line: bytes, simulated: bool) -> tuple[str, dict[str, Any]]:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict) or not isinstance(message.get("op"), str):
        raise UsageError("this is not a request. Use the gisagent command.")
    if message.get("format_version") != 1 or not isinstance(message.get("with"), dict):
        raise UsageError("the request is of another version. Use the daemon's own gisagent.")
    if message.get("simulated") is not simulated:
        cure = "Add --simulate" if simulated else "Leave out --simulate"
        raise UsageError(
            f"this daemon's node is {'simulated' if simulated else 'real'}, and the command's is "
            f"not. {cure}, or name another --socket."
        )
    return message["op"], message["with"]


class ControlServer:
    def __init__(self, operate: Operate, simulated: bool, log: Log) -> None:
        self._operate, self._simulated, self._log = operate, simulated, log

    def admit(self, connection: socket.socket) -> tuple[socket.socket, object]:
        return connection, Peer.of(connection).uid

    def serve(self, connection: socket.socket) -> None:
        try:
            line = receive(connection, (b"\n",), MAX_REQUEST_BYTES).partition(b"\n")[0]
        except TooLongError:
            reply = _refusal(UsageError(f"the request is over {MAX_REQUEST_BYTES:,} bytes."))
        else:
            reply = self._answer(line, Peer.of(connection))
        send(connection, reply.encode() + b"\n")

    def _answer(self, line: bytes, peer: Peer) -> str:
        try:
            op, arguments = parse_operation(line, self._simulated)
            return json.dumps({"result": self._operate(op, arguments, peer)}, allow_nan=False)
        except GisagentError as error:
            return _refusal(error)
        except Exception as error:
            self._log("error", f"a request of uid {peer.uid} failed: {describe_fault(error)}")
            return _refusal(UnavailableError("the daemon could not do it. Its log says why."))


def _refusal(error: GisagentError) -> str:
    return json.dumps({"error": str(error), "exit_code": error.exit_code})

"""The sockets at which a job client reaches the recorders that run without a daemon.

Each listens on an abstract Unix socket. The name is a lock against a second start, needs no disk,
and goes when its process does, however that ends.
"""

import errno
import hashlib
import json
import os
import re
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gisagent.jobs.launch.messages import Notice
from gisagent.jobs.requests import JobRequest, Show, Stop
from gisagent.model.job_info import JobInfo
from gisagent.node.control import Peer
from gisagent.settings import Settings
from gisagent.util.channel import Channel
from gisagent.util.errors import UnavailableError

if TYPE_CHECKING:
    from gisagent.jobs.replies import Done
    from gisagent.model.report import Report

_ANSWER_SECONDS = 30
_SEND_LIMIT = struct.pack("ll", 5, 0)


def address(settings: Settings, job: JobInfo) -> str:
    """Two Slurm jobs on a node may use one ID, and a requeued job's old recorder may linger."""
    return _prefix(settings) + _digest(job.id, job.labels.get("slurm_job_id"), job.restart)


def listen(name: str) -> socket.socket | None:
    """None if that job is being recorded already."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0{name}")
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    listener.listen()
    listener.setblocking(False)
    return listener


def listen_for_show(settings: Settings) -> socket.socket | None:
    """For `job run`: at an address that `running` finds and no `job stop` calls."""
    try:
        return listen(_prefix(settings) + os.urandom(12).hex())
    except OSError:
        return None


def accept(listener: socket.socket) -> tuple[Channel, JobRequest | None] | None:
    """A caller who waits, if it is our own user or root, and its request."""
    try:
        connection, _ = listener.accept()
    except OSError:
        return None
    caller = _trusted(connection)
    return (caller, caller.receive((Show, Stop), 5)) if caller else None


def running(settings: Settings, warn: Callable[[str], None]) -> dict[str, "Report"]:
    """This user's recordings so far, by address."""
    try:
        table = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return {}
    found = {}
    for name in set(re.findall(rf" @({_prefix(settings)}[0-9a-f]+)$", table, re.MULTILINE)):
        try:
            if (done := ask(name, Show(), warn)) and done.report:
                found[name] = done.report
        except UnavailableError as error:
            warn(str(error))
    return found


def ask(name: str, request: JobRequest, warn: Callable[[str], None]) -> "Done | None":
    """The recorder's reply; None if no recorder of ours is there."""
    from gisagent.jobs.replies import Done

    connection = socket.socket(socket.AF_UNIX)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_LIMIT)
    try:
        connection.connect(f"\0{name}")
    except OSError:
        connection.close()
        return None
    channel = _trusted(connection)
    if channel is None:
        return None
    try:
        channel.send(request)
        while message := channel.receive((Done, Notice), _ANSWER_SECONDS):
            if isinstance(message, Done):
                return message
            if isinstance(message, Notice):
                warn(message.text)
        if channel.closed:
            return None
        raise UnavailableError(
            f"a recorder did not answer within {_ANSWER_SECONDS} s. Check the driver and the disk."
        )
    finally:
        channel.close()


def _trusted(connection: socket.socket) -> Channel | None:
    with connection:
        if not Peer.of(connection).privileged:
            return None
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_LIMIT)
        return Channel(connection.detach())


def _prefix(settings: Settings) -> str:
    return f"gisagent/{_digest(os.geteuid(), os.path.abspath(settings.state_folder))}/"


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]

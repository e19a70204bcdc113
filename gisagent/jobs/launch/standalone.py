"""How `job stop` finds the recorder that `job start` left, where no daemon runs.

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
import time
from collections.abc import Callable
from pathlib import Path

from gisagent.model.job_info import JobInfo
from gisagent.model.report import Report
from gisagent.node.control import Peer
from gisagent.settings import Settings
from gisagent.util.channel import Channel
from gisagent.util.errors import UnavailableError
from gisagent.util.typed_json import decode

_ANSWER_SECONDS = 30
_SEND_LIMIT = struct.pack("ll", 5, 0)


def records_folder(settings: Settings) -> Path:
    return settings.state_folder / "recordings"


def prune(settings: Settings) -> None:
    """Keep that folder within the retention: a home has a quota."""
    oldest = time.time() - settings.job_retention
    paths = records_folder(settings).glob("gisagent-*.json")
    newest_first = sorted(((path.stat().st_mtime, path) for path in paths), reverse=True)
    for position, (written, path) in enumerate(newest_first):
        if position and (written < oldest or position >= settings.max_job_records):
            path.unlink(missing_ok=True)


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


def accept(listener: socket.socket) -> Channel | None:
    """A caller who waits, if it is our own user or root."""
    try:
        connection, _ = listener.accept()
    except OSError:
        return None
    return _trusted(connection)


def running(settings: Settings, warn: Callable[[str], None]) -> dict[str, Report]:
    """This user's recordings so far, by address."""
    try:
        table = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return {}
    found = {}
    for name in set(re.findall(rf" @({_prefix(settings)}[0-9a-f]+)$", table, re.MULTILINE)):
        try:
            if report := ask(name, "show", warn):
                found[name] = report
        except UnavailableError as error:
            warn(str(error))
    return found


def ask(name: str, event: str, warn: Callable[[str], None], **details: object) -> Report | None:
    """The answer to ``show`` or ``stop``; None if no recorder of ours is there."""
    connection = socket.socket(socket.AF_UNIX)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_LIMIT)
    try:
        connection.connect(f"\0{name}")
    except OSError:
        connection.close()
        return None
    link = _trusted(connection)
    if link is None:
        return None
    try:
        link.send(event, **details)
        while message := link.receive(_ANSWER_SECONDS):
            if message["event"] == "done":
                return decode(Report, message["report"])
            warn(message["text"])
        if link.closed:
            return None
        raise UnavailableError(
            f"a recorder did not answer within {_ANSWER_SECONDS} s. Check the driver and the disk."
        )
    finally:
        link.close()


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

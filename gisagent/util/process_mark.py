"""Names a process in a file, so that a reader on the same machine can tell that it has ended."""

import os
from pathlib import Path


def own_mark() -> str | None:
    try:
        return f"{_place()} {os.getpid()} {_started(str(os.getpid()))}"
    except OSError:
        return None


def has_ended(mark: str) -> bool:
    """False also where we cannot look: on another machine, or in another container."""
    place, _, process = mark.partition(" ")
    pid, _, started = process.partition(" ")
    try:
        if place != _place() or not (pid.isascii() and pid.isdecimal() and len(pid) < 10):
            return False
        # Unlike /proc, this also finds the processes that hidepid hides.
        os.kill(int(pid), 0)
        return _started(pid) != started
    except OSError as error:
        return isinstance(error, ProcessLookupError)


def _place() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"


def _started(pid: str) -> str | None:
    """In clock ticks since boot. None for a zombie."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return None if len(fields) < 20 or fields[0] in (b"Z", b"X") else fields[19].decode()

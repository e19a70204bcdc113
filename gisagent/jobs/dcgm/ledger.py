"""The IDs of our DCGM jobs, written down because DCGM keeps jobs for ever and cannot list them.

An entry is a file named after the job, holding the engine's address. Its writer keeps it locked,
so an entry that can be locked is a dead process's, whatever became of that process's PID.
"""

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_JOB_ID = re.compile(r"gisagent-[0-9]{1,10}-[0-9a-f]{16}")
_MAX_ADDRESS_BYTES = 4_096


def new_job_id() -> str:
    """Never the user's own ID: DCGM's are shared by all users, and cut to 63 bytes."""
    return f"gisagent-{os.geteuid()}-{os.urandom(8).hex()}"


@dataclass(frozen=True)
class Entry:
    path: Path
    address: str
    descriptor: int

    @property
    def job_id(self) -> str:
        return self.path.name

    @property
    def age_seconds(self) -> float:
        return time.time() - os.fstat(self.descriptor).st_mtime

    def release(self, *, forget: bool) -> None:
        """Unlock it: for good, or for a later sweep."""
        if forget:
            with contextlib.suppress(OSError):
                self.path.unlink()
        with contextlib.suppress(OSError):
            os.close(self.descriptor)


def write_down(folder: Path, job_id: str, address: str) -> Entry:
    folder.mkdir(parents=True, exist_ok=True)
    # It gets its name only once it is locked, or a sweep could take it for a dead one.
    draft = folder / f".{job_id}"
    entry = Entry(draft, address, os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
    try:
        # Where the file system has no locks a sweep gets none either, and leaves the entry alone.
        with contextlib.suppress(OSError):
            fcntl.flock(entry.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.write(entry.descriptor, os.fsencode(address))
        draft.rename(folder / job_id)
    except OSError:
        entry.release(forget=True)
        raise
    return Entry(folder / job_id, address, entry.descriptor)


def abandoned(folder: Path) -> Iterator[Entry]:
    """This user's entries whose writer is dead. The caller releases each."""
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        mine = _JOB_ID.fullmatch(name) and name.startswith(f"gisagent-{os.geteuid()}-")
        if mine and (entry := _take(folder / name)):
            yield entry


def _take(path: Path) -> Entry | None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        undo.callback(os.close, descriptor)
        found = os.fstat(descriptor)
        if stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid():
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            address = os.fsdecode(os.read(descriptor, _MAX_ADDRESS_BYTES))
            undo.pop_all()
            return Entry(path, address, descriptor)
    return None

"""Reserves GPUs for a process, so that no other caller picks them before it opens CUDA.

Each GPU has a set of System V semaphores that every user may change, and each holder raises one
of them with SEM_UNDO. The kernel keeps that across exec, and undoes it when the process ends,
however it ends. A lock or a socket would need a descriptor, which the command could close.
"""

import contextlib
import ctypes
import errno
import os
import struct
import time
import zlib
from collections.abc import Iterable, Iterator

from gisagent.jobs.launch.forks import ancestry
from gisagent.settings import Settings
from gisagent.util.errors import UnavailableError

# Holders of one GPU. More can share a card that they name, but those are not noted.
_SLOTS = 32
_LOCK = "lock"
_LOCK_SECONDS = 60
_IPC_CREAT, _IPC_NOWAIT, _SEM_UNDO = 0o1000, 0o4000, 0x1000
_GETPID, _GETVAL, _SETVAL = 11, 12, 16
_OPERATION = struct.Struct("Hhh")
_libc = ctypes.CDLL(None, use_errno=True)


class Reservations:
    """The reservations of this node. Each method raises `UnavailableError` if it cannot tell."""

    def __init__(self, settings: Settings) -> None:
        # Simulated nodes repeat their UUIDs, and differ by their state folder.
        self._scope = os.path.abspath(settings.state_folder) if settings.simulated else ""

    def key(self, name: str) -> int:
        """As `ipcs -s` shows it. Never 0, which asks for a private set."""
        return zlib.crc32(os.fsencode(f"gisagent/{self._scope}/{name}")) >> 1 or 1

    def holder(self, uuid: str) -> int | None:
        """The PID that has reserved the GPU, or 0 if that is in another container.

        What this process or an ancestor holds is ours to divide, and does not count.
        """
        with _explained():
            try:
                semaphores = _checked(_libc.semget(self.key(uuid), _SLOTS, 0))
            except FileNotFoundError:
                return None
            ours = set(ancestry(os.getpid()))
            holders = (_holder(semaphores, slot) for slot in range(_SLOTS))
            return next((pid for pid in holders if pid is not None and pid not in ours), None)

    def reserve_free(self, uuids: Iterable[str], count: int) -> list[str]:
        """Reserve the first ``count`` of these that nobody holds. If there are fewer, none."""
        with _explained(), self._locked():
            free = [uuid for uuid in uuids if self.holder(uuid) is None][:count]
            if len(free) < count:
                return []
            for uuid in free:
                self._hold(uuid)
            return free

    def share(self, uuids: Iterable[str]) -> None:
        """Reserve these, whoever else holds them."""
        with _explained():
            for uuid in uuids:
                self._hold(uuid)

    def _hold(self, uuid: str) -> None:
        semaphores = self._open(uuid)
        if os.getpid() not in [_holder(semaphores, slot) for slot in range(_SLOTS)]:
            any(_take(semaphores, slot) for slot in range(_SLOTS))

    def _open(self, name: str) -> int:
        return _checked(_libc.semget(self.key(name), _SLOTS, _IPC_CREAT | 0o666))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Without it, two callers could each take half of what both need."""
        semaphores = self._open(_LOCK)
        deadline = time.monotonic() + _LOCK_SECONDS
        while not _take(semaphores, 0):
            pid = _holder(semaphores, 0)
            if pid is not None and time.monotonic() > deadline:
                raise UnavailableError(
                    f"process {pid} has stopped while it was choosing a GPU. Continue or end it."
                )
            time.sleep(0.01)
        try:
            yield
        finally:
            _checked(_libc.semop(semaphores, _OPERATION.pack(0, -1, _SEM_UNDO | _IPC_NOWAIT), 1))


def _take(semaphores: int, slot: int) -> bool:
    """Raise a semaphore from 0 to 1, in one step. False if it is not 0."""
    operations = _OPERATION.pack(slot, 0, _IPC_NOWAIT) + _OPERATION.pack(slot, 1, _SEM_UNDO)
    try:
        _checked(_libc.semop(semaphores, operations, 2))
    except BlockingIOError:
        return False
    return True


def _holder(semaphores: int, slot: int) -> int | None:
    def read(what: int) -> int:
        return _checked(_libc.semctl(semaphores, slot, what, 0))

    while read(_GETVAL):
        pid = read(_GETPID)
        if not pid or _exists(pid):
            return pid
        # gVisor ignores SEM_UNDO. Elsewhere the holder has just ended, and the value is 0 by now.
        if read(_GETVAL) and read(_GETPID) == pid:
            read(_SETVAL)
    return None


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"cannot reserve a GPU with a System V semaphore: {error.strerror}. "
            "Check `ipcs -s` and `sysctl kernel.sem`."
        ) from None

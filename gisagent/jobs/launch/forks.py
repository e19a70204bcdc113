"""Helper processes made by fork alone, which saves an interpreter's start.

Where the process has a thread already, the helper may do nothing but system calls.
"""

import contextlib
import os
import signal
import warnings
from collections.abc import Callable, Collection, Iterator

CATCHABLE = frozenset(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
# Where arg_start and arg_end stand in /proc/PID/stat, counted from the state.
_ARGUMENT_AREA = slice(45, 47)


def fork_helper(work: Callable[[], object], title: str, keep: Collection[int] = ()) -> int:
    """Run ``work`` in a child that holds none of our descriptors but those to ``keep``."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        try:
            release_descriptors(keep)
            _retitle(title)
            work()
        finally:
            os._exit(0)
    return pid


def reserve_standard_descriptors() -> None:
    """Keep our own files from taking the number of a closed stream. It stays closed on exec."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def release_descriptors(keep: Collection[int]) -> None:
    """Release all but ``keep``, so that no reader of a job's pipe waits for us."""
    if 0 not in keep:
        # This frees a number for the two files below, even at the limit of open files.
        with contextlib.suppress(OSError):
            os.close(0)
    descriptors = {0, 1, 2, *_open_descriptors()}
    null = os.open(os.devnull, os.O_RDWR)
    # Redirected rather than closed, so that an object that still holds one closes no other file.
    for descriptor in descriptors - {null, *keep}:
        with contextlib.suppress(OSError):
            os.dup2(null, descriptor, inheritable=os.get_inheritable(descriptor) and descriptor < 3)
    if null > 2:
        os.close(null)
    else:
        os.set_inheritable(null, True)


def stat_of(pid: int | str) -> list[bytes]:
    """The real ``/proc/PID/stat`` from the state on, also under simulation; empty if gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def ancestry(pid: int) -> Iterator[int]:
    """A process's PID, then its ancestors', as far as they can be seen."""
    while pid:
        yield pid
        pid = int(stat[1]) if (stat := stat_of(pid)) else 0


def _open_descriptors() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        return []


def _retitle(title: str) -> None:
    """Set what ps and pkill see, as far as it fits in the old command line."""
    text = os.fsencode(title)
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as name:
        name.write(text.split()[0])
    with contextlib.suppress(OSError, ValueError), open("/proc/self/mem", "r+b", 0) as memory:
        start, end = map(int, stat_of("self")[_ARGUMENT_AREA])
        memory.seek(start)
        memory.write(text[: end - start - 1].ljust(end - start, b"\0"))

"""Living within a user's ulimits. Only for processes of our own, never a program that uses us."""

import resource
import threading

NO_THREAD = "no thread can be started. Check `ulimit -u` and `ulimit -v`"
_STACK_BYTES = 4 * 2**20
_M_ARENA_MAX = -8
_ENOUGH_FILES = 1_024
_MOST_TASKS_RESERVED = 64


def conserve_address_space() -> None:
    """Each thread would reserve a stack of `ulimit -s` and a malloc arena of 64 MiB."""
    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    if any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits):
        import ctypes

        threading.stack_size(_STACK_BYTES)
        # musl has neither arenas nor mallopt.
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_ARENA_MAX, 1)


def low_limits() -> list[str]:
    """The limits that may be too low to record a job, as `ulimit` commands."""
    found = {
        "-n": (resource.getrlimit(resource.RLIMIT_NOFILE)[1], 64),
        "-u": (resource.getrlimit(resource.RLIMIT_NPROC)[0], 160),
        "-v": (resource.getrlimit(resource.RLIMIT_AS)[0] // 1_024, 2**20),
    }
    return [
        f"ulimit {flag} {limit}" for flag, (limit, ample) in found.items() if 0 <= limit < ample
    ]


def make_way_for_job() -> None:
    """Set our own limits, once the job has been forked with the user's."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NPROC)
    if soft != resource.RLIM_INFINITY:
        # All of a user's threads count against the limit of whoever starts one. With a lower
        # limit, ours fail before they take the last that the job could have.
        resource.setrlimit(
            resource.RLIMIT_NPROC, (soft - min(soft // 2, _MOST_TASKS_RESERVED), hard)
        )
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH_FILES)), hard))

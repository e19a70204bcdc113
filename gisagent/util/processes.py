"""Starts our helper processes: as children, or detached while we run in someone's program."""

import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from gisagent.util import installation

_ANSWER_SECONDS = 30
_PR_GET_CHILD_SUBREAPER = 37


class DetachedProcess:
    """A child of the launcher, with the part of `subprocess.Popen` that we use."""

    def __init__(self, control: socket.socket, command: Sequence[str]) -> None:
        self._control, self._lock = control, threading.Lock()
        self.args = command
        self.returncode: int | None = None
        if (pid := self._receive()) is None:
            raise OSError("the process that starts gisagent's helpers was killed")
        if pid < 0:
            raise OSError(-pid, os.strerror(-pid), command[0])
        self.pid = pid
        control.setblocking(False)

    def poll(self) -> int | None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if self.returncode is None:
                # If the launcher was killed we lose sight of it. A collector ends by itself.
                status = self._receive()
                self.returncode = -signal.SIGKILL if status is None else status
                self._control.close()
        return self.returncode

    def kill(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._control.send(b"k", socket.MSG_NOSIGNAL)

    def _receive(self) -> int | None:
        with contextlib.suppress(ConnectionError):
            if data := self._control.recv(4):
                return int.from_bytes(data, "big", signed=True)
        return None


Process = subprocess.Popen[bytes] | DetachedProcess


class _Launcher:
    """Our end of `gisagent.util.launcher`, which all open `detached` blocks share."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self._requests: socket.socket | None = None

    def open(self) -> socket.socket:
        if self._requests is None:
            installation.require_unchanged()
            ours, theirs = socket_pair()
            script = os.path.join(os.path.dirname(__file__), "launcher.py")
            with theirs, contextlib.ExitStack() as on_failure:
                on_failure.enter_context(ours)
                # It forks and exits at once, which leaves the launcher to init.
                _child([sys.executable, "-I", "-S", script], os.environ, theirs.fileno()).wait()
                on_failure.pop_all()
            self._requests = ours
        return self._requests

    def send(self, descriptors: list[int]) -> None:
        try:
            _send_descriptors(self.open(), descriptors)
        except ConnectionError:  # Someone has killed it.
            self.close()
            _send_descriptors(self.open(), descriptors)

    def close(self) -> None:
        if self._requests is not None:
            # A forked worker of the program may hold a copy of the socket.
            with self._requests, contextlib.suppress(OSError):
                self._requests.shutdown(socket.SHUT_RDWR)
            self._requests = None


_launcher = _Launcher()
os.register_at_fork(after_in_child=_launcher.forget)


@contextlib.contextmanager
def detached() -> Iterator[None]:
    """Meanwhile `start` makes no children of this process, so its `os.wait()` never meets one."""
    if _adopts_orphans():
        # They would come back to this process, and then nobody would reap them.
        yield
        return
    try:
        with _launcher.lock:
            _launcher.users += 1
            _launcher.open()
        yield
    finally:
        with _launcher.lock:
            _launcher.users -= 1
            if not _launcher.users:
                _launcher.close()


def start(
    command: Sequence[str],
    environment: Mapping[str, str],
    *,
    stdin: int | None = None,
    output: int | None = None,
) -> Process:
    """A process outside our group. ``output`` takes its stdout and stderr."""
    with _launcher.lock, contextlib.ExitStack() as on_failure:
        if _launcher.users:
            ours, theirs = socket_pair()
            on_failure.enter_context(ours).settimeout(_ANSWER_SECONDS)
            with theirs, open(os.devnull, "r+b", buffering=0) as null:
                streams = (null.fileno() if end is None else end for end in (stdin, output))
                _launcher.send([theirs.fileno(), *streams])
            # As bytes, because the launcher's file system encoding may differ from ours.
            variables = {os.fsencode(k): os.fsencode(v) for k, v in environment.items() if k}
            request = [*map(os.fsencode, command)], variables
            ours.sendall(marshal.dumps(request), socket.MSG_NOSIGNAL)
            process = DetachedProcess(ours, command)
            on_failure.pop_all()
            return process
    return _child(command, environment, stdin, output)


def ends(process: Process, seconds: float) -> bool:
    """Wait for its end. `Popen.wait` backs off, and so may take twice as long."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.002)
    return process.poll() is not None


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Blocking, even if the program that we run in has set a default timeout."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair


def _child(
    command: Sequence[str],
    environment: Mapping[str, str],
    stdin: int | None,
    output: int | None = None,
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL if stdin is None else stdin,
        stdout=subprocess.DEVNULL if output is None else output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def _send_descriptors(requests: socket.socket, descriptors: list[int]) -> None:
    import array

    # socket.send_fds drops its flags, and the program may not ignore SIGPIPE.
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
    requests.sendmsg([b"s"], [rights], socket.MSG_NOSIGNAL)


def _adopts_orphans() -> bool:
    import ctypes

    subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(subreaper), 0, 0, 0)
    return os.getpid() == 1 or bool(subreaper.value)

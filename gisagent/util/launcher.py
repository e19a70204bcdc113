"""A detached process that starts, kills and reaps processes for `gisagent.util.processes`.

It runs by path in a bare interpreter, so it imports nothing of ours. Each request on standard
input carries three descriptors: a control socket, and the new process's input and output. The
command comes over the control socket. The answers are the PID or minus an errno, and later the exit
status. Any byte after the command asks for a kill.
"""

import contextlib
import errno
import marshal
import os
import select
import signal
import socket


def main() -> None:
    if os.fork():
        os._exit(0)
    # A handler, because children would inherit SIG_IGN. The first six may go to a whole job.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGCHLD"):
        signal.signal(getattr(signal, name), lambda *_: None)
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    requests = socket.socket(fileno=0)
    listening = [requests]
    # A PID stays here only until it is reaped, so a kill cannot reach a stranger.
    children: dict[int, socket.socket] = {}
    while requests in listening or children:
        ready = select.select([woken, *listening], [], [])[0]
        for pid, control in children.items():
            if control in ready:
                listening.remove(control)
                # If the program has died, its children clean up and end by themselves.
                with contextlib.suppress(OSError):
                    if control.recv(1):
                        os.kill(pid, signal.SIGKILL)
        if requests in ready:
            if not (descriptors := socket.recv_fds(requests, 1, 3)[1]):
                listening.remove(requests)
            elif started := _start(descriptors):
                children[started[0]] = started[1]
                listening.append(started[1])
        if woken in ready:
            woken.recv(4_096)
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with children.pop(ended[0]) as control:
                _answer(control, os.waitstatus_to_exitcode(ended[1]))
                listening = [other for other in listening if other is not control]


def _start(descriptors: list[int]) -> tuple[int, socket.socket] | None:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    control, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
    try:
        with control.makefile("rb") as file:
            command, environment = marshal.load(file)
        actions = [(os.POSIX_SPAWN_DUP2, streams[min(n, 1)], n) for n in range(3)]
        pid = os.posix_spawn(command[0], command, environment, file_actions=actions, setpgroup=0)
    except (OSError, EOFError, ValueError) as error:
        with control:
            _answer(control, -(getattr(error, "errno", None) or errno.EINVAL))
        return None
    finally:
        for stream in streams:
            os.close(stream)
    _answer(control, pid)
    return pid, control


def _answer(control: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        control.send(number.to_bytes(4, "big", signed=True))


if __name__ == "__main__":
    main()

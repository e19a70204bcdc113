"""Distinguishes a signal sent to the wrapper alone from one that reached its command too.

The kernel does not say whether a signal went to one process, to a group, or, as Slurm sends it,
to each process of a job in turn. So an idle process stands where the command stands, with every
signal blocked: what is pending there has reached the command as well.
"""

import contextlib
import os
import signal
import socket
import struct
from collections.abc import Sequence

from gisagent.jobs.launch.forks import fork_helper

_QUESTION = struct.Struct("id")
_ANSWER = struct.Struct("ii")
_NOBODY = -1
_ANSWER_SECONDS = 5


class Witness:
    """An idle process that ends with its parent, which must have blocked every signal."""

    def __init__(self, command: Sequence[str], *, own_group: bool) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_SECONDS)
        with theirs:
            # Titled so that `pkill -f` picks it when it picks the command, and only then.
            title = f"signal-witness {' '.join(command)}"
            try:
                self.pid = fork_helper(lambda: _answer(theirs), title, keep=[theirs.fileno()])
            except OSError:
                self._socket.close()
                raise
        if own_group:
            with contextlib.suppress(OSError):
                os.setpgid(self.pid, self.pid)

    def fileno(self) -> int:
        return self._socket.fileno()

    def saw(self, sent: signal.struct_siginfo, wait: float = 0) -> bool | None:
        """Whether it gets the same signal from the same sender within ``wait`` seconds.

        None if it was killed or stopped, and cannot say.
        """
        try:
            self._socket.send(_QUESTION.pack(sent.si_signo, wait), socket.MSG_NOSIGNAL)
            while True:
                number, sender = _ANSWER.unpack(self._socket.recv(_ANSWER.size))
                if number == sent.si_signo:
                    return bool(sender == sent.si_pid)
        except (OSError, struct.error):
            return None


def _answer(wrapper: socket.socket) -> None:
    while question := wrapper.recv(_QUESTION.size):
        number, wait = _QUESTION.unpack(question)
        sent = signal.sigtimedwait([number], wait)
        wrapper.send(_ANSWER.pack(number, sent.si_pid if sent else _NOBODY))

"""Runs a command so that it, and whoever started us, cannot tell that we stand between them.

The command stays in our process group and keeps our terminal, so job control, pipelines and a
scheduler's clean-up treat it as they would without us.
"""

import contextlib
import errno
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

from gisagent.jobs.launch.forks import (
    CATCHABLE,
    ancestry,
    fork_helper,
    release_descriptors,
    reserve_standard_descriptors,
    stat_of,
)
from gisagent.jobs.launch.witness import Witness
from gisagent.util.limits import make_way_for_job
from gisagent.util.text import printable

# How long a sender may take to go from one process of a job to the next.
_SENDER_SECONDS = 0.1


class Command:
    """A child that waits at a gate, so that it can be watched from its first instruction.

    From here on every signal is blocked in this process; `wait` passes them on.
    ``prepare`` runs in the child, before the gate.
    """

    def __init__(self, words: Sequence[str], prepare: Callable[[], None] | None = None) -> None:
        self._parent = os.getppid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        # Where SIGCHLD is ignored, the kernel throws a child's status away.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        try:
            reserve_standard_descriptors()
            gate, self._gate = os.pipe()
            self.pid = os.fork()
        except OSError as error:
            advice = "Check `ulimit -u` and `ulimit -n`"
            _say(f"warning: the command runs unrecorded: {error.strerror}. {advice}.")
            signal.signal(signal.SIGCHLD, on_child)
            become(words, mask)
        if self.pid == 0:
            try:
                os.close(self._gate)
                if prepare:
                    prepare()
                os.read(gate, 1)
                os.close(gate)
                signal.signal(signal.SIGCHLD, on_child)
                become(words, mask)
            finally:
                os._exit(126)
        os.close(gate)
        make_way_for_job()
        self._waker = 0
        self._inside = _witness(words, own_group=False)
        self._outside = _witness(words, own_group=True)
        self._witnesses = [witness for witness in (self._inside, self._outside) if witness]
        self._unreaped = {witness.pid for witness in self._witnesses}

    def start(self, keep: Collection[int] = ()) -> None:
        """Let the command run. Of its files we then hold only stderr."""
        release_descriptors([2, self._gate, *keep, *(w.fileno() for w in self._witnesses)])
        os.close(self._gate)

    def cancel(self) -> None:
        """End the child without running the command."""
        os.kill(self.pid, signal.SIGKILL)
        self.wait()

    def wait(self) -> int:
        """Pass signals on until the command ends. Returns its exit code, or minus its signal."""
        while True:
            self._pass_on(signal.sigwaitinfo(CATCHABLE))
            status = self._reap()
            if status is not None:
                # The command may have signalled its parent just before it ended.
                for number in signal.sigpending():
                    sent = signal.sigtimedwait([number], 0)
                    if sent and sent.si_pid == self.pid:
                        self._pass_on(sent)
                self._dismiss_witnesses()
                return status

    def _reap(self) -> int | None:
        # Any child, not only the command: as a container's first process we inherit orphans.
        while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            pid, status = changed
            if not os.WIFSTOPPED(status):
                self._unreaped.discard(pid)
                if pid == self.pid:
                    return os.waitstatus_to_exitcode(status)
            elif pid == self.pid:
                self._stop_too(os.WSTOPSIG(status))
        return None

    def _pass_on(self, sent: signal.struct_siginfo) -> None:
        number = sent.si_signo
        # Codes above 0 are the kernel's own.
        if number == signal.SIGCHLD and sent.si_code > 0:
            return
        if sent.si_pid and sent.si_pid in (os.getpid(), self._waker):
            return
        # First of all, because the sender may be about to exit.
        # One that is gone looks the same as a `kill` program outside the job.
        from_job = self.pid in ancestry(sent.si_pid)
        if number == signal.SIGCONT:
            self._wake_witnesses()
        if from_job:
            self._pass_up(sent)
        else:
            self._pass_down(sent)

    def _pass_up(self, sent: signal.struct_siginfo) -> None:
        """The job has signalled its parent, or else a whole group, which needs nothing from us."""
        to_group = _saw(self._inside, sent, _SENDER_SECONDS)
        _saw(self._outside, sent)
        if to_group:
            self._drop_repeats(sent.si_signo)
        # A container's first process has no parent, and an orphan's new one expects no signal.
        elif to_group is False and self._parent == os.getppid() != 0:
            with contextlib.suppress(OSError):
                os.kill(self._parent, sent.si_signo)

    def _pass_down(self, sent: signal.struct_siginfo) -> None:
        """Where no witness can say, it is passed on: twice does less harm than never."""
        group = os.getpgid(self.pid)
        stayed = group == os.getpgrp()
        to_group = _saw(self._inside, sent, _SENDER_SECONDS if stayed else 0)
        to_all = _saw(self._outside, sent, 0 if stayed else _SENDER_SECONDS)
        if to_group if stayed else to_all:
            self._drop_repeats(sent.si_signo)
            return
        with contextlib.suppress(OSError):
            # Programs like timeout make a group of their own. Without us, ours would be theirs.
            (os.killpg if to_group and group == self.pid else os.kill)(self.pid, sent.si_signo)

    def _drop_repeats(self, number: int) -> None:
        """A repeat that came meanwhile may have merged with the first at the witness."""
        while number < signal.SIGRTMIN and (repeat := signal.sigtimedwait([number], 0)):
            _saw(self._inside, repeat)
            _saw(self._outside, repeat)

    def _stop_too(self, number: int) -> None:
        """Show a shell that its job has stopped, for as long as the command is."""
        if not _is_stopped(self.pid):
            return
        wrapper = os.getpid()
        try:
            self._waker = fork_helper(lambda: _wake_with(self.pid, wrapper), "signal-waker")
        except OSError:
            return
        # Raising a stop signal would discard a SIGCONT that has come already.
        if signal.SIGCONT not in signal.sigpending():
            os.kill(wrapper, number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        os.kill(self._waker, signal.SIGKILL)
        os.waitpid(self._waker, 0)

    def _wake_witnesses(self) -> None:
        for pid in filter(_is_stopped, self._unreaped):
            os.kill(pid, signal.SIGCONT)

    def _dismiss_witnesses(self) -> None:
        for pid in self._unreaped:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def exit_like(status: int) -> NoReturn:
    """End this process as `Command.wait` says that the command ended."""
    if status < 0:
        # Our core would overwrite the command's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status in CATCHABLE:
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    # A container's first process outlives its own signal.
    os._exit(status if status >= 0 else 128 - status)


def become(words: Sequence[str], mask: Collection[int] | None = None) -> NoReturn:
    """Replace this process with the command. ``mask``: the blocked signals, if we changed them."""
    # Undo what Python did as it started.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    environment = _launch_environment()
    if mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        try:
            os.execvpe(words[0], list(words), environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line, which a shell would run.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$0" "$@"', *words], environment)
    except OSError as error:
        advice = "Check its name, PATH and its permissions."
        _say(f"error: cannot run {printable(words[0])}: {error.strerror}. {advice}")
        os._exit(127 if error.errno in (errno.ENOENT, errno.ENOTDIR) else 126)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{line}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))


def _launch_environment() -> dict[bytes, bytes]:
    """Our environment, without the LC_CTYPE that Python sets under the C locale."""
    environment = {name: value for name, value in os.environb.items() if name}
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        launch = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        if b"LC_CTYPE" in launch:
            environment[b"LC_CTYPE"] = launch[b"LC_CTYPE"]
        else:
            environment.pop(b"LC_CTYPE", None)
    return environment


def _witness(words: Sequence[str], *, own_group: bool) -> Witness | None:
    try:
        return Witness(words, own_group=own_group)
    except OSError:
        # At the limit of processes or files, the command still runs.
        return None


def _saw(witness: Witness | None, sent: signal.struct_siginfo, wait: float = 0) -> bool | None:
    return witness.saw(sent, wait) if witness else None


def _is_stopped(pid: int) -> bool:
    return stat_of(pid)[:1] == [b"T"]


def _wake_with(command: int, wrapper: int) -> None:
    """Someone may continue or kill the command alone, and a stopped wrapper cannot notice."""
    os.setpgid(0, 0)
    while os.getppid() == wrapper:
        time.sleep(0.1)
        if not _is_stopped(command):
            os.kill(wrapper, signal.SIGCONT)

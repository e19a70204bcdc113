"""The terminal while `top` has it: its mode, its signals, and redrawing only what has changed."""

import contextlib
import os
import select
import signal
import socket
import termios
from collections.abc import Sequence
from typing import Any

_INPUT, _OUTPUT = 0, 1
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# The alternate screen, no cursor, and no wrapping: a character may be wider than we think.
_ENTER = "\x1b[?1049h\x1b[?25l\x1b[?7l"
# The line feed is for a terminal that has no alternate screen.
_LEAVE = "\x1b[m\x1b[999;1H\n\x1b[?7h\x1b[?25h\x1b[?1049l"
_IFLAG, _LFLAG, _CC = 0, 3, 6


class Ended(Exception):
    """A signal has ended the view, or the terminal has hung up."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def screen_size() -> tuple[int, int]:
    """Columns and lines. COLUMNS is ignored, because it does not follow a resize."""
    with contextlib.suppress(OSError):
        columns, lines = os.get_terminal_size(_OUTPUT)
        # A serial line reports zeros.
        return columns or 80, lines or 24
    return 80, 24


class Terminal(contextlib.AbstractContextManager["Terminal"]):
    """Signals only wake ``wait``, so none can interrupt a frame or the clean-up."""

    def __init__(self) -> None:
        self._keys: int | None = _INPUT if os.isatty(_INPUT) else _OUTPUT
        self._device = self._keys
        # The user's mode, while we have changed it.
        self._saved: list[Any] | None = None
        self._shown: Sequence[str] | None = None
        self._alarms, self._bell = socket.socketpair()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Terminal":
        for end in (self._alarms, self._bell):
            self._undo.enter_context(end).setblocking(False)
        earlier = signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        self._undo.callback(signal.set_wakeup_fd, earlier)
        for number in (*_ENDING, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH):
            self._undo.callback(signal.signal, number, signal.signal(number, _only_wake))
        self._undo.callback(self._leave)
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def wake(self) -> None:
        """End the current ``wait``. Any thread may call it."""
        with contextlib.suppress(OSError):
            self._bell.send(b"\0")

    def wait(self, seconds: float) -> bytes:
        """Wait for keys, a signal or ``wake``, and return the keys."""
        keys = [] if self._keys is None or self._saved is None else [self._keys]
        ready, _, _ = select.select([self._alarms.fileno(), *keys], [], [], seconds)
        if self._alarms.fileno() in ready:
            self._follow(self._alarms.recv(4_096))
            return b""
        try:
            typed = os.read(keys[0], 4_096) if ready else None
        except BlockingIOError:
            return b""
        except OSError:
            # Opened for writing only, or hung up, which the next frame will find.
            self._keys = None
            return b""
        if typed == b"":
            raise Ended(signal.SIGHUP)
        return typed or b""

    def forget(self) -> None:
        """Have the next frame drawn whole."""
        self._shown = None

    def show(self, lines: Sequence[str]) -> None:
        try:
            if self._shown is None and not self._take():
                return
            old = self._shown or ()
            changes = [
                f"\x1b[{row + 1}H\x1b[K{line}"
                for row, line in enumerate(lines)
                if row >= len(old) or line != old[row]
            ]
            _write("\x1b[2J" * (self._shown is None) + "".join(changes))
            self._shown = lines
        except (OSError, termios.error):
            raise Ended(signal.SIGHUP) from None

    def _follow(self, signals: bytes) -> None:
        for number in signals:
            if number in _ENDING:
                raise Ended(number)
        if any(signals):
            self.forget()
        if signal.SIGTSTP in signals:
            self._leave()
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, _only_wake)

    def _take(self) -> bool:
        """Set our mode, again if a shell has had the terminal. False in the background."""
        if self._in_background():
            # Stop as any full-screen program does, unless `kill %1` has just woken us.
            if not select.select([self._alarms], [], [], 0.1)[0]:
                signal.raise_signal(signal.SIGTTOU)
            return False
        mode = termios.tcgetattr(self._device)
        if self._saved is None:
            self._saved = termios.tcgetattr(self._device)
            _write(_ENTER)
        # Without IXON, Ctrl-S cannot freeze us in a write.
        mode[_IFLAG] &= ~termios.IXON
        mode[_LFLAG] &= ~(termios.ECHO | termios.ICANON)
        mode[_CC][termios.VMIN], mode[_CC][termios.VTIME] = 1, 0
        termios.tcsetattr(self._device, termios.TCSANOW, mode)
        return True

    def _leave(self) -> None:
        saved, self._saved, self._shown = self._saved, None, None
        if saved is None:
            return
        # Under a wrapper script, the shell may have taken the terminal back already.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        with contextlib.suppress(OSError, termios.error):
            termios.tcsetattr(self._device, termios.TCSANOW, saved)
            _write(_LEAVE)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _in_background(self) -> bool:
        try:
            return os.tcgetpgrp(self._device) != os.getpgrp()
        except OSError:
            return False  # It is not our controlling terminal, so no job control applies.


def _only_wake(*_: object) -> None:
    """Python itself writes the signal's number to the wake-up socket."""


def _write(text: str) -> None:
    data = text.encode()
    while data:
        try:
            data = data[os.write(_OUTPUT, data) :]
        except BlockingIOError:
            select.select([], [_OUTPUT], [])

"""`gisagent top` in a real pseudo-terminal."""

import contextlib
import fcntl
import os
import pty
import select
import shlex
import signal
import struct
import subprocess
import termios

import pyte
import pytest

from tests.support import GISAGENT, eventually

TOP = [*GISAGENT, "top"]
ONE_CARD = {"cards": [{"model": "h100"}]}
# pyte keeps private modes shifted.
ALTERNATE_SCREEN = 1049 << 5


class Terminal:
    """The controlling terminal of a new session."""

    def __init__(self, command, **variables):
        self._ours, self._theirs = pty.openpty()
        self.screen, self.raw = pyte.Screen(80, 24), b""
        self._stream = pyte.ByteStream(self.screen)
        self.resize(80, 24)
        self._mode = termios.tcgetattr(self._theirs)
        env = {**os.environ, "TERM": "xterm", "LC_ALL": "C.UTF-8", "NO_COLOR": "", **variables}
        attach = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(self._theirs)]
        self.process = subprocess.Popen([*attach, *command], env=env, start_new_session=True)

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("HH4x", lines, columns))

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def lines(self):
        while select.select([self._ours], [], [], 0)[0]:
            data = os.read(self._ours, 65_536)
            self.raw += data
            self._stream.feed(data)
        return self.screen.display

    def until(self, text):
        eventually(lambda: text in "\n".join(self.lines()))

    def restored(self):
        self.lines()
        modes = self.screen.mode
        return (
            termios.tcgetattr(self._theirs) == self._mode
            and not self.screen.cursor.hidden
            and ALTERNATE_SCREEN not in modes
            and pyte.modes.DECAWM in modes
        )

    def exit_code(self):
        eventually(lambda: self.lines() and self.process.poll() is not None)
        return self.process.returncode

    def hang_up(self):
        ours, self._ours = self._ours, None
        os.close(ours)

    def close(self):
        if self._ours is not None:
            self.hang_up()
        os.close(self._theirs)
        self.process.kill()
        self.process.wait()


@pytest.fixture
def terminal():
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(contextlib.closing(Terminal(*a, **k)))


def test_it_follows_the_load_the_keys_and_a_resize_and_q_restores_the_terminal(simulate, terminal):
    node = simulate({"cards": [{"model": "h200", "slices": ["1g.18gb"] * 7}] * 8})
    top = terminal(TOP)
    top.until("lines 1-19 of")
    assert not top.restored()
    node.simulation.set_load(node.cards[7].slices[6].uuid, 5_000_000, name="\x1b]0;owned\x07")
    eventually(lambda: top.type("\x1b[F") or r"\x1b]0;owned\x07" in "".join(top.lines()))
    assert top.screen.title == ""
    top.resize(120, 40)
    eventually(lambda: top.lines()[39].startswith("q quit") and top.lines()[0][119] != " ")
    top.type("c")
    eventually(lambda: sum("H200" in line for line in top.lines()) == 8)
    assert b"\x1b[32m" in top.raw
    top.type("q")
    assert top.exit_code() == 0
    eventually(top.restored)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_terminal_even_while_the_driver_hangs(simulate, terminal, number):
    simulate({**ONE_CARD, "faults": [{"kind": "driver_hang"}]})
    top = terminal(TOP)
    top.until("q quit")
    if number == signal.SIGINT:
        top.type("\x03")
    else:
        top.process.send_signal(number)
    assert top.exit_code() == 128 + number
    eventually(top.restored)


def test_an_error_is_printed_after_the_terminal_is_restored(simulate, terminal):
    simulate({**ONE_CARD, "faults": [{"kind": "no_driver"}]})
    top = terminal(TOP)
    assert top.exit_code() == 3
    top.until("error: no GPU was found")
    assert top.restored()
    assert top.raw.rfind(b"\x1b[?1049l") < top.raw.index(b"error:")


def test_ctrl_z_gives_the_terminal_back_and_fg_draws_it_again(simulate, terminal):
    simulate(ONE_CARD)
    shell = terminal(["sh", "-i"], ENV="")
    shell.type(f"{shlex.join(TOP)}\n")
    shell.until("1 healthy")
    shell.type("\x1a")
    shell.until("Stopped")
    eventually(shell.restored)
    shell.screen.reset()
    shell.type("fg; echo code $?\n")
    shell.until("H100")
    assert not shell.restored()
    shell.type("q")
    shell.until("code 0")
    assert shell.restored()


def test_a_plain_terminal_gets_no_colour_and_only_ascii_until_it_hangs_up(simulate, terminal):
    simulate(ONE_CARD)
    top = terminal(TOP, NO_COLOR="1", LC_ALL="C")
    top.until("1 healthy")
    assert top.raw.isascii() and b"\x1b[m" not in top.raw
    top.hang_up()
    assert top.process.wait(60) == 128 + signal.SIGHUP


def test_a_pipe_gets_one_plain_frame_with_sm_activity_and_the_cuda_index(simulate):
    node = simulate(ONE_CARD)
    node.simulation.set_load(node.cards[0].uuid, 5_000_000, 0.5, 2**30, uid=0)
    done = node.run("top", env={"COLUMNS": "80"})
    assert (done.returncode, done.stderr, "\x1b" in done.stdout) == (0, "", False)
    *_, numbers, _, process = done.stdout.splitlines()
    assert numbers.split()[:2] + numbers.split()[-2:] == ["0", "cuda:0", "45%", "40%"]
    assert process.endswith("as cuda:0  root  1.00 GiB  5000000 python")


def test_once_leaves_its_frame_on_the_screen(simulate, terminal):
    simulate(ONE_CARD)
    top = terminal([*TOP, "--once"])
    assert top.exit_code() == 0
    top.until("H100")
    assert b"\x1b[?1049h" not in top.raw

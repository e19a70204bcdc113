"""`job run` passes everything through, as if it were not there."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.jobs.jobs_support import finished, processes, send, state
from tests.support import GISAGENT, eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tidy")]

# Prints each signal as it comes. Real-time signals are queued, so a repeat cannot hide.
LISTENER = """
import os, signal, sys
if sys.argv[1:] == ["own-group"]:
    os.setpgid(0, 0)
heard = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print(os.getpid(), flush=True)
while (number := signal.sigwait(heard)) != signal.SIGRTMAX:
    print(int(number), flush=True)
"""
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN + 1]
MARK = signal.SIGRTMAX - 1


def start(node, *command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    return node.start("job", "run", "--", *command, **{**pipes, **options})


def heard_so_far(wrapper):
    """The wrapper passes on the lowest signal first, so nothing can come after the mark."""
    wrapper.send_signal(MARK)
    return [int(line) for line in iter(wrapper.stdout.readline, f"{MARK}\n")]


def test_streams_and_exit_code_pass_through_and_nothing_is_added(node):
    data = bytes(range(256)) * 1_000
    command = [*GISAGENT, "job", "run", "--", "sh", "-c", "cat; printf oops >&2; exit 7"]
    done = subprocess.run(command, input=data, capture_output=True, cwd=node.folder)
    assert (done.returncode, done.stdout, done.stderr) == (7, data, b"oops")
    (record,) = finished(node.folder)
    assert (record["job"]["exit_code"], record["job"]["signal"]) == (7, None)


@pytest.mark.parametrize(
    "probe",
    [
        ["env"],
        ["ls", "/proc/self/fd"],
        ["grep", "-E", "^(Sig(Blk|Ign|Pnd)|ShdPnd|Umask|NSpgid|NSsid)", "/proc/self/status"],
        ["printf", "[%s]", "--help", "--", "", "a b", "--json", os.fsdecode(b"\xff")],
    ],
    ids=lambda probe: probe[0],
)
def test_the_command_inherits_exactly_what_it_would_without_us(node, probe):
    def unusual():
        os.close(0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    # Under the C locale Python changes its own environment.
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))
    }
    with open(os.devnull) as extra:
        options = {"env": env, "pass_fds": [extra.fileno()], "preexec_fn": unusual}
        plain, wrapped = (
            subprocess.check_output([*prefix, *probe], cwd=node.folder, **options)
            for prefix in ([], [*GISAGENT, "job", "run", "--"])
        )
    assert wrapped == plain != b""


def test_a_pipe_that_the_command_closes_is_closed_for_its_reader(node):
    wrapper = start(node, "sh", "-c", "echo bye; exec >&-; read line")
    assert wrapper.stdout.read() == "bye\n"
    assert wrapper.poll() is None
    wrapper.stdin.close()
    assert wrapper.wait() == 1


@pytest.mark.parametrize("place", ["our-group", "own-group"])
@pytest.mark.parametrize("target", ["wrapper", "group", "each process"])
def test_the_command_gets_each_signal_once(node, target, place):
    wrapper = start(node, sys.executable, "-c", LISTENER, place)
    wrapper.stdout.readline()
    for number in SIGNALS:
        if target == "wrapper":
            wrapper.send_signal(number)
        elif target == "group":
            os.killpg(wrapper.pid, number)
        else:
            # As Slurm does, with the wrapper last so that this test needs no speed.
            ours = [pid for pid, words in processes().items() if "cuda_probe" not in words]
            send([*(pid for pid in ours if pid != wrapper.pid), wrapper.pid], number)
        assert heard_so_far(wrapper) == [number]
    wrapper.send_signal(signal.SIGRTMAX)
    assert wrapper.wait() == 0
    assert finished(node.folder)[0]["job"]["exit_code"] == 0


def test_a_burst_of_queued_signals_is_neither_thinned_nor_doubled(node):
    wrapper = start(node, sys.executable, "-c", LISTENER)
    wrapper.stdout.readline()
    for turn in range(20):
        (os.kill if turn % 4 == 0 else os.killpg)(wrapper.pid, signal.SIGRTMIN)
    assert heard_so_far(wrapper) == [signal.SIGRTMIN] * 20


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGSEGV, signal.SIGPIPE])
def test_a_signal_that_ends_the_command_ends_the_wrapper_the_same_way(node, number):
    done = node.run("job", "run", "--", "sh", "-c", f"ulimit -c 0; kill -{number:d} $$")
    assert (done.returncode, done.stderr) == (-number, "")
    (record,) = finished(node.folder)
    assert (record["job"]["exit_code"], record["job"]["signal"]) == (None, number)


def test_the_command_outlives_a_killed_wrapper_and_is_recorded_to_its_end(node):
    wrapper = start(node, "sh", "-c", "echo up; read line; echo $line")
    wrapper.stdout.readline()
    wrapper.kill()
    wrapper.wait()
    assert wrapper.communicate("still here\n")[0] == "still here\n"
    assert finished(node.folder)[0]["job"]["exit_code"] is None
    eventually(lambda: not processes())


@pytest.mark.parametrize("continued", ["group", "wrapper", "command"])
def test_the_wrapper_is_stopped_for_as_long_as_the_command_is(node, continued):
    # Not a new session: the kernel ignores Ctrl-Z in a group that no shell could continue.
    own_group = {"start_new_session": False, "preexec_fn": os.setpgrp}
    wrapper = start(node, "sh", "-c", "echo $$; read line; exit 4", **own_group)
    command = int(wrapper.stdout.readline())
    os.killpg(wrapper.pid, signal.SIGTSTP)
    assert os.WSTOPSIG(os.waitpid(wrapper.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
    assert state(command) == "T"
    targets = {"group": -wrapper.pid, "wrapper": wrapper.pid, "command": command}
    os.kill(targets[continued], signal.SIGCONT)
    wrapper.stdin.close()
    assert wrapper.wait(60) == 4


def test_the_command_has_the_terminal_and_gets_one_ctrl_c(node):
    ours, theirs = pty.openpty()
    script = 'read line </dev/tty; echo "got $line"; exec "$@"'
    command = [*GISAGENT, "job", "run", "--", "sh", "-c", script, "sh", sys.executable, "-c"]
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    wrapper = subprocess.Popen(["setsid", "-c", *command, LISTENER], cwd=node.folder, **streams)
    os.close(theirs)
    with open(ours, errors="replace") as screen:
        os.write(ours, b"typed\n")
        assert [screen.readline(), screen.readline()] == ["typed\n", "got typed\n"]
        screen.readline()
        os.write(ours, b"\x03")
        assert screen.readline().replace("^C", "") == f"{signal.SIGINT:d}\n"
        wrapper.send_signal(MARK)
        assert screen.readline() == f"{MARK}\n"
        wrapper.send_signal(signal.SIGRTMAX)
        assert screen.readline().startswith("gisagent: ")
        assert wrapper.wait() == 0


def test_a_command_that_cannot_run_ends_as_it_does_in_a_shell(node):
    script = node.folder / "script"
    script.write_text('echo "no first line, $1"\n')
    assert node.run("job", "run", "--", "./script").returncode == 126
    script.chmod(0o755)
    assert node.run("job", "run", "--", "./script", "a b").stdout == "no first line, a b\n"
    missing = node.run("job", "run", "--", "no-such-program")
    assert missing.returncode == 127
    assert "cannot run no-such-program" in missing.stderr

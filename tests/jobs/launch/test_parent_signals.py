"""What a job sends to its parent reaches whoever started `job run`."""

import signal
import subprocess
import sys

import pytest

from tests.support import GISAGENT

pytestmark = pytest.mark.usefixtures("tidy")

# Real-time signals are queued, so it can count them.
PARENT = """
import signal, subprocess, sys
heard = [signal.SIGUSR1, signal.SIGRTMIN]
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
unblock = lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, heard)
print("exit", subprocess.call(sys.argv[1:], preexec_fn=unblock, start_new_session=True))
while sent := signal.sigtimedwait(heard, 0):
    print("parent got", sent.si_signo)
"""
# Sends SIGUSR1, then waits for the highest signal, which the wrapper passes on last.
JOB = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGRTMIN, signal.SIGRTMAX])
wrapper, (reading, writing) = os.getppid(), os.pipe()
if sys.argv[1] == "descendant":
    if os.fork() == 0:
        os.close(writing)
        os.kill(wrapper, signal.SIGUSR1)
        os.kill(os.getppid(), signal.SIGRTMIN)
        os.read(reading, 1)
        os._exit(0)
    signal.sigwait([signal.SIGRTMIN])
else:
    os.kill(0 if sys.argv[1] == "group" else wrapper, signal.SIGUSR1)
print(wrapper, flush=True)
signal.sigwait([signal.SIGRTMAX])
print("job got", [int(number) for number in signal.sigpending()], flush=True)
"""


def start(node, *command):
    line = [sys.executable, "-c", PARENT, *GISAGENT, "job", "run", "--", *command]
    return subprocess.Popen(line, cwd=node.folder, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("sender", ["command", "descendant", "group"])
def test_a_signal_from_the_job_goes_where_it_would_without_us(node, sender):
    parent = start(node, sys.executable, "-c", JOB, sender)
    subprocess.run(["sh", "-c", f"kill -{signal.SIGRTMAX:d} {parent.stdout.readline()}"])
    number = int(signal.SIGUSR1)
    assert parent.communicate(timeout=120)[0].splitlines() == (
        [f"job got [{number}]", "exit 0"]
        if sender == "group"
        else ["job got []", "exit 0", f"parent got {number}"]
    )


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGRTMIN])
def test_a_signal_that_is_the_jobs_last_act_reaches_the_parent(node, number):
    parent = start(node, "sh", "-c", f"kill -{number:d} $PPID; exit 5")
    assert parent.communicate(timeout=120)[0] == f"exit 5\nparent got {number:d}\n"

"""A stdout or stderr that cannot be written gives our own message and exit code."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import DATA

RECORD = DATA / "format1" / "record-job.json"


def run(node, words, unbuffered="", **streams):
    streams = {"stderr": subprocess.PIPE, **streams}
    process = node.start(*words, env={"PYTHONUNBUFFERED": unbuffered}, **streams)
    errors = process.communicate(timeout=120)[1]
    return process.returncode, errors


@pytest.mark.parametrize(
    ("words", "unbuffered"),
    [
        (["--version"], ""),
        (["--version"], "1"),
        (["--help"], ""),
        (["list"], ""),
        (["list", "--json"], ""),
        (["report", RECORD, "--format", "html"], ""),
    ],
)
def test_stdout_on_a_full_disk_is_one_error_and_exit_code_3(node, words, unbuffered):
    with open("/dev/full", "w") as full:
        assert run(node, words, unbuffered, stdout=full) == (
            3,
            "error: cannot write to stdout: No space left on device. "
            "Free some space, or redirect it.\n",
        )


def test_a_reader_that_has_left_ends_a_command_quietly(node):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        assert run(node, ["--version"], stdout=pipe) == (141, "")


@pytest.mark.parametrize(
    "words", [["no-such-command"], ["resolve", "--torch", "x", "--to", "uuid"]]
)
def test_stderr_on_a_full_disk_leaves_the_exit_code_alone(node, words):
    with open("/dev/full", "w") as full:
        assert run(node, words, stderr=full)[0] == 2


@pytest.mark.parametrize("entry", ["main", "gis"])
def test_ctrl_c_during_the_imports_ends_a_command_quietly(entry):
    program = f"""
import signal, sys
from gisagent.cli.main import {entry}
def interrupt(event, details):
    if event == "import" and details[0] == "typer":
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
{entry}()
"""
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")

import contextlib
import json
import re
import subprocess
from pathlib import Path

from tests.support import eventually

ONE = {"cards": [{"model": "h200"}]}
TWO = {"cards": [{"model": "h200"}] * 2}
THREE = {"cards": [{"model": "h200"}] * 3}


def stress(node, *arguments, duration="1", **options):
    """A whole run: its status, its report and what it said on the way."""
    done = node.run("run-stress", "--duration", duration, "--json", *arguments, **options)
    return done.returncode, json.loads(done.stdout), done.stderr


def by_uuid(report):
    return {gpu["uuid"]: gpu for gpu in report["gpus"]}


def codes(gpu, kind="reasons"):
    return {reason["code"] for reason in gpu["verdict"][kind]}


def workers_of(pid):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = (folder / "stat").read_text().rpartition(")")[2].split()[1]
            if int(parent) == pid and b"worker/__main__" in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Background:
    """A run that a test can meddle with once its load is on."""

    def __init__(self, node, process, log):
        self.node, self.process, self.log = node, process, log

    @classmethod
    @contextlib.contextmanager
    def of(cls, node, *words):
        log = node.folder / "progress.log"
        with log.open("w") as file:
            process = node.start(*words, stdout=subprocess.PIPE, stderr=file)
        with process:
            try:
                yield cls(node, process, log)
            finally:
                process.kill()

    def wait_for(self, pattern):
        eventually(
            lambda: re.search(pattern, self.log.read_text()) or self.process.poll() is not None, 180
        )
        assert re.search(pattern, self.log.read_text()), self.log.read_text()

    def finish(self):
        output, _ = self.process.communicate(timeout=180)
        assert "Traceback" not in self.log.read_text()
        return self.process.returncode, json.loads(output)


@contextlib.contextmanager
def under_load(node, *arguments, duration="0"):
    with Background.of(node, "run-stress", "--json", "--duration", duration, *arguments) as run:
        run.wait_for("loading")
        yield run

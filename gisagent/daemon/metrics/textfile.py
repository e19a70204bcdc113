"""The metrics as a file, for node_exporter's textfile collector."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from gisagent.daemon.log import Log, describe_fault
from gisagent.util.errors import UsageError
from gisagent.util.files import replace_file
from gisagent.util.text import printable
from gisagent.util.threads import SerialExecutor

PERIOD_SECONDS = 5
CLOSE_SECONDS = 5


class Textfile:
    """Written in the background: a file server that hangs must not hold up the readings."""

    def __init__(self, path: Path, render: Callable[[], str], log: Log) -> None:
        self._path = path / "gisagent.prom" if path.is_dir() else path
        self._render, self._log = render, log
        self._due = 0.0
        self._trouble: str | None = None
        self._executor = SerialExecutor("textfile")
        shown = printable(str(self._path))
        if self._path.suffix != ".prom":
            raise UsageError(f"--textfile: node_exporter reads only *.prom, and not {shown}.")
        try:
            replace_file(self._path, "", mode=0o644)
        except OSError as error:
            raise UsageError(
                f"--textfile: cannot write {shown}: {error.strerror}. Check its folder."
            ) from None

    def update(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + PERIOD_SECONDS
        if self._executor.busy:
            self._warn("its disk does not answer, and the file grows stale")
        else:
            self._executor.submit(self._write)

    def close(self) -> None:
        self._executor.submit(self._remove)
        self._executor.drain(CLOSE_SECONDS)

    def _write(self) -> None:
        try:
            replace_file(self._path, self._render(), mode=0o644)
        except Exception as error:
            self._warn((isinstance(error, OSError) and error.strerror) or describe_fault(error))
            self._remove()
        else:
            self._trouble = None

    def _warn(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            self._log("warning", f"cannot write {self._path}: {trouble}")

    def _remove(self) -> None:
        """node_exporter would serve an old file as if it were current."""
        with contextlib.suppress(OSError):
            self._path.unlink()

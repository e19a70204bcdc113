"""Writes a record from a thread of its own: a file server that hangs must not stop the readings."""

import threading
from collections.abc import Callable
from pathlib import Path

from gisagent.model.report import Report
from gisagent.records.store import write_record
from gisagent.util.text import printable

LAST_WRITE_SECONDS = 10.0


class Checkpoints:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._changed = threading.Condition()
        self._waiting: Report | None = None
        self._last = self._warned = False
        self._thread = threading.Thread(target=self._run, name="gisagent-record", daemon=True)

    def offer(self, report: Report, *, last: bool = False) -> None:
        """It takes the place of one that is still waiting."""
        with self._changed:
            self._waiting, self._last = report, last
            self._changed.notify()
            if self._thread.ident is None:
                self._thread.start()

    def finish(self, report: Report) -> None:
        self.offer(report, last=True)
        self._thread.join(LAST_WRITE_SECONDS)
        if self._thread.is_alive():
            self._failed("the file system does not answer")

    def _run(self) -> None:
        last = False
        while not last:
            with self._changed:
                while (report := self._waiting) is None:
                    self._changed.wait()
                self._waiting, last = None, self._last
            try:
                write_record(self._folder, report)
            except OSError as error:
                in_the_way = isinstance(error, FileExistsError)
                self._failed("it is a file" if in_the_way else error.strerror or str(error))

    def _failed(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(
                f"cannot write the record in {printable(str(self._folder))}: {cause}. "
                "Check its space and permissions, or name another folder with --output."
            )

"""The histories on disk: one JSON file for each card, changed under a lock and replaced whole."""

import contextlib
import fcntl
import json
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from gisagent.health.history.card import CardHistory, NewerFormatError
from gisagent.settings import Settings
from gisagent.util.files import DRAFTS, replace_file
from gisagent.util.text import printable
from gisagent.util.threads import SerialExecutor
from gisagent.util.typed_json import ShapeError

FOLDER = "history"
MAX_FILE_BYTES = 4 * 2**20
# For each card: the changes that wait for a disk that is full or hung.
MAX_UNWRITTEN = 1_000
LOCK_SECONDS, CLOSE_SECONDS, RETRY_SECONDS = 10, 5, 60

Change = Callable[[CardHistory], object]
Warn = Callable[[str], None]


def read_history(path: Path) -> CardHistory:
    """Raises OSError, `NewerFormatError`, or `ShapeError` for a file that is damaged."""
    # Without O_NONBLOCK, opening a FIFO would hang.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        data = file.read(MAX_FILE_BYTES) or b""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise ShapeError("it is not JSON") from None
    return CardHistory.from_json(document)


def read_folder(folder: Path, simulated: bool, warn: Warn) -> list[CardHistory]:
    """The histories in a folder, which need not exist. What cannot be read is named."""
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith(".json"))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        warn(f"skipped: cannot list {printable(str(folder))}: {error.strerror}.")
        return []
    histories = []
    for path in (folder / name for name in names):
        try:
            history = read_history(path)
        except (OSError, NewerFormatError, ShapeError) as error:
            warn(f"skipped: cannot read the history {printable(str(path))}: {_cause(error)}.")
        else:
            history.trim(time.time())
            histories += [history] if history.simulated == simulated else []
    return histories


class HistoryStore:
    """This node's histories. A thread writes them, so a hung file server stops nothing else."""

    def __init__(self, settings: Settings, warn: Warn) -> None:
        self.folder = settings.state_folder / FOLDER
        self._simulated, self._warn = settings.simulated, warn
        self._executor = SerialExecutor("gisagent-history")
        self._lock = threading.Lock()
        self._unwritten: dict[str, deque[Change]] = {}
        self._queued = self._failing = False
        self._tried = 0.0

    def change(self, uuid: str, *changes: Change) -> None:
        """Soon, apply these to the card's history as it is on disk then."""
        with self._lock:
            self._unwritten.setdefault(uuid, deque(maxlen=MAX_UNWRITTEN)).extend(changes)
        self._write_soon()

    def retry(self) -> None:
        """Now and then, try again what could not be written."""
        if self._failing and time.monotonic() - self._tried > RETRY_SECONDS:
            self._write_soon()

    def read(self) -> Future[dict[str, object]]:
        """The histories as JSON, with all changes so far, and what could not be read."""

        def read_all() -> dict[str, object]:
            warnings: list[str] = []
            if self._failing:
                warnings.append("the daemon cannot write its history. Its log says why.")
            found = read_folder(self.folder, self._simulated, warnings.append)
            return {"histories": [history.to_json() for history in found], "warnings": warnings}

        return self._executor.submit(read_all)

    def close(self) -> None:
        if self._unwritten:
            self._write_soon()
        self._executor.drain(CLOSE_SECONDS)
        if self._executor.busy:
            self._fail("the file system does not answer")
        self._executor.close()

    def _write_soon(self) -> None:
        self._tried = time.monotonic()
        if not self._queued:
            self._queued = True
            written = self._executor.submit(self._write_all)
            if written.done() and (error := written.exception()):
                self._queued = False
                self._fail(str(error))

    def _write_all(self) -> None:
        with self._lock:
            self._queued = False
            waiting, self._unwritten = self._unwritten, {}
        for uuid, changes in list(waiting.items()):
            try:
                self._write(uuid, changes)
                del waiting[uuid]
            # Whatever goes wrong here must cost the history only.
            except Exception as error:
                self._fail(_cause(error))
        with self._lock:
            for uuid, changes in waiting.items():
                changes.extend(self._unwritten.get(uuid, ()))
            self._unwritten |= waiting
        self._failing = bool(waiting)

    def _write(self, uuid: str, changes: Sequence[Change]) -> None:
        path = self.folder / f"{re.sub(r'[^A-Za-z0-9-]', '_', uuid)[:100]}.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        with _locked(self.folder):
            history = self._open(path, uuid)
            for change in changes:
                change(history)
            history.trim(time.time())
            if (document := history.to_json()) != history.document:
                replace_file(path, json.dumps(document) + "\n", mode=0o644, durable=True)

    def _open(self, path: Path, uuid: str) -> CardHistory:
        try:
            history = read_history(path)
            if (history.uuid, history.simulated) != (uuid, self._simulated):
                raise ShapeError("it is another card's")
            return history
        except FileNotFoundError:
            pass
        except ShapeError as error:
            aside = path.with_name(f"{path.name}.damaged-{os.urandom(4).hex()}")
            path.rename(aside)
            self._warn(
                f"the history of {printable(uuid)} is damaged: {_cause(error)}. "
                f"A new one begins, and the old one is now {printable(str(aside))}."
            )
        return CardHistory(uuid, self._simulated)

    def _fail(self, cause: str) -> None:
        if not self._failing:
            self._warn(
                f"cannot write the history in {printable(str(self.folder))}: {cause}. "
                "Check its space and permissions, or name another --state-dir."
            )
        self._failing = True


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        if _acquire(lock):
            # Nobody else writes now, so these are what a killed writer left.
            for draft in folder.glob(DRAFTS):
                with contextlib.suppress(OSError):
                    draft.unlink()
        yield
    finally:
        os.close(lock)


def _acquire(lock: int) -> bool:
    """False on a file system without locks, where a history is still worth keeping."""
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError("another process holds its lock") from None
            time.sleep(0.02)
        except OSError:
            return False


def _cause(error: Exception) -> str:
    if isinstance(error, FileExistsError):
        return "it is a file"
    if isinstance(error, NewerFormatError):
        return f"{error}, which needs a later gisagent"
    return printable(str(getattr(error, "strerror", None) or error)[:200])

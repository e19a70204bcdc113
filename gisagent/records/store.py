"""The daemon's job records on disk, within their retention. Every write is in the background."""

import contextlib
import os
import re
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from gisagent.model.report import Report
from gisagent.records.files import read_records, record_text
from gisagent.settings import Settings
from gisagent.util.files import DRAFTS, replace_file
from gisagent.util.text import printable
from gisagent.util.threads import SerialExecutor

# Records that wait for a disk that is slow or hung.
MAX_UNWRITTEN = 1_000
RETRY_SECONDS = 10
# Other users see a job through the daemon, which checks who asks.
_FOLDER_MODE = 0o750
# Ends the folders of the jobs that users named.
_NAMED = ".named"


def record_path(folder: Path, report: Report) -> Path:
    """The name is for people: a record is told by what it holds, and kept apart by its run ID."""
    job = report.job
    parts = [
        job.name if job.name != job.id else None,
        job.id,
        f"restart{job.restart}" if job.restart else None,
        *report.hosts[:1],
        job.step and f"step{job.step}",
        None if job.task is None else f"task{job.task}",
        *report.run_ids[:1],
    ]
    words = (re.sub(r"[^\w-]+", "_", part[:32], flags=re.ASCII) for part in parts if part)
    return folder / f"gisagent-{'-'.join(words)}.json"


def write_record(folder: Path, report: Report) -> Path:
    """Raises OSError, and then leaves the record as it was."""
    path = record_path(folder, report)
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(path, record_text(report), durable=True)
    return path


class Archive:
    """Each job ID has a folder, so that finding a job reads no other's records."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self.folder = settings.state_folder / "daemon-jobs"
        self._executor = SerialExecutor("job-records")
        self._settings, self._warn = settings, warn
        self._lock = threading.Lock()
        self._unwritten: dict[str, Report] = {}
        self._files: dict[str, str] = {}
        # When each record was written, by its path within the folder, oldest first.
        self._written: OrderedDict[str, float] = OrderedDict()
        self._named: OrderedDict[str, None] = OrderedDict()
        self._flush: Future[None] | None = None
        self._tidied = time.monotonic()
        self._failing = False
        self._executor.submit(self._take_stock)

    def keep(self, report: Report) -> None:
        """Write it soon, in place of its recording's last checkpoint."""
        with self._lock:
            self._unwritten[report.run_ids[0]] = report
            if len(self._unwritten) > MAX_UNWRITTEN:
                del self._unwritten[next(iter(self._unwritten))]
                self._fail(f"over {MAX_UNWRITTEN:,} wait for the disk, so the oldest are dropped")
            self._flush_soon()

    def amend(self, job_id: str, run_id: str, change: Callable[[Report], Report]) -> None:
        """Replace a stored record with a changed one, soon."""

        def mark() -> None:
            for report in self.records(job_id):
                if report.run_ids == (run_id,):
                    self.keep(change(report))

        self._executor.submit(mark)

    def keep_file(self, name: str, text: str) -> None:
        with self._lock:
            self._files[name] = text
            self._flush_soon()

    def tidy(self) -> None:
        """Now and then, retry what failed and remove what is too old."""
        now = time.monotonic()
        if now - self._tidied > min(RETRY_SECONDS, self._settings.job_retention):
            self._tidied = now
            with self._lock:
                self._flush_soon()

    def flush(self, seconds: float) -> None:
        """Write what waits, also what failed before."""
        with self._lock:
            self._flush_soon()
        self._executor.drain(seconds)

    def records(self, job_id: str) -> list[Report]:
        """From any thread but the loop's: it reads the disk."""
        with self._lock:
            waiting = [report for report in self._unwritten.values() if report.job.id == job_id]
        folders = (self.folder / (_folder_name(job_id) + ending) for ending in ("", _NAMED))
        stored = read_records([f for f in folders if f.is_dir()], self._warn, job_id=job_id)
        return list({report.run_ids: report for report in (*stored, *waiting)}.values())

    def latest(self, count: int) -> list[Report]:
        """The records last written, like `records`."""
        with self._lock:
            waiting, names = list(self._unwritten.values()), list(self._written)[-count:]
        # One may be pruned meanwhile, which is worth no warning.
        stored = read_records([self.folder / name for name in names], lambda _: None)
        return list({report.run_ids: report for report in (*stored, *waiting)}.values())[-count:]

    def _flush_soon(self) -> None:
        if self._flush is None:
            self._flush = self._executor.submit(self._write_all)

    def _write_all(self) -> None:
        with self._lock:
            self._flush = None
            files, run_ids = dict(self._files), list(self._unwritten)
        # First, because it may be what frees a full disk.
        self._prune()
        try:
            if files or run_ids:
                self.folder.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
            for name, text in files.items():
                replace_file(self.folder / name, text)
                with self._lock:
                    if self._files[name] is text:
                        del self._files[name]
            for run_id in run_ids:
                if report := self._unwritten.get(run_id):
                    self._write(report)
            self._failing = False
        except OSError as error:
            self._fail(error.strerror or str(error))
        self._prune()

    def _write(self, report: Report) -> None:
        ending = _NAMED if report.job.labels.get("owner") == "named" else ""
        path = write_record(self.folder / (_folder_name(report.job.id) + ending), report)
        name, run_id = f"{path.parent.name}/{path.name}", report.run_ids[0]
        # A name that is learnt late changes the file's name too.
        for earlier in path.parent.glob(f"*-{run_id}.json"):
            if earlier != path:
                self._remove(f"{path.parent.name}/{earlier.name}")
        with self._lock:
            self._note(name, time.time())
            if self._unwritten.get(run_id) is report:
                del self._unwritten[run_id]

    def _take_stock(self) -> None:
        # A killed daemon's. One would keep its job's folder from ever being removed.
        for path in (*self.folder.glob(DRAFTS), *self.folder.glob(f"*/{DRAFTS}")):
            if not path.parent.is_symlink():
                self._remove(str(path.relative_to(self.folder)))
        found = []
        for path in self.folder.glob("*/gisagent-*.json"):
            with contextlib.suppress(OSError):
                if not path.parent.is_symlink():
                    found.append((path.lstat().st_mtime, f"{path.parent.name}/{path.name}"))
        with self._lock:
            for written, name in sorted(found):
                self._note(name, written)
        self._prune()

    def _note(self, name: str, written: float) -> None:
        self._written[name] = written
        self._written.move_to_end(name)
        if name.partition("/")[0].endswith(_NAMED):
            self._named[name] = None
            self._named.move_to_end(name)

    def _prune(self) -> None:
        oldest_kept = time.time() - self._settings.job_retention
        while self._written:
            name, written = next(iter(self._written.items()))
            if written >= oldest_kept:
                if len(self._written) <= self._settings.max_job_records:
                    return
                # Any user can name jobs without end, and must not push out the scheduler's.
                if 2 * len(self._named) > len(self._written):
                    name = next(iter(self._named))
            self._remove(name)

    def _remove(self, name: str) -> None:
        with self._lock:
            self._written.pop(name, None)
            self._named.pop(name, None)
        with contextlib.suppress(OSError):
            os.unlink(self.folder / name)
            os.rmdir((self.folder / name).parent)

    def _fail(self, cause: str) -> None:
        if not self._failing:
            self._warn(
                f"job records are not saved in {printable(str(self.folder))}: {cause}. "
                "Free some space, or name another --state-dir."
            )
        self._failing = True


def _folder_name(job_id: str) -> str:
    readable = re.sub(r"[^\w-]+", "_", job_id[:40], flags=re.ASCII)
    checksum = zlib.crc32(job_id.encode(errors="backslashreplace"))
    return f"{readable}-{checksum:08x}"

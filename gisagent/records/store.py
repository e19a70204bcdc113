"""The record store: writing, retention and lookup, for the daemon and for every recorder."""

import contextlib
import glob
import os
import re
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from gisagent.model.report import GpuReport, Report
from gisagent.records.files import read_records, record_text
from gisagent.settings import Settings
from gisagent.util.files import DRAFTS, replace_file
from gisagent.util.text import printable
from gisagent.util.threads import SerialExecutor

# In the state folder: the records of recorders and stress runs, and those of the daemon.
RECORDER_FOLDER, DAEMON_FOLDER = "recordings", "daemon-jobs"
# Records that wait for a disk that is slow or hung.
MAX_UNWRITTEN = 1_000
RETRY_SECONDS = 10
_RECORDS = "gisagent-*.json"
# Other users see a job through the daemon, which checks who asks.
_DAEMON_FOLDER_MODE = 0o750
# The suffix of the daemon's folders for jobs that users named.
_NAMED = ".named"


def record_path(folder: Path, report: Report) -> Path:
    """The name is for people. Programs go by the content, and the run ID keeps it unique."""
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
    """Write it now. Raises OSError, and then leaves the file as it was."""
    _require_series(report)
    path = record_path(folder, report)
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(path, record_text(report), durable=True)
    return path


def find_records(
    settings: Settings, folder: Path | None, warn: Callable[[str], None], job_id: str | None = None
) -> list[Report]:
    """The records in our state folder, and in ``folder`` or else the working folder."""
    state = glob.escape(str(settings.state_folder))
    places = (
        f"{state}/{RECORDER_FOLDER}",
        f"{state}/{DAEMON_FOLDER}/*",
        glob.escape(str(folder or ".")),
    )
    paths = [Path(path) for place in places for path in glob.glob(f"{place}/{_RECORDS}")]
    records = read_records(paths, warn, job_ids=() if job_id is None else [job_id])
    return [record for record in records if record.simulated == settings.simulated]


class RecordStore:
    """A folder of records. A thread writes them, so a hung file server stops no readings.

    ``of_daemon``: nobody else writes there, and each job ID has a subfolder, so that finding a
    job reads no other's records.
    """

    def __init__(
        self, folder: Path, warn: Callable[[str], None], *, of_daemon: bool = False
    ) -> None:
        self.folder, self._warn, self._of_daemon = folder, warn, of_daemon
        self._executor = SerialExecutor("gisagent-records")
        self._lock = threading.Lock()
        self._unwritten: dict[str, Report] = {}
        self._files: dict[str, str] = {}
        # When each record was written, oldest first.
        self._written: OrderedDict[str, float] = OrderedDict()
        self._named: OrderedDict[str, None] = OrderedDict()
        self._retention: Settings | None = None
        self._flush: Future[None] | None = None
        self._tidied = time.monotonic()
        self._failing = False

    def keep(self, report: Report) -> None:
        """Write it soon, in place of its recording's last checkpoint."""
        _require_series(report)
        with self._lock:
            self._unwritten[report.run_ids[0]] = report
            if len(self._unwritten) > MAX_UNWRITTEN:
                del self._unwritten[next(iter(self._unwritten))]
                self._fail(f"over {MAX_UNWRITTEN:,} wait for the disk, so the oldest are dropped")
            self._flush_soon()

    def keep_file(self, name: str, text: str) -> None:
        with self._lock:
            self._files[name] = text
            self._flush_soon()

    def apply_retention(self, settings: Settings) -> None:
        """From now on, delete the records that are too old or too many."""
        self._retention = settings
        self._executor.submit(self._scan)

    def tidy(self) -> None:
        """Now and then, retry what failed and delete what has expired."""
        now = time.monotonic()
        expiry = self._retention.job_retention if self._retention else RETRY_SECONDS
        if now - self._tidied > min(RETRY_SECONDS, expiry):
            self._tidied = now
            with self._lock:
                self._flush_soon()

    def flush(self, seconds: float) -> None:
        """Write what waits, also what failed before. Waits ``seconds`` at most."""
        with self._lock:
            self._flush_soon()
        self._executor.drain(seconds)
        if self._executor.busy:
            self._fail("the file system does not answer")

    def close(self) -> None:
        """End the thread, after the writes that have begun."""
        self._executor.close()

    def records(self, job_id: str) -> list[Report]:
        """One job's records, with their series. It reads the disk, so it may block."""
        with self._lock:
            waiting = [report for report in self._unwritten.values() if report.job.id == job_id]
        folders = (self.folder / (_folder_name(job_id) + ending) for ending in ("", _NAMED))
        existing = [folder for folder in folders if folder.is_dir()]
        stored = read_records(existing, self._warn, job_ids=[job_id], series=True)
        return list({report.run_ids: report for report in (*stored, *waiting)}.values())

    def latest(self, count: int) -> list[Report]:
        """The records last written, without their series. It may block."""
        with self._lock:
            waiting, names = list(self._unwritten.values()), list(self._written)[-count:]
        # One may be deleted meanwhile, which is worth no warning.
        stored = read_records([self.folder / name for name in names], lambda _: None)
        return list({report.run_ids: report for report in (*stored, *waiting)}.values())[-count:]

    def unfinished(self, seconds: float) -> list[Report]:
        """The incomplete ones among the records written within ``seconds`` of the last write.

        Those are what a daemon was recording when it stopped. It blocks.
        """
        found = self._on_disk()[-2 * MAX_UNWRITTEN :]
        paths = [self.folder / name for written, name in found if written >= found[-1][0] - seconds]
        return [r for r in read_records(paths, lambda _: None, series=True) if not r.job.complete]

    def _flush_soon(self) -> None:
        if self._flush is None:
            self._flush = self._executor.submit(self._write_all)
            # It needs the lock that we hold, so it is done only if its thread did not start.
            if self._flush.done():
                self._fail(str(self._flush.exception()))
                self._flush = None

    def _write_all(self) -> None:
        with self._lock:
            self._flush = None
            files, run_ids = dict(self._files), list(self._unwritten)
        # First, because it may be what frees a full disk.
        self._prune()
        try:
            if self._of_daemon and (files or run_ids):
                self.folder.mkdir(_DAEMON_FOLDER_MODE, parents=True, exist_ok=True)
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
            in_the_way = isinstance(error, FileExistsError)
            self._fail("it is a file" if in_the_way else error.strerror or str(error))
        self._prune()

    def _write(self, report: Report) -> None:
        folder, run_id = self.folder, report.run_ids[0]
        if self._of_daemon:
            ending = _NAMED if report.job.labels.get("owner") == "named" else ""
            folder /= _folder_name(report.job.id) + ending
        path = write_record(folder, report)
        # The daemon may learn a job's name late, which changes the file's name too.
        for earlier in folder.glob(f"*-{run_id}.json") if self._of_daemon else ():
            if earlier != path:
                self._delete(self._name(earlier))
        with self._lock:
            self._note(self._name(path), time.time())
            if self._unwritten.get(run_id) is report:
                del self._unwritten[run_id]

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.folder))

    def _on_disk(self) -> list[tuple[float, str]]:
        """When each record was written, and its name. Oldest first."""
        found = []
        with contextlib.suppress(OSError):
            for path in self.folder.glob(f"*/{_RECORDS}" if self._of_daemon else _RECORDS):
                with contextlib.suppress(OSError):
                    if path.parent == self.folder or not path.parent.is_symlink():
                        found.append((path.lstat().st_mtime, self._name(path)))
        return sorted(found)

    def _scan(self) -> None:
        # A killed daemon's temporary file would keep its job's folder from ever being deleted.
        for pattern in (DRAFTS, f"*/{DRAFTS}") if self._of_daemon else ():
            for path in list(self.folder.glob(pattern)):
                if not path.parent.is_symlink():
                    self._delete(self._name(path))
        found = self._on_disk()
        with self._lock:
            for written, name in found:
                self._note(name, written)
        self._prune()

    def _note(self, name: str, written: float) -> None:
        self._written[name] = written
        self._written.move_to_end(name)
        if name.partition("/")[0].endswith(_NAMED):
            self._named[name] = None
            self._named.move_to_end(name)

    def _prune(self) -> None:
        while self._retention and self._written:
            name, written = next(iter(self._written.items()))
            if written >= time.time() - self._retention.job_retention:
                if len(self._written) <= self._retention.max_job_records:
                    return
                # Any user can name jobs without end, and must not push out the scheduler's.
                if 2 * len(self._named) > len(self._written):
                    name = next(iter(self._named))
            self._delete(name)

    def _delete(self, name: str) -> None:
        with self._lock:
            self._written.pop(name, None)
            self._named.pop(name, None)
        with contextlib.suppress(OSError):
            os.unlink(self.folder / name)
            if "/" in name:
                os.rmdir((self.folder / name).parent)

    def _fail(self, cause: str) -> None:
        if not self._failing:
            ours = self.folder.name in (RECORDER_FOLDER, DAEMON_FOLDER)
            self._warn(
                f"cannot write the record in {printable(str(self.folder))}: {cause}. Check its "
                f"space and permissions, or name another {'--state-dir' if ours else '--output'}."
            )
        self._failing = True


def lacks_series(report: Report) -> bool:
    """True if it was read or sent without its series, which writing it would lose for good."""

    def had_one(gpu: GpuReport) -> bool:
        plotted = gpu.temperature_celsius or gpu.utilization_ratio or gpu.sm_clock_hertz
        return bool(plotted and gpu.coverage_ratio and gpu.seconds)

    return any(gpu.series is None and had_one(gpu) for gpu in report.gpus)


def _require_series(report: Report) -> None:
    if lacks_series(report):
        raise ValueError("a report without its series cannot be written as a record")


def _folder_name(job_id: str) -> str:
    readable = re.sub(r"[^\w-]+", "_", job_id[:40], flags=re.ASCII)
    checksum = zlib.crc32(job_id.encode(errors="backslashreplace"))
    return f"{readable}-{checksum:08x}"

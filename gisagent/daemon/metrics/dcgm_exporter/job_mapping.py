"""dcgm-exporter's job-mapping folder: a file for each GPU, with a job on each line."""

import os
import stat
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from gisagent.util.text import decode
from gisagent.util.threads import SerialExecutor

MAX_BYTES = 16 * 1024
MAX_JOBS = 64
WAIT_SECONDS = 2


class JobMapping:
    """For any thread. A slow file server costs a scrape its labels, and at most 2 s twice."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._executor = SerialExecutor("job-mapping")
        # Scrapes take turns, so that one's reading does not look like a hang to another.
        self._turn = threading.Lock()
        self._hung = False
        if self._executor.within(WAIT_SECONDS, folder.is_dir) is False:
            warn(f"the job-mapping folder {folder} is not there yet. It is read once it is.")

    def jobs(self, keys: Collection[str]) -> dict[str, list[str]]:
        if not self._turn.acquire(timeout=WAIT_SECONDS):
            return {}
        try:
            found = self._executor.within(
                WAIT_SECONDS, lambda: {key: _read_jobs(self._folder, key) for key in keys}
            )
            if found is None and not self._hung:
                self._warn(
                    f"the job-mapping folder {self._folder} does not answer. "
                    "Series have no hpc_job until it does."
                )
            self._hung = found is None
        finally:
            self._turn.release()
        return found or {}


def _read_jobs(folder: Path, key: str) -> list[str]:
    """The jobs in the file ``GPU`` or ``GPU.INSTANCE``; none if it cannot be read."""
    try:
        # Users may be able to write there, and what we read is served to all: follow no link.
        descriptor = os.open(folder / key, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return []
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1 or status.st_size > MAX_BYTES:
            return []
        text = decode(os.read(descriptor, MAX_BYTES)) or ""
    except OSError:
        return []
    finally:
        os.close(descriptor)
    return list(dict.fromkeys(filter(None, map(str.strip, text.split("\n")))))[:MAX_JOBS]

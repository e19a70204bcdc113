"""Records on disk: one JSON file for each recording, replaced whole. Format 1 is kept for good."""

import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gisagent.model.job_info import array_task
from gisagent.model.report import FORMAT_VERSION, Report
from gisagent.model.report_results import Reason, Verdict
from gisagent.util.errors import UsageError
from gisagent.util.process_mark import has_ended
from gisagent.util.text import printable, quoted, read_text
from gisagent.util.typed_json import ShapeError, decode, decode_quickly

FORMAT = "gisagent-record"
MAX_RECORD_BYTES = 8 * 2**20
MAX_FOLDER_DEPTH = 8
# A checkpoint comes every 10 s, and NFS may go on showing an old one for a minute.
STALE_SECONDS = 90
# How a record starts, unless another program has saved it again.
_HEAD = f'{{"format":"{FORMAT}","format_version":{FORMAT_VERSION},'
# The plots' points as we write them. They are most of a record, and of the time to parse it.
_SERIES = re.compile(r',"series":\{"step_seconds":[0-9.]+,"values":\{[^}]*\}\}')
_NAME = re.compile(r"gisagent-.+-[0-9a-f]{12}\.json")
UNREADABLE_NOTE = "A record of this job could not be read. The totals leave it out."
_UNREADABLE = Verdict(
    "inconclusive",
    (Reason("unreadable_record", "a record could not be read", "Copy it again, or run it again."),),
)


def record_text(report: Report) -> str:
    data = {"format": FORMAT, **report.to_json(series=True)}
    return json.dumps(data, separators=(",", ":"), allow_nan=False) + "\n"


def read_records(
    paths: Iterable[Path],
    warn: Callable[[str], None],
    *,
    job_ids: Collection[str] = (),
    series: bool = False,
) -> list[Report]:
    """The records in these files and folders. One that cannot be read is named and skipped.

    With ``job_ids``, only the records that go by one of them: see `job_names`.
    """
    found, skipped = [], []
    named = dict.fromkeys(paths)
    for path in _files(named, warn):
        text = ""
        try:
            text = read_text(path, "record", MAX_RECORD_BYTES)
            records = _parsed(path, text, frozenset(job_ids), series)
            found += [(_as_of_now(record), _job_clues(path, text)) for record in records]
        except UsageError as error:
            # A job's folder also holds other programs' JSON, such as a config.json.
            if path in named or _may_be_record(path):
                warn(f"skipped: {error}")
                skipped.append((path, _job_clues(path, text)))
    # Nothing is lost with a damaged copy of a record that was read.
    run_ids = {run_id for record, _ in found for run_id in record.run_ids}
    lost = {c for p, clues in skipped if p.stem.rpartition("-")[2] not in run_ids for c in clues}
    return [record if lost.isdisjoint(clues) else _lacking_one(record) for record, clues in found]


def is_record(path: Path) -> bool:
    """Whether the file says that it is a record, even if it is damaged. It raises OSError."""
    with open(path, "rb") as file:
        # Without the zero bytes, UTF-16 reads as ASCII does.
        return f'"{FORMAT}"'.encode() in file.read(MAX_RECORD_BYTES).replace(b"\0", b"")


def job_names(job_id: object, labels: object) -> list[str]:
    """Its ID; and for a task of an array, the array's ID and the task's name, such as 4242_7."""
    names = [job_id]
    if isinstance(labels, dict) and (task := array_task(labels)):
        names += [task, labels["array_job_id"]]
    return [name for name in names if isinstance(name, str)]


def _may_be_record(path: Path) -> bool:
    try:
        return path.name.lower().startswith("gisagent-") or is_record(path)
    except OSError:
        return True


def _as_of_now(record: Report) -> Report:
    """A checkpoint says that its job runs. That holds while it is fresh and its recorder lives."""
    if not record.job.running:
        return record
    stale = time.time() - (record.job.end_timestamp_seconds or 0) > STALE_SECONDS
    if stale or has_ended(record.recorder_process or ""):
        return replace(record, job=replace(record.job, running=False))
    return record


def _job_clues(path: Path, text: str) -> list[str]:
    """What ties even a cut file to a job: its start, and its name without the run ID."""
    start, whole, _ = text[:4_096].partition(',"user":')
    clues = [start] if whole else []
    return [*clues, path.name.rpartition("-")[0]] if _NAME.fullmatch(path.name) else clues


def _lacking_one(record: Report) -> Report:
    record = replace(record, notes=(UNREADABLE_NOTE, *record.notes))
    if record.job.kind == "job":
        return record
    verdict = Verdict.worst(filter(None, (record.verdict, _UNREADABLE)))
    return replace(record, verdict=verdict)


def _parsed(path: Path, text: str, job_ids: frozenset[str], series: bool) -> list[Report]:
    """The file's record, or none if it is of another job."""
    text = text if series else _SERIES.sub("", text)
    if text.startswith(_HEAD) and (report := decode_quickly(Report, text)):
        return [report] if _wanted(vars(report.job), job_ids) else []
    data = _load(path, text)
    job = data.get("job")
    wanted = not isinstance(job, dict) or _wanted(job, job_ids)
    return [_decoded(path, data)] if wanted else []


def _wanted(job: dict[str, Any], job_ids: frozenset[str]) -> bool:
    return not job_ids or not job_ids.isdisjoint(job_names(job.get("id"), job.get("labels")))


def _load(path: Path, text: str) -> dict[str, Any]:
    shown = printable(str(path))
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        if FORMAT in text[:100] or len(text) < 30:
            raise UsageError(f"{shown} is cut short or damaged. Copy it again.") from None
        data = None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UsageError(f"{shown} is not a gisagent record. Name the gisagent-*.json files.")
    version = data.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise UsageError(f"{shown} is of the newer format {quoted(version)}. Upgrade gisagent.")
    if version != FORMAT_VERSION:
        raise UsageError(f"{shown} is damaged: it has no format_version 1. Copy it again.")
    return data


def _decoded(path: Path, data: dict[str, Any]) -> Report:
    try:
        return decode(Report, data)
    except ShapeError as error:
        raise UsageError(f"{printable(str(path))} is damaged: {error}. Copy it again.") from None


def _files(named: Collection[Path], warn: Callable[[str], None]) -> Iterator[Path]:
    for path in named:
        if os.path.isdir(path):
            yield from _in_folder(path, MAX_FOLDER_DEPTH, warn)
        # The shell's * also names the text report beside each record.
        elif path.suffix != ".txt" or path.with_suffix(".json") not in named:
            yield path


def _in_folder(folder: Path, depth: int, warn: Callable[[str], None]) -> Iterator[Path]:
    """Every JSON file of the folder itself; further down, only those named as records are."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        warn(f"skipped: cannot list {printable(str(folder))}: {error.strerror}. Check the path.")
        return
    for entry in entries:
        name = entry.name.lower()
        if name.startswith("."):
            continue
        if entry.is_dir(follow_symlinks=False):
            if depth:
                yield from _in_folder(folder / entry.name, depth - 1, warn)
        elif name.endswith(".json") and (depth == MAX_FOLDER_DEPTH or name.startswith("gisagent-")):
            if os.path.isfile(entry.path):
                yield folder / entry.name
            else:
                warn(f"skipped: {printable(entry.path)} is not a plain file.")

"""Stress runs, verdicts and benchmarks that other commands hand to the daemon."""

import contextlib
import grp
import json
import os
import re
import time
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from gisagent.daemon.log import Log
from gisagent.node.control import Peer
from gisagent.owners.process import user_name
from gisagent.util.errors import UsageError
from gisagent.util.files import replace_file
from gisagent.util.text import printable, quoted, read_bytes, suggestion
from gisagent.util.threads import SerialExecutor

RESULTS = ("pass", "fail", "inconclusive")
PROGRESS_SECONDS = 15
CLOSE_SECONDS = 5
MAX_ITEMS = 64
MAX_GPUS_KEPT = 512
MAX_FILE_BYTES = 4 * 2**20

Entries = dict[str, dict[str, Any]]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e30


def _is_word(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[a-z0-9_]{1,48}", value) is not None


def _are_words(value: object) -> bool:
    return isinstance(value, list) and len(value) <= MAX_ITEMS and all(map(_is_word, value))


def _are_rates(value: object) -> bool:
    return (
        isinstance(value, dict)
        and _are_words(list(value))
        and all(rate is None or _is_number(rate) for rate in value.values())
    )


def _are_results(value: object) -> bool:
    return isinstance(value, dict) and _are_words(list(value)) and _are_words(list(value.values()))


_LOAD = {"dtype": _is_word, "flops_per_second": _is_number, "wrong_results": _is_number}
_RATES = ("flops_per_second", "flops_per_joule", "bytes_per_second")
_VERDICT: Mapping[str, Callable[[object], bool]] = {
    **_LOAD,
    "result": lambda value: value in RESULTS,
    "reasons": _are_words,
    "seconds": _is_number,
    "memory_tested_bytes": _is_number,
    "target_utilization_ratio": _is_number,
    "target_power_watts": _is_number,
    "seconds_by_test": _are_rates,
    "pulsed": lambda value: isinstance(value, bool),
}
OPERATIONS: dict[str, Mapping[str, Callable[[object], bool]]] = {
    "stress_progress": {**_LOAD, "progress_ratio": _is_number},
    "stress_result": _VERDICT,
    "bench_result": dict.fromkeys(_RATES, _are_rates),
    "diag_result": {
        **_VERDICT,
        "level": lambda value: value in (1, 2, 3, 4),
        "action": _is_word,
        "checks": _are_results,
        "power_limit_watts": _is_number,
        "speeds": _are_rates,
    },
}
VERDICTS = ("stress_result", "diag_result")
_KEPT = (*VERDICTS, "bench_result")


def checked(op: str, gpus: object) -> Entries:
    """The entries by UUID, with only the keys that we know and that have a value."""
    if not isinstance(gpus, dict) or not all(isinstance(entry, dict) for entry in gpus.values()):
        raise UsageError(f"{op} needs an object of results by UUID.")
    entries: Entries = {}
    for uuid, given in gpus.items():
        checks = {**OPERATIONS[op], "time": _is_number}
        entry = entries[uuid] = {key: given[key] for key in checks if given.get(key) is not None}
        for key in (*entry, *(["result"] if op in VERDICTS else [])):
            if not checks[key](entry.get(key)):
                raise UsageError(f"{op}: the {key} of {quoted(uuid)} is not valid.")
    return entries


def find_group(name: str | None) -> int | None:
    if not name or name.isdecimal():
        return int(name) if name else None
    try:
        return grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        hint = suggestion(name, {group.gr_name for group in grp.getgrall()})
        raise UsageError(f"--publish-group: there is no group {quoted(name)}. {hint}") from None


def may_publish(peer: Peer, group: int | None) -> bool:
    if peer.privileged or group is None:
        return peer.privileged
    return group in peer.groups or group in os.getgrouplist(user_name(peer.uid), peer.gid)


class Published:
    """The latest of each kind for each GPU. Results outlive a restart of the daemon.

    Tables are replaced whole, never changed, so a scrape may read them from any thread.
    """

    def __init__(self, path: Path, log: Log) -> None:
        self._path, self._log = path, log
        self._executor = SerialExecutor("published")
        self._tables: dict[str, Entries] = {op: {} for op in OPERATIONS}
        if os.path.exists(path):
            try:
                saved = json.loads(read_bytes(path, "file", MAX_FILE_BYTES))
                if not isinstance(saved, dict):
                    raise ValueError("it is not a JSON object")
                self._tables |= {op: checked(op, saved.get(op, {})) for op in _KEPT}
            except (ValueError, TypeError, RecursionError) as error:
                log(
                    "warning",
                    f"{printable(str(path))} is unreadable, so its verdicts are left out: "
                    f"{printable(str(error)).rstrip('.')}. Look for them in `gisagent history`.",
                )

    def accept(self, op: str, gpus: object, known: Container[str]) -> None:
        entries = checked(op, gpus)
        if unknown := [uuid for uuid in entries if uuid not in known]:
            raise UsageError(f"the daemon knows no GPU {quoted(unknown[0])}.")
        now, earlier = time.time(), self._tables[op]
        # A look at level 1 takes back nothing that a test under load has found.
        entries = {
            uuid: entry
            for uuid, entry in entries.items()
            if entry.get("level") != 1 or earlier.get(uuid, {}).get("level", 1) == 1
        }
        table = {uuid: entry for uuid, entry in self._tables[op].items() if uuid not in entries}
        table |= {uuid: {**entry, "time": now} for uuid, entry in entries.items()}
        self._tables[op] = dict(list(table.items())[-MAX_GPUS_KEPT:])
        if op in VERDICTS:
            running = self._tables["stress_progress"].items()
            self._tables["stress_progress"] = {u: e for u, e in running if u not in entries}
        # A save that still waits for the disk will write this result too.
        if op in _KEPT and not self._executor.waiting:
            self._executor.submit(self._save)

    def close(self) -> None:
        self._executor.drain(CLOSE_SECONDS)

    def current(self) -> dict[str, Entries]:
        """The tables by operation, without the runs that have stopped reporting progress."""
        oldest = time.time() - PROGRESS_SECONDS
        running = {u: e for u, e in self._tables["stress_progress"].items() if e["time"] > oldest}
        return {**self._tables, "stress_progress": running}

    def verdict(self, uuid: str) -> str | None:
        """``running``, or the last result."""
        tables = self.current()
        if uuid in tables["stress_progress"]:
            return "running"
        return tables["stress_result"].get(uuid, {}).get("result")

    def _save(self) -> None:
        text = json.dumps({"format_version": 1, **{op: self._tables[op] for op in _KEPT}})
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            replace_file(self._path, text, mode=0o644)
        except OSError as error:
            self._log("warning", f"the result will be lost at a restart: {error}")

"""One archive of the evidence about some cards, for their vendor."""

import io
import json
import os
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gisagent import __version__
from gisagent.diagnose import evidence
from gisagent.health.history.card import CardHistory, public_json
from gisagent.records.files import read_records
from gisagent.records.store import DAEMON_FOLDER, RECORDER_FOLDER
from gisagent.settings import Settings
from gisagent.sources.machine import Machine
from gisagent.util.files import replace_file

MAX_REPORTS = 50
_FOLDER = "gisagent-bundle"
_SMI, _KERNEL, _REPORTS = "nvidia-smi-q.txt", "kernel.txt", "reports"
# The verdict follows the end of the recording, and the daemon may be slow to take it.
_VERDICT_DELAY_SECONDS = 120


class Bundle:
    """``missing`` has (what, why). No reason quotes a path, which may hold a user's name."""

    def __init__(self, settings: Settings, cards: Sequence[CardHistory]) -> None:
        self._settings, self._cards = settings, cards
        self._files = {"history.json": _json(public_json(cards, settings.simulated))}
        self.missing = [("events", f"{c.uuid} has none") for c in cards if not c.events]

    def add_node(self, machine: Machine) -> None:
        """What the driver and the kernel say now."""
        if all(card.identity.host != self._settings.host for card in self._cards):
            reason = "the cards were last seen on another host: make the bundle there"
            self.missing += [(_SMI, reason), (_KERNEL, reason)]
            return
        self._add_smi(machine)
        self._add_kernel(machine)

    def add_reports(
        self,
        node_folders: Sequence[Path],
        named: Sequence[Path],
        oldest: float,
        warn: Callable[[str], None],
    ) -> None:
        """From the nodes' state folders and from the files and folders that the user ``named``."""

        def skipped(message: str) -> None:
            warn(message)
            self._lack(_REPORTS, "a record could not be read")

        uuids = {card.uuid for card in self._cards}
        found = {}
        for path in (*self._stored(node_folders), *named):
            # One at a time: a daemon keeps thousands.
            for report in read_records([path], skipped):
                ended = report.job.end_timestamp_seconds or report.job.start_timestamp_seconds or 0
                wanted = report.simulated == self._settings.simulated and ended >= oldest
                if wanted and (part := evidence.failing_part(report, uuids)):
                    found[ended, report.run_ids] = part
        kept = sorted(found)[-MAX_REPORTS:]
        for number, key in enumerate(kept, 1):
            self._files[f"{_REPORTS}/{number:02}-{found[key]['kind']}.json"] = _json(found[key])
        if len(found) > len(kept):
            self._lack(_REPORTS, f"only the last {MAX_REPORTS} of {len(found):,} are included")
        for card in self._cards:
            for event in card.events:
                near = (abs(event.last - ended) < _VERDICT_DELAY_SECONDS for ended, _ in found)
                if event.code == "fail" and not any(near):
                    self._lack(
                        _REPORTS,
                        f"no record was found of the failed {event.kind} run of {card.uuid} "
                        f"at {_utc(event.last)}: name its folder with --reports",
                    )

    def write(self, path: Path) -> None:
        now = time.time()
        manifest = {
            "format_version": 1,
            "gisagent_version": __version__,
            "host": self._settings.host,
            "simulated": self._settings.simulated,
            "timestamp_seconds": now,
            "files": list(self._files),
            "missing": [{"what": what, "reason": reason} for what, reason in self.missing],
        }
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for name, text in {"manifest.json": _json(manifest), **self._files}.items():
                data = text.encode(errors="backslashreplace")
                entry = tarfile.TarInfo(f"{_FOLDER}/{name}")
                entry.size, entry.mtime = len(data), int(now)
                archive.addfile(entry, io.BytesIO(data))
        replace_file(path, packed.getvalue())

    def _add_smi(self, machine: Machine) -> None:
        try:
            status, output = machine.run_nvidia_smi(["-q"])
        except OSError as error:
            self._lack(_SMI, error.strerror or str(error))
            return
        # Beside a lost card it fails, and what it says then is evidence too.
        if output.strip():
            self._files[_SMI] = evidence.smi_without_processes(output)
        if status or not output.strip():
            self._lack(_SMI, f"nvidia-smi exited {status}, and its output is not complete")

    def _add_kernel(self, machine: Machine) -> None:
        try:
            lines, left_out = evidence.kernel_lines(machine.read_kernel_log())
        except OSError as error:
            step = ": run this as root" if isinstance(error, PermissionError) else ""
            self._lack(
                _KERNEL, f"the kernel's log cannot be read ({error.strerror or error}){step}"
            )
            return
        self._files[_KERNEL] = "".join(f"{line}\n" for line in lines)
        if left_out:
            reason = f"{left_out:,} of the driver's lines may name a process: dmesg has them"
            self._lack(_KERNEL, reason)

    def _stored(self, node_folders: Sequence[Path]) -> Iterator[Path]:
        for node in node_folders:
            for name, depth in ((RECORDER_FOLDER, ""), (DAEMON_FOLDER, "*/")):
                try:
                    os.listdir(node / name)
                    yield from (node / name).glob(f"{depth}gisagent-*.json")
                except PermissionError:
                    self._lack(_REPORTS, "a state folder may not be read: run this as root")
                except OSError:
                    continue

    def _lack(self, what: str, reason: str) -> None:
        if (what, reason) not in self.missing:
            self.missing.append((what, reason))


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"


def _utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(max(seconds, 0), 2**32)))

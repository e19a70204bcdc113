"""The driver's own words and our reports, without the names of users, jobs and processes."""

import re
from collections.abc import Container, Iterable
from typing import Any

from gisagent.health.history.events import without_processes
from gisagent.model.report import GpuReport, Report
from gisagent.util.text import printable
from gisagent.util.typed_json import encode

_PROCESS_LIST = re.compile(r" *(?:Accounted )?Processes\b")
# A process's name may hold a line break, so its indentation does not say where the list ends.
_AFTER_PROCESSES = re.compile(r"(?:GPU [0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]+| {4}Capabilities) *$")
_DRIVER_LINE = re.compile(r"NVRM|nvidia-nvswitch")
# The driver names processes in many wordings, so only the lines whose form we know are kept.
_KNOWN_LINE = re.compile(
    r"NVRM: (?:Xid \(|GPU at PCI:|GPU Board Serial Number:|loading NVIDIA"
    r"|GPU [0-9a-fA-F:.]+: (?:GPU has fallen off|RmInitAdapter|rm_init_adapter|GPU serial number))"
    r"|nvidia-nvswitch[0-9]*: SXid \("
)
_PATH = re.compile(r"(?<![\w/])/[^\s/]+/\S*")
_PIDS = re.compile(r"\bPIDs? [0-9]+(?:, [0-9]+)*")
_OF_THE_JOB = ("processes", "other_pids", "recorders")


def smi_without_processes(text: str) -> str:
    """The output of `nvidia-smi -q`."""
    lines, listing = [], False
    for line in text.split("\n"):
        listing = listing and not _AFTER_PROCESSES.match(line)
        if not listing and (header := _PROCESS_LIST.match(line)):
            listing = True
            lines.append(f"{header[0]} : [removed]")
        elif not listing:
            lines.append(printable(line.expandtabs()))
    return "\n".join(lines).rstrip("\n") + "\n"


def kernel_lines(log: Iterable[tuple[float, str]]) -> tuple[list[str], int]:
    """The driver's lines as dmesg shows them, and how many were left out for their form."""
    drivers = [(seconds, line) for seconds, line in log if _DRIVER_LINE.match(line)]
    lines = [
        f"[{seconds:12.6f}] {printable(without_processes(line))}"
        for seconds, line in drivers
        if _KNOWN_LINE.match(line)
    ]
    return lines, len(drivers) - len(lines)


def failing_part(report: Report, uuids: Container[str | None]) -> dict[str, Any] | None:
    """What a report says of these cards, if one of them failed in it."""
    gpus = [gpu for gpu in report.gpus if gpu.card_uuid in uuids and _failed(gpu)]
    if not gpus:
        return None
    return {
        "format_version": 1,
        "kind": report.job.kind,
        "simulated": report.simulated,
        "start_timestamp_seconds": report.job.start_timestamp_seconds,
        "end_timestamp_seconds": report.job.end_timestamp_seconds,
        "gpus": _nameless(encode(gpus, (*_OF_THE_JOB, "series"))),
    }


def _failed(gpu: GpuReport) -> bool:
    if gpu.verdict is None:
        return gpu.health.state == "failure"
    injected = any(warning.code == "injected_fault" for warning in gpu.verdict.warnings)
    return gpu.verdict.result == "fail" and not injected


def _nameless(value: Any) -> Any:
    """A worker's error may quote a path, and a path often holds a user's name."""
    if isinstance(value, dict):
        return {key: _nameless(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_nameless(item) for item in value]
    if isinstance(value, str):
        return _PIDS.sub("PID removed", _PATH.sub("[path removed]", without_processes(value)))
    return value

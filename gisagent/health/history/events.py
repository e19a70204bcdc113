"""The events of a card's history, and how XIDs, problems, results and changes become them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gisagent.health.xids import describe_xid
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.health import Problem
from gisagent.model.xid import XidKind

MAX_MESSAGE_LENGTH = 500
RESULT_KINDS = ("stress", "bench", "diag")
# A process's name has up to 15 characters, which may be commas.
_PROCESS = re.compile(r"\bpid=[^,\s]*(?:, name=(?:.{0,15}(?=,|$)|[^,]*))?|\bname=[^,]*", re.DOTALL)
# By the key of `Identity`: the event's code, and the word for it.
_CHANGES = {
    "host": ("host", "host"),
    "bus_id": ("slot", "bus ID"),
    "module_id": ("slot", "module"),
    "driver_version": ("driver", "driver"),
    "vbios": ("vbios", "VBIOS"),
}


@dataclass(frozen=True)
class Event:
    """``kind`` is plain text, because a later release may add kinds."""

    timestamp_seconds: float
    host: str
    kind: str
    code: str
    message: str
    count: int = 1
    # Of the last of them, where one entry stands for several.
    last_timestamp_seconds: float | None = None
    severity: str | None = None
    xid: int | None = None
    figures: Mapping[str, float] = field(default_factory=dict)

    @property
    def last(self) -> float:
        return self.last_timestamp_seconds or self.timestamp_seconds

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for two copies of one entry. A run's container may have its own host name."""
        host = None if self.kind in RESULT_KINDS else self.host
        return self.timestamp_seconds, host, self.kind, self.code, self.message


@dataclass(frozen=True)
class Identity:
    """What a card is, and where it was last seen. None is unknown."""

    name: str | None = None
    serial: str | None = None
    part_number: str | None = None
    vbios: str | None = None
    driver_version: str | None = None
    host: str | None = None
    bus_id: str | None = None
    module_id: int | None = None

    @classmethod
    def of(cls, card: Gpu, gpu_map: GpuMap) -> "Identity":
        nvml = gpu_map.sources.get("nvml")
        return cls(
            name=card.name,
            **card.identity,
            driver_version=nvml.version if nvml and nvml.state == "up" else None,
            host=gpu_map.host,
            bus_id=str(card.bus_id) if card.bus_id else None,
        )

    def updated(self, later: "Identity") -> "Identity":
        """A lost card tells little of itself, which must not erase what was known."""
        return replace(self, **{key: new for key, new in vars(later).items() if new is not None})


@dataclass(frozen=True)
class OpenProblem:
    """A problem whose beginning is in the history, and whose end is not."""

    code: str
    message: str
    xid: int | None = None

    @property
    def key(self) -> tuple[str, int | None]:
        return self.code, self.xid


def without_processes(text: str) -> str:
    """The driver's text, without the PID and the name that it gives for a process."""
    return _PROCESS.sub("[process removed]", text)


def xid_event(time: float, host: str, kind: int | XidKind, count: int) -> Event:
    xid = describe_xid(kind)
    message = f"XID {xid.code}: {xid.meaning}"
    return Event(time, host, "xid", str(xid.code), message, count, xid=xid.code)


def began_event(time: float, host: str, problem: Problem) -> Event:
    message = without_processes(problem.message)[:MAX_MESSAGE_LENGTH]
    return Event(
        time,
        host,
        "problem_began",
        problem.code,
        message,
        severity=problem.severity,
        xid=problem.xid,
    )


def ended_event(time: float, host: str, problem: OpenProblem) -> Event:
    return Event(time, host, "problem_ended", problem.code, problem.message, xid=problem.xid)


def identity_events(time: float, before: Identity, after: Identity) -> Iterator[Event]:
    host = after.host or ""
    if before == Identity():
        known = [(word, getattr(after, key)) for key, (_, word) in _CHANGES.items()]
        message = ", ".join(f"{word} {value}" for word, value in known if value is not None)
        yield Event(time, host, "first_seen", "first_seen", message)
    for key, (code, word) in _CHANGES.items():
        old, new = getattr(before, key), getattr(after, key)
        if old is not None and new is not None and old != new:
            yield Event(time, host, "change", code, f"{word} changed from {old} to {new}")


def result_event(op: str, entry: Mapping[str, Any], host: str, gpu: Gpu) -> Event:
    """A stress run's or a benchmark's result, from the entry that is published for it."""
    kind, result = op.removesuffix("_result"), entry.get("result") or "measured"
    figures = dict(_FIGURES[kind](entry))
    reasons = f" ({', '.join(entry['reasons'])})" if entry.get("reasons") else ""
    where = f" on the slice {gpu.uuid}" if gpu.parent_uuid else ""
    shown = ", ".join(filter(None, (_figure_text(*figure) for figure in figures.items())))
    where += f" at level {entry['level']}" if entry.get("level") else ""
    message = f"{result}{reasons}{where}{': ' if shown else ''}{shown}"[:MAX_MESSAGE_LENGTH]
    severity = "failure" if result == "fail" else None
    return Event(entry["time"], host, kind, result, message, severity=severity, figures=figures)


def _stress_figures(entry: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    rate = f"{entry.get('dtype') or 'load'}_flops_per_second"
    for key in ("seconds", "flops_per_second", "wrong_results"):
        if entry.get(key) is not None:
            yield rate if key == "flops_per_second" else key, entry[key]


def _bench_figures(entry: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for unit in ("flops_per_second", "bytes_per_second"):
        rates = entry.get(unit) or {}
        yield from ((f"{what}_{unit}", rate) for what, rate in rates.items() if rate is not None)


def _diag_figures(entry: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    if speeds := entry.get("speeds"):
        alike = {key: entry.get(key) for key in ("level", "power_limit_watts")}
        yield from ((key, value) for key, value in (alike | speeds).items() if value is not None)


_FIGURES = {"stress": _stress_figures, "bench": _bench_figures, "diag": _diag_figures}


def _figure_text(name: str, value: float) -> str | None:
    if name in ("level", "power_limit_watts"):
        return None
    if name == "seconds":
        return f"{value:.0f} s of load"
    if name == "wrong_results":
        return f"{value:,.0f} wrong" if value else None
    if name.endswith("_flops_per_second"):
        return f"{name.removesuffix('_flops_per_second')} {value / 1e12:.1f} TFLOP/s"
    return f"{name.removesuffix('_bytes_per_second').replace('_', ' ')} {value / 1e9:.1f} GB/s"

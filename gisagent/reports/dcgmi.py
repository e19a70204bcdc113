"""Our figures in the table of `dcgmi stats -v -j`, for the scripts that parse it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import groupby

from gisagent.model.report import SLOWDOWNS, GpuReport, Range, Report
from gisagent.util.text import printable

_TOP = f"+{'-' * 78}+"
_RULE = f"+{'=' * 36}+{'=' * 41}+"
_BOTTOM = f"+{'-' * 36}+{'-' * 41}+"
_BLANK, _UNSUPPORTED = "Not Specified", "Not Supported"
_SLOWDOWNS = ("Power", "Thermal", "Reliability", "Board Limit", "Low Utilization", "Sync Boost")
_HEALTH = {"healthy": "Healthy", "warning": "Warning", "failure": "Failure", "unknown": _BLANK}


def as_dcgmi(reports: Sequence[Report]) -> str:
    lines = []
    for report in reports:
        lines.append(f"Successfully retrieved statistics for job: {printable(report.job.id)}. ")
        for host, gpus in groupby(report.gpus, lambda gpu: gpu.host):
            lines += [f"Host: {printable(host)}"] if len(report.hosts) > 1 else []
            lines += (line for gpu in gpus for line in _table(gpu))
        lines.append("")
    return "\n".join(lines) + "\n"


def _table(gpu: GpuReport) -> Iterator[str]:
    # Scripts need a number here, also with no DCGM. The command says when it is NVML's.
    number = gpu.index.nvml if gpu.index.dcgm is None else gpu.index.dcgm
    heading = f"GPU ID: {printable(gpu.uuid or 'N/A') if number is None else number}"
    yield from (_TOP, f"| {heading:<76} |", _RULE)
    yield f"|{'-----  Execution Stats  ':-<36}+{'-' * 41}|"
    yield _row("Start Time", _time(gpu.start_timestamp_seconds))
    yield _row("End Time", _time(gpu.end_timestamp_seconds))
    yield _row("Total Execution Time (sec)", _decimal(gpu.seconds and round(gpu.seconds, 2)))
    yield _row("No. of Processes", _whole(gpu.process_count))
    yield _section("-----  Performance Stats  ")
    yield _row("Energy Consumed (Joules)", _whole(gpu.energy_joules))
    yield _row("Power Usage (Watts)", _range(gpu.power_watts, None))
    yield _row("Max GPU Memory Used (bytes)", _whole(gpu.max_memory_used_bytes))
    yield _row("SM Clock (MHz)", _range(gpu.sm_clock_hertz, 1e-6))
    yield _row("Memory Clock (MHz)", _range(gpu.memory_clock_hertz, 1e-6))
    yield _row("SM Utilization (%)", _range(gpu.utilization_ratio, 100))
    yield _row("Memory Utilization (%)", _range(gpu.memory_utilization_ratio, 100))
    yield _row("PCIe Rx Bandwidth (megabytes)", _range(gpu.pcie_rx_bytes_per_second, 1e-6))
    yield _row("PCIe Tx Bandwidth (megabytes)", _range(gpu.pcie_tx_bytes_per_second, 1e-6))
    yield _section("-----  Event Stats  ")
    yield _row("Single Bit ECC Errors", _whole(gpu.correctable_ecc_errors))
    yield _row("Double Bit ECC Errors", _whole(gpu.uncorrectable_ecc_errors))
    yield _row("PCIe Replay Warnings", _whole(gpu.pcie_replays))
    yield _row("Critical XID Errors", _whole(gpu.xid_errors))
    yield _section("-----  Slowdown Stats  ")
    for place, (reason, name) in enumerate(zip(SLOWDOWNS, _SLOWDOWNS, strict=True)):
        ratio = gpu.slowed_ratio.get(reason)
        value = _UNSUPPORTED if ratio is None else _decimal(round(ratio * 100, 3))
        yield _row(f"{'' if place else 'Due to':<6} - {name} (%)", value)
    for compute, kind in ((True, "Compute"), (False, "Graphics")):
        processes = [p for p in gpu.processes if p.compute == compute and p.attributed]
        if processes:
            yield _section(f"--  {kind} Process Utilization  ")
        for process in processes:
            yield _row("PID", str(process.pid))
            for name, ratio in (
                ("SM", process.sm_utilization_ratio),
                ("Memory", process.memory_utilization_ratio),
            ):
                value = "Not Found" if ratio is None else _whole(ratio, 100)
                yield _row(f"    Avg {name} Utilization (%)", value)
    yield _section("-----  Overall Health  ")
    yield _row("Overall Health", _HEALTH[gpu.health.state])
    yield _BOTTOM


def _section(lead: str) -> str:
    return f"+{lead:-<36}+{'-' * 41}+"


def _row(name: str, value: str) -> str:
    return f"| {name:<34} | {value:<39} |"


def _time(timestamp: float | None) -> str:
    try:
        return _BLANK if timestamp is None else time.ctime(timestamp)
    except (OverflowError, OSError, ValueError):
        return _BLANK


def _whole(value: float | None, scale: float = 1) -> str:
    return _BLANK if value is None else f"{value * scale:.0f}"


def _decimal(value: float | None) -> str:
    return _BLANK if value is None else f"{value:f}".rstrip("0").rstrip(".")


def _range(figures: Range | None, scale: float | None) -> str:
    """Whole numbers after scaling; with no scale, one decimal."""
    avg, high, low = (
        "N/A" if value is None else _whole(value, scale) if scale else _decimal(round(value, 1))
        for value in astuple(figures or Range())
    )
    return f"Avg: {avg}, Max: {high}, Min: {low}"

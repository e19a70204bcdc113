"""The facts and tables of one GPU in a report."""

from collections.abc import Callable, Iterator

from gisagent.insight import marks
from gisagent.model.report import SLOWDOWNS, DcgmFigures, Figures, GpuReport, Phase, Range, Usage
from gisagent.reports.blocks import Block, Table, without_empty_columns
from gisagent.util.words import UNKNOWN, duration, percent, plural, scaled, size

Writer = Callable[[float | None], str]


def watts(value: float | None) -> str:
    return scaled(value, "W") if value is None or value >= 1e4 else f"{value:,.0f} W"


def celsius(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.0f} C"


def megahertz(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value / 1e6:.0f} MHz"


def byte_rate(value: float | None) -> str:
    return scaled(value, "B/s")


def count(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def joules(figures: Figures | Usage | Phase, key: str = "energy_joules") -> str:
    return marks.marked(figures, key, scaled(getattr(figures, key), "J"))


def mark_facts(figures: Figures) -> dict[str, str]:
    return {"Estimated": marks.names(figures.estimated), "Not seen": marks.unseen(figures)}


READINGS: dict[str, tuple[str, Writer]] = {
    "power_watts": ("Power", watts),
    "utilization_ratio": ("Utilization", percent),
    "sm_activity_ratio": ("SM activity", percent),
    "tensor_activity_ratio": ("Tensor activity", percent),
    "memory_utilization_ratio": ("Memory utilization", percent),
    "dram_activity_ratio": ("Memory bandwidth", percent),
    "memory_used_bytes": ("Memory used", size),
    "sm_clock_hertz": ("SM clock", megahertz),
    "memory_clock_hertz": ("Memory clock", megahertz),
    "temperature_celsius": ("Temperature", celsius),
    "memory_temperature_celsius": ("Memory temperature", celsius),
    "pcie_rx_bytes_per_second": ("PCIe to the GPU", byte_rate),
    "pcie_tx_bytes_per_second": ("PCIe from the GPU", byte_rate),
}
_INDICES = {
    "nvidia_smi": "nvidia-smi",
    "nvml": "NVML",
    "cuda": "CUDA",
    "torch": "torch",
    "dcgm": "DCGM",
    "minor": "minor",
    "slurm": "Slurm",
}
_ENERGY_SOURCES = {
    "counter": "from the card's counter",
    "integrated": "integrated from power",
    "mixed": "from the counter, in part estimated",
    None: "",
}


def gpu_facts(gpu: GpuReport) -> list[tuple[str, str]]:
    indices = [(name, getattr(gpu.index, key)) for key, name in _INDICES.items()]
    spent = f"{joules(gpu)} {_ENERGY_SOURCES[gpu.energy_source]}".strip()
    if gpu.energy_joules is not None and "energy_joules" in gpu.unseen_seconds:
        spent += f", for {duration(gpu.energy_seconds)} of {duration(gpu.seconds)}"
    if gpu.parent_uuid:
        spent += ", for the whole card"
    if gpu.shared:
        spent += f"; shared, this job's part {joules(gpu, 'energy_share_joules')}"
    if gpu.dcgm and gpu.dcgm.energy_joules is not None:
        partial = ", for a part of the job" if gpu.dcgm.partial else ""
        spent += f" (DCGM: {scaled(gpu.dcgm.energy_joules, 'J')}{partial})"
    memory = size(gpu.max_memory_used_bytes)
    if gpu.max_memory_used_bytes is not None and gpu.memory_total_bytes:
        memory += f" of {size(gpu.memory_total_bytes)}"
    sources = " and ".join(recorder.upper() for recorder in gpu.recorders)
    rows = {
        "Identity": ", ".join(filter(None, (gpu.bus_id, gpu.uuid))),
        "Indices": ", ".join(f"{name} {index}" for name, index in indices if index is not None),
        "State": "" if gpu.state == "ok" else gpu.state,
        "Energy": spent,
        "Peak memory": memory,
        "Throttling": _slowdowns(gpu),
        "Errors": _errors(gpu),
        "Health": _health(gpu) + (f" (DCGM: {_health(gpu.dcgm)})" if gpu.dcgm else ""),
        **mark_facts(gpu),
        "Sampled": f"{plural(gpu.samples or 0, 'sample')} in {duration(gpu.seconds)}, "
        f"{percent(gpu.coverage_ratio)} coverage{sources and f', by {sources}'}",
    }
    return [(name, value) for name, value in rows.items() if value]


def gpu_tables(gpu: GpuReport) -> Iterator[Block]:
    rows = []
    for name, (label, write) in READINGS.items():
        if ours := getattr(gpu, name, None):
            theirs = getattr(gpu.dcgm or DcgmFigures(), name) or Range()
            rows.append([label, *map(write, (ours.avg, ours.max, ours.min, theirs.avg))])
    if rows:
        table = Table("", ["Reading", "Mean", "Max", "Min", "DCGM mean"], rows)
        yield without_empty_columns(table, UNKNOWN)
    if gpu.processes:
        rows = [
            [
                (process.name or "unnamed") if process.attributed else "unattributed",
                str(process.pid),
                duration(process.seconds),
                size(process.max_memory_used_bytes),
                percent(process.sm_utilization_ratio),
                percent(process.memory_utilization_ratio),
            ]
            for process in gpu.processes
        ]
        rest = (gpu.process_count or 0) - sum(process.attributed for process in gpu.processes)
        header = ["Process", "PID", "Time", "Peak memory", "SM use", "Memory use"]
        yield Table("", header, rows, caption=f"And {rest:,} more." if rest > 0 else "")


def _slowdowns(gpu: GpuReport) -> str:
    known = {r: ratio for r in SLOWDOWNS if (ratio := gpu.slowed_ratio.get(r)) is not None}
    words = {"thermal": "heat", "low_utilization": "low utilization"}
    slowed = [
        f"{words.get(reason, reason.replace('_', ' '))} {percent(ratio)}"
        for reason, ratio in known.items()
        if ratio
    ]
    return ", ".join(slowed) or ("none" if known else UNKNOWN)


def _errors(gpu: GpuReport) -> str:
    codes = ", ".join(map(str, sorted(gpu.xids or ())))
    counts = {
        "single-bit ECC": "correctable_ecc_errors",
        "double-bit ECC": "uncorrectable_ecc_errors",
        "PCIe replays": "pcie_replays",
        "XIDs": "xid_errors",
    }
    known = ", ".join(
        f"{name} {'unknown' if n is None else marks.marked(gpu, key, count(n))}"
        for name, key in counts.items()
        if (n := getattr(gpu, key)) is not None or key in gpu.unseen_seconds
    )
    return (known or UNKNOWN) + (codes and f" (code {codes})")


def _health(figures: Figures) -> str:
    problems = "; ".join(problem.message for problem in figures.health.problems)
    return figures.health.state + (problems and f": {problems}")

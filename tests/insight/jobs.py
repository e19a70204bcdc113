"""Scripted jobs, each slow for one cause. The figures are made up, to be like an H100's."""

from gisagent.model.host import HostSample, ProcessUse
from gisagent.model.snapshot import GpuProcess
from tests.records.scripted import GIB, card, owning, recording, snapshot, steady

ACTIVITIES = ("graphics", "sm", "tensor", "tensor_fp64", "dram", "fp64", "fp32", "fp16")
POWER_CAP, THERMAL = 0x4, 0x20
DRIVER = 100


def gpu(busy, sm=0.0, *, pcie=2e6, watts=None, clock=1.98e9, reasons=0, **more):
    """``more``: activities by their short names, and any other readings."""
    shares = {"graphics": busy, "sm": sm} | {n: more.pop(n) for n in ACTIVITIES if n in more}
    return {
        **{f"{name}_activity_ratio": shares.get(name, 0.0) for name in ACTIVITIES},
        "utilization_ratio": busy,
        "memory_utilization_ratio": shares.get("dram", 0.0),
        "pcie_rx_bytes_per_second": pcie / 2,
        "pcie_tx_bytes_per_second": pcie / 2,
        "power_watts": watts or 120 + 500 * sm,
        "sm_clock_hertz": clock,
        "max_sm_clock_hertz": 1.98e9,
        "default_power_limit_watts": 700,
        "clock_event_reasons": reasons,
        "cuda_cores": 16_896,
        "compute_capability": 9.0,
        "memory_used_bytes": 60 * GIB,
        **more,
    }


def cpu(driver=1.0, workers=(), *, other=0.0, waited=0.0, cores=16, **more):
    """In cores. Each worker also ``waited`` this share of the time for one."""
    return {"driver": driver, "workers": workers, "other": other, "waited": waited} | {
        "sample": {"cores": cores, "read_bytes": 0, "write_bytes": 0, **more}
    }


IDLE = gpu(0)
TRAINING = gpu(0.99, 0.93, tensor=0.5, dram=0.35, fp32=0.06, clock=1.7e9, reasons=POWER_CAP)
SPINNING = gpu(1, 0.008)


def partly(share, full=TRAINING):
    """That work for a share of the time."""
    scaled = {n: v * share for n, v in full.items() if n.endswith("_ratio")}
    return full | scaled | {"sm_clock_hertz": 1.98e9, "clock_event_reasons": 0}


def without_activity(readings):
    return {name: value for name, value in readings.items() if "activity" not in name}


def host_sample(time, step, use, drivers):
    processes = {1: ProcessUse("sh", 0, 1, use["other"] * step)}
    for driver in drivers:
        processes[driver] = ProcessUse("python", 1, 2, use["driver"] * step, memory_bytes=GIB)
        for number, cores in enumerate(use["workers"]):
            waited = use["waited"] * step
            worker = ProcessUse("pt_data_worker", driver, 3, cores * step, cpu_wait_seconds=waited)
            processes[100 * driver + number] = worker
    spent = sum(process.cpu_seconds for process in processes.values())
    return HostSample(time, step, processes, cpu_seconds=spent, **use["sample"])


def run(*script, cards=None, step=1, start=0, others=(), end=None, driver=DRIVER, **job):
    """Each line of the script: seconds, the readings (or a list, one for each card), the CPUs."""
    cards = cards or [card(n) for n in range(max(len(_each(line[1], 1)) for line in script))]
    drivers = [driver + number for number in range(len(cards))]
    running = recording(cards, interval=step, identify=owning(*drivers, others=others), **job)
    lines = [(step, *script[0][1:]), *script]
    steps = (line[1:] for line in lines for _ in range(round(line[0] / step)))
    for number, (readings, use) in enumerate(steps):
        time = start + number * step
        seen = snapshot(time, None, cards=cards, host=cards[0].uuid.split("-")[1])
        for each, values, pid in zip(cards, _each(readings, len(cards)), drivers, strict=True):
            processes = [GpuProcess(number) for number in (pid, *others)]
            values = values and steady(time) | {"nvlink_tx_bytes": 0} | values
            if values and "nvlink" in values:
                values["nvlink_tx_bytes"] = values.pop("nvlink") * time
            seen.samples.update(snapshot(time, values, cards=[each], processes=processes).samples)
        running.add(seen, host=host_sample(time, step, use, drivers) if use and number else None)
    return running.report(**(end or {"complete": True, "exit_code": 0}))


def _each(readings, count):
    return readings if isinstance(readings, list) else [readings] * count

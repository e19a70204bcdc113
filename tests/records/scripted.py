"""Jobs of any length in no time: a recording fed with snapshots that a test writes."""

from dataclasses import replace

from gisagent.jobs.recording import Recording
from gisagent.model.bus_id import BusId
from gisagent.model.gpu_map import Gpu, GpuMap, Indices
from gisagent.model.job_info import JobInfo
from gisagent.model.snapshot import GpuProcess, Sample, Snapshot
from gisagent.records.totals.claims import Claim

EPOCH = 1_800_000_000.0
GIB = 2**30
SLURM = {"scheduler": "slurm", "slurm_job_id": "42"}


def card(number=0, host="node1", **changes):
    index = Indices(nvml=number, nvidia_smi=number, cuda=number, torch=number, dcgm=number + 4)
    plain = {"index": index, "memory_total_bytes": 80 * GIB, "name": "NVIDIA H100"}
    return Gpu(f"GPU-{host}-{number}", BusId.of(0, 0x10 + number, 0), **{**plain, **changes})


def steady(time, watts=300.0):
    """A healthy card under an even load."""
    return {
        "power_watts": watts,
        "energy_joules": 5e8 + watts * time,
        "power_limit_watts": 700,
        "temperature_celsius": 60,
        "sm_clock_hertz": 1.98e9,
        "memory_clock_hertz": 2.619e9,
        "utilization_ratio": 0.9,
        "memory_utilization_ratio": 0.2,
        "memory_used_bytes": 10 * GIB,
        "pcie_rx_bytes_per_second": 2e8,
        "pcie_tx_bytes_per_second": 4e7,
        "correctable_ecc_errors": 7,
        "uncorrectable_ecc_errors": 1,
        "pcie_replays": 148,
        "slowed_power_seconds": 900 + time / 2,
        "slowed_thermal_seconds": 0,
    }


def snapshot(time, readings, *, cards=None, host="node1", processes=(), xids=None, **sample):
    """``readings``: the values of every card, or a function of the card; None for no sample."""
    cards = cards or [card(0, host)]
    samples = {}
    for gpu in cards:
        values = readings(gpu) if callable(readings) else readings
        if values is not None:
            values = {name: value for name, value in values.items() if value is not None}
            details = {"sources": dict.fromkeys(values, "nvml"), "fresh": frozenset(values)}
            samples[gpu.uuid] = Sample(time, values, processes=processes, **{**details, **sample})
    counts = {gpu.uuid: xids or {} for gpu in cards}
    return Snapshot(EPOCH + time, time, GpuMap(tuple(cards), host=host), samples, counts)


def owning(*ours, others=()):
    told = {pid: Claim(pid in ours, f"python{pid}") for pid in (*ours, *others)}
    return lambda pids: {pid: told[pid] for pid in pids if pid in told}


def recording(cards=None, *, interval=1, identify=None, **job):
    info = JobInfo(**{"id": "42", "gpus_chosen": False, **job})
    return Recording(info, cards or [card()], interval=interval, identify=identify or owning(100))


def record(times=range(21), readings=steady, *, host="node1", cards=None, end=None, **options):
    """A whole job, whose process 100 runs on every card."""
    cards = cards or [card(0, host)]
    processes = options.pop("processes", (GpuProcess(100, True, 9 * GIB, 0.86, 0.19),))
    running = recording(cards, **options)
    for time in times:
        running.add(snapshot(time, readings(time), cards=cards, host=host, processes=processes))
    return running.report(**{"complete": True, "exit_code": 0, **(end or {})})


def workstation_job(own_card=1, **job):
    """It sees three cards: a neighbour works on the first, and the last idles."""
    cards = [card(number) for number in range(3)]
    running = recording(cards, identify=owning(100, others=[7]), **job)
    for time in range(21):
        samples = {}
        for number, gpu in enumerate(cards):
            pids = [7] if number == 0 else [100] if number == own_card else []
            readings = steady(time) | ({} if pids else {"utilization_ratio": 0})
            processes = [GpuProcess(pid, True, GIB, 0.9) for pid in pids]
            samples |= snapshot(time, readings, cards=[gpu], processes=processes).samples
        running.add(replace(snapshot(time, None, cards=cards), samples=samples))
    return running.report(complete=True, exit_code=0)


def codes(report):
    return [finding.code for finding in report.findings]

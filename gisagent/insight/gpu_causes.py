"""What limited one GPU while it was at work, a row for each cause. The first that fits is it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gisagent.insight.evidence import FULL, Evidence
from gisagent.model.explanation import Bottleneck
from gisagent.records.totals.work import TRAFFIC_BYTES_PER_SECOND
from gisagent.util.words import percent

# Shares of the SMs at work while a kernel runs.
SMALL_KERNELS, LARGE_KERNELS = 0.6, 0.75
# Of a core.
BUSY_CPU, IDLE_CPU = 0.6, 0.3
COPIES_BYTES_PER_SECOND = 2e9
# The CPU first copies pageable memory to a pinned buffer. A job that did nothing else kept the card
# busy for 30% of the time.
_STAGED_COPIES_SHARE = 0.2
# A matrix product at full speed also takes about a quarter of the memory bandwidth.
_MEMORY_FOR_PRODUCTS = 0.25


@dataclass(frozen=True)
class Cause:
    code: str
    # For the manual.
    when: str
    test: Callable[[Evidence], bool]
    message: str
    next_step: str
    # The host's figures are part of its evidence.
    host: bool = True


def _copies_much(seen: Evidence) -> bool:
    # PCIe traffic is the whole card's, also on a slice. A copy counts as utilization.
    return not seen.gpu.shared and seen.pcie_bytes_per_second >= COPIES_BYTES_PER_SECOND


def _copies(seen: Evidence) -> bool:
    usual = seen.usual
    if not _copies_much(seen):
        return False
    if "sm_activity_ratio" not in usual:
        return usual["utilization_ratio"] >= FULL and usual["memory_utilization_ratio"] < 0.1
    return usual["utilization_ratio"] >= 0.6 and (
        usual["sm_activity_ratio"] <= 0.5 * usual["utilization_ratio"]
    )


def _staged_copies(seen: Evidence) -> bool:
    copying = seen.usual["utilization_ratio"] - seen.busy
    mostly = copying >= _STAGED_COPIES_SHARE and copying >= 2 * seen.busy
    return mostly and _copies_much(seen) and _host_bound(seen)


def _writes(seen: Evidence) -> bool:
    return seen.host_in_gaps["write_bytes_per_second"] >= TRAFFIC_BYTES_PER_SECOND


def _idle_stalls(seen: Evidence) -> bool:
    return seen.stalls and seen.host_in_gaps["cpu_cores"] <= IDLE_CPU and not _writes(seen)


def _workers_busy(seen: Evidence) -> bool:
    host = seen.host_in_gaps
    if _host_bound(seen) and host["busiest_worker_ratio"] < 0.9:
        return False  # They are busy, and still keep up with a process that cannot go faster.
    if seen.stalls and _writes(seen):
        return False
    # Many workers on few cores each get only a little.
    squeezed = host["cpu_used_ratio"] >= 0.85 or host["cpu_throttled_ratio"] >= 0.5
    if host["busiest_worker_ratio"] >= BUSY_CPU or (squeezed and host["worker_cores"] >= 0.5):
        return seen.stalls or seen.has_constant_gaps
    return False


def _host_bound(seen: Evidence) -> bool:
    # NCCL has threads that spin, also while the job only waits.
    return seen.has_constant_gaps and seen.driver_in_gaps >= BUSY_CPU and not seen.exchanges_data


def _launch(seen: Evidence) -> bool:
    # The kernels of a collective are small too, and wait for the other GPUs.
    full = seen.busy >= FULL and seen.kernel_size < 0.4 and not seen.exchanges_data
    # Kernels that compute nothing may only be waiting.
    launching = seen.usual["gpu_process_cores"] >= BUSY_CPU and seen.pipe[1] > 0
    return (full and launching) or (_host_bound(seen) and seen.kernel_size < SMALL_KERNELS)


def _waiting(seen: Evidence) -> bool:
    host = seen.usual
    others = max(host["busiest_worker_ratio"], host["other_cores"] - 0.2)
    # A process that does not spin while it waits may have spent all its CPU time in the gaps.
    idle = seen.driver_in_gaps <= IDLE_CPU and host["gpu_process_cores"] <= 0.7
    held_back = ("cpu_throttled_ratio", "gpu_process_wait_ratio")
    if host["cpu_used_ratio"] >= 0.85 or any(host[name] >= 0.2 for name in held_back):
        return False
    return seen.has_constant_gaps and idle and others <= IDLE_CPU


def _is_loaded(seen: Evidence) -> bool:
    return seen.busy >= FULL and seen.pipe[1] + seen.usual["dram_activity_ratio"] >= 0.4


def _memory_bound(seen: Evidence) -> bool:
    beyond_products = seen.usual["dram_activity_ratio"] - _MEMORY_FOR_PRODUCTS * seen.pipe[1]
    return _is_loaded(seen) and beyond_products > seen.pipe[1]


def _no_tensor_cores(seen: Evidence) -> bool:
    fp32, tensor = (seen.usual[f"{pipe}_activity_ratio"] for pipe in ("fp32", "tensor"))
    return seen.busy >= FULL and seen.pipe[0] == "fp32" and fp32 >= 0.2 and tensor < 0.02


# fmt: off
GPU_CAUSES = (
    Cause("copies", "PCIe carries 2 GB/s or more, and the SMs work for under half the busy time",
          _copies, "Copies over PCIe filled the time.",
          "Keep data on the GPU. Move smaller types (uint8 images, converted on the GPU), use "
          "pin_memory=True with .to(device, non_blocking=True), and avoid .cpu() in the loop. "
          "If GPUs exchange the data, accumulate gradients over more steps.", host=False),
    Cause("input", "Gaps, while a worker takes most of a core or the workers fill the job's cores",
          _workers_busy, "The GPU waited for its input: the job's worker processes were busy.",
          "Give the DataLoader more num_workers, and the job a core for each (--cpus-per-task). "
          "Set persistent_workers=True, and decode or augment the data beforehand or on the GPU."),
    Cause("stalls", "Full work, with two or more gaps of seconds that take a tenth of the time, "
          "and in which the job is idle", _idle_stalls,
          "Full work was broken by recurring stalls, in which the job's CPUs were idle too.",
          "Look for what it waits for: slow reads between files or epochs, a slow disk, requests "
          "or a person. py-spy dump --pid PID shows it during a stall."),
    Cause("stalls", "The same, while the job computes or writes",
          lambda seen: seen.stalls,
          "Full work was broken by recurring stalls, as for checkpoints.",
          "Save, evaluate and log less often, or in the background "
          "(torch.distributed.checkpoint.async_save). job.phase() shows which step it is."),
    Cause("copies", "PCIe carries 2 GB/s or more, copies take a fifth of the time and twice as "
          "much as kernels, and the GPU's process is busy in the gaps", _staged_copies,
          "Copies filled the time, and the CPU's part of them most of it, as with pageable memory.",
          "Keep data on the GPU, or in pinned memory: tensor.pin_memory(), or pin_memory=True in "
          "the DataLoader. Then copy with non_blocking=True."),
    Cause("launch", "Kernels fill under 60% of the SMs, and the GPU's process is busy in the gaps",
          _launch, "The kernels were too small to fill the GPU.",
          "Use larger batches, or fewer and larger kernels: CUDA graphs, "
          "torch.compile(mode=\"reduce-overhead\"), and fused=True in the optimizer."),
    Cause("input", "Gaps between large kernels, in which the GPU's own process is busy",
          lambda seen: _host_bound(seen) and seen.kernel_size >= LARGE_KERNELS,
          "The GPU waited for CPU work in the process that drives it, such as preparing its input.",
          "Prepare the data in DataLoader workers (num_workers above 0). If you do that already, "
          "py-spy top --pid PID shows what else the process does."),
    Cause("waiting", "Gaps, in which the job's processes are idle",
          _waiting, "The GPU had gaps in which the job's CPUs were idle too: the job was waiting.",
          "Look for slow reads, the network, locks or sleeps: py-spy dump --pid PID shows where "
          "it waits. Copy the data to a local disk, and raise num_workers and prefetch_factor."),
    Cause("memory_bandwidth", "Busy, with the memory more in use than any arithmetic unit",
          _memory_bound, "The GPU was busy, and limited by its memory bandwidth.",
          "Fuse small operations with torch.compile, use bf16, and use "
          "scaled_dot_product_attention. For inference, use larger batches.", host=False),
    Cause("no_tensor_cores", "Busy, with the fp32 units at 20% or more and the tensor cores idle",
          _no_tensor_cores, "The GPU was busy with fp32 arithmetic, and its tensor cores idled.",
          "Use torch.autocast(\"cuda\", dtype=torch.bfloat16) (float16 before Ampere), or allow "
          "TF32 with torch.set_float32_matmul_precision(\"high\").", host=False),
    Cause("compute", "Busy, with an arithmetic unit more in use than the memory",
          _is_loaded, "The GPU was busy, and limited by its arithmetic: it was well used.",
          "Only less work, a lower precision or more GPUs will make it much faster.", host=False),
)
# fmt: on

_PROFILE = "Record a few steps with torch.profiler."


def cause_of(seen: Evidence) -> Bottleneck:
    where = seen.gpu.host, seen.gpu.uuid
    if seen.has_one_long_stall:
        message = f"One long stall took {percent(seen.stalled_share)} of the time at work."
        step = "See in the HTML report when it was, and move that part out of the GPU job."
        return Bottleneck("unknown", message, seen.sentences(host=False), step, *where)
    for row in GPU_CAUSES:
        if row.test(seen):
            evidence = seen.sentences(host=row.host)
            return Bottleneck(row.code, row.message, evidence, row.next_step, *where)
    message, step = _why_unknown(seen)
    return Bottleneck("unknown", message, seen.sentences(host=True), step, *where)


def _why_unknown(seen: Evidence) -> tuple[str, str]:
    no_activity = "This card does not report what its SMs do, so the bottleneck is unknown."
    more = f"{_PROFILE} Before Hopper, --dcgm-profiling gives a data-centre card's activity."
    if math.isnan(seen.busy):
        return "The record lacks the GPU's busy time.", "Copy it again, or record the job again."
    if seen.busy >= FULL:
        if math.isnan(seen.kernel_size):
            return f"The GPU was kept busy: it did not wait for the host. {no_activity}", more
        if seen.exchanges_data and seen.kernel_size < SMALL_KERNELS:
            return "The GPU was busy on few SMs, and may have waited for other GPUs.", _PROFILE
        return "The GPU was busy, but no unit that it reports was near its limit.", _PROFILE
    if seen.is_coarse:
        step = "Record it again with --interval 1."
        return "The GPU had gaps, and the readings are too far apart to tell their kind.", step
    if math.isnan(seen.driver_in_gaps):
        step = "Use gisagent job run, in the container if the job has one."
        return "The GPU had gaps. The job's processes were not seen, so the cause is unknown.", step
    if _host_bound(seen) and math.isnan(seen.kernel_size):
        said = "The GPU had gaps while its process was busy, with small kernels or with its input."
        return f"{said} {no_activity}", more
    return "The GPU had gaps, and the job's CPU time fits no single cause.", _PROFILE

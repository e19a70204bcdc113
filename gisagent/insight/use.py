"""Findings on how a plain job used one GPU. Their advice follows from its bottleneck."""

from collections.abc import Iterator

from gisagent.insight.bottleneck import evidence_of, has_worked
from gisagent.insight.evidence import Evidence
from gisagent.insight.gpu_causes import cause_of
from gisagent.model.report import GpuReport, Range, Report
from gisagent.records.figures import sampled_seconds
from gisagent.records.ownership import is_scheduled
from gisagent.records.work import at_work
from gisagent.util.words import duration, percent, size

# Every program takes a while to start and to end. Less idle time than this is no finding.
IDLE_ENDS_SECONDS = 60
OVERSIZED_SECONDS = 30
# MIG's profiles, by their sevenths of the SMs and their eighths of the memory.
_SLICES = ((1, 1), (2, 2), (3, 4))
_HAS_MIG = (8.0, 9.0, 10.0)
_ROOM = 0.85
_NO_CAUSE = "The record does not show why. Record a few steps with torch.profiler."

# A code, what is said of the GPU, and the next step.
Remark = tuple[str, str, str]


def of_its_use(gpu: GpuReport, report: Report) -> Iterator[Remark]:
    job = report.job
    whole = "the job" if sampled_seconds(gpu) >= 0.9 * (job.seconds or 0) else "the time sampled"
    seen = evidence_of(gpu, "It", has_fellows=len(report.gpus) > 1) if has_worked(gpu) else None
    if remark := _idle(gpu, report, whole, seen) or _underused(gpu, report, whole, seen):
        yield remark
    # Slices cannot run collectives together.
    if seen and not seen.exchanges_data:
        yield from _oversized(seen)
    peak, installed = gpu.max_memory_used_bytes, gpu.memory_total_bytes
    if peak and installed and peak >= 0.95 * installed:
        yield (
            "memory_full",
            f"used {size(peak)} of its {size(installed)} of memory",
            "A larger batch or model may not fit, unless the framework merely reserved it all.",
        )
    if (heat := gpu.slowed_ratio.get("thermal") or 0) >= 0.05:
        yield (
            "thermal_slowdown",
            f"was slowed by heat for {percent(heat)} of {whole}",
            "Have the node's cooling checked.",
        )


def _advice(report: Report, seen: Evidence | None) -> str:
    found = report.bottleneck
    if found and (found.code in ("hung", "straggler") or len(report.runs) > 1):
        return found.next_step
    return cause_of(seen).next_step if seen else _NO_CAUSE


def _idle(gpu: GpuReport, report: Report, whole: str, seen: Evidence | None) -> Remark | None:
    if gpu.idle_ratio is None or gpu.idle_ratio < 0.5:
        return None
    said = f"was allocated and idle for {percent(gpu.idle_ratio)} of {whole}"
    if not has_worked(gpu) or gpu.work is None:
        # Without a scheduler there is nobody to ask.
        fewer = "Ask for fewer GPUs, or check" if is_scheduled(report.job) else "Check"
        unused = f"{fewer} that the program uses this one."
        return "idle", said, unused if gpu.idle_ratio >= 0.9 else _NO_CAUSE
    parts = gpu.work.seconds
    before, between, after = (parts.get(name, 0) for name in ("startup", "stalled", "idle_at_end"))
    if between >= max(before + after, parts.get("working", 0)):
        return "idle", said, _advice(report, seen)
    if before + after < IDLE_ENDS_SECONDS:
        return None
    if before >= after:
        step = "Download, unpack and preprocess the data in an earlier job that has no GPU."
        return "idle", f"{said}, {duration(before)} of it before its work began", step
    step = "End the job when its GPU work is done, and do the rest in a job that has no GPU."
    return "idle", f"{said}, {duration(after)} of it after its last work", step


def _underused(gpu: GpuReport, report: Report, whole: str, seen: Evidence | None) -> Remark | None:
    busy, active = (
        (each or Range()).avg for each in (gpu.utilization_ratio, gpu.sm_activity_ratio)
    )
    if gpu.work and has_worked(gpu):
        means = at_work(gpu.work)
        busy, active = means.get("utilization_ratio"), means.get("sm_activity_ratio")
        whole = "its time at work"
    if busy is None:
        return None
    if busy < 0.4:
        return "underused", f"was busy for only {percent(busy)} of {whole}", _advice(report, seen)
    if active is not None and busy >= 0.7 and active <= 0.55 * busy:
        said = (
            f"was busy for {percent(busy)} of {whole}, but only {percent(active)} of its SMs were"
        )
        return "sms_idle", said, _advice(report, seen)
    return None


def _oversized(seen: Evidence) -> Iterator[Remark]:
    gpu, working = seen.gpu, seen.working
    peak, installed = gpu.max_memory_used_bytes, gpu.memory_total_bytes
    if (
        gpu.parent_uuid
        or not peak
        or not installed
        or seen.work.at_work_seconds < OVERSIZED_SECONDS
    ):
        return
    # No more of the SMs can be at work than of the time.
    sms = working.get("sm_activity_ratio", working["busy_ratio"])
    memory = max(peak / installed, working.get("dram_activity_ratio", 0))
    for sevenths, eighths in _SLICES:
        if sms <= _ROOM * sevenths / 7 and memory <= _ROOM * eighths / 8:
            room = size(installed * eighths / 8)
            has_mig = seen.level("compute_capability") in _HAS_MIG
            place = f"a {sevenths}g MIG slice, or a smaller card," if has_mig else "a smaller card"
            yield (
                "oversized",
                f"was larger than the job needs: it used {size(peak)} of memory, and "
                f"at most {percent(sms)} of the SMs on average while it worked",
                f"As it is, the job would fit {place} with {room} of memory. It may run slower.",
            )
            return

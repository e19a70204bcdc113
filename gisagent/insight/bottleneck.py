"""Chooses a job's one bottleneck from the causes of its GPUs, or from those of its runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gisagent.insight.evidence import Evidence
from gisagent.insight.gpu_causes import cause_of
from gisagent.insight.job_causes import JOB_CAUSES, JobEvidence
from gisagent.model.explanation import Bottleneck
from gisagent.model.report import GpuReport, Report, Run
from gisagent.records.labels import gpu_labels
from gisagent.records.ownership import own_gpus
from gisagent.util.words import some

MIN_WORK_SECONDS = 5
UNKNOWN = "unknown"


def evidence_of(gpu: GpuReport, label: str, *, has_fellows: bool) -> Evidence | None:
    """None if its readings are not the job's own. A slice has its own activity."""
    if gpu.work is None or (gpu.shared and not gpu.parent_uuid):
        return None
    return Evidence(gpu, gpu.work, label, has_fellows)


def has_worked(gpu: GpuReport) -> bool:
    """For long enough to judge."""
    work = gpu.work
    return bool(work and work.working and work.at_work_seconds >= MIN_WORK_SECONDS)


def bottleneck_of_run(report: Report) -> Bottleneck:
    unused, several = set(report.unused_gpus), sum(map(has_worked, own_gpus(report))) > 1
    gpus = [
        seen
        for gpu, label in zip(report.gpus, gpu_labels(report.gpus), strict=True)
        if gpu.uuid not in unused and (seen := evidence_of(gpu, label, has_fellows=several))
    ]
    used = [seen for seen in gpus if has_worked(seen.gpu)]
    whole = JobEvidence(report.job, gpus, used)
    if found := next(filter(None, (row.test(whole) for row in JOB_CAUSES)), None):
        return found
    if not used:
        return _nothing_to_judge(own_gpus(report))
    found = _commonest([(cause_of(seen), seen.work.at_work_seconds) for seen in used], "GPUs")
    return replace(found, host=None, uuid=None)


def bottleneck_of_runs(runs: Sequence[Run]) -> Bottleneck | None:
    """The means of unlike runs would fit a cause that none of them had."""
    outer = [run for run in runs if not run.job.part_of] or runs
    judged = [(run.bottleneck, run.gpu_seconds) for run in outer if run.bottleneck]
    hung = [bottleneck for bottleneck, _ in judged if bottleneck.code == "hung"]
    return hung[-1] if hung else _commonest(judged, "runs") if judged else None


def _commonest(judged: Sequence[tuple[Bottleneck, float]], things: str) -> Bottleneck:
    """The cause of over half the time, as its longest case shows it."""
    seconds, counts = Counter[str](), Counter(found.code for found, _ in judged)
    for found, time in judged:
        seconds.update({found.code: time})
    code, most = seconds.most_common(1)[0]
    typical = max((pair for pair in judged if pair[0].code == code), key=lambda pair: pair[1])[0]
    if len(counts) == 1:
        return typical
    each = [f"{name} ({counts[name]:,})" for name, _ in seconds.most_common()]
    tally = f"Its {things}: {some(each)}."
    if 2 * most > sum(seconds.values()):
        return replace(typical, evidence=(*typical.evidence, tally))
    step = "See each run with report --by run." if things == "runs" else "Record each task alone."
    return Bottleneck(UNKNOWN, f"Its {things} were limited by different things.", (tally,), step)


def _nothing_to_judge(gpus: Sequence[GpuReport]) -> Bottleneck:
    if not any(gpu.work for gpu in gpus):
        message = "The record does not say how the GPUs' time was spent."
        step = "Record a longer run with this release. gisagent doctor shows what a card reports."
    elif any(gpu.shared and has_worked(gpu) for gpu in gpus):
        message = "Other processes used the card too, and its figures include theirs."
        step = "Record the job on a card of its own."
    elif any(gpu.work and gpu.work.seconds.get("working") for gpu in gpus):
        message = f"The job worked on a GPU for under {MIN_WORK_SECONDS} s: too little to judge."
        step = "Record a longer run."
    else:
        message = "No work was seen on the job's GPUs."
        step = "If it should use one, check that its model and its data are on the GPU."
    return Bottleneck(UNKNOWN, message, (), step)

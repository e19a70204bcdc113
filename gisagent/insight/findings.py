"""Findings: what stands out in a report, each with a next step."""

from collections import defaultdict
from collections.abc import Iterator

from gisagent.health.xids import describe_xid
from gisagent.insight import marks
from gisagent.insight.use import Remark, of_its_use
from gisagent.model.job_info import array_task
from gisagent.model.report import ERROR_COUNTS, GpuReport, Report
from gisagent.model.report_results import Reason
from gisagent.records.counts import ENERGY, SAMPLES, SHARE, XIDS, unread_seconds
from gisagent.records.labels import gpu_labels
from gisagent.records.totals.running import LATE_SECONDS
from gisagent.util.words import duration, percent, plural, scaled, some

# A shorter job is mostly start-up, which says nothing of how it uses a GPU.
MIN_SECONDS = 10
MAX_OF_A_KIND = 4
SLOW_START_SECONDS = 10
# The gravest first.
_ORDER = (
    "health",
    "program_fault",
    "no_readings",
    "no_closing_reading",
    "idle",
    "underused",
    "memory_full",
)


def findings(report: Report) -> tuple[Reason, ...]:
    by_code: defaultdict[str, list[Reason]] = defaultdict(list, {code: [] for code in _ORDER})
    job, unused = report.job, set(report.unused_gpus)
    for gpu, label in zip(report.gpus, gpu_labels(report.gpus), strict=True):
        remarks = [*_faults(gpu), *_of_unseen_time(gpu, job.complete)]
        if gpu.uuid not in unused:
            remarks += _of_the_figures(gpu)
            if job.kind == "job" and (gpu.seconds or 0) >= MIN_SECONDS:
                remarks += of_its_use(gpu, report)
        for code, said, next_step in remarks:
            by_code[code].append(Reason(code, f"{label} {said}.", next_step, gpu.host, gpu.uuid))
    found = list(_of_the_job(report))
    for code, alike in by_code.items():
        found += alike[:MAX_OF_A_KIND]
        if rest := {(finding.host, finding.uuid) for finding in alike[MAX_OF_A_KIND:]}:
            message = f"There is more of this kind, on {plural(len(rest), 'GPU')}."
            found.append(Reason(code, message, "--format csv lists every GPU's figures."))
    return tuple(found)


def several_slurm_jobs(report: Report) -> list[str]:
    """The Slurm jobs that the report holds, if there are more than one."""
    labels = (run.job.labels for run in report.runs)
    found = dict.fromkeys(array_task(each) or each.get("slurm_job_id") for each in labels)
    names = list(filter(None, found))
    return names if names[1:] else []


def _of_the_job(report: Report) -> Iterator[Reason]:
    if report.missing_nodes:
        yield Reason(
            "missing_nodes",
            f"No record came from {some(report.missing_nodes)}: the totals leave "
            f"{'it' if len(report.missing_nodes) == 1 else 'them'} out.",
            "Give the folder that holds all the records. To record every node, put srun before "
            "gisagent, or use job run --all-nodes.",
        )
    if slurm_jobs := several_slurm_jobs(report):
        yield Reason(
            "several_slurm_jobs",
            f"This report adds up {len(slurm_jobs):,} Slurm jobs that used one ID: "
            f"{some(slurm_jobs, 6)}.",
            "gisagent report --by run shows them apart.",
        )
    if report.job.running:
        yield Reason(
            "incomplete",
            "The job is running. The figures are as of its last checkpoint.",
            "Ask again for later figures.",
        )
    elif not report.job.complete:
        yield Reason(
            "incomplete",
            "The record is incomplete: the job still runs, or its recorder was killed.",
            "The figures end at the last checkpoint, at most 10 s before.",
        )
    if not report.gpus:
        yield Reason("no_gpus", "No GPU was recorded.", "Run gisagent doctor where the job ran.")


def _faults(gpu: GpuReport) -> Iterator[Remark]:
    # A verdict gives these as its reasons.
    for problem in () if gpu.verdict else gpu.health.problems:
        yield "health", f"had a {problem.severity}: {problem.message}", problem.next_step
    for xid in map(describe_xid, gpu.xids or ()):
        if xid.cause == "application":
            yield "program_fault", f"reported XID {xid.code}: {xid.meaning}", xid.next_step


def _of_unseen_time(gpu: GpuReport, complete: bool) -> Iterator[Remark]:
    if not gpu.samples:
        return
    # With many cards the first reading is always a little late. The marks on the figures say so.
    late = next((each.start_seconds for each in gpu.stretches.get(SAMPLES, ())), 0.0)
    usual = (
        late + LATE_SECONDS if 0 < late <= min(SLOW_START_SECONDS, (gpu.seconds or 0) / 20) else 0
    )
    unseen = {name: seconds for name, seconds in gpu.unseen_seconds.items() if seconds > usual}
    if complete and (unread := unread_seconds(gpu)):
        yield (
            "no_closing_reading",
            f"gave no closing reading: its last {duration(unread)} were not sampled",
            "Errors in that time may be missing. Look in dmesg, and run gisagent doctor there.",
        )
    elif blind := unseen.keys() & {*ERROR_COUNTS, XIDS, "health"}:
        longest = duration(max(unseen[key] for key in blind))
        yield (
            "errors_unseen",
            f"was not watched for up to {longest}, so these are not known in full: "
            f"{marks.names(blind)}",
            "Look in dmesg for that time.",
        )
    if ENERGY in unseen and gpu.energy_joules is not None:
        yield (
            "missing_energy",
            f"has energy for only {duration(gpu.energy_seconds)} of {duration(gpu.seconds)}",
            "The true energy is higher. Run gisagent doctor there to see which readings fail.",
        )
    if estimated := set(gpu.estimated) - {SHARE}:
        yield (
            "estimated",
            f"has figures that are estimates: {marks.names(estimated)}",
            "A counter jumped, stuck or was read late, or overlapping records lack its values.",
        )


def _of_the_figures(gpu: GpuReport) -> Iterator[Remark]:
    if not gpu.samples:
        yield "no_readings", "gave no readings, and is in no total", "Run gisagent doctor there."
        return
    if gpu.coverage_ratio is not None and gpu.coverage_ratio < 0.9 and (gpu.seconds or 0) > 1:
        yield (
            "low_coverage",
            f"was sampled for only {percent(gpu.coverage_ratio)} of the job",
            "Means and peaks are of that part only; a counter's energy also spans gaps within it.",
        )
    if gpu.energy_joules is None and gpu.seconds:
        yield (
            "no_energy",
            "gave neither energy nor power, so the total energy leaves it out",
            "Run gisagent doctor there to see which readings it has.",
        )
    elif gpu.energy_source == "integrated" and (gpu.seconds or 0) > 1:
        yield (
            "energy_integrated",
            "has no working energy counter, so its energy is integrated from power",
            "For a load that changes quickly, a shorter --interval makes it more exact.",
        )
    if gpu.shared:
        share = gpu.energy_share_joules
        part = f": {scaled(share, 'J')} of its {scaled(gpu.energy_joules, 'J')} is this job's"
        yield (
            "shared",
            f"was shared with other processes{'' if share is None else part}",
            "The card's figures include theirs; the job's own are in its list of processes.",
        )
    if any(not process.attributed and process.compute for process in gpu.processes):
        yield (
            "unattributed",
            "ran processes that cannot be attributed to this job",
            "In a container, share the host's PIDs (--pid=host) to have them named.",
        )
    if gpu.dcgm and gpu.dcgm.disagreements:
        yield (
            "dcgm_disagrees",
            f"has other figures from DCGM ({'; '.join(gpu.dcgm.disagreements)})",
            "Trust gisagent's, the second of each pair: DCGM drops old samples without saying so.",
        )

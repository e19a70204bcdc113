"""Reports in each format."""

from collections.abc import Iterator, Sequence

from gisagent.insight import marks
from gisagent.insight.explain import explain_job
from gisagent.insight.findings import several_slurm_jobs
from gisagent.model.report import FORMAT_VERSION, Report
from gisagent.records.merge import MergedJob, is_about_lost_records
from gisagent.reports.dcgmi import as_dcgmi
from gisagent.reports.groups import GroupTable, group_table
from gisagent.reports.page import as_html
from gisagent.reports.ranking import rank
from gisagent.reports.spreadsheet import as_csv, groups_as_csv
from gisagent.reports.text import as_text
from gisagent.settings import Settings
from gisagent.util.errors import UsageError
from gisagent.util.text import quoted, suggestion
from gisagent.util.typed_json import attributes, encoded_text
from gisagent.util.words import some

FORMATS = ("text", "json", "csv", "html", "dcgmi")


def parse_format(text: str) -> str:
    name = text.strip().lower()
    name = {"txt": "text", "htm": "html"}.get(name, name)
    if name not in FORMATS:
        raise UsageError(f"there is no format {quoted(text)}. {suggestion(name, FORMATS)}")
    return name


def caveats(report: Report, format: str) -> Iterator[str]:
    """Warnings about facts that the format cannot show. Each follows the job's name."""
    if report.missing_nodes and format in ("csv", "dcgmi"):
        yield f"has no record from {some(report.missing_nodes)}"
    if format in ("csv", "dcgmi") and (slurm_jobs := several_slurm_jobs(report)):
        yield f"adds up the Slurm jobs {some(slurm_jobs, 6)}: --by run shows them apart"
    if report.verdict and format in ("csv", "dcgmi"):
        # Each GPU's own verdict may be a pass all the same.
        for reason in report.verdict.reasons:
            if reason.code in ("missing_tasks", "unreadable_record"):
                yield f"is no pass: {reason.message}"
    if format == "dcgmi":
        if report.simulated:
            yield "was simulated"
        if not report.job.complete:
            yield "is running" if report.job.running else "has an incomplete record"
        if report.total.estimated:
            yield f"has figures that are estimates: {marks.names(report.total.estimated)}"
        if report.total.unseen_seconds:
            yield f"has figures that leave out time not seen: {marks.unseen(report.total)}"
        if any(gpu.index.dcgm is None for gpu in report.gpus):
            yield "has GPUs with no DCGM ID: their 'GPU ID' is the NVML index that the job saw"


def table_caveats(report: Report, by: str) -> Iterator[str]:
    """The same for a table of groups, which shows nothing else of a job."""
    if report.missing_nodes:
        yield f"has no record from {some(report.missing_nodes)}"
    if by == "job" and (slurm_jobs := several_slurm_jobs(report)):
        yield f"adds up the Slurm jobs {some(slurm_jobs, 6)}: --by run shows them apart"
    yield from (f"has a note: {note}" for note in report.notes if is_about_lost_records(note))


def render_jobs(jobs: Sequence[MergedJob], format: str, outlier_percent: float) -> str:
    """Several plain jobs are first summed up in a table."""
    plain = [job for job in jobs if job.report.job.kind == "job"]
    table = group_table(plain, "job") if plain[1:] and format in ("text", "html") else None
    reports = [explain_job(job) for job in jobs]
    return render(reports, format, outlier_percent=outlier_percent, table=table)


def render_groups(
    jobs: Sequence[MergedJob], table: GroupTable, format: str, outlier_percent: float
) -> str:
    """Only the table, but for JSON, which also holds the jobs."""
    if format == "csv":
        return groups_as_csv(table)
    reports = [explain_job(job) for job in jobs] if format == "json" else []
    return render(reports, format, outlier_percent=outlier_percent, table=table)


def render(
    reports: Sequence[Report],
    format: str,
    *,
    outlier_percent: float = Settings.outlier_percent,
    table: GroupTable | None = None,
) -> str:
    format = parse_format(format)
    if format == "csv":
        return as_csv(reports)
    if format == "dcgmi":
        return as_dcgmi(reports)
    rankings = rank(reports, outlier_percent)
    if format == "json":
        document = {
            "format_version": FORMAT_VERSION,
            "simulated": any(report.simulated for report in reports),
            "jobs": [{"format_version": FORMAT_VERSION, **attributes(each)} for each in reports],
            "rankings": rankings,
        }
        if table:
            document |= {
                "by": table.by,
                "groups": table.groups,
                "total": table.total,
            }
        # Indenting takes the slow, pure-Python encoder, and nobody reads a large job's JSON.
        small = sum(len(report.gpus) for report in reports) <= 256
        return encoded_text(document, ("series",), 2 if small else None) + "\n"
    return (as_html if format == "html" else as_text)(reports, rankings, table)

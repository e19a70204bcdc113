"""What run-stress, bench, diag and gis share: their options, and how a run ends."""

from pathlib import Path
from typing import Annotated

import typer

from gisagent.cli.job_options import output_option
from gisagent.cli.options import CACHE, NODE
from gisagent.cli.output import keep_exit_code, print_json, say, warn
from gisagent.model.report import Report
from gisagent.reports.render import render
from gisagent.reports.text import job_text
from gisagent.util.files import replace_file

SETTINGS = (
    *NODE,
    *CACHE,
    "interval",
    "dcgm_group",
    "engine",
    "python",
    "outlier_percent",
    "fail_on_thermal_slowdown",
    "socket",
)


def text_option(flag: str, metavar: str, text: str) -> object:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


Output = Annotated[str | None, output_option("Folder for the record, the reports and the CSV.")]
JobId = Annotated[
    str | None, text_option("--id", "ID", "The run's ID (default: the Slurm job's, or a new one).")
]
Size = Annotated[
    str | None,
    text_option("--size", "N", "Make torch multiply N x N matrices (default: automatic)."),
]
_PULSE = (
    "Swing all cards together between idle and full load. "
    "Warning: this can trip a weak power supply, and switch the node off."
)
Pulse = Annotated[bool, typer.Option("--pulse", help=_PULSE)]
Fp16 = Annotated[bool, typer.Option("--fp16", help="The same as --dtype fp16.")]


def present(report: Report, record: Path | None, save: bool, as_json: bool) -> None:
    """Print the report, and ``save`` it beside its record. Neither can alter the verdict."""
    keep_exit_code()
    if save and record:
        try:
            replace_file(record.with_suffix(".txt"), render([report], "text"))
            replace_file(record.with_suffix(".html"), render([report], "html"))
            say("note", f"the report is {record.with_suffix('.html')}")
        except OSError as error:
            warn(f"cannot save the report: {error}. Check the folder's free space.")
    if as_json:
        print_json(report.to_json())
    else:
        # The sections for each GPU would push the verdict off the screen.
        details = any(gpu.dcgm for gpu in report.gpus)
        print(job_text(report, details=details).rstrip("\n"))
        print(f"\nVerdict: {report.verdict.result if report.verdict else 'inconclusive'}")

"""gisagent bench"""

import typer

from gisagent.cli.job_options import GroupName, output_folder
from gisagent.cli.options import Json, options
from gisagent.cli.output import say, warn
from gisagent.cli.stress import common
from gisagent.mapping.selector import Selector
from gisagent.settings import Settings
from gisagent.stress.bench import run_bench
from gisagent.stress.session import Session, plan_run
from gisagent.stress.verdict import exit_code


@options(*common.SETTINGS)
def command(
    settings: Settings,
    selector: Selector,
    output: common.Output = None,
    job_id: common.JobId = None,
    dcgm_group_name: GroupName = None,
    as_json: Json = False,
) -> None:
    """Measure compute, memory and link speeds."""
    recording = plan_run(
        "bench", settings, selector, output_folder(output), job_id, dcgm_group_name
    )
    with Session(recording, warn).open() as session:
        report = run_bench(session, lambda step: say("bench", step))
        common.present(report, session.recorder.path, output is not None, as_json)
    raise typer.Exit(exit_code(report.verdict))

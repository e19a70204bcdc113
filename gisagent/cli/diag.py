"""gisagent diag"""

from dataclasses import replace
from typing import Annotated

import typer

from gisagent.cli.job_options import GroupName, output_folder
from gisagent.cli.options import EXPECTATIONS, Json, options
from gisagent.cli.output import warn
from gisagent.cli.stress import common
from gisagent.cli.stress.common import text_option
from gisagent.cli.stress.steps import open_steps
from gisagent.diagnose.diag import Diag
from gisagent.diagnose.levels import parse_level
from gisagent.health.check import check_health
from gisagent.mapping.selector import Selector
from gisagent.settings import Settings
from gisagent.stress.plan import parse_plan
from gisagent.stress.session import Session, plan_run
from gisagent.stress.verdict import exit_code
from gisagent.util.threads import in_background

_LEVELS = "1: quick, safe beside jobs. 2: between jobs. 3: after a repair. 4: new hardware."


@options(*(name for name in common.SETTINGS if name != "engine"), *EXPECTATIONS)
def command(
    settings: Settings,
    selector: Selector,
    level: Annotated[str, typer.Option("--level", "-r", metavar="1..4", help=_LEVELS)] = "2",
    duration: Annotated[
        str | None, text_option("--duration", "TIME", "Length of the full load (30m at level 4).")
    ] = None,
    pulse: common.Pulse = False,
    dcgm_diag: Annotated[
        bool, typer.Option("--dcgm-diag", help="Also run DCGM's own diagnostic at this level.")
    ] = False,
    output: common.Output = None,
    job_id: common.JobId = None,
    dcgm_group_name: GroupName = None,
    as_json: Json = False,
) -> None:
    """Accept or reject GPUs, and say what to do with each.

    Exits 0 if every GPU passed, 1 if any failed, and else 3 if any is inconclusive.
    """
    seconds = None if duration is None else parse_plan(duration=duration).duration
    chosen = parse_level(level, seconds, pulse)
    settings = replace(settings, engine="auto" if chosen.thorough else "builtin")
    recording = plan_run("diag", settings, selector, output_folder(output), job_id, dcgm_group_name)
    health = in_background(lambda: check_health(settings, None, clear=False, warn=warn))
    with Session(recording, warn, only_looks=not chosen.load).open() as session:
        with open_steps(chosen.seconds) as show:
            report = Diag(session, chosen, show, warn).run(health.result, dcgm_diag)
        common.present(report, session.recorder.path, output is not None, as_json)
    raise typer.Exit(exit_code(report.verdict))

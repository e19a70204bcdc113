"""gisagent run-stress"""

import contextlib
from typing import Annotated

import typer

from gisagent.cli.job_options import GroupName, output_folder
from gisagent.cli.options import Json, options
from gisagent.cli.output import warn
from gisagent.cli.stress import common
from gisagent.cli.stress.common import text_option
from gisagent.cli.stress.view import open_view
from gisagent.mapping.selector import Selector
from gisagent.settings import Settings
from gisagent.stress.growing_files import ReadingsCsv
from gisagent.stress.plan import DTYPES, INJECTABLE, parse_plan
from gisagent.stress.runner import run_stress
from gisagent.stress.session import Session, plan_run
from gisagent.stress.verdict import exit_code
from gisagent.stress.worker.builtin.units import UNITS

Text = str | None
_FAULTS = ", ".join((*INJECTABLE, "sm:N:UNIT"))


@options(*common.SETTINGS)
def command(
    settings: Settings,
    selector: Selector,
    duration: Annotated[
        Text, text_option("--duration", "TIME", "90, 10m, 1.5h; 0 runs until Ctrl-C (60s).")
    ] = None,
    units: Annotated[
        Text, text_option("--units", "LIST", f"Test only these units: {', '.join(UNITS)}.")
    ] = None,
    dtype: Annotated[
        Text, text_option("--dtype", "TYPE", f"For torch: {', '.join(DTYPES)} (the hardest).")
    ] = None,
    fp16: common.Fp16 = False,
    size: common.Size = None,
    memory: Annotated[
        Text, text_option("--memory", "AMOUNT", "Memory to test: 50% of the free, or 8G (90%).")
    ] = None,
    memory_time: Annotated[
        Text, text_option("--memory-time", "N", "Percent of the time for the memory test (0.5).")
    ] = None,
    util: Annotated[Text, text_option("--util", "N", "Hold this utilization, in percent.")] = None,
    power: Annotated[Text, text_option("--power", "WATTS", "Hold this power.")] = None,
    pulse: common.Pulse = False,
    max_temp: Annotated[
        Text, text_option("--max-temp", "C", "Stop a card that gets this hot (its own limit).")
    ] = None,
    inject_fault: Annotated[
        Text, text_option("--inject-fault", "KIND", f"Inject a fault, to test the test: {_FAULTS}.")
    ] = None,
    seed: Annotated[
        Text, text_option("--seed", "N", "Repeat the work that gave a wrong result.")
    ] = None,
    output: common.Output = None,
    job_id: common.JobId = None,
    dcgm_group_name: GroupName = None,
    as_json: Json = False,
) -> None:
    """Load GPUs with checked work, and give a verdict.

    Exits 0 if every GPU passed, 1 if any failed, and else 3 if any is inconclusive.
    """
    plan = parse_plan(
        duration=duration,
        dtype=dtype,
        fp16=fp16,
        size=size,
        memory=memory,
        memory_time=memory_time,
        util=util,
        power=power,
        max_temp=max_temp,
        inject_fault=inject_fault,
        units=units,
        seed=seed,
        pulse=pulse,
    )
    recording = plan_run(
        "stress", settings, selector, output_folder(output), job_id, dcgm_group_name
    )
    with Session(recording, warn, plan).open() as session:
        record = session.recorder.path
        with contextlib.ExitStack() as stack:
            watchers = [stack.enter_context(open_view(settings.interval))]
            if output and record:
                readings = ReadingsCsv(record.with_suffix(".csv"), warn, settings.interval)
                watchers.append(stack.enter_context(readings).add)
            report = run_stress(session, plan, watchers)
        common.present(report, record, output is not None, as_json)
    raise typer.Exit(exit_code(report.verdict))

"""The `gis` command: the options of gis.py, implemented with `run-stress` and `list`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from gisagent.cli.help import Command, Version
from gisagent.cli.map_table import map_table
from gisagent.cli.options import options
from gisagent.cli.output import keep_exit_code, say, warn
from gisagent.cli.stress import common
from gisagent.cli.stress.common import text_option
from gisagent.cli.stress.extras import gather
from gisagent.cli.stress.view import Lines, open_view
from gisagent.mapping.select import require_driver
from gisagent.mapping.selector import Selector
from gisagent.model.gpu_map import GpuMap
from gisagent.node.node import Node
from gisagent.reports.render import render
from gisagent.settings import Settings
from gisagent.stress.bench import run_bench
from gisagent.stress.growing_files import GisCsv, GrowingFile, gis_time
from gisagent.stress.plan import LoadPlan, parse_plan
from gisagent.stress.runner import run_stress
from gisagent.stress.session import Session, plan_run
from gisagent.stress.verdict import exit_code
from gisagent.util.errors import UsageError

SELECTORS = ("--cuda", "--pytorch", "--nvidia-smi", "--pci")
Text = str | None
Values = list[str] | None

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


class SpacedValues(Command):
    """Reads `--cuda 0 1` as `--cuda 0 --cuda 1`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        flag = None
        for word in args:
            if word.startswith("-"):
                flag = word.partition("=")[0]
            elif flag in SELECTORS and spread[-1] != flag:
                spread.append(flag)
            spread.append(word)
        return super().parse_args(ctx, spread)


@app.command(cls=SpacedValues, context_settings={"help_option_names": ["-h", "--help"]})
@options(*common.SETTINGS)
def command(
    settings: Settings,
    show_list: Annotated[bool, typer.Option("--list", help="Show the GPUs, and exit.")] = False,
    cuda: Annotated[Values, text_option("--cuda", "N...", "Select by NVML index.")] = None,
    pytorch: Annotated[Values, text_option("--pytorch", "N...", "Select by torch index.")] = None,
    nvidia_smi: Annotated[
        Values, text_option("--nvidia-smi", "N...", "Select by nvidia-smi index.")
    ] = None,
    pci: Annotated[Values, text_option("--pci", "BUS...", "Select by PCI bus ID.")] = None,
    size: common.Size = None,
    fp16: common.Fp16 = False,
    util: Annotated[str, text_option("--util", "N", "Hold this utilization (95).")] = "95",
    duration: Annotated[str, text_option("--duration", "TIME", "Stop after this time.")] = "0",
    detection_duration: Annotated[
        Text, text_option("--detection-duration", "S", "No effect: the driver is asked instead.")
    ] = None,
    detailed_benchmark: Annotated[
        bool, typer.Option("--detailed-benchmark", help="Show a full benchmark report first.")
    ] = False,
    version: Version = False,
) -> None:
    """Stress all GPUs, or those selected, until Ctrl-C."""
    typed = {"nvml": cuda, "torch": pytorch, "nvidia_smi": nvidia_smi, "bus_id": pci}
    try:
        selector = Selector.parse({kind: values or () for kind, values in typed.items()})
    except UsageError as error:
        raise UsageError(str(error).replace("--nvml", "--cuda", 1)) from None
    plan = parse_plan(duration=duration, size=size, fp16=fp16, util=util)
    if show_list:
        raise typer.Exit(_list(settings, detailed_benchmark))
    raise typer.Exit(_stress(settings, selector, plan, detailed_benchmark))


def _list(settings: Settings, detailed: bool) -> int:
    with Node(settings) as node:
        table = map_table(node.map())
        keep_exit_code()
        print(table)
        require_driver(node.map())
        extras = gather(node, verify=False, benchmark=True)
    print(f"\n{extras.text}")
    if detailed and extras.benchmark:
        print("\n" + render([extras.benchmark], "text").rstrip("\n"))
    # The listing succeeds even if no benchmark could run, but a faulty card must fail.
    return 1 if extras.exit_code == 1 else 0


def _stress(settings: Settings, selector: Selector, plan: LoadPlan, benchmark_first: bool) -> int:
    if benchmark_first:
        with Session(plan_run("bench", settings, selector), warn).open() as session:
            before = run_bench(session, lambda step: say("bench", step))
            common.present(before, None, save=False, as_json=False)
        if session.signal or exit_code(before.verdict) == 1:
            return exit_code(before.verdict)

    stamp = time.strftime("%Y%m%d_%H%M%S")
    with contextlib.ExitStack() as stack:
        recording = plan_run("stress", settings, selector)
        session = stack.enter_context(Session(recording, warn, plan).open())
        _note_cuda_numbering(session.first.map, selector)
        log = stack.enter_context(GrowingFile(Path(f"gpu_stress_test_{stamp}.log"), warn))
        temperatures = GisCsv(
            Path(f"gpu_temps_{stamp}.csv"), warn, settings.interval, session.first.map
        )
        stack.enter_context(temperatures)
        lines = Lines(
            settings.interval, lambda line: log.write(f"[{gis_time(time.time())}] {line}\n")
        )
        with open_view(settings.interval) as view:
            report = run_stress(session, plan, [view, lines.add, temperatures.add])
        log.write("\n" + render([report], "text"))
        if written := [str(file.path) for file in (log, temperatures) if file.growing]:
            say("note", f"wrote {' and '.join(written)}")
        common.present(report, None, save=False, as_json=False)
    return exit_code(report.verdict)


def _note_cuda_numbering(gpu_map: GpuMap, selector: Selector) -> None:
    for gpu in gpu_map:
        nvml, cuda = gpu.index.nvml, gpu.index.cuda
        if ("nvml", nvml) in selector.items and cuda not in (None, nvml):
            say(
                "note",
                f"as in gis.py, --cuda {nvml} is NVML's index; CUDA and torch call it {cuda}.",
            )

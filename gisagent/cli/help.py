"""The layout of every command's help: its options in groups, then examples."""

from fnmatch import fnmatchcase
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from gisagent import __version__

_OWN = "Options"
# By the parameters' names. The first group that matches takes the option.
_GROUPS = {
    "Selecting GPUs": "select_* use_dcgm_group pin free min_free_memory wait",
    "Jobs and processes": (
        "process_metrics max_process_series job_retention max_job_records job_series_expiry "
        "kubernetes kubelet_socket publish_group"
    ),
    "In place of dcgm-exporter": (
        "dcgm_exporter_metrics collectors hostname_label no_hostname use_old_namespace "
        "hpc_job_mapping_dir address collect_interval host_engine"
    ),
    "DCGM": "dcgm_* group_name",
    "What this site expects": "expect_*",
    "Cache of the GPU numbers": "force_detection no_cache mapping_file",
    "Simulation": "simulate*",
    "General": "config state_dir socket node_name slurm_numbering log_format debug version help",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gisagent {__version__}")
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
]


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {t: [] for t in ("Arguments", _OWN, *_GROUPS)}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                groups["Arguments" if is_argument else _group(str(parameter.name))].append(row)
        for title, rows in groups.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(ctx, formatter)


class Group(TyperGroup):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(ctx, formatter)


def _group(name: str) -> str:
    for title, patterns in _GROUPS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return title
    return _OWN


def _write_examples(ctx: Any, formatter: Any) -> None:
    from gisagent.cli.examples import EXAMPLES

    with formatter.section("Examples"):
        for purpose, line in EXAMPLES[ctx.command_path]:
            formatter.write_text(f"# {purpose}")
            # Never wrapped, so that it can be pasted.
            formatter.write(f"{'':{formatter.current_indent}}{line}\n")

"""``gisagent serve``"""

import contextlib
import json
import os
import sys
import time
from typing import Annotated

import typer

from gisagent.cli.options import EXPECTATIONS, NODE, options
from gisagent.daemon.log import Level, Log
from gisagent.daemon.metrics.dcgm_exporter.variables import exporter_settings, milliseconds
from gisagent.settings import ROWS, Settings, load_settings
from gisagent.util.text import printable

_SETTINGS = (
    *("listen", "interval", "web_config_file", "textfile", "expose_names", "socket"),
    *("process_metrics", "max_process_series", "job_retention", "max_job_records"),
    *("job_series_expiry", "kubernetes", "kubelet_socket", "publish_group"),
    *("dcgm_group", "dcgm_profiling", "node_name", "log_format", "debug", *NODE),
    *("dcgm_exporter_metrics", "collectors", "hostname_label", "no_hostname"),
    *("use_old_namespace", "hpc_job_mapping_dir", *EXPECTATIONS),
)
_EXPORTER_FLAGS = {
    "collectors": "-f",
    "kubernetes": "-k",
    "no_hostname": "-n",
    "use_old_namespace": "-o",
    "kubelet_socket": "--pod-resources-kubelet-socket",
}

Address = Annotated[
    str | None,
    typer.Option("--address", "-a", metavar="HOST:PORT", help="dcgm-exporter's --listen."),
]
Milliseconds = Annotated[
    str | None,
    typer.Option("--collect-interval", "-c", metavar="MS", help="dcgm-exporter's --interval."),
]
Engine = Annotated[
    str | None,
    typer.Option(
        "--remote-hostengine-info", "-r", metavar="ENGINE", help="dcgm-exporter's --dcgm-host."
    ),
]


@options(*_SETTINGS, aliases=_EXPORTER_FLAGS)
def command(
    settings: Settings,
    context: typer.Context,
    address: Address = None,
    collect_interval: Milliseconds = None,
    host_engine: Engine = None,
) -> None:
    """Serve the map, readings, health and jobs to Prometheus, and as JSON and a status page."""
    from gisagent.daemon.serve import serve

    interval = collect_interval and milliseconds(collect_interval, "--collect-interval")
    given = {"listen": address, "interval": interval, "dcgm_host": host_engine, **_given(context)}
    flags = {name: value for name, value in given.items() if value is not None}
    warnings: list[str] = []
    drop_in = settings.dcgm_exporter_metrics or settings.collectors
    if drop_in or os.environ.get("DCGM_EXPORTER_COLLECTORS"):
        flags = {**exporter_settings(os.environ, warnings.append), **flags}
    settings = load_settings(flags)
    log = _logger(settings)
    for warning in warnings:
        log("warning", warning)
    serve(settings, log)


def _given(context: typer.Context) -> dict[str, object]:
    return {name: v for name, v in context.params.items() if name in ROWS and v is not None}


def _logger(settings: Settings) -> Log:
    def log(level: Level, message: str) -> None:
        if sys.stderr is None or (level == "debug" and not settings.debug):
            return
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        if settings.log_format == "json":
            line = json.dumps({"time": now, "level": level, "message": message})
        else:
            line = f"{now} {level}: {printable(message)}"
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"{line}\n")

    return log

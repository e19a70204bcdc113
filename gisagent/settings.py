"""Every setting, one row each: a flag, else a GISAGENT_* variable, else the config file."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from gisagent.util import parsers as parse
from gisagent.util.errors import UsageError
from gisagent.util.text import printable, quoted, read_text, suggestion

MAX_CONFIG_BYTES = 64 * 1024
SYSTEM_STATE_DIR = Path("/var/lib/gisagent")


def _row(default: object, parser: Callable[[str], object], text: str, metavar: str = "") -> Any:
    return field(default=default, metadata={"parse": parser, "help": text, "metavar": metavar})


def _switch(text: str) -> Any:
    return _row(False, parse.boolean, text)


def _path(text: str, metavar: str = "FILE") -> Any:
    return _row(None, parse.path, text, metavar)


# fmt: off
@dataclass(frozen=True)
class Settings:
    config: Path | None = _path("TOML file of settings.")
    simulate: bool = _switch("Use a simulated node instead of this one.")
    simulate_node: str | None = _row(
        None, str, "Simulate this node: workstation, server, mig, slurm, h100, b200, or a file.",
        "NAME|FILE")
    simulate_visible: str | None = _row(
        None, str, "Device minors that a simulated process may open, or 'all'.", "MINORS")
    node_name: str | None = _row(
        None, str, "This node's name (default: NODE_NAME, SLURMD_NODENAME, the host name).", "NAME")
    state_dir: Path | None = _path("Folder for the cache and for job records.", "DIR")
    socket: Path | None = _path("The daemon's control socket.", "PATH")
    interval: float = _row(1.0, parse.seconds(0.01, 3_600), "Time between readings (1s).", "TIME")
    slurm_numbering: str | None = _row(
        None, parse.choice("nvml", "minor"), "The order that Slurm's GPU indices follow here.",
        "nvml|minor")

    force_detection: bool = _switch("Ask every source again, and refresh the cache.")
    no_cache: bool = _switch("Neither read nor write the cache.")
    mapping_file: Path | None = _path("Keep the cache in this file.")

    dcgm_host: str = _row(
        "auto", parse.dcgm_host, "auto, off, embedded, HOST[:PORT] or unix://PATH.", "ENGINE")
    dcgm_bindings: Path | None = _path("Folder that holds pydcgm.py.", "DIR")
    dcgm_group: bool = _switch("Wrap the work in a DCGM group and DCGM job statistics.")
    dcgm_max_keep: float = _row(
        86_400.0, parse.seconds(3_600), "Longest that DCGM keeps a job's samples (24h).", "TIME")
    dcgm_profiling: bool = _switch("Read DCGM's profiling fields, which can lock out Nsight.")

    engine: str = _row(
        "auto", parse.choice("auto", "builtin", "torch"),
        "What makes the load. auto: the builtin engine, and torch too if it is there.",
        "auto|builtin|torch")
    python: Path | None = _path("Interpreter whose torch runs the worker.", "PATH")
    outlier_percent: float = _row(
        10.0, parse.number(0, 100, "%"), "Fail a card this far below its model's median (10).", "N")
    fail_on_thermal_slowdown: bool = _switch("Let software thermal slowdown fail a card.")

    expect_gpus: int | None = _row(None, parse.count, "Fewer cards than this is a failure.", "N")
    expect_nvlinks: int | None = _row(
        None, parse.count, "Fewer NVLinks up on a card is a failure; 0 allows any.", "N")
    expect_pcie_width: int | None = _row(
        None, parse.count, "Fewer PCIe lanes than this is a failure.", "LANES")
    expect_pcie_generation: int | None = _row(
        None, parse.count, "An older PCIe generation than this is a failure.", "N")
    expect_power_limit: float | None = _row(
        None, parse.number(0, 5_000, "w"), "A lower power limit than this is a failure.", "WATTS")
    expect_driver: str | None = _row(
        None, parse.version, "Another driver version or branch than this is a failure.", "VERSION")
    expect_vbios: str | None = _row(
        None, parse.version, "Another VBIOS than this is a failure.", "VERSION")

    listen: str | None = _row(None, str, "Address to serve on (127.0.0.1:9490).", "HOST:PORT")
    web_config_file: Path | None = _path("Prometheus-style file for TLS and basic auth.")
    textfile: Path | None = _path("Also write the metrics here, for node_exporter.")
    expose_names: bool = _switch("Show user, job and process names to anyone who can connect.")
    process_metrics: bool = _switch("Export a series for each GPU process.")
    max_process_series: int = _row(
        1_000, parse.count, "Most processes that are exported (1000).", "N")
    job_retention: float = _row(
        30 * 86_400.0, parse.seconds(1), "How long the state folder keeps records (30d).", "TIME")
    max_job_records: int = _row(10_000, parse.count, "Most job records kept (10000).", "N")
    job_series_expiry: float = _row(
        300.0, parse.seconds(0), "How long an ended job's series stay (5m).", "TIME")
    publish_group: str | None = _row(
        None, str, "Unix group that may publish stress results to the daemon.", "GROUP")
    kubernetes: bool = _switch("Ask the kubelet which pod holds each GPU.")
    kubelet_socket: Path | None = _path("The kubelet's pod-resources socket.", "PATH")
    log_format: str | None = _row(None, parse.choice("text", "json"), "Log format.", "text|json")
    debug: bool = _switch("Log more.")

    dcgm_exporter_metrics: bool = _switch("Also serve dcgm-exporter's metrics.")
    collectors: Path | None = _path("dcgm-exporter's CSV of fields to serve.", "CSV")
    hostname_label: str = _row(
        "hostname", parse.exactly("hostname", "Hostname", "both"),
        "Spelling of dcgm-exporter's host label.", "hostname|Hostname|both")
    no_hostname: bool = _switch("Leave out dcgm-exporter's host label.")
    use_old_namespace: bool = _switch("Use dcgm-exporter's old label names.")
    hpc_job_mapping_dir: Path | None = _path("dcgm-exporter's job-mapping folder.", "DIR")
    # fmt: on

    @property
    def simulated(self) -> bool:
        return self.simulate or self.simulate_node is not None

    @property
    def host(self) -> str:
        named = self.node_name or os.environ.get("NODE_NAME") or os.environ.get("SLURMD_NODENAME")
        return named or os.uname().nodename

    @property
    def state_folder(self) -> Path:
        """This host's own folder, apart for each simulated node. It may not exist yet."""
        folder = (self.state_dir or _default_state_dir()) / _file_name(self.host)
        if self.simulated:
            node = Path(self.simulate_node or "workstation").name.strip().lower()
            return folder / "simulated" / _file_name(node)
        return folder


ROWS = {row.name: row for row in fields(Settings)}


def load_settings(flags: Mapping[str, object] | None = None) -> Settings:
    """Join the three origins. A flag that is None was not given."""
    given = {
        name: _parsed(name, value, f"--{name.replace('_', '-')}")
        for name, value in (flags or {}).items()
        if value is not None
    }
    variables = {
        name: _parsed(name, value, variable)
        for name in ROWS.keys() - given.keys()
        if (value := os.environ.get(variable := f"GISAGENT_{name.upper()}", "")).strip()
    }
    config = given.get("config") or variables.get("config")
    values = {**(_read_config(config) if config else {}), **variables, **given}
    if given.get("simulate") is False:
        values.pop("simulate_node", None)
    return Settings(**values)


def _parsed(name: str, value: object, origin: str) -> Any:
    try:
        return ROWS[name].metadata["parse"](str(value).strip())
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None


def _read_config(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    shown = printable(str(path))
    # A line pasted from a web page may hold no-break spaces.
    text = read_text(path, "config file", MAX_CONFIG_BYTES).replace("\xa0", " ")
    # The TOML parser takes quadratic time and memory over a long dotted key.
    if any(line.count(".") > 100 for line in text.split("\n")):
        raise UsageError(f"{shown} has a line with over 100 dots. Write plain key = value lines.")
    try:
        table = tomllib.loads(text, parse_float=_as_typed)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f'{shown} is not TOML: {error}. Write lines such as interval = "1s".'
        ) from None
    if str(table.pop("format_version", 1)) not in ("1", "1.0"):
        raise UsageError(f"{shown} is not of format_version 1. Upgrade gisagent to read it.")
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = re.sub(r"[-\s]", "_", key.strip().lower())
        if isinstance(value, dict | list):
            raise UsageError(
                f"{shown}: {quoted(key)} is a table or a list. Write plain key = value lines."
            )
        if name not in ROWS or name == "config":
            hint = suggestion(name, ROWS.keys() - {"config"})
            raise UsageError(f"{shown}: there is no setting {quoted(key)}. {hint}")
        if name in values:
            raise UsageError(f"{shown}: {name} is set twice. Keep one line.")
        values[name] = _parsed(name, value, f"{shown}: {name}")
    return values


def _as_typed(number: str) -> str | float:
    """As a number, the version in ``expect_driver = 560.70`` would lose its last digit."""
    return number if re.fullmatch(r"[0-9]+\.[0-9]+", number) else float(number)


def _default_state_dir() -> Path:
    folders = os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")
    # For a user without a home, "~" stays as it is, and would be made in the working folder.
    own = next(filter(os.path.isabs, folders), None)
    return Path(own, "gisagent") if own and os.geteuid() != 0 else SYSTEM_STATE_DIR


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", text, flags=re.ASCII)[:100] or "_"

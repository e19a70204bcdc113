"""What a release keeps for good: its public interface, and the files that users stored with it."""

import dataclasses
import inspect
import json
import os
import shutil
import tarfile
import typing

import pytest
import typer

import gisagent
from gisagent.cli import gis
from gisagent.cli.main import COMMANDS, build_app
from gisagent.daemon.published import Published
from gisagent.health.history.card import public_json
from gisagent.health.history.store import read_history
from gisagent.health.memory_file import MemoryFile
from gisagent.jobs.requests import Stop
from gisagent.jobs.track import TrackedJob
from gisagent.model.gpu_map import Conflict
from gisagent.model.health import Problem
from gisagent.model.report import Report
from gisagent.reports.groups import Group
from gisagent.reports.interactive import JobReport, JobReports
from gisagent.reports.ranking import Ranking
from gisagent.reports.spreadsheet import COLUMNS, GROUP_COLUMNS
from gisagent.settings import ROWS, load_settings
from gisagent.util.typed_json import decode, encode
from tests.daemon.metrics_page import METRICS
from tests.daemon.running import Daemon
from tests.records.test_files import assert_kept
from tests.support import DATA, eventually

PINNED = DATA / "public-interface.txt"
RECORD = DATA / "format1/record-job.json"
ADDITIONS = DATA / "format1-additions"
ROUTES = ("/", "/metrics", "/health", "/ready")
JSON_ROUTES = ("/api/v1/gpus", "/api/v1/readings", "/api/v1/jobs")


def flags(command, path):
    yield f"command {path}"
    for parameter in command.params:
        yield from (f"flag {path} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for name, child in getattr(command, "commands", {}).items():
        yield from flags(child, f"{path} {name}")


def json_keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from json_keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'UUID' if key.startswith(('GPU-', 'MIG-')) else key}"
            yield f"json {inner}"
            yield from json_keys(item, inner)


def value_keys(kind, path):
    """A report's attributes, which are also its JSON keys, down to the rarest."""
    if dataclasses.is_dataclass(kind):
        for name, inner in typing.get_type_hints(kind).items():
            yield f"{path}.{name}"
            yield from value_keys(inner, f"{path}.{name}")
    for argument in typing.get_args(kind):
        yield from value_keys(argument, path)


def python_names():
    for name in gisagent.__all__:
        yield f"python gisagent.{name}"
        value = getattr(gisagent, name)
        if inspect.isfunction(value):
            parameters = inspect.signature(value).parameters
            yield from (f"python gisagent.{name}({parameter})" for parameter in parameters)
    for kind in (gisagent.Gpu, gisagent.GpuMap):
        names = (field.name for field in dataclasses.fields(kind))
        yield from (f"python {kind.__name__}.{name}" for name in names)
    for kind in (TrackedJob, JobReport, JobReports):
        for name, value in vars(kind).items():
            if name[0] != "_":
                yield (method := f"python {kind.__name__}.{name}")
                if inspect.isfunction(value):
                    _, *parameters = inspect.signature(value).parameters
                    yield from (f"{method}({parameter})" for parameter in parameters)
    for per in ("run", "sample"):
        yield from (f"python rows({per}) {key}" for key in gisagent.load(RECORD).rows(per)[0])
    phases = gisagent.load(ADDITIONS / "record-phases.json")
    for per, rows in (("phase", phases.rows("phase")), ("by", phases.rows(by="job"))):
        yield from (f"python rows({per}) {key}" for key in rows[0] if key != "label_lr")


def bundled(node, tmp_path):
    # This history has a failed run with no record, so the manifest says that it is missing.
    state = shutil.copytree(ADDITIONS / "state", tmp_path / "copy")
    assert node.run("history", "--state-dir", state, "--bundle", "bundle.tar.gz").returncode == 0
    with tarfile.open(tmp_path / "bundle.tar.gz") as archive:
        yield from (f"file {name}" for name in archive.getnames())
        manifest = json.load(archive.extractfile("gisagent-bundle/manifest.json"))
    yield from json_keys(manifest, "bundle manifest")


def served(node, tmp_path):
    daemon = Daemon(tmp_path / "log", "--listen", "127.0.0.1:0", "--interval", "0.1")
    try:
        daemon.wait_until_listening()
        eventually(lambda: "sm_activity_ratio" in str(daemon.json("/api/v1/readings")))
        yield from json_keys(node.json("job", "start", "pinned"), "job start")
        listing = node.json("job", "list")
        yield from json_keys({**listing, "jobs": [dict.fromkeys(listing["jobs"][0])]}, "job list")
        for route in (*ROUTES, *JSON_ROUTES, "/api/v1/jobs/pinned"):
            if eventually(lambda route=route: daemon.get(route).status == 200):
                yield f"route {route.replace('pinned', 'ID')}"
        for route in JSON_ROUTES:
            # A reading's name is pinned with its metric, and a job's keys with the report's.
            keys = json_keys(daemon.json(route), route)
            yield from (key for key in keys if key.count(".") <= 2 and "jobs[]." not in key)
        yield from (k for k in json_keys(node.json("history"), "history") if ".figures." not in k)
        for command in ("pause", "resume"):
            yield from json_keys(node.json(command), command)
    finally:
        daemon.stop()


@pytest.mark.torch
def test_nothing_public_disappears_and_nothing_new_goes_unlisted(simulate, tmp_path):
    node = simulate("mig")
    report = node.json("report", RECORD)
    benchmarked = json_keys(node.json("list", "--benchmark"), "list")
    series = node.run("report", RECORD, "--series").stdout.splitlines()[0].split(",")
    present = {
        *flags(typer.main.get_command(build_app(COMMANDS)), "gisagent"),
        *flags(typer.main.get_command(gis.app), "gis"),
        *(f"setting {name}" for name in ROWS),
        *(
            f"metric {name} {label}".strip()
            for name, m in METRICS.items()
            for label in ("", *m.labels)
        ),
        *python_names(),
        *value_keys(Report, "report Report"),
        *(f"json report.{key}" for key in report),
        *(f"json report.jobs[].{key}" for key in report["jobs"][0]),
        *value_keys(Ranking, "json report.rankings[]"),
        *(f"csv report {place:03} {column}" for place, column in enumerate(COLUMNS)),
        *(f"json report.{key}" for key in node.json("report", RECORD, "--by", "job")),
        *value_keys(Group, "json report.groups[]"),
        *(f"csv report --by {place:03} {column}" for place, column in enumerate(GROUP_COLUMNS)),
        *(f"csv report --series {column}" for column in series),
        *json_keys(node.json("list", "--verify"), "list"),
        # A benchmark's other keys are pinned with the report's.
        *(key for key in benchmarked if key.endswith((".benchmark", ".score"))),
        *value_keys(Conflict, "json list.conflicts[]"),
        *json_keys({**node.json("resolve", "--to", "uuid"), "gpus": []}, "resolve"),
        *json_keys(node.json("doctor"), "doctor"),
        *json_keys(node.json("health"), "health"),
        *value_keys(Problem, "json health.health.problems[]"),
        *value_keys(Problem, "json health.gpus[].health.problems[]"),
        *bundled(node, tmp_path),
        *served(node, tmp_path),
    }
    pinned = set(PINNED.read_text().splitlines())
    assert sorted(pinned - present) == [], "these were released, and must keep working"
    if os.environ.get("UPDATE_GOLDEN"):
        PINNED.write_text("".join(f"{line}\n" for line in sorted(present)))
    else:
        assert sorted(present - pinned) == [], "to release these, run with UPDATE_GOLDEN=1"


def test_a_config_of_format_1_opens_whole():
    settings = load_settings({"config": DATA / "format1/config.toml"})
    assert (settings.interval, settings.job_retention, settings.max_job_records) == (5, 604800, 500)
    assert (settings.listen, settings.slurm_numbering) == ("0.0.0.0:9490", "minor")
    assert (settings.expose_names, settings.hostname_label) == (True, "Hostname")
    assert str(settings.textfile) == "/var/lib/node_exporter/gisagent.prom"


def test_a_capture_of_format_1_opens_whole(simulate):
    import yaml

    path = DATA / "format1/capture.yaml"
    stored = yaml.safe_load(path.read_text())
    node = simulate(path)
    assert node.simulation.spec.driver_version == stored["driver_version"]
    assert [card.readings for card in node.cards] == [card["readings"] for card in stored["cards"]]
    listed = [
        (g["uuid"], g["bus_id"], g["name"], g["index"]["minor"]) for g in node.json("list")["gpus"]
    ]
    assert listed == [(c["uuid"], c["bus_id"], c["name"], c["minor"]) for c in stored["cards"]]


def test_a_health_file_of_format_1_opens_whole(node):
    file = MemoryFile(node.settings, pytest.fail)
    file.path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(ADDITIONS / "state/health.json", file.path)
    assert_kept(json.loads(file.path.read_text()), {"format_version": 1, **encode(file.load())})


def test_a_history_of_format_1_opens_whole():
    """Not through `gisagent history`, which will leave these events out after five years."""
    paths = sorted((ADDITIONS / "state/history").iterdir())
    assert len(paths) == 3
    for path in paths:
        stored, history = json.loads(path.read_text()), read_history(path)
        (shown,) = public_json([history], simulated=True)["gpus"]
        assert_kept({"uuid": stored["uuid"], **stored["identity"]}, shown)
        assert_kept(stored["events"], shown["events"])
        assert_kept(stored["unended"], encode(history.unended))


def test_published_diagnoses_of_format_1_open_whole():
    path = ADDITIONS / "state/published.json"
    tables = Published(path, lambda _, text: pytest.fail(text)).current()
    assert len(tables["diag_result"]) == 2
    assert_kept(json.loads(path.read_text()), {"format_version": 1, **tables})


def test_mail_that_waited_through_an_upgrade_opens_whole():
    stored = json.loads((ADDITIONS / "mail-job-stop.json").read_text())
    assert_kept(stored, encode(decode(Stop, stored)))

"""Under tight ulimits or a crowded PYTHONPATH the job runs as it would without us."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest

from gisagent.node import nvml
from gisagent.records.files import read_records
from gisagent.records.store import RecordStore
from gisagent.util.errors import UnavailableError
from tests.jobs.jobs_support import finished, records
from tests.support import DATA, GISAGENT, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tidy")]

SHOW = "cat /proc/$$/limits; env; exit 3"
# Until the first reading is on disk, or the warning that there will be none.
WAIT = "until [ -s errors ] || grep -qs energy gisagent-*.json; do sleep 0.1; done; "


def run(node, prefix, script, program=GISAGENT, env=None):
    """The job's warnings, once its output and exit code have proved the same as without us."""
    options = {"cwd": node.folder, "stdout": subprocess.PIPE, "timeout": 120}
    options["env"] = {**os.environ, **(env or {})}
    with open(node.folder / "errors", "w") as errors:
        line = [*prefix, *program, "job", "run", "--", "sh", "-c", script]
        wrapped = subprocess.run(line, stderr=errors, **options)
    plain = subprocess.run([*prefix, "sh", "-c", script], **options)
    assert (wrapped.returncode, wrapped.stdout) == (3, plain.stdout)
    said = (node.folder / "errors").read_text()
    assert "Traceback" not in said
    return said


def cards_read(node):
    return sum(gpu["energy_joules"] is not None for r in records(node.folder) for gpu in r["gpus"])


def test_sixteen_cards_are_read_in_one_gibibyte_of_address_space(simulate):
    node = simulate({"cards": [{"model": "h200"}] * 16})
    # As many arenas as glibc allows itself on 16 cores, and stacks as large as many sites set.
    limits = ["prlimit", f"--as={2**30}", f"--stack={2**26}:"]
    assert run(node, limits, WAIT + SHOW, env={"MALLOC_ARENA_MAX": "128"}) == ""
    finished(node.folder)
    assert cards_read(node) == 16


# With 4, Python itself cannot start in an environment that has setuptools.
@pytest.mark.parametrize("files", [5, 6, 8, 10, 12, 16])
def test_with_few_open_files_the_job_runs_and_is_recorded_or_warned_of(node, files):
    said = run(node, ["prlimit", f"--nofile={files}"], WAIT + SHOW)
    assert "ulimit -n" in said if said else cards_read(node) == 3


def test_a_low_soft_limit_of_open_files_costs_no_record(node):
    assert run(node, ["prlimit", "--nofile=8:"], WAIT + SHOW) == ""
    assert cards_read(node) == 3


@pytest.mark.rig
@pytest.mark.parametrize(("tasks", "children"), [(1, 0), (8, 3), (16, 7), (28, 13), (200, 63)])
def test_with_few_processes_the_job_keeps_half_and_is_recorded_or_warned_of(node, tasks, children):
    # Root is exempt from the limit. The capability lets the new user reach the test's files.
    user = ["setpriv", f"--reuid={3_000_000 + os.getpid() * 8 + tasks.bit_length()}"]
    user += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    script = WAIT + "sleep 0.3 & " * children + "wait; " + SHOW if children else "ulimit -p; exit 3"
    said = run(node, [*user, "prlimit", f"--nproc={tasks}"], script)
    assert "ulimit -u" in said if tasks < 32 else (said, cards_read(node)) == ("", 3)


def shadows(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / f"{name}.py").write_text(f"raise SystemExit('the job has its own {name}')\n")
    return str(folder)


@pytest.mark.parametrize("place", ["PYTHONPATH", "working folder"])
def test_the_jobs_own_modules_do_not_shadow_ours(node, place):
    folder = node.folder / "lib" if place == "PYTHONPATH" else node.folder
    path = shadows(folder, "typer", "click", "logging", "typing", "json", "queue", "random", "yaml")
    env = {"PYTHONPATH": path} if place == "PYTHONPATH" else {}
    assert run(node, [], WAIT + SHOW, env=env) == ""
    assert cards_read(node) == 3


def test_pythonpath_may_provide_gisagent_and_its_dependencies(node):
    target = node.folder / "target"
    shutil.copytree(ROOT / "gisagent", target / "gisagent")
    libraries = [entry for entry in sys.path if Path(entry).name.endswith("-packages")]
    path = [shadows(node.folder / "lib", "logging"), str(target), *libraries]
    bare = [sys.executable, "-S", "-m", "gisagent"]
    assert run(node, [], WAIT + SHOW, bare, {"PYTHONPATH": ":".join(path)}) == ""
    assert cards_read(node) == 3


def test_cards_that_do_not_fit_in_the_address_space_are_warned_of(simulate):
    node = simulate({"cards": [{"model": "h200"}] * 64})
    said = run(node, ["prlimit", f"--as={200 * 2**20}"], WAIT + SHOW)
    assert "readings are missing" in said
    assert "ulimit -v 204800" in said


def test_a_collector_that_runs_out_of_memory_is_at_fault_and_not_the_driver():
    survey = Future()
    survey.set_exception(UnavailableError("MemoryError: "))
    assert isinstance(nvml._fault(None, survey), nvml.CollectorFault)


def test_a_record_that_no_thread_can_write_is_warned_of_and_written_later(tmp_path, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    (report,) = read_records([DATA / "format1" / "record-job.json"], pytest.fail, series=True)
    warnings = []
    store = RecordStore(tmp_path, warnings.append)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        store.keep(report)
    assert "no thread can be started" in warnings[0]
    store.flush(60)
    assert len(records(tmp_path)) == 1

"""run-stress from the command line, on simulated nodes."""

import csv
import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from gisagent.jobs.identity import identify
from gisagent.jobs.plan import Plan
from gisagent.mapping.selector import Selector
from gisagent.node import control
from gisagent.simulator.dcgm.engine import HostEngine
from gisagent.stress.session import Session
from gisagent.util.errors import UnavailableError
from tests.stress.support import (
    ONE,
    TWO,
    by_uuid,
    codes,
    is_running,
    stress,
    under_load,
    workers_of,
)
from tests.support import eventually, gisagent

pytestmark = pytest.mark.torch


def test_a_sound_node_passes_and_leaves_its_record_reports_and_readings(node):
    done = node.run("run-stress", "--duration", "2", "--output", "out", "--interval", "0.5")
    assert done.returncode == 0, done.stderr
    assert "pass" in done.stdout.lower()
    assert "\x1b" not in done.stderr
    files = {path.suffix: path for path in (node.folder / "out").iterdir()}
    assert set(files) == {".json", ".txt", ".html", ".csv"}
    assert "<svg" in files[".html"].read_text()

    (report,) = node.json("report", "out")["jobs"]
    assert report["simulated"]
    assert report["verdict"]["result"] == "pass"
    assert set(by_uuid(report)) == {card.uuid for card in node.cards}
    for gpu in report["gpus"]:
        assert gpu["stress"]["products_checked"] > 0
        assert gpu["stress"]["memory_passes"] >= 3
        assert gpu["temperature_celsius"]["max"] > gpu["temperature_celsius"]["min"]
    rows = list(csv.DictReader(files[".csv"].read_text().splitlines()))
    assert {row["uuid"] for row in rows if row["state"] == "loading"} == set(by_uuid(report))


def test_the_dcgm_group_holds_just_the_selected_card_and_goes_after_sigterm(node):
    engine, card = HostEngine(node.simulation), node.cards[1]
    with under_load(node, "--torch", "0", "--dcgm-group", duration="1h") as run:
        assert [ids for _, ids in engine.groups().values()] == [[card.dcgm_id]]
        assert [bool(node.simulation.processes(each)) for each in node.cards] == [0, 1, 0]
        run.process.terminate()
        status, report = run.finish()
    assert (engine.groups(), engine.jobs()) == ({}, [])
    assert (status, report["verdict"]["result"]) == (3, "inconclusive")
    assert codes(report) <= {"interrupted", "no_work"}
    assert report["gpus"][0]["dcgm"] is not None


def test_the_report_names_the_serial_the_vbios_and_the_driver(simulate, quick_workers):
    card = {"model": "h200", "serial": "1650123", "vbios": "96.00.01"}
    node = simulate({"driver_version": "570.86.15", "cards": [card]})
    printed = node.run("run-stress", "--duration", "1", "--output", "out").stdout
    (gpu,) = node.json("report", "out")["jobs"][0]["gpus"]
    tested = [gpu["serial"], gpu["vbios"], gpu["driver_version"]]
    assert tested == ["1650123", "96.00.01", "570.86.15"]
    assert tested in [line.split()[-3:] for line in printed.splitlines()]


def test_without_dcgm_it_warns_once_and_records_through_nvml(simulate, quick_workers):
    status, report, said = stress(simulate(ONE), "--dcgm-group")
    assert (status, report["gpus"][0]["recorders"]) == (0, ["nvml"])
    assert len([line for line in said.splitlines() if line.startswith("warning")]) == 1


def test_ctrl_c_is_the_normal_end_of_an_endless_run(simulate):
    with under_load(simulate(ONE)) as run:
        run.wait_for("0:00:0[1-9]|0:00:[1-5]")
        run.process.send_signal(signal.SIGINT)
        status, report = run.finish()
    assert (status, report["verdict"]["result"]) == (0, "pass")


def test_workers_die_with_their_parent_even_when_hung(simulate):
    node = simulate(ONE)
    with under_load(node) as run:
        (worker,) = workers_of(run.process.pid)
        os.kill(worker, signal.SIGSTOP)
        run.process.kill()
    eventually(lambda: not is_running(worker))


@pytest.mark.case("S1")
@pytest.mark.parametrize("engine", ["auto", "builtin", "torch"])
def test_wrong_results_fail_their_own_card_and_exit_1(simulate, engine):
    faults = {"nan": "wrong_result", "repeat": "wrong_reference", "memory": "memory_error"}
    node = simulate({"cards": [{"model": "h200"}] * 4})
    for card, fault in zip(node.cards, faults, strict=False):
        node.simulation.inject("worker_fault", card.uuid, fault=fault)
    status, report, _ = stress(node, "--engine", engine)
    assert status == 1
    assert [codes(gpu) for gpu in report["gpus"]] == [*({c} for c in faults.values()), set()]
    assert all(reason["next_step"] for reason in report["verdict"]["reasons"])


def test_a_rehearsed_fault_fails_and_says_that_it_was_injected(simulate):
    status, report, said = stress(simulate(ONE), "--inject-fault", "flip")
    assert ": done" not in said
    assert (status, codes(report)) == (1, {"wrong_result"})
    assert "injected_fault" in codes(report, "warnings")


@pytest.mark.case("S2")
def test_cuda_that_cannot_start_is_inconclusive(simulate):
    node = simulate(ONE)
    node.simulation.inject("cuda_fails")
    status, report, _ = stress(node)
    assert (status, report["verdict"]["result"], codes(report)) == (3, "inconclusive", {"no_cuda"})


@pytest.mark.case("S3")
def test_a_fault_of_the_software_is_named_and_not_blamed_on_the_card(simulate):
    node = simulate({"cards": [{"model": "h200"}] * 4})
    faults = ("no-kernel", "no-fabric", "no-jit", "killed")
    for card, fault in zip(node.cards, faults, strict=True):
        node.simulation.inject("worker_fault", card.uuid, fault=fault)
    status, report, _ = stress(node)
    assert status == 3
    found = [{"no_kernel"}, {"fabric_manager"}, {"no_jit"}, {"worker_died"}]
    assert [*map(codes, report["gpus"])] == found


@pytest.mark.case("S4")
def test_a_card_that_dies_and_hangs_fails_while_the_other_finishes(simulate):
    node = simulate(TWO)
    dying, sound = (card.uuid for card in node.cards)
    node.simulation.inject("worker_fault", dying, fault="hang")
    with under_load(node, duration="3") as run:
        node.simulation.inject("lost", dying)
        status, report = run.finish()
    gpus = by_uuid(report)
    assert (status, gpus[sound]["verdict"]["result"]) == (1, "pass")
    assert gpus[sound]["stress"]["load_seconds"] >= 3
    assert "lost" in codes(gpus[dying])
    assert "hang" not in codes(gpus[dying])


@pytest.mark.case("S4")
def test_a_silent_hang_or_a_cuda_error_fails_and_the_run_still_ends(simulate):
    node = simulate(TWO)
    for card, fault in zip(node.cards, ("hang", "cuda-error"), strict=True):
        node.simulation.inject("worker_fault", card.uuid, fault=fault)
    status, report, _ = stress(node)
    assert (status, [*map(codes, report["gpus"])]) == (1, [{"hang"}, {"cuda_error"}])


@pytest.mark.parametrize(("fault", "status"), [(("--inject-fault", "nan"), 1), ((), 0)])
def test_output_that_cannot_be_written_leaves_the_exit_status_alone(simulate, fault, status):
    node = simulate(ONE)
    words = ("run-stress", "--duration", "0.5", *fault)
    with open("/dev/full", "w") as full, node.start(*words, stdout=full) as process:
        assert process.wait(180) == status


def test_a_closed_stdout_does_not_turn_a_pass_into_a_failure(node, quick_workers):
    with node.start("run-stress", "--duration", "0.2", preexec_fn=lambda: os.close(1)) as process:
        assert process.wait(180) == 0


def test_a_daemon_that_refused_the_progress_still_gets_the_verdict(node, monkeypatch):
    asked, warnings = [], []

    def refuse(_settings, op, **_):
        asked.append(op)
        raise UnavailableError("no answer in time")

    monkeypatch.setattr(control, "request", refuse)
    session = Session(Plan(node.settings, identify(kind="stress"), Selector()), warnings.append)
    for op in ("stress_progress", "stress_progress", "stress_result"):
        session.publish(op, {"GPU-0": {}})
    assert (asked, len(warnings)) == (["stress_progress", "stress_result"], 1)


@pytest.mark.parametrize("words", ["--engine torch", "--dtype bf16", "--fp16", "--size 64"])
def test_without_torch_what_needs_it_exits_3_and_says_how_to_get_it(node, no_torch, words):
    done = node.run("run-stress", *words.split())
    assert done.returncode == 3
    assert sys.executable in done.stderr
    assert re.search(r"pip install (--python \S+ )?torch`", done.stderr)


def test_a_torch_that_does_not_start_leaves_the_builtin_engine_and_a_warning(simulate, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    broken = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    status, report, _ = stress(simulate(ONE), env=broken)
    assert (status, codes(report, "warnings")) == (0, {"no_products"})
    assert "libcudnn" in report["verdict"]["warnings"][0]["message"]
    assert report["gpus"][0]["stress"]["load_seconds"] >= 1


@pytest.mark.parametrize(
    ("call", "error", "status", "code"),
    [
        ("mm", "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED", 0, "no_products"),
        ("mm", "CUDA error: uncorrectable ECC error encountered", 1, "cuda_error"),
        ("manual_seed", "CUDA error: unknown error", 3, "no_cuda"),
        ("manual_seed", "Torch not compiled with CUDA enabled", 0, "no_products"),
    ],
)
def test_an_optional_torchs_error_passes_only_if_it_is_the_softwares(
    simulate, tmp_path, call, error, status, code
):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'worker' in sys.orig_argv[1]:\n"
        "    import torch\n"
        f"    def fail(*_, **__): raise RuntimeError({error!r})\n"
        f"    torch.{call} = fail\n"
    )
    ended, report, _ = stress(
        simulate(ONE), env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    )
    assert (ended, codes(report) | codes(report, "warnings")) == (status, {code})


def test_an_import_that_freezes_the_worker_is_not_taken_for_a_hung_card(
    simulate, tmp_path, monkeypatch
):
    frozen = tmp_path / "frozen"
    # As dlopen does, PyDLL keeps the interpreter's lock.
    (tmp_path / "torch.py").write_text(
        f"import ctypes; open({str(frozen)!r}, 'w'); ctypes.PyDLL(None).sleep(600)"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    with under_load(simulate(ONE)) as run:
        eventually(frozen.exists)
        run.process.send_signal(signal.SIGINT)
        status, report = run.finish()
    assert status == 3
    assert codes(report) <= {"interrupted", "no_work"}


def test_python_names_the_workers_interpreter(simulate, tmp_path):
    node = simulate(ONE)
    python = tmp_path / "site python"
    python.write_text(f'#!/bin/sh\nprintf "Welcome"\nexec {sys.executable} -I -S "$@"\n')
    python.chmod(0o755)
    status, report, _ = stress(node, "--python", "./site python")
    assert (status, codes(report)) == (3, {"no_torch"})
    assert sys.executable in report["verdict"]["reasons"][0]["next_step"]


def test_a_terminal_gets_a_live_table(simulate, quick_workers):
    node = simulate(ONE)
    ours, theirs = pty.openpty()
    terminal = {"stdout": theirs, "stderr": theirs, "stdin": subprocess.DEVNULL}
    with node.start("run-stress", "--duration", "0", env={"TERM": "xterm"}, **terminal) as process:
        os.close(theirs)
        try:
            screen = b""
            while b"loading" not in screen:
                screen += os.read(ours, 4096)
        finally:
            process.kill()
            os.close(ours)
    assert all(word in screen for word in (b"torch", b"H200", b"/700W", b"errors", b"\x1b["))


@pytest.mark.gpu
def test_a_real_gpu_passes_and_fails_with_one_flipped_bit():
    words = ("run-stress", "--torch", "0", "--duration", "2", "--json")
    done = gisagent(*words, "--memory", "100%")
    assert done.returncode == 0, done.stdout
    assert json.loads(done.stdout)["gpus"][0]["stress"]["products_checked"] > 0
    assert gisagent(*words, "--inject-fault", "flip").returncode == 1

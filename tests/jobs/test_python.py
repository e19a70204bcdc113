"""Phases, the other forms of `track`, and reports as Python gets them."""

import asyncio
import copy
import datetime
import html
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

import gisagent
from gisagent.jobs import thread_recorder, track
from gisagent.jobs.cuda_sync import synchronize_cuda
from gisagent.records.store import write_record
from tests.jobs.jobs_support import finished
from tests.records.scripted import SLURM, card, record
from tests.reports.test_formats import HOSTILE
from tests.reports.test_groups import task
from tests.support import DATA, eventually

pytestmark = pytest.mark.usefixtures("tidy")


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(track, "_patience", lambda: 60)


def test_phases_and_labels_reach_the_report_and_the_record(node):
    uuid = gisagent.resolve(torch=0).uuid
    with gisagent.track(labels={"lr": 0.1}, output=node.folder, interval=0.05) as job:
        node.simulation.set_load(uuid, os.getpid(), memory_bytes=2**30)
        for _ in range(2):
            with job.phase("epoch"):
                samples = job.report.total.samples
                eventually(lambda seen=samples: job.report.total.samples > seen + 30)
        with pytest.raises(KeyError), job.phase(7):
            raise KeyError
    epoch, failed = job.report.phases
    assert (epoch.name, epoch.count, failed.name, failed.count) == ("epoch", 2, "7", 1)
    assert 0 < epoch.energy_joules <= job.report.runs[0].energy_joules
    assert (epoch.utilization_ratio > 0.9, epoch.max_memory_used_bytes) == (True, 2**30)
    [saved] = gisagent.load(node.folder)
    assert (saved.phases, saved.job.labels) == (job.report.phases, {"lr": "0.1"})
    assert [(row["phase"], row["label_lr"]) for row in saved.rows("phases")] == [
        ("epoch", "0.1"),
        ("7", "0.1"),
    ]


def test_the_end_of_a_phase_is_read_without_waiting_for_the_interval(node):
    with gisagent.track(torch=0, interval="60s") as job:
        with job.phase("brief"):
            pass
        assert job.report.total.samples > 1


def test_with_no_driver_a_phase_has_its_time_and_no_energy(node):
    node.simulation.inject("no_driver")
    with gisagent.track() as job, job.phase("train"):
        pass
    [phase] = job.report.phases
    assert (phase.count, phase.energy_joules, job.report.rows()[0]["energy_joules"]) == (
        1,
        None,
        None,
    )
    assert "Nothing was recorded" in str(job.report)


def test_a_name_past_the_limit_is_cut_and_does_not_end_the_program(node, caplog):
    with gisagent.track(torch=0) as job:
        for _ in range(2):
            with job.phase(HOSTILE * 100):
                pass
    assert [len(phase.name) for phase in job.report.phases] == [100]
    assert (len(caplog.records), "Longer names are cut" in job.report.notes[-1]) == (1, True)
    assert "\x1b" not in str(job.report)
    assert "<script" not in job.report._repr_html_()


@pytest.mark.parametrize("labels", [{"account": "x"}, "lr=0.1", {"k": "v" * 257}])
def test_bad_labels_are_refused_at_once(labels):
    with pytest.raises(gisagent.GisagentError, match="label"):
        gisagent.track(labels=labels)


def fake_torch(monkeypatch, *, started=True, capturing=False, contexts=(1,)):
    waits = []
    cuda = SimpleNamespace(
        is_initialized=lambda: started,
        is_current_stream_capturing=lambda: capturing,
        device_count=lambda: 3,
        synchronize=lambda device=None: waits.append(device),
    )
    inner = SimpleNamespace(
        **({"_cuda_hasPrimaryContext": contexts.__contains__} if contexts else {})
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, _C=inner))
    return waits


@pytest.mark.parametrize(
    ("state", "expected"),
    [({}, [1]), ({"started": False}, []), ({"capturing": True}, []), ({"contexts": None}, [None])],
)
def test_only_the_devices_that_torch_already_uses_are_waited_for(monkeypatch, state, expected):
    waits = fake_torch(monkeypatch, **state)
    synchronize_cuda()
    assert waits == expected


def test_a_phase_waits_for_cuda_at_both_ends_unless_told_not_to(node, monkeypatch):
    with gisagent.track(torch=0) as job:
        waits = fake_torch(monkeypatch)
        with job.phase("a"):
            assert waits == [1]
        with job.phase("b", synchronize=False):
            pass
    assert waits == [1, 1]


def test_start_and_stop_span_the_cells_of_a_notebook(node):
    job = gisagent.track("cells", torch=0)
    for early in (job.stop, lambda: job.report, job.phase("x").__enter__):
        with pytest.raises(gisagent.GisagentError, match=r"job\.start\(\)"):
            early()
    assert job.start() is job
    assert job.report.job.running
    report = job.stop()
    assert (report.job.complete, report.job.running, job.stop()) == (True, False, report)
    with pytest.raises(gisagent.GisagentError, match="has been used"):
        job.start()


def test_a_recording_that_nobody_stops_ends_with_the_program(node):
    program = "import gisagent, gisagent.jobs.track as t; t._patience = lambda: 60\n"
    program += "gisagent.track(output='.').start()"
    subprocess.run([sys.executable, "-c", program], cwd=node.folder, check=True)
    assert len(finished(node.folder)) == 1


def test_each_call_of_a_decorated_function_is_recorded_and_recursion_is_not(node):
    @gisagent.track(torch=0, output=node.folder)
    def factorial(number):
        """Its own docstring."""
        with factorial.job.phase("call"):
            return number * factorial(number - 1) if number else 1

    assert (factorial(3), factorial(1), factorial.__doc__) == (6, 1, "Its own docstring.")
    with pytest.raises(TypeError):
        factorial("x")
    assert factorial.job.report.notes == ("The block was ended by TypeError.",)
    runs = [(r.job.name, r.phases[0].count) for r in gisagent.load(node.folder)]
    assert runs == [("factorial", 4), ("factorial", 2), ("factorial", 1)]


def test_a_coroutine_and_a_generator_are_recorded_while_they_work(node):
    @gisagent.track
    async def serve():
        return serve.job.report.job.running

    @gisagent.track
    def batches():
        yield batches.job.report.job.running

    assert (asyncio.run(serve()), list(batches())) == (True, [True])
    assert serve.job.report.job.complete and batches.job.report.job.complete


def test_a_phase_decorates_any_function_for_as_long_as_it_works(node):
    with gisagent.track(torch=0) as job:

        @job.phase("generator")
        def batches():
            time.sleep(0.05)
            yield 1

        @job.phase("coroutine")
        async def serve():
            time.sleep(0.05)
            return 2

        @job.phase
        def evaluate():
            time.sleep(0.05)
            return 3

        assert (*batches(), asyncio.run(serve()), evaluate()) == (1, 2, 3)
        step = job.phase("step")
        for _ in range(2):
            with step, step:
                time.sleep(0.025)
    counts = [(phase.name, phase.count) for phase in job.report.phases if phase.seconds >= 0.05]
    assert counts == [("generator", 1), ("coroutine", 1), ("evaluate", 1), ("step", 4)]


def test_phases_after_the_end_give_one_warning_and_do_not_wait_for_cuda(node, caplog, monkeypatch):
    job = gisagent.track(torch=0).start()
    job.stop()
    waits = fake_torch(monkeypatch)
    for _ in range(3):
        with job.phase("late"):
            pass
    assert (len(caplog.records), waits, job.report.phases) == (1, [], ())


def in_a_fork(work):
    """What ``work`` returns there, or None if it hangs."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(work()))
    child.start()
    try:
        return ours.recv() if ours.poll(60) else None
    finally:
        child.kill()
        child.join()


def test_a_fork_does_not_wait_for_the_locks_that_other_threads_held(node, monkeypatch):
    held, forked = threading.Event(), threading.Event()

    def hold():
        with train.job._calls_lock, train.job._recorder._recorder._totals_lock:
            held.set()
            forked.wait()

    @gisagent.track(torch=0)
    def train(in_worker):
        if in_worker:
            with train.job.phase("worker"):
                return train.job.report.total.gpu_count, train.job.report.notes
        monkeypatch.setattr(thread_recorder, "FORKED_REPORT_SECONDS", 0.1)
        threading.Thread(target=hold).start()
        held.wait()
        try:
            return in_a_fork(lambda: train(True))
        finally:
            forked.set()

    gpus, [note] = train(False)
    assert (gpus, "this process is a fork" in note) == (0, True)
    assert (train.job.report.total.gpu_count, train.job.report.phases) == (1, ())


def test_a_job_that_is_sent_to_another_node_records_there_and_breaks_no_worker(node, monkeypatch):
    with gisagent.track(torch=0, labels={"lr": 1}) as job:
        sent = pickle.dumps(job)
        with copy.deepcopy({"job": job})["job"].phase("in a copy of the model"):
            pass
    assert [phase.name for phase in job.report.phases] == ["in a copy of the model"]
    monkeypatch.setenv("GISAGENT_NODE_NAME", "elsewhere")
    there = pickle.loads(sent)
    with there.phase("in a worker"):
        pass
    assert there(lambda: 7)() == 7
    report = there.report
    assert (report.hosts, report.job.labels, report.phases) == (("elsewhere",), {"lr": "1"}, ())


def test_a_spawned_worker_may_use_the_phases_of_a_function_that_it_never_calls(node):
    train = gisagent.track(lambda: None)
    with train.job.phase("load"):
        train()
    assert train.job.report.phases == ()


def test_a_decorated_call_inside_the_same_jobs_block_joins_its_recording(node):
    job = gisagent.track(torch=0, output=node.folder)
    with job:
        job(lambda: None)()
        assert job.report.job.running
    assert [report.job.complete for report in gisagent.load(node.folder)] == [True]


@pytest.mark.parametrize(
    ("call", "step"),
    [
        (lambda: gisagent.track(label={"lr": 1}), "Did you mean 'labels'"),
        (lambda: gisagent.track(output_dir="runs"), "Did you mean 'output'"),
        (lambda: gisagent.track()(staticmethod(len)), "@staticmethod above"),
        (lambda: gisagent.track()(classmethod(len)), "@classmethod above"),
    ],
)
def test_a_slip_with_track_is_refused_with_its_fix(call, step):
    with pytest.raises(gisagent.GisagentError, match=step):
        call()


@pytest.fixture
def sweep(tmp_path):
    for number, rate in enumerate(("0.1", "0.1", "0.2")):
        write_record(tmp_path / f"sweep-{number}", task(number, rate, code=number))
    return tmp_path


def test_loaded_rows_are_flat_and_have_the_same_keys(sweep):
    write_record(sweep, record(cards=[card(0), card(1)], labels=SLURM))
    reports = gisagent.load(sweep)
    counts = {"run": 4, "gpu": 5, "phase": 0, "sample": 3 * 36 + 2 * 20}
    for per, count in counts.items():
        rows = reports.rows(per)
        assert (len(rows), len({tuple(row) for row in rows})) == (count, min(count, 1))
        assert all(isinstance(v, str | int | float | None) for row in rows for v in row.values())
    figures = [(row["label_lr"], row["exit_code"], row["energy_joules"]) for row in reports.rows()]
    assert figures == [("0.1", 0, 108e3), ("0.1", 1, 108e3), ("0.2", 2, 108e3), (None, 0, 12e3)]
    grouped = [(row["key"], row["jobs"]) for row in reports.rows(by="label:lr")]
    assert grouped == [("0.1", 2), ("0.2", 1), (None, 1)]


def test_load_takes_paths_patterns_jobs_and_dates(sweep, monkeypatch):
    monkeypatch.chdir(sweep)
    assert len(gisagent.load()) == len(gisagent.load("sweep-*/")) == len(gisagent.load(job=3)) == 3
    assert len(gisagent.load(sweep.glob("sweep-[01]"), "sweep-1")) == 2
    assert [report.job.id for report in gisagent.load(job=["3_1", 10])] == ["10", "11"]
    since = datetime.datetime(2023, 11, 16, tzinfo=datetime.timezone.utc)
    assert len(gisagent.load(since=since)) == len(gisagent.load()[2:]) == 1
    assert len(gisagent.load(since=datetime.datetime.now(since.tzinfo) - since)) == 1
    assert len(gisagent.load("**/sweep-*/**/*.json")) == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda: gisagent.load("nowhere"),
        lambda: gisagent.load(3),
        lambda: gisagent.load([]),
        lambda: gisagent.load(job=99),
        lambda: gisagent.load(since="lately"),
        lambda: gisagent.load(since=datetime.timedelta(days=-1)),
        lambda: gisagent.load()["3_1"],
        lambda: gisagent.load().rows("user"),
        lambda: gisagent.load().rows("gpu", by="user"),
    ],
)
def test_bad_usage_of_load_raises_our_error(sweep, monkeypatch, call):
    monkeypatch.chdir(sweep)
    with pytest.raises(gisagent.GisagentError):
        call()


def test_reports_print_briefly_and_show_in_a_notebook(sweep):
    reports = gisagent.load(sweep)
    first = reports[0]
    assert repr(first) == "Job 3_0 (train): 1 GPU for 6 min 00 s, 108 kJ, 90% busy, peak 10.0 GiB"
    assert str(reports).startswith("3 jobs by job\n")
    assert "<td>lr=0.2</td>" in reports._repr_html_()
    cell = first._repr_html_()
    assert ("<style" in cell, 'data-reading="power_watts"' in html.unescape(cell)) == (False, True)
    assert pickle.loads(pickle.dumps(first)) == first


def test_a_record_of_format_1_loads():
    path = DATA / "format1/record-job.json"
    [report] = gisagent.load(path)
    saved = json.loads(path.read_text())
    assert report.to_json()["total"]["energy_joules"] == saved["total"]["energy_joules"]
    assert [row["job_id"] for row in report.rows()] == [saved["job"]["id"]]

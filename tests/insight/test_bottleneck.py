"""Each cause of slowness is named, and a job that fits none is not given one."""

import json
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.insight.explain import job_reports
from gisagent.insight.gpu_causes import GPU_CAUSES
from gisagent.insight.job_causes import JOB_CAUSES
from gisagent.records.files import read_records, record_text
from gisagent.records.merge import merge
from gisagent.reports.groups import group_table
from gisagent.reports.render import render
from tests.insight.jobs import (
    IDLE,
    POWER_CAP,
    SPINNING,
    THERMAL,
    TRAINING,
    cpu,
    gpu,
    partly,
    run,
    without_activity,
)
from tests.records.scripted import GIB, card, codes
from tests.support import DATA
from tests.test_docs import check_table

START = (12, IDLE, cpu())
SOUND = (30, TRAINING, cpu(1, [0.2] * 4))
STARVED = (30, partly(0.3), cpu(0.35, [1.0] * 2))
TINY = gpu(0.2, 0.02, fp32=0.0005, dram=0.002, pcie=2e8)
CHECKPOINTS = [(6, TRAINING, cpu(1, [0.2] * 4)), (3, IDLE, cpu(0.9, [0] * 4))] * 4
JOBS = {
    "a transformer in bf16": ("compute", [SOUND]),
    "fp64 on the CUDA cores": ("compute", [(30, gpu(1, 0.99, fp64=0.9, dram=0.1), cpu())]),
    "one evaluation on the CPU": ("compute", [SOUND, (15, IDLE, cpu()), SOUND]),
    "one stall that is most of the job": ("unknown", [SOUND, (200, IDLE, cpu()), SOUND]),
    "a quota of half a core": ("unknown", [(30, partly(0.4), cpu(0.5, throttled_ratio=1))]),
    "a process that does not spin": ("unknown", [(30, partly(0.75), cpu(0.8))]),
    "NCCL's threads": ("unknown", [(30, partly(0.5) | {"nvlink": 1e9}, cpu(1.5))]),
    "a spin with traffic": ("unknown", [(90, SPINNING | {"pcie_rx_bytes_per_second": 3e7}, cpu())]),
    "integer work on some SMs": ("unknown", [(90, gpu(1, 0.25, dram=0.003, watts=250), cpu())]),
    "a child that saves": (
        "stalls",
        [(6, *SOUND[1:]), (3, IDLE, cpu(0, [1], write_bytes=1e9))] * 4,
    ),
    "pauses between cells": ("stalls", [(6, TRAINING, cpu()), (9, IDLE, cpu(0))] * 4),
    "elementwise": ("memory_bandwidth", [(30, gpu(1, 0.97, fp32=0.05, dram=0.88), cpu())]),
    "decoding": ("memory_bandwidth", [(30, gpu(0.95, 0.8, tensor=0.08, dram=0.6), cpu())]),
    "fp32 products": ("no_tensor_cores", [(30, gpu(1, 0.98, fp32=0.67, dram=0.1), cpu())]),
    "two busy workers": ("input", [STARVED]),
    "a sawtooth": ("input", [(4, TRAINING, cpu(1, [1] * 8)), (6, IDLE, cpu(0, [1] * 8))] * 4),
    "16 workers on 4 cores": ("input", [(30, partly(0.3), cpu(0.3, [0.23] * 16, cores=4))]),
    "workers behind a neighbour": ("input", [(30, partly(0.3), cpu(0.3, [0.3] * 2, waited=0.7))]),
    "no workers": ("input", [(30, partly(0.3), cpu(1))]),
    "slow reads": ("waiting", [(30, partly(0.3), cpu(0.32, [0.05] * 4))]),
    "brief bursts": ("waiting", [(1, partly(0.5), cpu(0.5)), (3, IDLE, cpu(0))] * 12),
    "checkpoints": ("stalls", CHECKPOINTS),
    "a Python loop of tiny kernels": ("launch", [(30, TINY, cpu(1))]),
    "tiny kernels with a loader that keeps up": ("launch", [(30, TINY, cpu(1, [0.7] * 4))]),
    "a graph of tiny kernels": ("launch", [(90, gpu(1, 0.03, fp32=0.0004, pcie=1e8), cpu())]),
    "pinned copies": ("copies", [(90, gpu(1, 0.01, dram=0.015, pcie=5e10), cpu())]),
    "pageable copies": ("copies", [(90, gpu(1, 0.01, graphics=0.01, pcie=6e9), cpu())]),
    "a spinning kernel": ("hung", [SOUND, (70, SPINNING, cpu()), (10, TRAINING, cpu())]),
    "a first collective that never ends": ("hung", [(70, gpu(1, 0.18), cpu())]),
    "heat": ("throttled", [(30, TRAINING | {"clock_event_reasons": THERMAL}, cpu())]),
    "a locked clock": ("throttled", [(30, gpu(1, 0.9, tensor=0.7, clock=9e8), cpu())]),
    "a lowered limit": (
        "throttled",
        [(30, TRAINING | {"sm_clock_hertz": 1e9, "power_limit_watts": 300}, cpu())],
    ),
    "plain power capping": ("compute", [(30, TRAINING | {"sm_clock_hertz": 1.2e9}, cpu())]),
    "a wait of under a minute": (
        "compute",
        [SOUND, SOUND, SOUND, (50, SPINNING, cpu()), *[SOUND] * 3],
    ),
    "integer work": ("unknown", [(90, gpu(1, 0.99, watts=500), cpu())]),
    "a busy producer in a pipe": ("unknown", [(30, partly(0.3), cpu(0.3, other=1))]),
    "gaps with no sight of the host": ("unknown", [(30, partly(0.3), None)]),
    "mostly collectives": ("unknown", [(30, gpu(1, 0.3, tensor=0.1, nvlink=5e10), cpu())]),
    "three seconds of work": ("unknown", [(3, TRAINING, cpu())]),
    "no work": ("unknown", [(30, IDLE, cpu())]),
}


@pytest.mark.parametrize("name", JOBS)
def test_each_job_is_named_rightly(name):
    code, script = JOBS[name]
    found = run(START, *script, (2, IDLE, cpu())).bottleneck
    assert found.code == code
    assert found.message.endswith(".") and found.next_step.endswith(".")
    assert "nan" not in " ".join(found.evidence).lower().split()


def test_every_cause_has_a_job_above_or_below():
    named = {code for code, _ in JOBS.values()} | {"straggler"}
    assert named == {row.code for row in (*GPU_CAUSES, *JOB_CAUSES)} | {"unknown"}


@pytest.mark.parametrize("name", JOBS)
def test_without_activity_counters_a_cause_is_right_or_unknown(name):
    code, script = JOBS[name]
    lines = [(time, without_activity(values), use) for time, values, use in (START, *script)]
    found = run(*lines).bottleneck
    assert found.code in (code, "unknown")
    if code in ("waiting", "stalls", "copies", "throttled") or name == "two busy workers":
        assert found.code == code


def test_readings_that_are_far_apart_do_not_turn_stalls_into_another_cause():
    found = run((600, partly(0.66), cpu(1)), step=30).bottleneck
    assert (found.code, found.next_step) == ("unknown", "Record it again with --interval 1.")


@pytest.mark.parametrize(("duty", "step"), [(0.7, 1), (0.5, 2), (0.5, 10)])
def test_gaps_that_utilization_shows_as_on_and_off_are_no_stalls(duty, step):
    chance, on, off = random.Random(1), without_activity(TRAINING), without_activity(IDLE)
    script = [(step, on if chance.random() < duty else off, cpu(duty, [1])) for _ in range(300)]
    assert run(*script, step=step).bottleneck.code == ("input" if step < 10 else "unknown")


@pytest.mark.parametrize(
    ("readings", "use", "code"),
    [
        (gpu(0.3, 0.001, graphics=0.002, pcie=8e9), cpu(), "copies"),
        (gpu(0.3, 0.001, graphics=0.002, pcie=8e9), cpu(1, [1, 1]), "input"),
        (gpu(0.3, 0.001, graphics=0.002, pcie=8e9), cpu(0.05), "waiting"),
        (gpu(0.2, 0.09, graphics=0.1, tensor=0.05, pcie=3e9), cpu(), "input"),
        (gpu(0.4, 0.165, graphics=0.18, tensor=0.1, pcie=11e9), cpu(), "input"),
        (gpu(0.55, 0.03, graphics=0.34, fp32=0.002, pcie=11e9), cpu(), "launch"),
        (gpu(0.3, 0.01, graphics=0.25, fp32=0.001, pcie=3e9), cpu(), "launch"),
    ],
)
def test_copies_with_gaps_are_the_cause_only_if_the_gpus_process_spends_its_time_on_them(
    readings, use, code
):
    assert run(START, (30, readings, use)).bottleneck.code == code


def test_stalls_in_which_the_job_is_idle_are_not_put_down_to_saving():
    assert "waits for" in run(*JOBS["pauses between cells"][1]).bottleneck.next_step


def test_a_last_brief_burst_does_not_turn_the_idle_end_into_a_stall():
    report = run(SOUND, (200, IDLE, cpu()), (1, partly(0.03), cpu()), (2, IDLE, cpu()))
    assert (report.bottleneck.code, report.time_budget.seconds["idle_at_end"]) == ("compute", 203)


def test_a_hang_is_over_when_the_gpu_goes_idle():
    report = run(SOUND, (80, SPINNING, cpu()), (100, IDLE, cpu(0)), end={"running": True})
    assert "was hung: it made no progress for 1 min 20 s" in report.bottleneck.message
    assert [report.time_budget.seconds[part] for part in ("stalled", "idle_at_end")] == [80, 100]


@pytest.mark.parametrize(
    ("rest", "parts"),
    [([SOUND], {"working": 60, "stalled": 90}), ([], {"working": 30, "idle_at_end": 90})],
)
def test_a_restart_of_the_daemon_makes_no_second_start_up(rest, parts):
    records = run(SOUND, (40, IDLE, cpu())), run((50, IDLE, cpu()), *rest, start=70)
    budget = job_reports(records)[0].time_budget.seconds
    assert {part: seconds for part, seconds in budget.items() if seconds} == parts


def test_a_record_of_the_whole_cgroup_holds_the_runs_that_it_does_not_list():
    whole = run((100, TRAINING, cpu(1, from_cgroup=True)))
    inner = run(SOUND, start=20, driver=200)
    usage = replace(inner.host_usage, processes=inner.host_usage.processes[:1])
    (report,) = job_reports([whole, replace(inner, host_usage=usage)])
    assert report.host_usage.cpu_seconds == 100


def test_a_neighbours_work_is_never_the_jobs_bottleneck():
    report = run(START, SOUND, (70, SPINNING, cpu()), others=[7])
    assert report.bottleneck.code == "unknown" and "Other processes" in report.bottleneck.message
    assert report.total.estimated_flops_per_second is None


def test_a_slow_start_is_start_up_and_no_idle_gpu():
    loading = [(1, partly(0.3), cpu()), (8, IDLE, cpu())] * 3
    report = run((20, IDLE, cpu()), *loading, SOUND, (4, IDLE, cpu()))
    assert report.bottleneck.code == "compute" and codes(report) == []
    parts = {"startup": 47, "working": 30, "stalled": 0, "idle_at_end": 4}
    assert report.time_budget.seconds == parts | {"never_used": 0, "unseen": 0}


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        ([(600, IDLE, cpu()), SOUND], "in an earlier job"),
        ([SOUND, (600, IDLE, cpu())], "End the job"),
        ([(1, TRAINING, cpu(1, [1])), (4, IDLE, cpu(0, [1]))] * 20, "num_workers"),
        ([(600, IDLE, cpu())], "that the program uses this one"),
    ],
)
def test_the_advice_for_an_idle_gpu_follows_from_when_it_idled(script, advice):
    (finding,) = (each for each in run(*script).findings if each.code == "idle")
    assert advice in finding.next_step


def test_a_job_bound_by_copies_is_not_told_that_its_kernels_are_small():
    (finding,) = run(*JOBS["pinned copies"][1]).findings
    assert finding.code == "sms_idle" and "pin_memory" in finding.next_step


def test_the_budget_counts_every_gpu_and_the_time_not_seen():
    report = run((10, IDLE, cpu()), (30, [TRAINING, IDLE], cpu()), (20, None, cpu()))
    expected = {"startup": 10, "working": 30, "never_used": 40, "unseen": 40}
    assert report.time_budget.gpu_seconds == {"stalled": 0, "idle_at_end": 0} | expected
    assert sum(report.time_budget.seconds.values()) == 60


@pytest.mark.slow
def test_a_sawtooth_of_seconds_still_shows_after_a_day_in_a_small_record():
    report = run(*CHECKPOINTS[:2] * 9_600)
    assert report.bottleneck.code == "stalls"
    assert report.gpus[0].work.stalls == 9_599
    assert min(report.gpus[0].series.values["utilization_ratio"]) > 0.6
    assert len(record_text(report)) < 50_000


@given(st.lists(st.tuples(st.integers(1, 70), st.sampled_from("ipts-")), min_size=1, max_size=12))
def test_the_budget_always_sums_to_the_jobs_time(lines):
    kinds = {"i": IDLE, "p": partly(0.05), "t": TRAINING, "s": SPINNING, "-": None}
    report = run((2, IDLE, cpu()), *((seconds, kinds[kind], cpu()) for seconds, kind in lines))
    assert sum(report.time_budget.seconds.values()) == pytest.approx(report.job.seconds)
    assert min(report.time_budget.seconds.values()) >= 0
    assert report.bottleneck.code in {row.code for row in (*GPU_CAUSES, *JOB_CAUSES)} | {"unknown"}


def test_a_running_job_is_hung_now_and_an_ended_one_was():
    script = SOUND, (70, SPINNING, cpu())
    assert "is hung" in run(*script, end={"running": True}).bottleneck.message
    ended = run(*script)
    assert "was hung: it made no progress for 1 min 10 s" in ended.bottleneck.message
    assert ended.time_budget.seconds["stalled"] == 70


@pytest.mark.parametrize(
    ("other", "use", "hung"),
    [
        (IDLE, cpu(0), True),
        (IDLE, cpu(1), False),
        (TRAINING, cpu(), False),
        (IDLE, cpu(0, write_bytes=5 * 10**8), False),
    ],
)
def test_ranks_that_wait_for_one_that_works_or_saves_are_not_hung(other, use, hung):
    report = run(SOUND, (90, [SPINNING, other], use), SOUND)
    assert (report.bottleneck.code == "hung") == hung


@pytest.mark.parametrize(("other", "hung"), [(SPINNING, True), (TRAINING, False)])
def test_a_hang_is_judged_over_all_nodes(other, hung):
    records = [
        run(SOUND, (90, readings, cpu()), cards=[card(0, host)])
        for host, readings in (("node1", SPINNING), ("node2", other))
    ]
    (report,) = job_reports(records)
    assert (report.bottleneck.code == "hung") == hung


WAITING = gpu(1, 0.55, tensor=0.25, dram=0.2, nvlink=2e10)
HOT = gpu(1, 0.95, tensor=0.5, dram=0.2, nvlink=2e10, clock=9.9e8, reasons=THERMAL)
LATE = gpu(0.5, 0.47, tensor=0.25, dram=0.2, nvlink=2e10)
OVERLOADED = gpu(1, 0.95, tensor=0.6, dram=0.4, nvlink=2e10, clock=1.5e9, reasons=POWER_CAP)


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize(
    ("odd", "said", "hardware"),
    [(HOT, "lowered clock", True), (LATE, "late", False), (OVERLOADED, "more to do", False)],
)
def test_a_straggler_is_named_and_only_a_clock_blames_the_hardware(count, odd, said, hardware):
    found = run((30, [WAITING, odd, *[WAITING] * (count - 2)], cpu())).bottleneck
    assert (found.code, found.uuid) == ("straggler", "GPU-node1-1")
    assert said in found.message and ("admin" in found.next_step) == hardware


def test_a_straggling_node_is_named():
    nodes = {"node1": WAITING, "node2": HOT, "node3": WAITING}
    records = [run((30, nodes[n], cpu()), cards=[card(0, n), card(1, n)]) for n in nodes]
    found = job_reports(records)[0].bottleneck
    assert (found.code, found.host, found.uuid) == ("straggler", "node2", None)


def test_gpus_that_are_alike_or_exchange_nothing_have_no_straggler():
    assert run((30, [OVERLOADED] * 4, cpu())).bottleneck.code == "compute"
    apart = [
        {**readings, "nvlink": 0, "pcie_tx_bytes_per_second": 6e8} for readings in (WAITING, HOT)
    ]
    found = run((30, apart, cpu())).bottleneck
    assert (found.code, found.uuid) == ("throttled", "GPU-node1-1")


@pytest.mark.parametrize(
    ("readings", "teraflops"),
    [
        # 132 SMs at 1.7 GHz, of which they hold less at the power limit.
        (TRAINING, 0.5 * 4_096 * 132 * 1.7e-3 * 0.93),
        (TRAINING | {"clock_event_reasons": 0}, 0.5 * 4_096 * 132 * 1.7e-3),
        (gpu(1, 1, fp32=0.67), 0.67 * 256 * 132 * 1.98e-3),
        (gpu(1, 1, tensor=0.96, tensor_fp64=0.96), 0.96 * 256 * 132 * 1.98e-3),
    ],
)
def test_the_flops_are_those_of_the_time_at_work(readings, teraflops):
    report = run(START, (30, [readings, readings, IDLE], cpu()), (9, IDLE, cpu()))
    assert report.gpus[0].estimated_flops_per_second == pytest.approx(teraflops * 1e12, rel=1e-3)
    assert report.total.estimated_flops_per_second == pytest.approx(teraflops * 2e12, rel=1e-3)


@pytest.mark.parametrize("readings", [without_activity(TRAINING), gpu(1, 1, compute_capability=13)])
def test_the_flops_are_unknown_without_activity_or_on_an_unknown_chip(readings):
    assert run((30, readings, cpu())).total.estimated_flops_per_second is None


@pytest.mark.parametrize(
    ("sm", "gib", "fits"), [(0.05, 4, "1g"), (0.05, 15, "2g"), (0.3, 4, "3g"), (0.05, 40, None)]
)
def test_a_small_job_is_told_the_slice_that_it_would_fit(sm, gib, fits):
    report = run((40, gpu(0.9, sm, fp32=0.01, memory_used_bytes=gib * GIB), cpu()))
    steps = [each.next_step for each in report.findings if each.code == "oversized"]
    assert [f"a {fits} MIG slice" in step for step in steps] == ([True] if fits else [])


def test_ranks_that_exchange_data_are_not_sent_to_slices():
    small = gpu(0.9, 0.05, fp32=0.01, memory_used_bytes=GIB, nvlink=5e9)
    assert "oversized" not in codes(run((40, [small] * 2, cpu())))


def test_each_run_keeps_its_own_bottleneck_and_unlike_runs_are_not_averaged():
    runs = [run(SOUND, name="a"), run(STARVED, name="b", start=100, driver=200)]
    (report,) = job_reports(runs)
    assert [each.bottleneck.code for each in report.runs] == ["compute", "input"]
    assert report.bottleneck.code == "unknown"
    (again,) = job_reports([report])
    assert again.runs == report.runs and again.bottleneck == report.bottleneck
    runs.append(run(STARVED, name="c", start=200, driver=300))
    assert job_reports(runs)[0].bottleneck.code == "input"
    table = group_table(merge(runs), "run")
    assert [group.bottleneck for group in table.groups] == ["compute", "input", "input"]
    assert table.total.bottlenecks == {"input": 2, "compute": 1}


def test_a_recording_inside_another_counts_no_time_twice():
    outer, inner = run(START, STARVED), run(STARVED, start=12)
    (report,) = job_reports([outer, inner])
    assert report.time_budget == outer.time_budget
    assert report.host_usage.cpu_seconds == outer.host_usage.cpu_seconds == 12 + 30 * 2.35


def test_the_tasks_of_a_job_add_their_cpu_time():
    tasks = [run(STARVED, cards=[card(n)], driver=100 + n, task=n) for n in range(2)]
    # Each task has a shell of its own.
    usage = tasks[1].host_usage
    own = tuple(process for process in usage.processes if process.pid != 1)
    (report,) = job_reports([tasks[0], replace(tasks[1], host_usage=replace(usage, processes=own))])
    assert report.host_usage.worker_cpu_seconds == 2 * 2 * 30
    assert report.bottleneck.code == "input"


def test_a_record_gives_the_same_explanation_when_it_is_read(tmp_path):
    report = run(START, STARVED)
    (tmp_path / "job.json").write_text(record_text(report))
    (read,) = job_reports(read_records([tmp_path], pytest.fail))
    assert (read.bottleneck, read.time_budget) == (report.bottleneck, report.time_budget)
    assert read.host_usage == report.host_usage


def test_a_record_of_the_first_release_gets_no_guessed_cause():
    records = [r for r in read_records([DATA / "format1"], lambda _: None) if r.job.kind == "job"]
    assert records
    for record in records:
        (report,) = job_reports([record])
        assert report.bottleneck.code == "unknown"
        assert report.time_budget is None and report.host_usage is None


def test_every_format_shows_the_explanation_and_a_process_name_stays_text():
    report = run(START, STARVED)
    usage = report.host_usage
    named = tuple(replace(process, name="<b>\x1b[2J") for process in usage.processes)
    report = replace(report, host_usage=replace(usage, processes=named))
    text, page = render([report], "text"), render([report], "html")
    assert text.index("Where the time went") < text.index("Bottleneck: input") < text.index("Ran")
    assert 'data-reading="cpu_cores"' in page and 'class="strip"' in page
    assert "\x1b" not in text + page and "&lt;b&gt;" in page
    (job,) = json.loads(render([report], "json"))["jobs"]
    assert job["bottleneck"]["code"] == "input" and "series" not in job["host_usage"]
    header, row = (line.split(",") for line in render([report], "csv").splitlines())
    cells = dict(zip(header, row, strict=True))
    assert (cells["job_bottleneck"], cells["startup_seconds"]) == ("input", "12.0")


def test_the_manual_lists_the_causes():
    rows = "".join(f"| `{row.code}` | {row.when} |\n" for row in (*JOB_CAUSES, *GPU_CAUSES))
    check_table("slow-jobs.md", "causes", f"| Bottleneck | When, at work |\n|---|---|\n{rows}")

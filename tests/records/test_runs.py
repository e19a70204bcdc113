"""A job's runs, its parts, and the GPUs that are its own."""

import subprocess
import sys
import time
from dataclasses import replace

import pytest

from gisagent.insight.explain import job_reports
from gisagent.model.snapshot import GpuProcess
from gisagent.records.files import STALE_SECONDS, read_records
from gisagent.records.store import write_record
from gisagent.reports.rows import sample_rows
from gisagent.reports.text import job_text, summary_line
from gisagent.util.process_mark import own_mark
from tests.records.scripted import (
    EPOCH,
    GIB,
    SLURM,
    card,
    codes,
    owning,
    record,
    recording,
    snapshot,
    steady,
    workstation_job,
)


def span(start, seconds=10):
    return range(start, start + seconds + 1)


def sizes(records):
    [job] = job_reports(records)
    return [len(run.run_ids) for run in job.runs]


def words(report):
    return " ".join(job_text(report).split())


def sweep():
    return [
        record(span(20 * n), name=name, labels=SLURM | {"bs": name[2:]}, end={"exit_code": code})
        for n, (name, code) in enumerate([("bs32", 0), ("bs4096", 1), ("bs64", 0)])
    ]


def test_the_runs_of_one_allocation_each_keep_their_name_labels_and_exit_code():
    [job] = job_reports(sweep())
    assert [
        (r.job.name, r.job.labels["bs"], r.job.exit_code, r.energy_joules) for r in job.runs
    ] == [
        ("bs32", "32", 0, 3_000),
        ("bs4096", "4096", 1, 3_000),
        ("bs64", "64", 0, 3_000),
    ]
    assert (job.job.name, job.job.labels, job.job.exit_code) == ("bs32, bs4096, bs64", SLURM, 1)
    assert "bs4096 bs=4096 1 unknown 10.0 s 90% 10.0 GiB 3.00 kJ" in words(job)


def test_a_report_that_was_merged_before_keeps_its_runs():
    *first, last = sweep()
    [job] = job_reports([*job_reports(first), last])
    assert job.runs == job_reports([*first, last])[0].runs
    assert job_reports([job]) == [job]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        pytest.param([(0, {}), (20, {})], [1, 1], id="one command twice"),
        pytest.param([(0, {}), (1, {})], [1, 1], id="twice at once"),
        pytest.param([(0, {}), (1, {"host": "node2"})], [2], id="--all-nodes"),
        pytest.param([(0, {}), (60, {"host": "node2"})], [1, 1], id="one node, then another"),
        pytest.param(
            [(t, {"host": h}) for t in (0, 11) for h in ("a", "b")], [2, 2], id="--all-nodes twice"
        ),
        pytest.param(
            [(0, {"step": "0", "task": 0}), (60, {"step": "0", "task": 1})], [2], id="a late task"
        ),
        pytest.param(
            [
                (n, {"step": s, "task": t})
                for n, (s, t) in enumerate([("0", 0), ("1", 1), ("1", 0)])
            ],
            [1, 2],
            id="two steps at once",
        ),
        pytest.param(
            [(0, {"step": "batch", "task": 0}), (1, {"step": "0", "task": 1})], [2], id="mpirun"
        ),
        pytest.param([(0, {}), (5, {"host": "node2", "restart": 1})], [1, 1], id="requeued"),
        pytest.param(
            [(t, {"labels": {"owner": "slurm"}}) for t in (0, 60)],
            [2],
            id="found twice by a daemon",
        ),
    ],
)
def test_records_are_sorted_into_the_runs_that_wrote_them(records, expected):
    assert sizes(record(span(start), **job) for start, job in records) == expected


def test_a_restart_of_the_daemon_does_not_cut_a_run_in_two():
    before = record(labels={"owner": "named"})
    after = record(span(30), labels={"owner": "named", "continues": before.run_ids[0]})
    assert sizes([before, after]) == [2]


def test_a_report_that_adds_two_slurm_jobs_says_so():
    records = [
        record(span(20 * n), id="epoch-1", labels=SLURM | {"slurm_job_id": number})
        for n, number in enumerate(("101", "102"))
    ]
    [job] = job_reports(records)
    assert "adds up 2 Slurm jobs that used one ID: 101, 102. gisagent report --by run" in words(job)
    assert codes(job_reports(sweep())[0]) == []


@pytest.mark.parametrize(
    ("inner", "lineage", "whole"),
    [
        (record(span(5), id="block"), (11, 10, 1), "42"),
        (record(span(5), id="block"), (10, 1), "42"),
        (record(span(5), id="sibling"), (12, 1), None),
        (record(span(15), id="outlasts it"), (11, 10, 1), None),
        (record(span(30), id="later"), (11, 10, 1), None),
        (record(span(5), id="other card", cards=[card(1)]), (11, 10, 1), None),
    ],
)
def test_a_recording_inside_another_is_marked_as_its_part(inner, lineage, whole):
    outer = replace(record(), lineage_pids=(10, 1))
    first, second = job_reports([replace(inner, lineage_pids=lineage), outer])
    assert (first.job.part_of, second.job.part_of) == (None, whole)
    assert ("Part of job 42." in words(second)) == bool(whole)


def test_a_part_has_the_labels_of_its_whole_and_its_own():
    outer = replace(record(labels={"a": "1", "b": "1"}), lineage_pids=(10,))
    inner = replace(record(span(5), id="block", labels={"b": "2"}), lineage_pids=(11, 10))
    assert job_reports([outer, inner])[1].job.labels == {"a": "1", "b": "2"}


def test_the_series_mark_the_cards_that_are_not_the_jobs():
    marks = {row["uuid"]: row["unused"] for row in sample_rows([workstation_job()])}
    assert list(marks.values()) == [True, False, True]


def test_a_block_inside_a_run_of_the_same_job_does_not_rename_the_job():
    outer = replace(record(name="train"), lineage_pids=(10,))
    [job] = job_reports([outer, replace(record(span(5), name="block"), lineage_pids=(11, 10))])
    assert (job.job.name, job.job.part_of, job.total.energy_joules) == ("train", None, 6_000)
    assert [run.job.part_of for run in job.runs] == [None, "42/train"]


def test_a_workstation_job_leads_with_the_card_that_it_used():
    job = workstation_job()
    assert job.unused_gpus == (card(0).uuid, card(2).uuid)
    assert summary_line(job) == "Job 42: 1 of 3 GPUs for 20.0 s, 6.00 kJ, 90% busy, peak 10.0 GiB"
    assert "GPUs 1 x NVIDIA H100 Not used GPU 0, GPU 2" in words(job)
    assert (job.findings, job.runs[0].gpu_seconds, job.total.energy_joules) == ((), 20, 18_000)


@pytest.mark.parametrize(
    ("given", "step"),
    [
        ({"labels": SLURM}, "Ask for fewer GPUs"),
        *(({"gpus_chosen": chosen}, "Check that") for chosen in (True, None)),
    ],
)
def test_a_gpu_that_a_job_was_given_and_left_idle_is_its_own(given, step):
    job = workstation_job(**given)
    assert (job.unused_gpus, job.runs[0].gpu_seconds) == ((), 60)
    assert next(f.next_step for f in job.findings if f.code == "idle").startswith(step)


def test_a_job_that_was_seen_on_no_card_keeps_them_all_but_not_its_neighbours_energy():
    job = workstation_job(own_card=None)
    assert (job.unused_gpus, job.runs[0].energy_joules) == ((), 12_000)


def test_the_summary_of_a_shared_card_gives_the_jobs_share_first():
    both = [GpuProcess(100, True, GIB, 0.2), GpuProcess(7, True, GIB, 0.6)]
    job = record(processes=both, identify=owning(100, others=[7]))
    assert "1.50 kJ of 6.00 kJ" in summary_line(job)


def checkpoint(age):
    running, last = recording(), time.time() - EPOCH - age
    for moment in (last - 1, last):
        running.add(snapshot(moment, steady(moment)))
    return running.checkpoint(own_mark())


def reread(folder, report):
    [job] = job_reports(read_records([write_record(folder, report)], pytest.fail))
    return job


def test_a_fresh_checkpoint_from_another_node_is_of_a_running_job(tmp_path):
    job = reread(tmp_path, replace(checkpoint(5), recorder_process="another-boot/1 77 1"))
    assert (job.job.running, job.job.complete, job.runs[0].job.running) == (True, False, True)
    assert "The job is running. The figures are as of its last checkpoint." in words(job)
    assert not any(word in words(job) for word in ("incomplete", "killed"))


def test_a_checkpoint_that_no_other_followed_is_incomplete(tmp_path):
    job = reread(tmp_path, checkpoint(STALE_SECONDS + 1))
    assert (job.job.running, "1.0 s, incomplete" in words(job)) == (False, True)


def test_on_its_own_node_a_checkpoint_is_incomplete_as_soon_as_its_recorder_has_gone(tmp_path):
    program = "from gisagent.util.process_mark import own_mark; print(own_mark())"
    gone = subprocess.check_output([sys.executable, "-c", program], text=True).strip()
    assert reread(tmp_path, checkpoint(0)).job.running
    assert not reread(tmp_path, replace(checkpoint(0), recorder_process=gone)).job.running

"""Records of the real torch jobs of benchmarks/slow_jobs.py, on an H200."""

import pytest

from gisagent.insight.explain import explain
from gisagent.records.files import read_records
from tests.insight.jobs import POWER_CAP, cpu, gpu, run
from tests.support import DATA

CAUSES = {
    "mlp_bf16": "compute",
    "transformer": "compute",
    "loader_that_keeps_up": "compute",
    "mlp_fp32": "no_tensor_cores",
    "attention_fp32": "no_tensor_cores",
    "elementwise": "memory_bandwidth",
    "decoding": "memory_bandwidth",
    "slow_workers": "input",
    "no_workers": "input",
    "slow_reads": "waiting",
    "slow_server": "waiting",
    "checkpoints": "stalls",
    "pauses_between_epochs": "stalls",
    "tiny_kernels": "launch",
    "many_small_layers": "launch",
    "copies": "copies",
    "offloading": "copies",
    "spinning_kernel": "hung",
    "waiting_streams": "hung",
}


def explained(name):
    (record,) = read_records([DATA / "recordings" / "h200-jobs" / f"{name}.json"], pytest.fail)
    return explain(record)


@pytest.mark.parametrize(("name", "cause"), CAUSES.items())
def test_todays_rules_name_each_jobs_cause(name, cause):
    assert explained(name).bottleneck.code == cause


@pytest.mark.parametrize(("name", "counted"), [("mlp_bf16", 566.0e12), ("mlp_fp32", 50.3e12)])
def test_the_estimate_is_near_the_flops_that_the_job_counted(name, counted):
    assert explained(name).total.estimated_flops_per_second == pytest.approx(counted, rel=0.1)


def readings(busy_by_second, *, tensor, clock):
    """The other activities were in proportion."""
    return [
        (
            1,
            gpu(
                busy,
                0.96 * busy,
                tensor=tensor * busy,
                dram=0.25 * busy,
                clock=clock,
                reasons=POWER_CAP,
            ),
            cpu(1, [0.4] * 4),
        )
        for busy in busy_by_second
    ]


def test_a_short_sound_job_is_not_judged_by_the_seconds_in_which_it_began_and_ended():
    seen = [0] * 6 + [0.058, 0.904, 0.94, 0.94, 0.921, 0.93, 0.92, 0.93, 0.94, 0.046]
    report = run(*readings(seen, tensor=0.77, clock=1.55e9))
    work = report.gpus[0].work
    assert report.bottleneck.code == "compute"
    assert work.working["busy_ratio"] == pytest.approx(0.928, abs=0.001)
    assert work.seconds["working"] == pytest.approx(8.11, abs=0.01)
    assert sum(work.seconds.values()) == pytest.approx(len(seen), abs=0.002)


def test_a_dip_where_only_the_recording_begins_or_ends_is_part_of_the_work():
    seen = readings([0.5, *[0.9] * 7, 0.5], tensor=0.77, clock=1.55e9)
    assert run(*seen, end={"complete": False}).gpus[0].work.seconds["working"] == len(seen)


def test_the_flops_at_the_power_limit_are_those_that_the_job_counted():
    report = run(*readings([0, 0.4, *[1] * 7, 0.58], tensor=0.727, clock=1.63e9))
    assert report.total.estimated_flops_per_second == pytest.approx(580e12, rel=0.03)


def test_a_record_without_the_busy_time_is_not_said_to_have_gaps():
    (record,) = read_records([DATA / "recordings/h200-jobs/mlp_bf16.json"], pytest.fail)
    del record.gpus[0].work.working["busy_ratio"]
    found = explain(record).bottleneck
    assert (found.code, found.message) == ("unknown", "The record lacks the GPU's busy time.")
    assert found.evidence[0].startswith("At work, GPU 0 was busy for an unknown part of the time.")

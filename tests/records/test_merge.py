from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from gisagent.insight.explain import job_reports
from gisagent.model.gpu_map import Indices
from gisagent.model.report import Range
from gisagent.model.snapshot import GpuProcess
from gisagent.util.errors import UsageError
from tests.records.scripted import EPOCH, GIB, card, codes, owning, record, steady
from tests.reports.results import WRONG, judged, stress


def rising(time):
    """Uneven, so that an overlap cannot be taken out by proportion."""
    values = {"energy_joules": 5e8 + 100 * time + 2 * time**2, "power_watts": 100 + 4 * time}
    return steady(time) | values | {"pcie_replays": 148 + time // 10}


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 30)), min_size=1, max_size=5))
def test_a_cards_recordings_add_up_and_their_overlaps_count_once(spans):
    [job] = job_reports(record(range(start, start + length + 1), rising) for start, length in spans)
    seconds = {time for start, length in spans for time in range(start, start + length)}
    [gpu] = job.gpus
    for name in ("energy_joules", "pcie_replays"):
        assert getattr(gpu, name) == approx(
            sum(rising(t + 1)[name] - rising(t)[name] for t in seconds)
        )
    assert gpu.seconds == job.job.seconds == len(seconds)
    assert gpu.power_watts.avg == approx(gpu.energy_joules / len(seconds))
    assert gpu.energy_share_joules == approx(gpu.energy_joules)
    assert (gpu.energy_source, gpu.process_count) == ("counter", 1)


def test_overlapping_recordings_of_a_card_with_no_counter_count_once():
    def readings(time):
        return steady(time) | {"energy_joules": None}

    [job] = job_reports([record(range(21), readings), record(range(10, 31), readings)])
    assert (job.total.energy_joules, job.gpus[0].energy_source) == (9_000, "integrated")
    assert "energy_joules" in job.total.estimated


@pytest.mark.parametrize(("times", "source"), [(range(5, 16), "counter"), (range(30, 41), "mixed")])
def test_integrated_power_gives_way_to_another_recordings_counter(times, source):
    [job] = job_reports([record(), record(times, lambda t: steady(t) | {"energy_joules": None})])
    [gpu] = job.gpus
    assert (gpu.energy_source, "energy_joules" in gpu.estimated) == (source, source == "mixed")


def test_tasks_on_one_card_are_not_taken_for_strangers():
    processes = [GpuProcess(1, True, GIB, 0.3), GpuProcess(2, True, GIB, 0.6)]
    tasks = [record(task=n, processes=processes, identify=owning(n, others=[1, 2])) for n in (1, 2)]
    [job] = job_reports(tasks)
    assert (job.gpus[0].shared, job.total.energy_share_joules) == (False, 6_000)
    assert (job.total.process_count, job.job.task, job.findings) == (2, None, ())


def test_tasks_that_share_a_card_with_a_stranger_add_their_shares():
    processes = [GpuProcess(pid, True, GIB, 0.3) for pid in (1, 2, 3)]
    [job] = job_reports(
        record(processes=processes, identify=owning(n, others=[1, 2, 3])) for n in (1, 2)
    )
    assert (job.gpus[0].shared, job.total.energy_share_joules) == (True, 4_000)


def test_cards_that_each_task_saw_as_gpu_0_stay_apart_and_are_named_by_bus():
    def idle(time):
        return steady(time) | {"utilization_ratio": 0}

    bound = [card(n, index=Indices(nvml=0, cuda=0)) for n in (0, 1)]
    [job] = job_reports([record(cards=bound[:1]), record(readings=idle, cards=bound[1:])])
    assert (job.total.energy_joules, job.total.power_watts.avg) == (12_000, 600)
    assert job.findings[0].message.startswith("GPU 11:00.0 was allocated and idle")


def test_an_index_on_which_tasks_differ_is_unknown():
    [job] = job_reports(record(cards=[card(index=Indices(cuda=n, minor=3))]) for n in (0, 1))
    assert job.gpus[0].index == Indices(minor=3)


def test_the_nodes_that_gave_no_record_are_named():
    [job] = job_reports(
        record(host=host, nodes=("gpu[8-11]",)) for host in ("gpu10.site.org", "gpu8")
    )
    assert (job.hosts, job.missing_nodes) == (("gpu8", "gpu10.site.org"), ("gpu9", "gpu11"))
    assert codes(job) == ["missing_nodes"]
    assert job.total.process_count == 2


def test_a_requeued_job_adds_its_attempts_without_the_wait_and_ends_as_the_last_did():
    first = record(end={"exit_code": None, "signal": 15})
    [job] = job_reports([record(range(1_000, 1_011), host="node2", restart=1), first])
    assert (job.job.seconds, job.job.end_timestamp_seconds) == (30, EPOCH + 1_010)
    assert (job.job.restart, job.job.exit_code, job.job.signal) == (1, 0, None)
    assert (job.total.energy_joules, job.total.power_watts) == (9_000, Range(300, 300, 300))
    assert job.total.max_memory_used_bytes == 10 * GIB


def test_a_recording_that_went_blind_hides_no_energy_of_one_within_it():
    blind = record(range(101), lambda time: steady(time) if time < 3 else None)
    [job] = job_reports([blind, record(range(1, 91))])
    assert (blind.total.energy_joules, job.total.energy_joules) == (600, 90 * 300)


def test_a_task_that_gave_no_record_is_missed_though_its_node_is_there():
    step = {"step": "0", "nodes": ("node1",), "labels": {"slurm_job_id": "42", "step_tasks": "3"}}
    tasks = [record(cards=[card(n)], task=n, **step) for n in range(3)]
    assert job_reports(tasks)[0].notes == ()
    assert (
        job_reports(tasks[1:])[0]
        .notes[0]
        .startswith("Only 2 of the 3 tasks of step 0 gave a record")
    )


def test_one_failed_or_killed_task_shows_in_the_job():
    [failed] = job_reports([record(), record(end={"exit_code": 3}), record()])
    [killed] = job_reports([record(), record(end={"complete": False, "exit_code": None})])
    assert (failed.job.exit_code, failed.job.complete, killed.job.complete) == (3, True, False)


def test_a_copy_of_a_record_or_of_its_checkpoint_counts_once():
    whole = record()
    early = replace(record(range(5), end={"complete": False}), run_ids=whole.run_ids)
    assert job_reports([whole, early, whole]) == [whole]


def test_jobs_of_other_ids_and_clusters_stay_apart():
    jobs = job_reports(
        [record(range(5, 9), id="7"), record(cluster="a"), record(range(1, 9), cluster="b")]
    )
    assert [(job.job.cluster, job.job.id) for job in jobs] == [
        ("a", "42"),
        ("b", "42"),
        (None, "7"),
    ]


def test_simulated_and_real_records_are_not_mixed():
    with pytest.raises(UsageError, match="simulated record"):
        job_reports([record(), replace(record(), simulated=True)])


def test_a_stress_record_that_ends_before_its_verdict_is_no_pass():
    [job] = job_reports([record(kind="stress", end={"complete": False})])
    assert (job.verdict.result, job.verdict.reasons[0].code) == ("inconclusive", "no_verdict")
    assert len(job.verdict.reasons) == 1


def test_a_merge_gives_a_lone_record_its_own_duration_to_the_millisecond():
    lone = record([0.0004, 0.5768])
    [job] = job_reports([lone])
    assert job.job.seconds == lone.job.seconds == 0.576
    [gpu] = lone.gpus
    assert round(gpu.end_timestamp_seconds - gpu.start_timestamp_seconds, 3) == gpu.seconds


def test_a_recording_that_is_met_again_in_a_merged_report_counts_once():
    ended, running = record(range(21)), record(range(30, 41), end={"complete": False})
    [served] = job_reports([ended, running])
    [job] = job_reports([ended, served, running])
    assert job.run_ids == (*ended.run_ids, *running.run_ids)
    assert (job.total.energy_joules, job.gpus[0].seconds) == (9_000, 30)


def test_merged_records_that_share_a_recording_never_count_it_twice():
    runs = [record(range(start, start + 11)) for start in (0, 20, 40, 60)]
    first, middle, last = (job_reports(runs[n : n + 2])[0] for n in range(3))
    [whole] = job_reports([first, middle, last])
    assert (whole.total.energy_joules, whole.job.seconds, whole.notes) == (12_000, 40, ())
    [part] = job_reports([first, middle])
    assert (part.total.energy_joules, part.run_ids) == (6_000, middle.run_ids)
    assert "left out" in part.notes[0]


@given(
    st.lists(
        st.tuples(st.integers(0, 60), st.integers(1, 20), st.sampled_from(["a", "b", "c"])),
        min_size=2,
        max_size=6,
    )
)
def test_no_wait_between_recordings_is_in_the_total_however_often_it_is_merged(spans):
    [job] = job_reports(record(range(at, at + length + 1), host=host) for at, length, host in spans)
    held = {(host, time) for at, length, host in spans for time in range(at, at + length)}
    seconds = len({time for _, time in held})
    for merged in (job, *job_reports([job])):
        assert merged.job.seconds == merged.total.seconds == seconds
        assert merged.total.power_watts.avg == approx(300 * len(held) / seconds, rel=1e-4)


def test_a_card_that_two_containers_recorded_under_their_own_host_names_is_one_card():
    [job] = job_reports(record(host=host, cards=[card()]) for host in ("pod-a", "pod-b"))
    assert (job.total.gpu_count, job.total.energy_joules, job.total.process_count) == (1, 6_000, 1)
    assert job.hosts == ("pod-a", "pod-b")


def test_a_stress_run_that_lacks_a_tasks_record_is_no_pass():
    step = {"step": "0", "nodes": ("node1",), "labels": {"slurm_job_id": "42", "step_tasks": "2"}}
    tasks = [judged("node1", [stress(680)], task=n, **step) for n in range(2)]
    [whole], [part] = job_reports(tasks), job_reports(tasks[1:])
    assert whole.verdict.result == job_reports([whole])[0].verdict.result == "pass"
    assert (part.verdict.result, part.verdict.reasons[0].code) == ("inconclusive", "missing_tasks")


@pytest.mark.parametrize("order", [1, -1])
def test_a_clean_rerun_does_not_hide_the_counts_of_the_stress_run_that_failed(order):
    results = [stress(680, wrong_results=3) | {"verdict": WRONG}, stress(680)][::order]
    [job] = job_reports(
        judged("node1", [result], times=range(30 * n, 30 * n + 9))
        for n, result in enumerate(results)
    )
    assert (job.verdict.result, job.gpus[0].stress.wrong_results) == ("fail", 3)


def test_a_stress_step_under_an_id_of_the_users_is_no_pass_without_one_of_its_tasks():
    step = {"step": "0", "nodes": ("node1",), "labels": {"slurm_job_id": "7", "step_tasks": "3"}}
    tasks = [judged("node1", [stress(680)], task=n, **step) for n in range(3)]
    # One task alone may have an ID of its own.
    results = [job_reports(tasks[:count])[0].verdict.result for count in (1, 2, 3)]
    assert results == ["pass", "inconclusive", "pass"]


def test_a_stress_run_that_failed_with_no_results_is_not_shown_with_those_of_a_rerun():
    runs = judged("node1", [{"verdict": WRONG}]), judged("node1", [stress(680)], times=[30, 31])
    [gpu] = job_reports(runs)[0].gpus
    assert (gpu.verdict.result, gpu.stress) == ("fail", None)

"""Merged figures against the truth, where attempts, tasks and blind spells fall unevenly."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from gisagent.insight.explain import job_reports
from gisagent.model.report import Range
from gisagent.model.snapshot import GpuProcess
from gisagent.records.total import total_of
from gisagent.reports.render import render
from tests.records.scripted import GIB, card, codes, owning, record, steady

EVEN = Range(300, 300, 300)


def run(start, end, cards=(0,), readings=steady, **options):
    times = [start + step for step in range(round(end - start) + 1)]
    return record(times, readings, cards=[card(number) for number in cards], **options)


def merged(*records):
    [job] = job_reports(records)
    return job


def until(last, readings=steady):
    return lambda time: readings(time) if time <= last else None


def resting(time):
    return steady(time, 100) | {"utilization_ratio": 0}


runs = st.tuples(st.integers(0, 20), st.integers(1, 6), st.sets(st.integers(0, 2), min_size=1))


@given(st.lists(runs, min_size=2, max_size=6), st.integers(1, 5))
def test_the_total_is_true_whichever_records_were_merged_before(runs, merged_before):
    # Ends fall on even seconds and starts on odd ones, so that no two runs merely touch.
    spans = [(4 * at + 1, 4 * (at + length) + 2, cards) for at, length, cards in runs]
    records = [run(*span) for span in spans]
    held = {(n, time) for start, end, cards in spans for n in cards for time in range(start, end)}
    counts = [sum((n, time) in held for n in range(3)) for time in {time for _, time in held}]
    in_steps = merged(merged(*records[:merged_before]), *records[merged_before:])
    for job in (merged(*records), in_steps):
        total = job.total
        assert job.job.seconds == total.seconds == len(counts)
        assert total.energy_joules == approx(300 * len(held))
        assert total.power_watts.avg == approx(300 * len(held) / len(counts))
        assert total.power_watts.max == approx(300 * max(counts))
        assert total.max_memory_used_bytes == 10 * GIB * max(counts)
        # The rows of a large job's nodes are made like this.
        assert total_of(job.gpus) == total


def test_a_cards_slices_that_take_turns_count_its_energy_once():
    turns = [(0, [0]), (200, [0, 1]), (400, [1]), (600, [0])]
    records = [run(start, start + 100, cards) for start, cards in turns]
    slices = [
        replace(each, gpus=tuple(replace(gpu, parent_uuid="GPU-card") for gpu in each.gpus))
        for each in records
    ]
    total = merged(*slices).total
    assert (total.energy_joules, total.power_watts) == (120_000, EVEN)


def test_a_plot_keeps_what_an_earlier_merge_put_after_a_gap():
    first, second, third = (run(start, start + 100) for start in (0, 1_000, 2_000))
    at_once, in_steps = merged(first, second, third), merged(merged(first, second), third)
    plots = [job.gpus[0].series.values["power_watts"] for job in (at_once, in_steps)]
    assert [value == 300 for value in plots[0]] == [value == 300 for value in plots[1]]


def test_time_with_no_readings_does_not_thin_out_the_mean_power():
    tasks = merged(run(0, 100, readings=until(20)), run(0.05, 100.05, readings=until(20.05)))
    assert tasks.gpus[0].power_watts == EVEN
    assert tasks.gpus[0].energy_seconds == 20.05
    requeued = merged(run(0, 100, (0, 1), until(-1)), run(1_000, 1_100, (2, 3), restart=1))
    assert requeued.total.power_watts == Range(600, 600, 600)


stretches = st.tuples(st.integers(0, 11), st.integers(1, 7), st.integers(-6, 6))


@given(st.tuples(stretches, stretches))
def test_two_recordings_that_are_blind_at_either_end_keep_the_true_power(stretches):
    records = []
    for at, length, blind in stretches:
        start, end = 4 * at, 4 * (at + length)
        seen = range(start + 4 * max(blind, 0), end + 4 * min(blind, 0) + 1)
        records.append(run(start, end, readings=lambda t, s=seen: steady(t) if t in s else None))
    [gpu] = merged(*records).gpus
    if most := max(each.gpus[0].energy_joules or 0 for each in records):
        assert gpu.energy_joules >= most
        assert (gpu.power_watts.avg, gpu.power_watts.max) == approx((300, 300))


def test_a_recording_that_went_blind_makes_no_energy_count_twice():
    job = merged(run(50, 120), run(70, 140, readings=until(100)), run(110, 160))
    assert (job.gpus[0].energy_joules, job.gpus[0].power_watts) == (110 * 300, EVEN)


def test_a_reboot_between_attempts_loses_no_energy_in_a_merge_by_steps():
    def rebooted(time):
        return steady(time) | {"energy_joules": 300 * (time - 500)}

    again = [run(*span, readings=rebooted, restart=1) for span in ((1_000, 1_100), (1_050, 1_300))]
    job = merged(merged(run(0, 100), again[0]), run(10, 90), again[1])
    assert job.total.energy_joules == 400 * 300


def test_a_merged_record_that_hides_a_later_state_says_so():
    first, last = run(0, 100), run(1_000, 2_000, restart=1)
    checkpoint = replace(run(1_000, 1_010, restart=1), run_ids=last.run_ids)
    assert "later state" in merged(merged(first, checkpoint), first, last).notes[0]
    assert merged(merged(first, last), first, checkpoint).notes == ()


def test_a_lost_card_is_not_taken_to_draw_power_for_the_rest_of_the_job():
    total = merged(run(0, 100), run(0, 100, (1,), until(20))).total
    assert (total.energy_joules, total.power_watts.avg) == (36_000, 360)


def test_the_least_power_is_of_the_cards_that_were_held_together():
    assert merged(run(0, 100), run(40, 60, (1,))).total.power_watts == Range(360, 600, 300)
    assert merged(run(0, 100), run(0.5, 100.5, (1,))).total.power_watts.min > 590


@pytest.mark.parametrize("form", ["text", "html", "csv", "dcgmi"])
def test_a_counter_with_no_power_reading_gives_a_mean_and_no_extremes(form):
    job = merged(run(0, 100), run(0, 100, (1,), lambda time: steady(time) | {"power_watts": None}))
    assert (job.gpus[1].power_watts, job.total.power_watts) == (Range(300), Range(600))
    assert "None" not in render([job], form)


def test_means_go_by_the_time_that_was_sampled():
    job = merged(run(0, 100, readings=until(10, resting)), run(1_000, 1_100, restart=1))
    for figures in (job.gpus[0], job.total):
        assert figures.utilization_ratio.avg == approx(90 / 110)
        assert (figures.idle_ratio, figures.coverage_ratio) == approx((10 / 110, 0.55))
    assert codes(job) == ["errors_unseen", "missing_energy", "low_coverage"]


def test_a_blind_recording_hides_no_good_one_within_it_also_after_an_earlier_attempt():
    job = merged(run(0, 100), run(1_000, 1_100, readings=until(1_010)), run(1_010, 1_100))
    assert job.total.energy_joules >= 190 * 300
    assert job.gpus[0].power_watts == EVEN
    assert job.total.coverage_ratio >= 0.95


def test_a_finding_does_not_claim_more_of_the_job_than_was_sampled():
    job = merged(run(0, 20, (1,), resting), run(1_000, 1_200, restart=1))
    assert job.findings[0].message.endswith("idle for 100% of the time sampled.")


@pytest.mark.parametrize(("catches_up", "source"), [(False, "mixed"), (True, "counter")])
def test_a_counter_that_sticks_for_a_while_loses_no_energy(catches_up, source):
    def readings(time):
        counted = 20 if 20 < time <= 80 else time - 60 * (time > 80 and not catches_up)
        return steady(time) | {"energy_joules": 5e8 + 300 * counted}

    [gpu] = run(0, 100, readings=readings).gpus
    assert (gpu.energy_joules, gpu.energy_source) == (30_000, source)


def test_a_count_of_processes_that_the_lists_cannot_settle_is_unknown():
    many = [GpuProcess(pid, True, GIB, 0.02) for pid in range(40)]
    job = run(0, 20, (0, 1), processes=many, identify=owning(*range(40)))
    assert ([gpu.process_count for gpu in job.gpus], job.total.process_count) == ([40, 40], None)
    hidden = merged(run(0, 20, identify=owning()), run(30, 50, processes=()))
    assert hidden.gpus[0].process_count is None


@pytest.mark.parametrize(("count", "shared"), [(32, False), (40, None)])
def test_many_tasks_on_one_card_are_not_taken_for_strangers(count, shared):
    tasks = [GpuProcess(pid, True, GIB, 0.02) for pid in range(count)]
    told = (owning(pid, others=range(count)) for pid in range(count))
    [gpu] = merged(*(run(0, 5, processes=tasks, identify=each) for each in told)).gpus
    assert (gpu.shared, gpu.process_count) == (shared, count)


def test_recordings_of_one_idle_slice_do_not_multiply_its_share():
    idle = [run(0, 100, processes=()) for _ in range(3)]
    quarter = {"parent_uuid": "GPU-card", "energy_share_joules": 7_500}
    job = merged(*(replace(each, gpus=(replace(each.gpus[0], **quarter),)) for each in idle))
    assert job.total.energy_share_joules == 7_500

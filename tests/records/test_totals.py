import gc
import json
import math
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from gisagent.model.gpu_map import Gpu
from gisagent.model.report import DcgmFigures, Range
from gisagent.model.snapshot import GpuProcess, Sample
from tests.records.scripted import (
    EPOCH,
    GIB,
    card,
    codes,
    owning,
    record,
    recording,
    snapshot,
    steady,
)

DAY = 86_400


def changed(**values):
    """Steady readings, but for these, each a value or a function of time."""
    return lambda t: steady(t) | {n: v(t) if callable(v) else v for n, v in values.items()}


@pytest.mark.case("J3")
@pytest.mark.parametrize(("seconds", "interval"), [(20, 1), (3 * DAY, 60)])
def test_short_and_long_jobs_get_the_counters_energy_with_samples_and_coverage(seconds, interval):
    lagging = changed(power_watts=250)
    [gpu] = record(range(0, seconds + 1, interval), lagging, interval=interval).gpus
    assert (gpu.energy_joules, gpu.energy_source) == (300 * seconds, "counter")
    assert (gpu.samples, gpu.coverage_ratio) == (seconds // interval + 1, 1)
    assert gpu.power_watts == Range(300, 300, 250)


def test_a_sound_busy_job_has_every_figure_and_no_finding():
    report = record()
    [gpu] = report.gpus
    assert (gpu.seconds, gpu.start_timestamp_seconds, gpu.process_count) == (20, EPOCH, 1)
    assert (gpu.correctable_ecc_errors, gpu.uncorrectable_ecc_errors, gpu.pcie_replays) == (0, 0, 0)
    assert (gpu.slowed_ratio["power"], gpu.slowed_ratio["reliability"]) == (0.5, None)
    assert (gpu.health.state, gpu.shared, gpu.energy_share_joules) == ("healthy", False, 6_000)
    assert gpu.processes[0].sm_utilization_ratio == 0.86
    assert gpu.sm_activity_ratio is None
    assert (report.findings, report.verdict) == ((), None)


def test_a_card_with_no_counter_integrates_power_and_says_so():
    report = record(readings=changed(energy_joules=None, power_watts=lambda t: 100 + 10 * t))
    assert (report.total.energy_joules, report.gpus[0].energy_source) == (4_000, "integrated")
    assert codes(report) == ["energy_integrated"]


def test_a_card_with_neither_counter_nor_power_has_no_energy_and_the_total_says_so():
    def readings(time):
        blind = changed(energy_joules=None, power_watts=None)
        return lambda gpu: (blind if gpu.index.nvml else steady)(time)

    report = record(readings=readings, cards=[card(0), card(1)])
    assert [gpu.energy_joules for gpu in report.gpus] == [6_000, None]
    assert (report.total.energy_joules, report.total.cards_without_energy) == (6_000, 1)
    assert codes(report) == ["no_energy"]


@pytest.mark.parametrize(
    "counter",
    [
        pytest.param(lambda t: 5e8 + 300 * t if t < 10 else 300 * (t - 9.5), id="reset"),
        pytest.param(lambda t: (2**32 / 1e3 - 3_100 + 300 * t) % (2**32 / 1e3), id="wrap"),
        pytest.param(lambda t: 0 if t == 10 else 5e8 + 300 * t, id="one false zero"),
        pytest.param(lambda t: 9e12 if t == 10 else 5e8 + 300 * t, id="one false leap"),
        pytest.param(lambda t: 5e8 + 300 * min(t, 10), id="stuck"),
    ],
)
def test_an_energy_counter_that_breaks_off_does_no_damage(counter):
    [gpu] = record(readings=changed(energy_joules=counter)).gpus
    assert (gpu.energy_joules, gpu.energy_source) == (approx(6_000), "mixed")


def test_a_job_that_ends_before_the_counter_moves_has_not_used_nothing():
    assert record([0, 0.05], changed(energy_joules=5e8)).total.energy_joules == 15


def test_a_lagging_copy_of_a_counter_from_another_source_is_no_reset():
    running = recording()
    for time, source, lag in ((0, "nvml", 0), (1, "nvml", 0), (2, "dcgm", 1), (3, "nvml", 0)):
        values = steady(time - 1.5 * lag) | {"pcie_replays": 148 - lag}
        running.add(snapshot(time, values, sources=dict.fromkeys(values, source)))
    [gpu] = running.report().gpus
    assert (gpu.energy_joules, gpu.pcie_replays, gpu.recorders) == (900, 0, ("dcgm", "nvml"))


@pytest.mark.parametrize(
    ("values", "growth"), [([7, 9, 0, 1], 3), ([2**32 - 2, 2**32 - 1, 1, 1], 3), ([7] * 4, 0)]
)
def test_errors_are_counted_by_growth_across_a_reset_or_a_wrap(values, growth):
    assert record(range(4), changed(pcie_replays=values.__getitem__)).total.pcie_replays == growth


def test_a_slowdown_is_never_more_than_the_whole_job():
    wild = changed(slowed_power_seconds=lambda t: t / 4 + (10_000 if t >= 10 else 0))
    assert record(readings=wild).gpus[0].slowed_ratio["power"] == 0.25


@pytest.mark.parametrize("counter", [None, lambda _: 0], ids=["absent", "stays at zero"])
def test_a_slowdown_for_heat_that_no_counter_shows_is_sampled(counter):
    hot = changed(slowed_thermal_seconds=counter, clock_event_reasons=lambda t: 0x20 * (t > 10))
    report = record(readings=hot)
    assert report.gpus[0].slowed_ratio["thermal"] == approx(0.5, abs=0.03)
    assert codes(report) == ["health", "thermal_slowdown"]


@pytest.mark.parametrize(("times", "state"), [((5, 9), "healthy"), ((5, 6), "failure")])
def test_a_hardware_slowdown_that_shows_only_at_a_change_of_clocks_is_no_failure(times, state):
    report = record(readings=changed(clock_event_reasons=lambda t: 0x8 * (t in times)))
    assert report.total.health.state == state


def test_a_gap_lowers_coverage_and_is_bridged_by_the_counter_alone():
    times = [*range(11), *range(90, 101)]
    report = record(times)
    assert (report.total.energy_joules, report.total.coverage_ratio) == (30_000, 0.2)
    assert codes(report) == ["low_coverage"]
    assert math.isnan(report.gpus[0].series.values["power_watts"][50])
    assert record(times, changed(energy_joules=None)).total.energy_joules == 6_000


def test_a_step_of_the_clock_changes_no_duration():
    running = recording()
    for time in range(21):
        taken = snapshot(time, steady(time))
        running.add(replace(taken, time=taken.time - 3_600 * (time > 10)))
    job = running.report().job
    assert (job.seconds, job.end_timestamp_seconds) == (20, EPOCH + 20)


def test_a_peak_between_samples_is_kept_but_not_one_from_before_the_job():
    running = recording()
    for time, peak in enumerate([70, 10, 33, 10]):
        running.add(snapshot(time, steady(time), extremes={"memory_used_bytes": (0, peak * GIB)}))
    assert running.report().total.max_memory_used_bytes == 33 * GIB


def test_only_xids_from_during_the_job_count_and_a_programs_fault_spares_the_card():
    running = recording()
    for time, xids in enumerate([{79: 1}, {79: 1, 31: 2}]):
        running.add(snapshot(time, steady(time), xids=xids))
    report = running.report(complete=True)
    assert (report.gpus[0].xids, report.total.xid_errors) == ({31: 2}, 2)
    assert (report.total.health.state, codes(report)) == ("healthy", ["program_fault"])


def test_a_new_uncorrectable_error_fails_the_cards_health():
    report = record(readings=changed(uncorrectable_ecc_errors=lambda t: 1 + (t > 5)))
    assert (report.total.uncorrectable_ecc_errors, report.total.health.state) == (1, "failure")


def test_a_card_that_never_answers_is_unknown_and_not_zero():
    report = record(readings=lambda time: None)
    [gpu] = report.gpus
    assert gpu.energy_joules is gpu.process_count is gpu.power_watts is gpu.pcie_replays is None
    assert (gpu.health.state, codes(report)) == ("unknown", ["no_readings"])


def test_an_idle_gpu_is_named():
    def readings(time):
        return lambda gpu: steady(time) | {"utilization_ratio": gpu.index.nvml == 0 or time > 94}

    [finding] = record(range(101), readings, cards=[card(0), card(1)]).findings
    assert finding.message == (
        "GPU 1 was allocated and idle for 94% of the job, 1 min 34 s of it before its work began."
    )


@pytest.mark.case("J5")
def test_busy_time_and_sm_activity_are_told_apart():
    report = record(readings=changed(utilization_ratio=1, sm_activity_ratio=0.5))
    assert (report.total.utilization_ratio.avg, report.total.sm_activity_ratio.avg) == (1, 0.5)
    assert codes(report) == ["sms_idle"]


@pytest.mark.case("J6")
@given(st.lists(st.none() | st.floats(0, 1), min_size=3, max_size=3))
def test_the_shares_of_three_jobs_on_one_card_sum_to_its_energy(uses):
    processes = [GpuProcess(pid, True, GIB, use) for pid, use in enumerate(uses)]
    gpus = [
        record(processes=processes, identify=owning(pid, others=range(3))).gpus[0]
        for pid in range(3)
    ]
    assert [(gpu.shared, gpu.process_count) for gpu in gpus] == [(True, 1)] * 3
    assert sum(gpu.energy_share_joules for gpu in gpus) == approx(6_000, abs=0.01)


def test_a_desktop_does_not_make_a_card_shared():
    processes = [GpuProcess(100), GpuProcess(7, compute=False)]
    [gpu] = record(processes=processes, identify=owning(100, others=[7])).gpus
    assert (gpu.shared, gpu.energy_share_joules) == (False, 6_000)


@pytest.mark.case("J8")
def test_a_processs_utilization_above_100_percent_is_dropped():
    running = recording()
    for time, use in enumerate([0.5, 0.5, 26.19, 0.5]):
        running.add(snapshot(time, steady(time), processes=[GpuProcess(100, True, GIB, use, use)]))
    [process] = running.report().gpus[0].processes
    assert (process.sm_utilization_ratio, process.memory_utilization_ratio) == (0.5, 0.5)


def test_two_slices_of_a_card_count_its_energy_once_and_their_own_memory():
    slices = [
        Gpu(f"MIG-{n}", card().bus_id, "H100 MIG 3g.40gb", parent_uuid=card().uuid) for n in "ab"
    ]
    running = recording(slices)
    for time in range(21):
        taken = snapshot(time, steady(time), cards=[card(mig=tuple(slices))])
        for part, used in zip(slices, (GIB, 2 * GIB), strict=True):
            values = {"memory_used_bytes": used}
            taken.samples[part.uuid] = Sample(time, values, fresh=frozenset(values), processes=())
        running.add(taken)
    report = running.report()
    assert [gpu.energy_share_joules for gpu in report.gpus] == [3_000, 3_000]
    assert (report.total.energy_joules, report.total.energy_share_joules) == (6_000, 6_000)
    assert (report.total.max_memory_used_bytes, report.total.power_watts.avg) == (3 * GIB, 300)


@pytest.mark.case("J4")
def test_what_dcgm_leaves_out_is_filled_from_nvml():
    dcgm = {card().uuid: DcgmFigures(energy_joules=5_800, dropped=("max_memory_used_bytes",))}
    report = record(end={"dcgm": dcgm})
    [gpu] = report.gpus
    assert (gpu.process_count, gpu.max_memory_used_bytes) == (1, 10 * GIB)
    assert gpu.dcgm.process_count is gpu.dcgm.max_memory_used_bytes is None
    assert (gpu.recorders, report.findings) == (("dcgm", "nvml"), ())


def test_where_dcgm_disagrees_ours_stands_and_it_is_noted():
    report = record(end={"dcgm": {card().uuid: DcgmFigures(energy_joules=251)}})
    assert report.total.energy_joules == 6_000
    assert report.gpus[0].dcgm.disagreements == ("energy: 251 J against 6,000 J",)
    assert codes(report) == ["dcgm_disagrees"]


def test_a_month_of_short_lived_processes_needs_no_more_memory_than_a_day():
    def run(running, hours):
        for time in range(hours.start * 3_600, hours.stop * 3_600, 360):
            running.add(snapshot(time, steady(time), processes=[GpuProcess(time)]))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        running = recording(interval=360, identify=lambda pids: owning(*pids)(pids))
        day, month = run(running, range(24)), run(running, range(24, 720))
    finally:
        tracemalloc.stop()
    assert month < day + 30_000
    report = running.report()
    assert (report.total.process_count, len(report.gpus[0].processes)) == (7_200, 32)
    assert len(json.dumps(report.to_json(series=True))) < 30_000


def test_a_long_jobs_plot_keeps_its_shape():
    def readings(time):
        return steady(time) | {"power_watts": 100 if time <= 5_000 else 600}

    series = record(range(0, 10_001, 10), readings, interval=10).gpus[0].series
    watts = series.values["power_watts"]
    assert 120 <= len(watts) <= 240
    assert (watts[int(4_800 / series.step_seconds)], watts[-1]) == (100, 600)

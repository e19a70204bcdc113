"""Time that was not seen is never reported as if nothing had happened in it."""

import csv
import io
import json
from dataclasses import replace

import pytest
from pytest import approx

from gisagent.insight.explain import job_reports
from gisagent.model.report import Report
from gisagent.model.snapshot import GpuProcess, Listening
from gisagent.records.counts import MAX_XID_EVENTS
from gisagent.reports.render import caveats, render
from gisagent.util.typed_json import decode
from tests.records.scripted import EPOCH, card, codes, record, recording, snapshot, steady
from tests.support import DATA

ENERGY, SHARE, ECC = "energy_joules", "energy_share_joules", "uncorrectable_ecc_errors"
OURS = (GpuProcess(100),)


def feed(running, times, readings=steady, *, clock_step=0, **options):
    for time in times:
        taken = snapshot(time, readings(time), processes=OURS, **options)
        running.add(replace(taken, time=taken.time + clock_step, boot_id="boot"))
    return running


def as_the_daemon_reads(running, times, readings=steady):
    """Counters are read every 10 s, and carried over in between."""
    for time in times:
        slow = {ECC, "correctable_ecc_errors", "pcie_replays", "slowed_power_seconds"}
        slow |= {ENERGY} if time == times[0] else set()
        now, before = readings(time), readings(time // 10 * 10)
        if now is None:
            running.add(snapshot(time, None))
        else:
            fresh = frozenset(now.keys() - slow if time % 10 else now)
            values = now | {name: before[name] for name in slow}
            running.add(snapshot(time, values, fresh=fresh, processes=OURS))
    return running.report(complete=True)


@pytest.mark.parametrize("times", [range(3, 8), range(3, 18), range(3, 48)])
def test_a_job_that_the_daemon_finds_between_slow_readings_has_no_marks(times):
    report = as_the_daemon_reads(recording(), times)
    total = report.total
    assert (total.estimated, total.unseen_seconds, report.findings) == ((), {}, ())
    assert (total.health.state, report.gpus[0].energy_source) == ("healthy", "counter")
    assert total.energy_joules == 300 * (len(times) - 1)


def test_a_card_that_hangs_before_the_end_is_not_called_healthy_or_free_of_errors():
    report = as_the_daemon_reads(recording(), range(41), lambda t: steady(t) if t <= 37 else None)
    for figures in (report.gpus[0], report.total):
        assert (figures.health.state, figures.uncorrectable_ecc_errors) == ("unknown", None)
        assert (figures.unseen_seconds[ECC], figures.unseen_seconds[ENERGY]) == (10, 3)
    assert codes(report) == ["no_closing_reading", "missing_energy"]
    assert "double-bit ECC unknown" in render([report], "text")


@pytest.mark.parametrize("last_answer", [8, 9, 11])
def test_energy_is_the_counters_if_a_card_hangs_while_the_power_stands_in(last_answer):
    running = recording()
    for time in range(21):
        values = steady(time) | {ENERGY: steady(time // 4 * 4)[ENERGY], "power_watts": 500}
        fresh = frozenset(values.keys() - {ENERGY} if time % 4 else values)
        answer = values if time <= last_answer else None
        running.add(snapshot(time, answer, fresh=fresh, processes=OURS))
    (gpu,) = running.report(complete=True).gpus
    assert (gpu.energy_joules, gpu.energy_source) == (8 * 300, "counter")
    assert (gpu.energy_share_joules, gpu.unseen_seconds[ENERGY]) == (8 * 300, 12)


def test_an_error_that_was_seen_before_a_hang_still_shows():
    report = record(readings=lambda t: steady(t) | {ECC: 1 + (t > 5)} if t < 15 else None)
    assert (report.total.uncorrectable_ecc_errors, report.total.health.state) == (1, "failure")
    assert "double-bit ECC at least 1" in " ".join(render([report], "text").split())


def test_one_cards_zero_is_not_the_total_while_another_card_was_not_seen():
    def readings(time):
        return lambda gpu: None if gpu.index.nvml and time > 10 else steady(time)

    report = record(readings=readings, cards=[card(0), card(1)])
    assert [g.uncorrectable_ecc_errors for g in (*report.gpus, report.total)] == [0, None, None]


def test_the_totals_unseen_time_says_that_it_is_a_sum():
    for cards in ([card(0)], [card(0), card(1)]):
        report = record(readings=lambda t: steady(t) if t <= 10 else None, cards=cards)
        text = " ".join(render([report], "text").split())
        assert ("(summed over the GPUs)" in text) == (len(cards) > 1)


def test_every_format_says_what_time_the_energy_covers():
    failing = {ENERGY: None, "power_watts": None}
    report = record(readings=lambda t: steady(t) | (failing if t > 2 else {}))
    assert (codes(report), report.total.health.state) == (["missing_energy"], "healthy")
    for format in ("text", "html"):
        assert "at least 600 J" in render([report], format)
        assert "counter, for 2.0 s of 20.0 s" in render([report], format)
    [job] = json.loads(render([report], "json"))["jobs"]
    assert job["total"]["unseen_seconds"] == {ENERGY: 18, SHARE: 18, "power_watts": 18}
    [row] = csv.DictReader(io.StringIO(render([report], "csv")))
    assert (row["energy_seconds"], row["unseen_seconds"].split()[0]) == ("2", "energy_joules:18")
    assert "18.0 s of energy" in " ".join(caveats(report, "dcgmi"))


def test_a_jump_of_the_counter_beyond_the_cards_limit_is_left_out_and_every_format_says_so():
    def readings(time):
        return steady(time) | {"power_limit_watts": 300, ENERGY: 300 * time + 5e3 * (time > 9)}

    report = record(readings=readings)
    assert (report.total.energy_joules, codes(report)) == (6_000, ["estimated"])
    assert all("about 6.00 kJ" in render([report], format) for format in ("text", "html"))
    [row] = csv.DictReader(io.StringIO(render([report], "csv")))
    assert row["estimated"].split() == [ENERGY, SHARE]
    assert "estimates: energy" in " ".join(caveats(report, "dcgmi"))
    [twice] = job_reports([report, record(range(15, 31), readings)])
    assert (twice.total.energy_joules, twice.total.estimated) == (9_000, (ENERGY, SHARE))


def test_xids_are_unknown_while_no_collector_listens_and_counters_span_that_time():
    running = recording()
    for time in range(21):
        taken = snapshot(time, None if time in (9, 10) else steady(time))
        heard = Listening(0, min(time, 8), time) if time < 11 else Listening(11, time, time)
        running.add(replace(taken, listening={card().uuid: heard}))
    report = running.report(complete=True)
    total = report.total
    assert (total.xid_errors, total.uncorrectable_ecc_errors, total.energy_joules) == (None, 0, 6e3)
    assert total.unseen_seconds == {"xid_errors": 3, "health": 3}
    assert (total.health.state, codes(report)) == ("unknown", ["errors_unseen"])


def test_a_storm_of_xids_is_counted_in_full_in_a_small_record():
    def stormy(times):
        running = recording()
        for time in times:
            running.add(snapshot(time, steady(time), xids={13: 3 * time, 31: time // 2}))
        return running.report()

    [gpu] = job_reports([stormy(range(201)), stormy(range(50, 151))])[0].gpus
    assert (gpu.xids, gpu.estimated) == ({13: 600, 31: 100}, ())
    assert len(gpu.xid_events) <= MAX_XID_EVENTS


def older(report):
    """As an earlier release stored it."""
    data = json.loads((DATA / "format1/record-job.json").read_text())
    now = report.to_json()
    gpus = [{key: gpu[key] for key in data["gpus"][0] if key in gpu} for gpu in now["gpus"]]
    return decode(Report, {key: now[key] for key in data if key in now} | {"gpus": gpus})


@pytest.mark.parametrize(("stored", "clock_step"), [(older, 0), (replace, 0), (replace, -3_600)])
def test_a_recording_that_continues_another_makes_the_whole_job_once(stored, clock_step):
    def readings(time):
        return steady(time) | {ECC: 1 + 2 * (time > 25)}

    earlier = stored(feed(recording(), range(21), readings).report())
    later = recording()
    later.continue_from(earlier)
    report = feed(later, range(30, 41), readings, clock_step=clock_step).report(complete=True)
    assert (report.job.start_timestamp_seconds, report.job.seconds) == (EPOCH + 20, 20)
    assert (report.total.energy_joules, report.total.uncorrectable_ecc_errors) == (6_000, 2)
    # A counter on /metrics cannot be marked as an estimate.
    assert later.energy_share(card().uuid) == 3_000
    [job] = job_reports([earlier, report])
    total = job.total
    assert (job.job.seconds, total.energy_joules, total.uncorrectable_ecc_errors) == (40, 12e3, 2)
    assert (total.xid_errors, total.unseen_seconds["xid_errors"]) == (None, 10)
    assert (total.estimated, total.health.state) == ((SHARE,), "failure")


def test_a_driver_that_was_reloaded_during_a_restart_leaves_the_gap_unseen():
    earlier, later = feed(recording(), range(21)).report(), recording()
    later.continue_from(earlier)
    feed(later, range(30, 41), lambda t: steady(t) | {ENERGY: 300 * (t - 28), ECC: 0})
    total = job_reports([earlier, later.report()])[0].total
    assert (total.energy_joules, total.uncorrectable_ecc_errors) == (9_000, None)
    assert (total.unseen_seconds[ENERGY], total.unseen_seconds[ECC]) == (10, 10)


@pytest.mark.parametrize("learns_late", [False, True])
def test_a_recorder_that_wakes_long_after_the_jobs_end_reports_only_the_job(learns_late):
    running = feed(recording(), range(6))
    feed(running, [100, 101] if learns_late else [])
    running.ended = 20
    report = feed(running, [102]).report(complete=True)
    [gpu] = report.gpus
    assert gpu.seconds == gpu.energy_seconds == report.total.seconds == report.job.seconds == 20
    assert (gpu.energy_joules, gpu.energy_share_joules) == approx((6_000, 6_000))
    assert (gpu.coverage_ratio, gpu.uncorrectable_ecc_errors) == (0.25, 0)
    assert {ENERGY, SHARE} <= set(gpu.estimated)


def test_a_closing_reading_a_moment_after_the_end_is_no_estimate():
    running = feed(recording(), range(21))
    running.ended = 20.2
    report = feed(running, [20.4]).report(complete=True)
    assert (report.total.estimated, report.total.unseen_seconds, report.findings) == ((), {}, ())


@pytest.mark.parametrize(
    ("times", "step", "seconds"), [(range(25, 46), -15, 40), (range(10, 31), 3_600, 30)]
)
def test_a_step_of_the_clock_between_two_recordings_changes_no_total(times, step, seconds):
    records = [feed(recording(), range(21)), feed(recording(), times, clock_step=step)]
    [job] = job_reports(each.report() for each in records)
    assert (job.job.seconds, job.total.energy_joules) == (seconds, 300 * seconds)
    assert "clock of node1 was changed" in job.notes[0]


def test_older_records_whose_counters_contradict_their_times_are_marked():
    records = [feed(recording(), range(21)), feed(recording(), range(25, 46), clock_step=-15)]
    total = job_reports(older(each.report()) for each in records)[0].total
    assert (total.energy_joules, total.power_watts.avg) == (12_000, 300)
    assert ENERGY in total.estimated


@pytest.mark.parametrize(("errors", "count", "state"), [(0, 0, "unknown"), (2, 2, "failure")])
def test_a_counter_that_reads_0_at_a_late_first_reading_has_missed_nothing(errors, count, state):
    running = feed(recording(), [2], lambda t: steady(t) | {ECC: 0})
    running.backdate(2)
    report = feed(running, range(3, 21), lambda t: steady(t) | {ECC: errors}).report(complete=True)
    for total in (report.total, job_reports([report, record(range(30, 41))])[0].total):
        assert (total.uncorrectable_ecc_errors, ECC in total.unseen_seconds) == (count, False)
        # Its 7 errors may have come after the job began, and so may an XID.
        assert (total.correctable_ecc_errors, total.xid_errors) == (None, None)
        assert total.health.state == state


def test_a_counter_that_reads_0_after_a_gap_in_which_it_may_have_been_reset_proves_nothing():
    earlier = feed(recording(), range(21), lambda t: steady(t) if t < 15 else None).report()
    later = recording()
    later.continue_from(earlier)
    total = feed(later, range(30, 41), lambda t: steady(t) | {ECC: 0}).report().total
    assert (total.uncorrectable_ecc_errors, total.unseen_seconds[ECC]) == (None, 10)

import pytest

from tests.records.scripted import codes, recording, snapshot, steady


@pytest.mark.parametrize(
    ("late", "seconds", "found"), [(2, 100, False), (2, 20, True), (30, 1_000, True)]
)
def test_a_slightly_late_first_reading_is_marked_but_is_no_finding(late, seconds, found):
    running = recording()
    for time in range(late, seconds + 1):
        running.add(snapshot(time, steady(time)))
    running.backdate(late)
    report = running.report(complete=True)
    assert report.total.unseen_seconds["energy_joules"] == late
    assert report.total.xid_errors is None
    assert [code in codes(report) for code in ("missing_energy", "errors_unseen")] == [found] * 2

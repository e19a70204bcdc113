import time

import pytest
from pytest import approx

from gisagent.util.errors import UsageError
from gisagent.util.times import parse_since

# 2023-11-14 12:00:00 UTC
NOON = 1_699_963_200
HOUR, DAY = 3_600, 86_400


@pytest.fixture(autouse=True)
def two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EET-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "text",
    ["2023-11-14", " 2023/11/14 ", "20231114", "2023.11.14", "14 Nov 2023", "November 14, 2023"],
)
def test_a_date_begins_at_local_midnight(text):
    assert parse_since(text) == NOON - 14 * HOUR


@pytest.mark.parametrize(
    "text",
    [
        *("2023-11-14 14:00", "2023-11-14T14:00:00", "2023-11-14t12:00:00.5Z"),
        *("2023-11-14 12:00:00 UTC", "2023-11-14 7:00-05:00", str(NOON), f"@{NOON}"),
    ],
)
def test_a_time_is_local_unless_it_has_a_zone(text):
    assert parse_since(text) == NOON


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *{"7d": 7 * DAY, "2 Weeks ago": 14 * DAY, "last week": 7 * DAY, "90": 90}.items(),
        *{
            "now-3days": 3 * DAY,
            "1.5h": 1.5 * HOUR,
            "01:30:00": 1.5 * HOUR,
            "2023.5": 2023.5,
        }.items(),
    ],
)
def test_a_duration_counts_back_from_now(monkeypatch, text, seconds):
    monkeypatch.setattr(time, "time", lambda: NOON)
    assert parse_since(text) == approx(NOON - seconds, abs=1e-3)


def test_yesterday_begins_at_midnight():
    began = parse_since("Yesterday")
    assert time.localtime(began)[3:6] == (0, 0, 0)
    assert DAY <= time.time() - began <= 2 * DAY + 60


@pytest.mark.parametrize(
    "text", ["", "01/02/2023", "2023-02-30", "2023-11-14 25:00", "2999-01-01", "-1d", "9" * 200]
)
def test_anything_else_is_refused(text):
    with pytest.raises(UsageError, match="--since: "):
        parse_since(text)


@pytest.mark.parametrize("text", ["2023", "1M", "now-6M", "2 M ago"])
def test_what_may_be_a_year_or_a_month_is_not_taken_for_seconds_or_minutes(text):
    with pytest.raises(UsageError, match="could mean a year or a month"):
        parse_since(text)

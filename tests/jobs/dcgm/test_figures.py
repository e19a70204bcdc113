"""What real engines replied for jobs on an H200, cleaned."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.jobs.dcgm.figures import clean
from gisagent.sources.dcgm import blanks
from gisagent.sources.dcgm.job import CardStatistics
from gisagent.util.typed_json import encode

both_versions = pytest.mark.parametrize("version", ["3.3.9", "4.6.0"])


def recorded(version, run):
    path = Path(__file__).parent / "data" / f"h200-job-statistics-{version}.json"
    return json.loads(path.read_text())[run]


def cleaned(version="4.6.0", run="every1s", keep=3_600, **changes):
    return clean(CardStatistics({**recorded(version, run)["gpu"], **changes}, None), keep)


@both_versions
def test_a_sampled_job_comes_out_in_base_units(version):
    card = cleaned(version)
    assert card.energy_joules == pytest.approx(
        recorded(version, "every1s")["counter_joules"], rel=0.03
    )
    assert 690 < card.power_watts.max < 710
    assert card.sm_clock_hertz.max == 1.98e9
    assert 0.9 < card.utilization_ratio.max <= 1
    # dcgmi printed over 52,000% for this.
    assert 0.5 < card.slowed_ratio["power"] < 0.6
    assert card.process_count == 1
    assert 0.5 < card.processes[0].sm_utilization_ratio <= 1
    assert not card.partial


@both_versions
@pytest.mark.case("J4", "T3")
def test_an_unsampled_job_has_no_figure_at_all(version):
    card = encode(cleaned(version, "every30s"))
    known = {key for key, value in card.items() if value not in (None, [], {}) and key != "partial"}
    assert known == {"seconds", "slowed_ratio", "health", "dropped"}
    assert set(card["slowed_ratio"].values()) == {None}
    assert card["health"]["state"] == "unknown"
    assert {"energy_joules", "utilization_ratio", "process_count"} <= set(card["dropped"])


@both_versions
def test_samples_cut_short_by_another_client_are_noticed(version):
    card = cleaned(version, "outlives_keep_age")
    assert (card.partial, card.energy_joules) == (True, None)


def test_a_job_longer_than_the_keep_age_is_partial():
    assert cleaned(keep=10).partial


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"pcieReplays": 7}, "pcie_replays"),
        ({"eccDoubleBit": 2}, "uncorrectable_ecc_errors"),
        ({"numXidCriticalErrors": 10}, "xid_errors"),
        ({"energyConsumed": -5}, "energy_joules"),
        ({"energyConsumed": 10**15}, "energy_joules"),
        ({"smUtilization": {"minValue": 0, "maxValue": 2619, "average": 60}}, "utilization_ratio"),
    ],
)
def test_what_cannot_be_the_jobs_figure_is_dropped_and_named(changes, name):
    assert getattr(cleaned(), name) is not None
    card = cleaned(**changes)
    assert getattr(card, name) is None
    assert name in card.dropped


@pytest.mark.case("T3")
@pytest.mark.parametrize("blank", ["", "<<<NULL>>>", "<<<NOT_SUPPORTED>>>"])
def test_a_blank_string_is_no_name(blank):
    assert blanks.text(blank) is None


WHOLE = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([0, 2147483632, 9223372036854775792])


@given(
    end=WHOLE,
    energy=WHOLE,
    slowed=WHOLE,
    power=st.fixed_dictionaries(dict.fromkeys(("minValue", "maxValue", "average"), st.floats())),
)
def test_no_reply_gives_an_impossible_figure(end, energy, slowed, power):
    card = cleaned(endTime=end, energyConsumed=energy, powerViolationTime=slowed, powerUsage=power)
    json.dumps(encode(card), allow_nan=False)
    assert 0 <= (card.slowed_ratio["power"] or 0) <= 1
    assert 0 <= (card.energy_joules or 0) < math.inf
    assert card.power_watts is None or 0 <= card.power_watts.min <= card.power_watts.max <= 5_000

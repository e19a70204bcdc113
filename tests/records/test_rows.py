"""A row of the table of fields is all that a reading needs to reach a job's record."""

import pytest

from gisagent.insight.explain import job_reports
from gisagent.jobs.recording import Recording
from gisagent.model.field import COUNTER, GAUGE, Dcgm, Field, NvmlCall, NvmlValue
from gisagent.model.job_info import JobInfo
from gisagent.node.node import Node
from gisagent.records.files import read_records
from gisagent.records.store import write_record
from gisagent.sources.fields import FIELDS
from tests.records.scripted import card, record
from tests.support import eventually


def everything(time):
    """A value for every row, with many digits."""
    return dict.fromkeys(FIELDS, 123456.789 + time * 0.987) | {"clock_event_reasons": 4}


def test_every_reading_reaches_a_total_of_one_recording_and_of_a_merge():
    first, second = (record(range(start, start + 11), everything) for start in (0, 5))
    for [gpu] in (first.gpus, job_reports([first, second])[0].gpus):
        assert [n for n in FIELDS if getattr(gpu, n, gpu.readings.get(n)) is None] == []
        assert gpu.readings["nvlink_tx_bytes"] == {"growth": pytest.approx(0.987 * gpu.seconds)}
        assert gpu.readings["clock_event_reasons"] == {"bits": 4}
        assert gpu.readings["nvlink_links"] == {"max": everything(gpu.seconds)["nvlink_links"]}
        assert (gpu.stretches, gpu.unseen_seconds) == ({}, {})


def test_a_record_of_56_gpus_with_every_reading_and_full_plots_is_under_1_mb(tmp_path):
    report = record(range(0, 350, 5), everything, cards=[*map(card, range(56))], interval=5)
    assert write_record(tmp_path, report).stat().st_size < 1e6


def test_rows_that_are_passed_in_are_read_totalled_stored_and_merged(simulate, tmp_path):
    simulated = simulate({"cards": [{"model": "h200"}], "dcgm": {}})
    rows = (
        Field("clock_hertz", GAUGE, "By NVML.", None, NvmlCall("ClockInfo", (2,), scale=1e6)),
        Field("lanes", GAUGE, "By DCGM.", Dcgm(238, "LANES"), None, total="highest"),
        Field("flips", COUNTER, "By NVML's batch.", None, NvmlValue(3)),
    )
    with Node(simulated.settings, fields={**FIELDS, **{row.name: row for row in rows}}) as node:

        def read():
            return node.snapshot(everything=True, wait=30)

        eventually(lambda: "lanes" in read().samples[simulated.cards[0].uuid].values)
        both = [Recording(JobInfo("7"), node.map(), interval=1, fields=node.fields) for _ in "ab"]
        for recordings in (both[:1], both, both, both[1:]):
            simulated.simulation.inject("count", name="correctable_ecc_errors", amount=2)
            taken = read()
            for running in recordings:
                running.add(taken)
    for running in both:
        write_record(tmp_path / "records", running.report())
    [gpu] = job_reports(read_records([tmp_path / "records"], pytest.fail))[0].gpus
    assert [gpu.readings[row.name] for row in rows] == [
        dict.fromkeys(("avg", "max", "min"), 3.201e9),
        {"max": 16},
        {"growth": 6},
    ]

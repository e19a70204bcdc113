"""Merged energy, ECC errors and XIDs against a card whose history is known.

Recordings overlap, read at different moments and are blind for spells. Each figure must be right
for the time that it claims to cover, and may be an estimate only where no reading could settle it.
"""

import json
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pytest import approx

from gisagent.insight.explain import job_reports
from gisagent.model.report import Report
from gisagent.model.snapshot import Listening
from gisagent.util.typed_json import decode
from tests.records.scripted import card, recording, snapshot, steady

ENERGY, ECC, XIDS = "energy_joules", "correctable_ecc_errors", "xid_errors"
END = 40
NEW_KEYS = ("stretches", "xid_events", "unseen_seconds", "estimated", "readings")


@dataclass
class History:
    """What happens in each second. Second t runs from t to t + 1."""

    watts: list[int]
    ecc: list[int]
    xids: list[int]

    def readings(self, time):
        counted = {ENERGY: 5e8 + sum(self.watts[:time]), ECC: 7 + self.ecc_before(time)}
        return steady(time) | counted | {"power_watts": self.watts[min(time, END - 1)]}

    def ecc_before(self, time):
        return sum(second < time for second in self.ecc)

    def truth(self, seconds):
        return {
            ENERGY: sum(self.watts[second] for second in seconds),
            ECC: sum(second in seconds for second in self.ecc),
            XIDS: sum(second in seconds for second in self.xids),
        }


@dataclass
class Plan:
    times: list[int]
    # In these rounds its collector is dead.
    blind: set[int]

    @property
    def read(self):
        return [time for time in self.times if time not in self.blind]

    @property
    def heard(self):
        """Each wait between two rounds in which a collector listened."""
        return [(a, b) for a, b in pairwise(self.times) if not {a, b} & self.blind]

    def record(self, history):
        running, count, listening = recording(interval=3), 0, None
        for before, time in pairwise([None, *self.times]):
            if time not in self.blind:
                heard = (before, time) in self.heard
                count += sum(before <= second < time for second in history.xids) if heard else 0
                listening = Listening(listening.since if heard else time, time, time)
            taken = snapshot(time, None if time in self.blind else history.readings(time))
            xids = {card().uuid: {13: count}} if listening else {}
            running.add(replace(taken, xids=xids, listening=dict.fromkeys(xids, listening)))
        return running.report(complete=True)


@st.composite
def plans(draw):
    start = draw(st.integers(0, END - 4))
    steps = draw(st.lists(st.integers(1, 3), min_size=1, max_size=12))
    times = [time for time in accumulate(steps, initial=start) if time <= END]
    spells = draw(st.lists(st.tuples(st.integers(-2, 12), st.integers(1, 5)), max_size=2))
    return Plan(times, {t for at, n in spells for t in times[max(at, 0) : max(at + n, 0)]})


seconds = st.lists(st.integers(0, END - 1), max_size=8)
histories = st.builds(
    History, st.lists(st.integers(60, 690), min_size=END, max_size=END), seconds, seconds
)
# Shrinking a failure takes minutes.
quick = settings(max_examples=200, phases=[Phase.generate])
several = st.lists(plans(), min_size=1, max_size=4)


def seconds_in(spans):
    return {second for start, end in spans for second in range(start, end)}


def stored(report, *, without=()):
    data = json.loads(json.dumps(report.to_json(series=True)))
    data["gpus"] = [{k: v for k, v in gpu.items() if k not in without} for gpu in data["gpus"]]
    return decode(Report, data)


def merges(records):
    """All at once, and one after the other through files."""
    [at_once] = job_reports(map(stored, records))
    in_steps = records[0]
    for record in records[1:]:
        [in_steps] = job_reports([stored(in_steps), stored(record)])
    return at_once, in_steps


@quick
@given(histories, several)
def test_counters_are_exact_between_any_two_readings_and_the_rest_is_said_to_be_unseen(
    history, plans
):
    held = seconds_in((plan.times[0], plan.times[-1]) for plan in plans)
    read = sorted({time for plan in plans for time in plan.read})
    counted = seconds_in(pair for pair in pairwise(read) if seconds_in([pair]) <= held)
    for job in merges([plan.record(history) for plan in plans]):
        for figures in (job.gpus[0], job.total):
            for name in (ENERGY, ECC):
                truth = history.truth(counted)[name]
                assert name not in figures.estimated
                assert figures.unseen_seconds.get(name, 0) == len(held - counted)
                assert getattr(figures, name) == (truth if truth or counted == held else None)
            assert figures.health.state != "healthy" or counted == held


@quick
@given(histories, several)
def test_each_xid_that_was_heard_counts_once_or_the_count_is_an_estimate(history, plans):
    held = seconds_in((plan.times[0], plan.times[-1]) for plan in plans)
    heard = seconds_in(span for plan in plans for span in plan.heard)
    truth = history.truth(heard)[XIDS]
    # Two recordings can be in doubt only about an XID in a wait in which a third time falls:
    # the moment at which one of them began or ceased to listen.
    edges = {t for plan in plans for span in plan.heard for t in span if _is_edge(plan, t)}
    waits = [(a, b) for plan in plans for a, b in plan.heard if history.truth(range(a, b))[XIDS]]
    in_doubt = any(a < edge < b for a, b in waits for edge in edges)
    for job in merges([plan.record(history) for plan in plans]):
        total = job.total
        assert total.unseen_seconds.get(XIDS, 0) == len(held - heard)
        assert (total.health.state == "healthy") <= (heard == held)
        if XIDS in total.estimated:
            assert in_doubt
            assert total.xid_errors > 0
        else:
            assert total.xid_errors == (truth if truth or heard == held else None)


def _is_edge(plan, time):
    return sum(time in span for span in plan.heard) == 1


@quick
@given(histories, several)
def test_records_without_the_times_of_their_readings_are_right_or_marked(history, plans):
    # An earlier release did not know when its collector was dead, but for its energy's time.
    plans = [replace(plan, blind={t for t in plan.blind if t > plan.times[1]}) for plan in plans]
    held = seconds_in((plan.times[0], plan.times[-1]) for plan in plans)
    [job] = job_reports(stored(plan.record(history), without=NEW_KEYS) for plan in plans)
    total, sighted = job.total, not any(plan.blind for plan in plans)
    marked = {*total.estimated, *total.unseen_seconds}
    assert not sighted or not marked & {ENERGY, ECC}
    if ENERGY not in marked:
        assert total.energy_joules == approx(history.truth(held)[ENERGY])
    elif ENERGY not in total.estimated:
        # "At least" must hold too, and the time left out must be able to hold the rest.
        rest = history.truth(held)[ENERGY] - total.energy_joules
        assert 60 - 1e-3 <= rest / total.unseen_seconds[ENERGY] <= 690 + 1e-3
    for name in {ECC, XIDS} - marked if sighted else ():
        assert getattr(total, name) == history.truth(held)[name]


@given(histories, several)
def test_energy_that_is_integrated_from_power_counts_each_moment_once(history, plans):
    history.readings = lambda time: steady(time) | {ENERGY: None}
    [job] = job_reports(plan.record(history) for plan in plans)
    [gpu] = job.gpus
    if gpu.energy_joules is not None:
        assert gpu.energy_joules == approx(300 * gpu.energy_seconds)
        assert gpu.energy_seconds + gpu.unseen_seconds.get(ENERGY, 0) == gpu.seconds
        assert gpu.energy_source == "integrated"
        assert len(plans) > 1 or not gpu.estimated

"""Phases, on a scripted clock."""

from pytest import approx

from gisagent.records.files import record_text
from gisagent.records.totals.phases import (
    MAX_NAME_CHARACTERS,
    MAX_PHASES,
    OTHER_PHASES,
    PhaseTotals,
)
from tests.records.scripted import EPOCH, GIB, recording, snapshot, steady


class Job:
    """It idles at 100 W, and works at 500 W from the tenth second on."""

    def __init__(self):
        self.now = 0.0
        self.phases, self.recording = PhaseTotals(lambda: self.now), recording()
        self.read(0)
        self.recording.divide_into(self.phases)

    def read(self, *times):
        for self.now in times:
            works = self.now > 10
            readings = steady(self.now) | {
                "energy_joules": 100 * self.now + 400 * max(self.now - 10, 0),
                "utilization_ratio": float(works),
                "memory_used_bytes": (1 + 7 * works) * GIB,
            }
            self.recording.add(snapshot(self.now, readings))

    def run(self, name, *times, until=None):
        name = self.phases.enter(name)
        self.read(*times)
        self.now = until or self.now
        self.phases.leave(name)

    def report(self):
        return {phase.name: phase for phase in self.recording.report().phases}


def figures(phase):
    return phase.seconds, phase.energy_joules, phase.utilization_ratio, phase.max_memory_used_bytes


def test_each_phase_has_its_own_time_energy_utilization_and_memory():
    job = Job()
    job.phases.enter("all")
    job.run("load", *range(1, 11))
    job.run("train", *range(11, 31))
    phases = job.report()
    assert figures(phases["load"]) == (10, 1_000, 0, GIB)
    assert figures(phases["train"]) == (20, 10_000, 1, 8 * GIB)
    assert figures(phases["all"]) == (30, 11_000, approx(2 / 3, abs=1e-6), 8 * GIB)
    assert phases["train"].start_timestamp_seconds == EPOCH + 10
    assert [(p.estimated, p.unseen_seconds) for p in phases.values()] == [((), {})] * 3


def test_phases_that_alternate_between_readings_divide_the_energy_and_are_estimates():
    job = Job()
    for second in range(10):
        job.run("forward", until=second + 0.25)
        job.run("backward", second + 1)
    forward, backward = job.report().values()
    assert (forward.count, forward.energy_joules, backward.energy_joules) == (10, 250, 750)
    assert forward.estimated == ("energy_joules", "utilization_ratio")
    # The peak of each interval goes to the longer phase, though the other may have caused it.
    assert backward.estimated == (*forward.estimated, "max_memory_used_bytes")
    assert forward.max_memory_used_bytes is None


def test_a_phase_within_itself_counts_its_time_once():
    job = Job()
    job.phases.enter("step")
    job.run("step", 1, 2)
    job.read(3)
    job.phases.close()
    job.read(4)
    assert (job.report()["step"].count, *figures(job.report()["step"])[:2]) == (2, 3, 300)


def test_a_gap_in_the_readings_is_unseen_and_its_energy_goes_to_no_phase():
    job = Job()
    job.run("blind", until=60)
    job.run("after", 61, 62, 63)
    blind, after = job.report().values()
    assert (figures(blind), blind.unseen_seconds) == ((60, None, None, None), {"energy_joules": 60})
    assert (after.energy_joules, after.unseen_seconds) == (1_000, {"energy_joules": 1})


def test_past_the_limits_names_are_cut_and_the_rest_is_one_phase():
    job = Job()
    for number in range(MAX_PHASES + 50):
        job.run(f"{number}{'é' * 1_000}", number + 1)
    phases = job.report()
    assert (len(phases), phases[OTHER_PHASES].count) == (MAX_PHASES + 1, 50)
    assert max(map(len, phases)) == MAX_NAME_CHARACTERS
    assert len(record_text(job.recording.report())) < 0.5e6

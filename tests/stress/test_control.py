import random
from statistics import fmean

import pytest

from gisagent.stress.control import DutyControl


def settled(control, respond, noise, whole=None):
    """The mean after 5 s, on a card that reports its mean over the last second."""
    draw, recent, late = random.Random(0), [respond(0)] * 4, []
    for step in range(1, 41):
        recent = [*recent[1:], respond(control.duty)]
        reading = fmean(recent) + draw.gauss(0, noise)
        control.update(step / 4, round(reading, whole))
        late += [reading] * (step > 20)
    return fmean(late)


@pytest.mark.parametrize("target", [0.2, 0.5, 0.8])
@pytest.mark.parametrize(("neighbour", "gain"), [(0, 1), (0, 0.85), (0.1, 1), (0, 1.3)])
def test_utilization_holds_within_a_point_whatever_the_duty_gives(target, neighbour, gain):
    control = DutyControl(target, 0, 1)
    held = settled(control, lambda duty: min(1, neighbour + gain * duty), 0.005, whole=2)
    assert held == pytest.approx(target, abs=0.01)


@pytest.mark.parametrize("target", [200, 350, 500])
@pytest.mark.parametrize("slope", [420, 600, 900, 1300])
def test_power_holds_within_two_percent_on_cards_of_any_appetite(target, slope):
    control = DutyControl(target, 80, 840)
    held = settled(control, lambda duty: min(700, 125 + slope * duty), 4)
    assert held == pytest.approx(target, rel=0.02)


def test_a_missing_reading_changes_nothing():
    control = DutyControl(0.5, 0, 1)
    assert [control.update(seconds, None) for seconds in (1, 2, 3)] == [0.5] * 3

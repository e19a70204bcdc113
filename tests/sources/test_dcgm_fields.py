"""Fields that a host engine does not know, or trips over."""

from contextlib import closing

from gisagent.node.dcgm import LOCAL_ENGINE
from gisagent.simulator.dcgm.bindings import SimulatedBindings
from gisagent.sources.dcgm.connection import Connection


def test_an_engine_is_asked_only_once_for_a_field_that_it_does_not_know(simulate, monkeypatch):
    modules = SimulatedBindings(simulate("server").simulation).load()
    asked, answer = [], modules[0].dcgmEntitiesGetLatestValues

    def noting(handle, entities, numbers, live):
        asked.append(numbers)
        return answer(handle, entities, numbers, live)

    monkeypatch.setattr(modules[0], "dcgmEntitiesGetLatestValues", noting)
    with closing(Connection(modules, LOCAL_ENGINE)) as connection:
        for gpu_id in (0, 1):
            assert connection.read(gpu_id, [155, 2_500], live=True).keys() == {155}
    assert asked == [[155, 2_500], [155]]


def test_a_field_of_the_node_costs_no_other_field_of_a_live_read(simulate):
    node = simulate({"cards": [{"model": "h100"}], "dcgm": {"version": "4.2.3"}})
    modules = SimulatedBindings(node.simulation).load()
    with closing(Connection(modules, LOCAL_ENGINE)) as connection:
        assert connection.read(0, [310, 4], live=True) == {310: 0, 4: 1}

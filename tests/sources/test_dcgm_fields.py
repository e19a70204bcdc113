"""Fields that a host engine does not know."""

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

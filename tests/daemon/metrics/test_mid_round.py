"""A scrape may come between any two steps of a round."""

from dataclasses import replace

import pytest

from gisagent.daemon.agent import Agent
from gisagent.daemon.metrics.dcgm_exporter.metrics import DcgmExporter
from gisagent.health.watched_node import WatchedNode
from tests.daemon.running import Scrape
from tests.support import eventually


def test_dcgm_exporters_gpu_label_is_the_id_in_the_map_of_the_same_scrape(node):
    settings = replace(node.settings, dcgm_exporter_metrics=True)
    exporter = DcgmExporter(settings, pytest.fail)
    observe, scrapes = exporter.observe, []

    def scrape_first(state):
        scrapes.append(Scrape(agent.scrape(names=True).decode()))
        observe(state)

    exporter.observe = scrape_first
    with WatchedNode(settings) as opened:
        agent = Agent(opened, lambda *_: None, exporter)
        eventually(
            lambda: (
                agent.take_round()
                or (scrapes[-1].value("source_up", source="dcgm") and not agent.state.not_ready)
            )
        )
        agent.jobs.close()
    served = {s.labels["UUID"]: s.labels["gpu"] for s in scrapes[-1].all("DCGM_FI_DEV_GPU_TEMP")}
    ids = {s.labels["uuid"]: s.labels["dcgm_id"] for s in scrapes[-1].all("gpu_info")}
    assert served
    assert served.items() <= ids.items()

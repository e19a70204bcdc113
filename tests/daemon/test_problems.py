"""Problems with their times and actions: in the metrics, the JSON and the status page."""

import time

import pytest

pytestmark = pytest.mark.slow
START = "gpu_problem_start_timestamp_seconds"


def test_a_card_that_falls_off_the_bus_has_one_primary_problem_that_never_changes(simulate, serve):
    node = simulate("server")
    daemon, uuid = serve(), node.cards[1].uuid
    card = next(gpu for gpu in daemon.json("/api/v1/gpus")["gpus"] if gpu["uuid"] == uuid)
    node.simulation.inject("reading", uuid, name="row_remap_pending", value=1)
    daemon.until(lambda scrape: scrape.all(START, severity="warning", primary="true"))
    node.simulation.inject("xid", uuid, code=79)
    [first] = daemon.until(lambda scrape: scrape.all(START, xid="79")).all(START, primary="true")
    number = card["index"]["nvidia_smi"]
    assert first.labels["card"] == f"GPU {number} ({card['bus_id']}, serial {card['serial']})"
    assert (first.labels["reason"], first.labels["action"]) == ("xid", "reboot")
    node.simulation.inject("lost", uuid)
    scrape = daemon.until(lambda scrape: scrape.all(START, reason="lost"))
    assert scrape.all(START, primary="true") == [first]
    reasons = {sample.labels["reason"] for sample in scrape.all("gpu_problem")}
    assert reasons == {"row_remap_pending", "xid", "lost"}


def test_a_problem_of_no_card_is_served_everywhere_with_its_time_and_action(
    node, serve, monkeypatch
):
    monkeypatch.setenv("GISAGENT_EXPECT_GPUS", "9")
    daemon = serve()
    scrape = daemon.until(lambda scrape: scrape.all("gpu_problem"))
    labels = {"uuid": "", "reason": "expect_gpus", "severity": "failure"}
    assert scrape.labels("gpu_problem") == labels
    assert scrape.value("gpus_expected") == 9
    since = scrape.value(START, **labels, action="inspect", primary="true")
    [problem] = daemon.json("/api/v1/readings")["node_problems"]
    assert (problem["since_timestamp_seconds"], problem["action"]) == (since, "inspect")
    shown = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(since))
    assert f"<td>{problem['message']}<td>{shown}<td>inspect" in daemon.get("/").body.decode()

"""The running daemon on a node whose cards, driver and host engine fail."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gisagent.daemon.state import NodeState
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.snapshot import Sample
from gisagent.node.child import Child
from gisagent.node.control import request
from gisagent.node.node import Node
from tests.sources.engines import RealEngine
from tests.support import eventually

pytestmark = pytest.mark.slow

DCGM_POWER, DCGM_TEMPERATURE = 155, 150
JOB = "0::/system.slice/slurmstepd.scope/job_42/step_0/user/task_0"


def after_rounds(daemon, count=3):
    """A scrape of readings that were all asked for after this call."""
    for _ in range(count):
        rounds = daemon.scrape().value("rounds_total")
        scrape = daemon.until(lambda scrape, rounds=rounds: scrape.value("rounds_total") > rounds)
    return scrape


@pytest.mark.case("T1")
def test_each_xid_counts_under_its_code_and_only_a_hardware_one_fails_the_card(node, serve):
    daemon, uuid = serve(), node.cards[0].uuid
    assert daemon.scrape().value("gpu_xid_causes_total", uuid=uuid, cause="application") == 0
    for count in (1, 2):
        node.simulation.inject("xid", uuid, code=31)
        scrape = daemon.until_value("gpu_xid_errors_total", count, uuid=uuid, xid="31")
        assert scrape.value("gpu_health", uuid=uuid, state="healthy") == 1
    node.simulation.inject("xid", uuid, code=48)
    daemon.until_value("gpu_health", 1, uuid=uuid, state="failure")
    scrape = after_rounds(daemon)
    counts = {s.labels["xid"]: s.value for s in scrape.all("gpu_xid_errors_total")}
    assert counts == {"31": 2, "48": 1}
    assert scrape.value("gpu_xid_causes_total", uuid=uuid, cause="hardware") == 1
    assert scrape.labels("gpu_problem") == {"uuid": uuid, "reason": "xid", "severity": "failure"}
    assert "XID 48" in daemon.log


@pytest.mark.case("T2")
def test_an_xid_that_only_the_kernel_logged_is_counted_once(node, serve):
    daemon, uuid = serve(), node.cards[1].uuid
    node.simulation.inject("kernel_xid", uuid, code=79)
    daemon.until_value("gpu_xid_errors_total", 1, uuid=uuid, xid="79")
    assert after_rounds(daemon).value("gpu_xid_errors_total") == 1


@pytest.mark.case("T2", "I11")
@pytest.mark.parametrize("fault", ["vanished", "lost"])
def test_a_card_that_goes_is_reported_and_comes_back(node, serve, fault):
    daemon, uuid = serve(), node.cards[1].uuid
    node.simulation.inject(fault, uuid)
    scrape = daemon.until_value("gpus", 1, state="lost")
    assert scrape.value("gpu_up", uuid=uuid) == 0
    assert scrape.value("gpu_problem", uuid=uuid, reason="lost") == 1
    assert scrape.value("mapping_changes_total") >= 1
    powered = {sample.labels["uuid"] for sample in after_rounds(daemon).all("gpu_power_watts")}
    assert powered == {card.uuid for card in node.cards} - {uuid}
    # A new collector has never heard of a card that vanished.
    for op in ("pause", "resume"):
        request(node.settings, op, timeout=120)
    assert after_rounds(daemon).value("gpu_state", uuid=uuid, state="lost") == 1
    node.simulation.clear_fault()
    daemon.until_value("gpu_health", 1, uuid=uuid, state="healthy")


def test_the_map_follows_a_card_that_is_repartitioned(simulate, serve):
    node = simulate("mig")
    daemon, card = serve(), node.cards[0]
    node.simulation.inject("repartition", card.uuid, slices=["7g.141gb"])
    scrape = daemon.until(lambda s: len(s.all("mig_memory_used_bytes", parent_uuid=card.uuid)) == 1)
    scrape = daemon.until(lambda s: len(s.all("mig_info", parent_uuid=card.uuid)) == 1)
    assert scrape.labels("mig_info", parent_uuid=card.uuid)["profile"] == "7g.141gb"
    assert scrape.value("mapping_changes_total") >= 1
    assert not any(old.uuid in scrape.text for old in card.slices)


def test_errors_from_before_the_driver_was_loaded_do_not_count_against_a_card(simulate, serve):
    readings = {"uncorrectable_lifetime_ecc_errors": 3}
    node = simulate({"cards": [{"model": "h200", "readings": readings}]})
    daemon, uuid = serve(), node.cards[0].uuid
    node.simulation.inject("reading", uuid, name="clock_event_reasons", value=0x24)
    scrape = daemon.until_value("gpu_health", 1, state="warning")
    assert scrape.labels("gpu_problem")["reason"] == "thermal_slowdown"
    slowed = {sample.labels["reason"] for sample in scrape.all("gpu_slowdown") if sample.value}
    assert slowed == {"power", "software_thermal"}
    node.simulation.clear_fault()
    daemon.until_value("gpu_health", 1, state="healthy")
    node.simulation.inject("count", uuid, name="uncorrectable_ecc_errors", amount=1)
    daemon.until_value("gpu_problem", 1, reason="uncorrectable_ecc", severity="failure")


@pytest.mark.case("T3")
def test_a_dcgm_blank_is_never_served(node, serve):
    uuid = node.cards[0].uuid
    node.simulation.inject("reading", uuid, name="power_watts", value=None)
    node.simulation.inject("dcgm_value", uuid, field=DCGM_POWER, value=140737488355328.0)
    node.simulation.inject("dcgm_value", uuid, field=DCGM_TEMPERATURE, value=2147483632)
    node.simulation.inject("dcgm_value", uuid, field=202, value=9223372036854775792)
    scrape = serve("--dcgm-exporter-metrics").scrape()
    assert scrape.value("gpu_power_watts", uuid=uuid) is None
    assert scrape.value("DCGM_FI_DEV_POWER_USAGE", UUID=uuid) is None
    assert scrape.value("gpu_temperature_celsius", uuid=uuid) == 31
    assert scrape.value("gpu_pcie_replays_total", uuid=uuid) == 0


@pytest.mark.case("T4")
@pytest.mark.parametrize("percent", [4294967295, 2619])
def test_an_impossible_utilization_is_dropped_and_counted(node, serve, percent):
    daemon, uuid = serve("--dcgm-host", "off"), node.cards[0].uuid
    node.simulation.inject("reading", uuid, name="utilization_ratio", value=percent / 100)
    scrape = daemon.until(lambda s: s.value("errors_total", source="nvml", kind="invalid_value"))
    assert scrape.value("gpu_utilization_ratio", uuid=uuid) is None
    assert scrape.value("gpu_peak_utilization_ratio", uuid=uuid) == 0


def until_dcgm(daemon, up, cards):
    """Wait for DCGM to come or go, with every card's power in every scrape meanwhile."""

    def reached(scrape):
        assert len(scrape.all("gpu_power_watts")) == cards
        given = {gpu["sources"]["power_watts"] for gpu in daemon.json("/api/v1/readings")["gpus"]}
        return scrape.value("source_up", source="dcgm") == up and given == {
            "dcgm" if up else "nvml"
        }

    return daemon.until(reached)


@pytest.mark.case("T5")
def test_a_host_engine_that_restarts_is_rejoined_with_its_new_ids_and_no_gap(node, serve):
    daemon = serve()
    node.simulation.inject("dcgm_stopped")
    assert until_dcgm(daemon, False, 3).value("source_expected", source="dcgm") == 1
    # In this order, so that the engine never answers with its old IDs.
    node.simulation.inject("dcgm_restart", ids=[0, 2, 1])
    node.simulation.clear_fault("dcgm_stopped")
    scrape = until_dcgm(daemon, True, 3)
    assert [scrape.labels("gpu_info", uuid=c.uuid)["dcgm_id"] for c in node.cards] == [*"021"]


@pytest.mark.case("T5")
def test_a_host_engine_that_started_before_the_driver_is_joined_once_it_knows_the_gpus(node, serve):
    node.simulation.inject("dcgm_no_gpus")
    daemon = serve("--dcgm-host", "localhost")
    assert len(daemon.scrape().all("gpu_power_watts")) == 3
    node.simulation.clear_fault()
    node.simulation.inject("dcgm_restart")
    until_dcgm(daemon, True, 3)


@pytest.mark.case("T5")
@pytest.mark.dcgm
@pytest.mark.parametrize("major", [3, 4])
def test_a_real_host_engine_that_is_killed_is_rejoined_with_no_gap(serve, monkeypatch, major):
    engine = RealEngine(major, monkeypatch)
    try:
        daemon, cards = serve(), len(engine.ids())
        until_dcgm(daemon, True, cards)
        engine.kill()
        until_dcgm(daemon, False, cards)
        engine.start()
        scrape = until_dcgm(daemon, True, cards)
        served = {s.labels["uuid"]: int(s.labels["dcgm_id"]) for s in scrape.all("gpu_info")}
        assert served == engine.ids()
    finally:
        engine.close()


def test_a_frozen_host_engine_leaves_no_gap(node, serve):
    daemon = serve()
    node.simulation.inject("dcgm_frozen")
    daemon.until(lambda scrape: scrape.value("errors_total", source="dcgm", kind="timeout"))
    scrape = after_rounds(daemon)
    assert len(scrape.all("gpu_power_watts")) == 3


@pytest.mark.case("T6")
def test_a_card_whose_calls_hang_goes_down_alone_and_comes_back(node, serve):
    daemon, uuid, other = serve(), node.cards[0].uuid, node.cards[1].uuid
    children = len(daemon.children())
    node.simulation.inject("hang", uuid)
    scrape = daemon.until_value("gpu_state", 1, uuid=uuid, state="unresponsive")
    assert scrape.value("gpu_up", uuid=uuid) == 0
    assert scrape.value("gpu_power_watts", uuid=uuid) is None
    assert scrape.value("gpu_peak_power_watts", uuid=uuid) is None
    node.simulation.inject("reading", other, name="power_watts", value=123)
    daemon.until_value("gpu_power_watts", 123, uuid=other)
    daemon.until(lambda scrape: scrape.value("gpu_sample_age_seconds", uuid=uuid) > 15)
    assert len(daemon.children()) <= children + 1
    node.simulation.clear_fault("hang")
    daemon.until_value("gpu_up", 1, uuid=uuid)


@pytest.mark.case("T6", "T7")
def test_overlapping_scrapes_answer_while_no_driver_call_returns(node, serve):
    daemon = serve(interval="1h")
    node.simulation.inject("hang")
    node.simulation.inject("dcgm_frozen")
    with ThreadPoolExecutor(8) as scrapers:
        scrapes = list(scrapers.map(lambda _: daemon.scrape(), range(16)))
    assert {len(scrape.all("gpu_power_watts")) for scrape in scrapes} == {3}
    assert {scrape.value("rounds_total") for scrape in scrapes} == {1}
    assert daemon.stop() == 0


@pytest.mark.case("T6")
def test_a_stopped_collector_takes_readiness_and_blames_no_card(node, serve):
    daemon = serve("--dcgm-host", "off")
    (collector,) = daemon.children()
    os.kill(collector, signal.SIGSTOP)
    try:
        scrape = daemon.until(lambda scrape: len(scrape.all("gpu_up")) == 0)
        assert (scrape.value("gpus", state="ok"), scrape.all("gpu_problem")) == (3, [])
        assert scrape.value("source_up", source="nvml") == 0
        assert (daemon.get("/health").status, daemon.get("/ready").status) == (200, 503)
        daemon.until(lambda s: [h.value for h in s.all("gpu_health", state="unknown")] == [1] * 3)
    finally:
        os.kill(collector, signal.SIGCONT)
    daemon.until(lambda scrape: [up.value for up in scrape.all("gpu_up")] == [1] * 3)
    assert f"kill -CONT {collector}" in daemon.log
    assert "unresponsive" not in daemon.log


@pytest.mark.case("T6")
def test_readings_go_stale_when_the_loop_itself_is_stuck():
    card = Gpu("GPU-a", None, None)
    state = NodeState(GpuMap((card,)), 100, samples={"GPU-a": Sample(100, {"power_watts": 1})})
    assert state.as_of(109, interval=1).is_up(card) is True
    assert state.as_of(189, interval=30).not_ready is None
    stale = state.as_of(111, interval=1)
    assert (stale.samples, stale.is_up(card), stale.not_ready) == ({}, None, "no fresh readings")


def test_a_collector_that_segfaults_is_replaced_and_the_counts_carry_on(node, serve):
    daemon, uuid = serve("--dcgm-host", "off"), node.cards[1].uuid
    node.simulation.set_load(uuid, 5_000_001, cgroup=JOB)
    node.simulation.inject("xid", uuid, code=31)
    before = daemon.until(lambda s: s.value("job_gpu_energy_joules_total"))
    first = daemon.children()
    node.simulation.inject("crash")
    daemon.until(lambda scrape: scrape.value("errors_total", source="nvml", kind="crash"))
    node.simulation.set_load(uuid, 5_000_001, 0.5, cgroup=JOB)
    after = daemon.until_value("gpu_utilization_ratio", 0.5, uuid=uuid)
    assert set(daemon.children()).isdisjoint(first)
    assert after.value("gpu_xid_errors_total") == 1
    started = "job_start_timestamp_seconds"
    assert after.value(started) == before.value(started)
    energy = "job_gpu_energy_joules_total"
    daemon.until(lambda scrape: scrape.value(energy) > before.value(energy) + 100)


@pytest.mark.case("T8")
def test_a_card_with_hardly_any_readings_is_up_and_shows_only_those(simulate, serve):
    simulate({"cards": [{"name": "NVIDIA GB10", "readings": {"temperature_celsius": 40}}]})
    daemon = serve("--dcgm-exporter-metrics")
    scrape = daemon.scrape()
    assert (scrape.value("gpu_up"), scrape.value("gpu_temperature_celsius")) == (1, 40)
    assert not [
        name for name in scrape.names if "memory" in name or "_FB_" in name or "fan" in name
    ]
    assert daemon.get("/").status == 200


@pytest.mark.case("T9")
def test_names_that_are_not_utf8_keep_their_rows(simulate, serve):
    node = simulate({"cards": [{"model": "h200", "name": "NVIDIA \udcff\udcfe"}]})
    node.simulation.set_load(node.cards[0].uuid, 5_000_001, name="tr\udce4in", cgroup=JOB)
    daemon = serve("--process-metrics")
    scrape = daemon.until(lambda scrape: scrape.all("process_info"))
    assert scrape.labels("gpu_info")["name"].startswith("NVIDIA")
    assert scrape.labels("process_info")["name"].startswith("tr")
    for path in ("/", "/api/v1/gpus", "/api/v1/jobs"):
        assert daemon.get(path).status == 200


@pytest.mark.case("T6")
def test_a_hung_card_is_found_by_its_readings_without_waiting_for_a_survey(node, monkeypatch):
    for pause in ("CALM", "TROUBLED", "LEAST"):
        monkeypatch.setattr(f"gisagent.node.node._{pause}_SECONDS", 1e9)
    with Node(replace(node.settings, dcgm_host="off")) as opened:
        opened.snapshot(wait=60)
        node.simulation.inject("hang", uuid := node.cards[0].uuid)
        eventually(lambda: opened.snapshot().map.find(uuid).state == "unresponsive")


@pytest.mark.case("T6")
def test_collectors_that_cannot_be_killed_do_not_pile_up(node, monkeypatch):
    started, start = [], Child.__init__

    def note(child, *arguments):
        started.append(child)
        start(child, *arguments)

    monkeypatch.setattr(Child, "__init__", note)
    # Only a process that is inside a real driver outlives SIGKILL.
    monkeypatch.setattr(Child, "gone", False)
    monkeypatch.setattr("gisagent.node.node.RELEASE_SECONDS", 0)
    with Node(replace(node.settings, dcgm_host="off")) as opened:
        for _ in range(4):
            status = opened.map().sources["nvml"]
            assert not opened.release()
    assert len(started) == 2
    assert "stuck in the driver" in status.reason


@pytest.mark.case("T10", "T11")
def test_a_mig_card_gives_activity_and_its_small_neighbour_plain_utilization(simulate, serve):
    node = simulate("mig")
    sliced, small = node.cards[0], node.cards[2]
    node.simulation.set_load(sliced.slices[1].uuid, 5_000_001, 1, 2**30)
    node.simulation.set_load(small.uuid, 5_000_002, 0.5)
    # Activity takes two samples, and each slice has its second in its own time.
    scrape = serve().until(
        lambda s: all(s.all("mig_sm_activity_ratio", uuid=part.uuid) for part in sliced.slices)
    )
    assert scrape.value("gpu_utilization_ratio") == 0.5
    assert scrape.value("gpu_sm_activity_ratio", uuid=small.uuid) is None
    activity = [scrape.value("mig_sm_activity_ratio", uuid=part.uuid) for part in sliced.slices]
    assert activity == [0, 0.9, 0]
    assert sum(sample.value for sample in scrape.all("gpu_memory_used_bytes")) == 2**30


@pytest.mark.case("T12")
@pytest.mark.parametrize("flags", [(), ("--dcgm-profiling",)])
def test_dcgms_profiling_fields_are_read_only_when_asked_for_and_gpm_always(simulate, serve, flags):
    node = simulate({"dcgm": {"version": "4.6.0"}, "cards": [{"model": "v100"}, {"model": "h200"}]})
    node.simulation.inject("dcgm_value", node.cards[0].uuid, field=1002, value=0.25)
    daemon = serve(*flags, "--dcgm-exporter-metrics")
    # One card's comes from GPM and the other's from DCGM, in either order.
    scrape = daemon.until(lambda s: len(s.all("gpu_sm_activity_ratio")) > len(flags))
    assert scrape.value("gpu_sm_activity_ratio", uuid=node.cards[1].uuid) == 0
    old = scrape.value("gpu_sm_activity_ratio", uuid=node.cards[0].uuid)
    assert old == (0.25 if flags else None)


@pytest.mark.case("D3")
def test_a_driver_that_differs_from_its_library_is_named_and_then_recovered_from(node, serve):
    node.simulation.inject("version_mismatch")
    daemon = serve("--dcgm-host", "off", ready=False)
    daemon.until_value("source_up", 0, source="nvml")
    assert "version" in daemon.json("/api/v1/gpus")["sources"]["nvml"]["reason"]
    assert "nvml is down" in daemon.log
    node.simulation.clear_fault()
    eventually(lambda: daemon.get("/ready").status == 200)
    daemon.until_value("gpus", 3, state="ok")


def test_with_no_driver_at_all_it_stays_up_and_points_to_the_simulator(node, serve):
    node.simulation.inject("no_driver")
    daemon = serve(ready=False)
    scrape = daemon.until_value("source_up", 0, source="nvml")
    assert scrape.value("source_expected", source="nvml") == 1
    assert scrape.value("gpus", state="ok") == 0
    assert (daemon.get("/health").status, daemon.get("/ready").status) == (200, 503)
    assert "--simulate" in daemon.log


@pytest.mark.case("D6")
def test_losing_access_to_every_card_is_not_taken_for_lost_hardware(node, serve):
    daemon = serve("--dcgm-host", "off")
    node.simulation.inject("no_access")

    def hidden(scrape):
        assert scrape.value("gpus", state="lost") == 0
        return scrape.value("gpus", state="hidden") == 3

    scrape = daemon.until(hidden)
    assert [sample.value for sample in scrape.all("gpu_up")] == [0, 0, 0]
    assert not scrape.all("gpu_problem")
    node.simulation.clear_fault()
    daemon.until(lambda scrape: len(scrape.all("gpu_power_watts")) == 3)

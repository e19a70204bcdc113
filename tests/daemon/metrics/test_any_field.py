"""Counters files that name more than dcgm-exporter's defaults, with DCGM and without."""

import contextlib
from dataclasses import replace

import pytest

from gisagent.daemon.agent import Agent
from gisagent.daemon.metrics.dcgm_exporter import counters
from gisagent.daemon.metrics.dcgm_exporter.health_status import COUNTERPARTS, health_series
from gisagent.daemon.metrics.dcgm_exporter.metrics import DcgmExporter
from gisagent.daemon.metrics.dcgm_exporter.over_time import ClockEvents
from gisagent.health.rules import BY_CODE
from gisagent.health.watched_node import WatchedNode
from gisagent.model.health import Health, Problem
from gisagent.model.snapshot import Sample
from gisagent.node import dcgm_fields
from gisagent.node.node import Node
from gisagent.sources.fields import FIELDS
from gisagent.sources.optional_fields import ALL_FIELDS, OPTIONAL_FIELDS
from tests.daemon.running import Scrape
from tests.support import eventually

TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"
SWITCH_HEAT = "DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT"
CLUSTER = "DCGM_FI_DEV_FABRIC_CLUSTER_UUID"
LINKS = {"nvlink_links": 4, "nvlink_links_up": 4, "nvlink_tx_bytes": 0, "nvlink_rx_bytes": 0}
A100 = {"model": "h200", "gpm": False, "compute_capability": 8.0}


class Exporter:
    """The daemon's rounds and scrapes, in this process."""

    def __init__(self, settings, stack):
        self.log = []
        exporter = DcgmExporter(settings, self.log.append)
        node = stack.enter_context(WatchedNode(settings, fields=exporter.fields))
        self.agent = Agent(node, lambda *_: None, exporter)
        stack.callback(self.agent.jobs.close)

    def scrape(self):
        self.agent.take_round()
        scrape = Scrape(self.agent.scrape(names=True).decode())
        assert not scrape.value("errors_total", source="daemon")
        return scrape

    def until(self, condition):
        return eventually(lambda: condition(scrape := self.scrape()) and scrape)

    def notes(self, name):
        return [line for line in self.log if f"'{name}' " in line]


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.setattr(dcgm_fields, "LEAST_SECONDS", 0.5)
    with contextlib.ExitStack() as stack:

        def start(node, *lines, **flags):
            path = tmp_path / "counters.csv"
            path.write_text("\n".join(lines))
            return Exporter(replace(node.settings, collectors=path, **flags), stack)

        yield start


@pytest.mark.parametrize("dcgm", ["off", "auto"])
def test_the_optional_readings_have_dcgms_units_from_either_source(simulate, export, dcgm):
    readings = {"compute_mode": 2, "virtualization_mode": 1, "pending_ecc_mode": 0, **LINKS}
    node = simulate({"cards": [{"model": "h100", "readings": readings}], "dcgm": {}})
    node.simulation.set_load(node.cards[0].uuid, 5_000_001, 0.5)
    numbers = {
        "DEV_POWER_USAGE_INSTANT": 354.81,
        "DEV_VIDEO_CLOCK": 765,
        "DEV_MAX_VIDEO_CLOCK": 1545,
        "DEV_POWER_MGMT_LIMIT_MIN": 200,
        "DEV_POWER_MGMT_LIMIT_MAX": 700,
        "DEV_BAR1_TOTAL": 131072,
        "DEV_BAR1_USED": 1,
        "DEV_BAR1_FREE": 131071,
        "PROF_NVLINK_TX_BYTES": 2**29,
        "PROF_NVLINK_RX_BYTES": 2**29,
        "PROF_PIPE_TENSOR_IMMA_ACTIVE": 0.005,
        "PROF_PIPE_TENSOR_HMMA_ACTIVE": 0.395,
        "PROF_PIPE_TENSOR_DFMA_ACTIVE": 0,
        "PROF_PIPE_INT_ACTIVE": 0.025,
        "DEV_COUNT": 1,
        "DEV_COMPUTE_MODE": 2,
        "DEV_MIG_MODE": 0,
        "DEV_CC_MODE": 0,
        "DEV_ECC_CURRENT": 1,
        "DEV_ECC_PENDING": 0,
        "DEV_VIRTUAL_MODE": 1,
        "DEV_CUDA_COMPUTE_CAPABILITY": 0x90000,
        "DEV_MAX_SM_CLOCK": 1980,
        "DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS": 700,
    }
    texts = {
        "CUDA_DRIVER_VERSION": "13000",
        "NVML_VERSION": "13.580.178.04",
        "DEV_BRAND": "NVIDIA",
        "DEV_OEM_INFOROM_VER": "2.1",
        "DEV_ECC_INFOROM_VER": "7.16",
        "DEV_POWER_INFOROM_VER": "",
        "DEV_INFOROM_IMAGE_VER": "G520.0200.00.05",
        "DEV_SERIAL": node.cards[0].serial,
        "DEV_VBIOS_VERSION": "96.00.DA.00.0C",
    }
    numbers, texts = ({f"DCGM_FI_{k}": v for k, v in row.items()} for row in (numbers, texts))
    assert {row.dcgm.name for row in OPTIONAL_FIELDS.values()} <= {*numbers, *texts}
    lines = (*numbers, *(f"{name}, label" for name in texts))
    exporter = export(node, *lines, dcgm_host=dcgm, dcgm_profiling=True)
    scrape = exporter.until(lambda scrape: scrape.names >= numbers.keys())
    assert {name: scrape.value(name) for name in numbers} == pytest.approx(numbers, rel=1e-4)
    assert scrape.labels("DCGM_FI_DEV_COUNT").items() >= texts.items()
    assert exporter.log == []


def test_optional_readings_are_taken_only_when_named_and_never_for_a_job(simulate, tmp_path):
    node = simulate("h100")
    (tmp_path / "counters.csv").write_text(f"{TEMPERATURE}\nDCGM_FI_DEV_BAR1_USED\n")
    settings = replace(node.settings, collectors=tmp_path / "counters.csv")
    assert DcgmExporter(settings, pytest.fail).fields.keys() - FIELDS.keys() == {"bar1_used_bytes"}
    assert DcgmExporter(node.settings, pytest.fail).fields == FIELDS
    with Node(node.settings, fields=ALL_FIELDS) as opened:
        (for_a_job,) = eventually(lambda: opened.snapshot(everything=True).samples.values())
        assert "bar1_used_bytes" not in for_a_job.optional
        (sample,) = opened.snapshot(costly=True, wait=60).samples.values()
    assert sample.optional["bar1_used_bytes"] == 2**20
    assert {*sample.values, *sample.sources, *sample.fresh, *sample.failed} <= FIELDS.keys()


def test_switches_links_and_cpus_have_dcgm_exporters_labels(simulate, export):
    cards = [{"model": "h200", "readings": {**LINKS, "replay_nvlink_errors": 5}, "dcgm_id": 3}]
    node = simulate({"cards": cards, "dcgm": {"nvswitches": 3, "cpus": 2}})
    sent, replays = "DCGM_FI_DEV_NVSWITCH_LINK_THROUGHPUT_TX", "DEV_NVLINK_REPLAY_ERROR_PER_LINK"
    replays, core = f"DCGM_FI_{replays}_TOTAL", "DCGM_FI_DEV_CPU_UTIL_TOTAL"
    exporter = export(
        node,
        *(SWITCH_HEAT, f"{sent}, counter, Sent.", replays, core, "DCGM_FI_IMEX_DAEMON_STATUS"),
        *("DCGM_FI_DEV_NVSWITCH_DEVICE_UUID", "DCGM_FI_DRIVER_VERSION", CLUSTER, TEMPERATURE),
        hostname_label="both",
    )
    scrape = exporter.until(lambda s: SWITCH_HEAT in s.names and s.all(TEMPERATURE, gpu="3"))
    common = {"hostname": "node1", "Hostname": "node1", "DCGM_FI_DRIVER_VERSION": "580.178.04"}
    assert scrape.value(SWITCH_HEAT, nvswitch="nvswitch9") == 39
    assert scrape.labels(SWITCH_HEAT, nvswitch="nvswitch9") == {
        "nvswitch": "nvswitch9",
        "DCGM_FI_DEV_NVSWITCH_DEVICE_UUID": "SWX-00000009",
        **common,
    }
    assert len(scrape.all(sent)) == 3 * 32
    assert scrape.value(sent, nvswitch="nvswitch10", nvlink="62", **common) == 10_062
    assert f"# HELP {sent} Sent.\n# TYPE {sent} counter\n" in scrape.text
    assert [(s.labels["nvlink"], s.value) for s in scrape.all(replays)] == list(
        zip("0123", (2, 1, 1, 1), strict=True)
    )
    assert scrape.labels(replays, nvlink="0") == {
        "nvlink": "0",
        "gpu": "3",
        "gpu_uuid": node.cards[0].uuid,
        "device": "nvidia3",
        "pci_bus_id": "00000000:01:00.0",
        "model_name": "NVIDIA H200",
        **common,
    }
    assert scrape.value(core, cpucore="100", cpu="1") == 0.1
    assert scrape.value("DCGM_FI_IMEX_DAEMON_STATUS", gpu="3") == 1
    assert scrape.labels(TEMPERATURE)[CLUSTER].startswith("0000")
    # A slow machine may miss the engine at first.
    assert [line for line in exporter.log if "needs DCGM: " not in line] == []


def test_without_an_engine_its_fields_go_and_are_named_once_and_no_label_changes(simulate, export):
    node = simulate({"cards": [{}], "dcgm": {"nvswitches": 1}})
    exporter = export(node, TEMPERATURE, SWITCH_HEAT, CLUSTER, "DCGM_FI_DEV_APP_SM_CLOCK")
    scrape = exporter.until(lambda scrape: {SWITCH_HEAT, TEMPERATURE} <= scrape.names)
    node.simulation.inject("dcgm_stopped")
    eventually(lambda: exporter.scrape() and exporter.notes(SWITCH_HEAT))
    down = exporter.until(lambda s: s.names & {SWITCH_HEAT, TEMPERATURE} == {TEMPERATURE})
    assert down.labels(TEMPERATURE) == scrape.labels(TEMPERATURE)
    node.simulation.clear_fault("dcgm_stopped")
    exporter.until(lambda scrape: SWITCH_HEAT in scrape.names)
    (note,) = exporter.notes("DCGM_FI_DEV_APP_SM_CLOCK")
    assert "line 4: 'DCGM_FI_DEV_APP_SM_CLOCK' needs DCGM: " in note
    assert "Did you mean" not in note


def test_before_hopper_nvlink_rates_come_from_the_counters_and_activity_needs_dcgm(
    simulate, export
):
    node = simulate({"cards": [{**A100, "readings": LINKS}]})
    node.simulation.set_load(node.cards[0].uuid, 5_000_001, 0.5)
    rate, active = "DCGM_FI_PROF_NVLINK_RX_BYTES", "DCGM_FI_PROF_SM_ACTIVE"
    exporter = export(node, rate, active, "DCGM_FI_DEV_GPU_TEMPP")

    def near_the_truth():
        exporter.agent.take_round(everything=True)
        return exporter.scrape().value(rate) == pytest.approx(2**29, rel=0.2)

    eventually(near_the_truth)
    assert exporter.notes(rate) == []
    (note,) = exporter.notes(active)
    assert note.endswith("needs DCGM and --dcgm-profiling on cards before Hopper.")
    (note,) = exporter.notes("DCGM_FI_DEV_GPU_TEMPP")
    assert "needs DCGM: DCGM's Python bindings were not found" in note
    assert note.endswith(f"Did you mean '{TEMPERATURE}'?")


def test_each_mig_instance_has_its_own_activity_from_dcgm_also_after_a_change(simulate, export):
    slices = [{"profile": "3g.71gb", "gpu_instance_id": 5}, "2g.35gb"]
    node = simulate({"cards": [{**A100, "slices": slices}], "dcgm": {}})
    card, active = node.cards[0], "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
    own, most = "DCGM_FI_DEV_CUDA_VISIBLE_DEVICES_STR", "DCGM_FI_DEV_MIG_MAX_SLICES"
    node.simulation.set_load(card.slices[0].uuid, 5_000_001, 0.75)
    lines = active, "DCGM_FI_PROF_PIPE_INT_ACTIVE", own, most, counters.HEALTH
    exporter = export(node, *lines, dcgm_profiling=True)

    def by_instance(scrape, name=active):
        return {s.labels["GPU_I_ID"]: s.value for s in scrape.all(name)}

    scrape = exporter.until(lambda s: by_instance(s) == {"5": 0.75, "2": 0} and most in s.names)
    assert scrape.value("mig_graphics_activity_ratio", uuid=card.slices[0].uuid) == 0.75
    assert scrape.labels(active, GPU_I_ID="2")[own] == card.slices[1].uuid
    assert by_instance(scrape, most) == {"5": 7, "2": 7}
    assert "GPU_I_ID" not in scrape.labels(counters.HEALTH, health_watch="MEM")
    node.simulation.inject("repartition", card.uuid, slices=["7g.141gb"])
    exporter.until(lambda scrape: by_instance(scrape) == {"1": 0})


def test_health_and_clock_events_follow_the_card_and_a_lost_one_fails(simulate, export):
    node = simulate({"cards": [{"model": "h100"}] * 2})
    sick, sound = (card.uuid for card in node.cards)
    node.simulation.set_load(sick, 5_000_001, 1)
    node.simulation.inject("reading", sick, name="row_remap_pending", value=1)
    exporter = export(node, counters.HEALTH, counters.CLOCK_EVENTS)

    def results(scrape, uuid):
        found = scrape.all(counters.HEALTH, UUID=uuid)
        return {s.labels["health_watch"]: (s.value, s.labels["health_error_code"]) for s in found}

    scrape = exporter.until(lambda s: len(s.all(counters.HEALTH)) == 2 * 11)
    assert set(results(scrape, sound).values()) == {(0, "DCGM_FR_OK")}
    assert results(scrape, sick)["MEM"] == (10, "DCGM_FR_PENDING_ROW_REMAP")
    events = scrape.labels(counters.CLOCK_EVENTS, UUID=sick)
    assert (events["clock_event"], events["window_size_in_ms"]) == ("power_cap", "300000")
    node.simulation.inject("lost", sick)
    fallen = (20, "DCGM_FR_FALLEN_OFF_BUS")
    scrape = exporter.until(lambda scrape: results(scrape, sick).get("ALL") == fallen)
    assert all(value for value, _ in results(scrape, sick).values())


def test_a_lost_cards_xid_series_keeps_the_labels_that_were_read_from_it(simulate, export):
    node = simulate({"cards": [{"model": "h100"}] * 2})
    uuid, brand = node.cards[0].uuid, "DCGM_FI_DEV_BRAND"
    labels = f"{brand}, label", "DCGM_FI_DEV_ECC_CURRENT, label"
    exporter = export(node, TEMPERATURE, counters.LAST_XID, *labels)
    exporter.until(lambda scrape: scrape.all(counters.LAST_XID, UUID=uuid))
    node.simulation.inject("xid", uuid, code=79)

    def series(scrape):
        return scrape.all(counters.LAST_XID, UUID=uuid, err_code="79", **{brand: "NVIDIA"})

    (before,) = series(exporter.until(series))
    node.simulation.inject("lost", uuid)
    after = exporter.until(lambda s: series(s) and not s.all(TEMPERATURE, UUID=uuid))
    assert series(after)[0].labels == before.labels


def test_the_worst_problem_sets_a_watch_and_unknown_health_passes_nothing():
    def problem(code, severity):
        return Problem(code, severity, "", "")

    problems = problem("uncorrectable_ecc", "failure"), problem("ecc_storm", "warning")
    health = Health("unknown", (*problems, problem("stress_failed", "failure")))
    assert [(*labels.values(), value) for labels, value in health_series(health, True)] == [
        ("MEM", "DCGM_FR_VOLATILE_DBE_DETECTED", 20),
        ("ALL", "DCGM_FR_UNKNOWN", 20),
    ]
    assert BY_CODE.keys() - COUNTERPARTS.keys() == {"dcgm_incident", "expect_vbios"}


def test_a_clock_event_counts_once_for_each_sample_until_it_leaves_the_window():
    events = ClockEvents()
    for now, mask in ((0, 0x24), (1, 0x4), (1, 0x4), (299, 0)):
        events.add({"card": Sample(now, {"clock_event_reasons": mask})})
    assert events.counts == {"card": {"power_cap": 2, "sw_thermal": 1}}
    events.add({"card": Sample(300.5, {"clock_event_reasons": 0})})
    assert events.counts == {"card": {"power_cap": 1}}


def test_a_number_may_be_a_label_and_text_is_never_a_number():
    found, problems = counters.parse_counters(
        "DCGM_FI_DEV_COMPUTE_MODE, label\nDCGM_FI_DEV_SERIAL, gauge\n"
        "DCGM_FI_DEV_XID_ERRORS, label\ndcgm_fi_dev_app_sm_clock, guage\n"
    )
    assert [counter.kind for counter in found] == ["label", "label", "gauge", ""]
    assert found[3].name == "DCGM_FI_DEV_APP_SM_CLOCK"
    assert [problem[:6] for problem in problems] == ["line 2", "line 3", "line 4"]

"""What the daemon serves after an XID or an SXid."""

from tests.health.test_xids import CUT, FATAL, NONFATAL, RECOVERY, SXID

LAST = "DCGM_FI_DEV_XID_ERRORS"


def test_the_line_sets_the_cause_and_the_health(node, serve):
    daemon, (failed, sound) = serve(), (card.uuid for card in node.cards[:2])
    node.simulation.inject("xid", sound, code=149, text=NONFATAL)
    node.simulation.inject("kernel_line", text=f"{SXID}12028, Non-fatal, Link 32")
    node.simulation.inject("xid", failed, code=149, text=FATAL)
    scrape = daemon.until_value("gpu_xid_causes_total", 1, uuid=failed, cause="hardware")
    assert scrape.value("gpu_health", uuid=failed, state="failure") == 1
    assert scrape.value("gpu_health", uuid=sound, state="healthy") == 1
    assert scrape.labels("gpu_xid_timestamp_seconds", uuid=sound)["cause"] == "harmless"
    assert scrape.value("nvswitch_sxid_errors_total", sxid="12028", fatal="false") == 1
    node.simulation.inject("kernel_line", text=f"{SXID}20034, Fatal, Link 30")
    daemon.until_value("gpu_problem", 1, uuid=sound, reason="sxid")


def test_a_lost_card_keeps_its_last_xid_under_the_same_labels(node, serve):
    daemon, uuid = serve("--dcgm-exporter-metrics"), node.cards[1].uuid
    node.simulation.inject("xid", uuid, code=79)
    node.simulation.inject("xid", uuid, code=154, text=f"{RECOVERY}0x2 (Node Reboot Required)")
    labels = daemon.until_value(LAST, 79, UUID=uuid).labels(LAST, UUID=uuid)
    node.simulation.inject("lost", uuid)
    scrape = daemon.until_value("gpu_up", 0, uuid=uuid)
    assert scrape.value(LAST, **labels) == 79
    assert scrape.all("DCGM_FI_DEV_POWER_USAGE", UUID=uuid) == []


def test_a_slices_xid_is_served_for_that_slice_alone(simulate, serve):
    node = simulate(CUT)
    daemon = serve("--dcgm-exporter-metrics")
    node.simulation.inject("xid", node.cards[0].uuid, code=31, instance=2)
    assert daemon.until_value(LAST, 31, GPU_I_ID="2").value(LAST, GPU_I_ID="1") == 0

"""Each rule has a card on which it fires, and a sound one that comes close."""

from dataclasses import replace

import pytest

from gisagent.health.evidence import Evidence, Expectations
from gisagent.health.rules import RULES, judge
from gisagent.model.health import Incident
from gisagent.sources.fields import FIELDS
from tests.support import ROOT

SOUND = {
    **dict.fromkeys(("recovery_action", "uncorrectable_ecc_errors", "row_remap_failed"), 0),
    **dict.fromkeys(("sram_threshold_exceeded", "unrepairable_memory", "row_remap_pending"), 0),
    **dict.fromkeys(("retired_pages_pending", "channel_repair_pending", "tpc_repair_pending"), 0),
    **dict.fromkeys(("correctable_retired_pages", "uncorrectable_retired_pages"), 0),
    **dict.fromkeys(("uncorrectable_remapped_rows", "inforom_corrupt", "clock_event_reasons"), 0),
    "fabric_state": 3,
    "fabric_status": 0,
    "fabric_health_mask": 0x1AA,
    "nvlink_links_up": 18,
    "effective_nvlink_bit_error_ratio": 0,
    "symbol_nvlink_bit_error_ratio": 0,
    "pcie_link_width": 16,
    "pcie_link_max_width": 16,
    "utilization_ratio": 0.9,
    "pcie_link_generation": 5,
    "pcie_link_max_generation": 5,
    "memory_total_bytes": 2**36,
    "memory_temperature_celsius": 60,
    "memory_temperature_limit_celsius": 95,
    "power_limit_watts": 700,
    "power_watts": 650,
    "temperature_celsius": 70,
}
QUIET = {"correctable_ecc_errors": 0, "pcie_replays": 0}
POWER = frozenset({"power_watts"})
IDLE = {"utilization_ratio": 0, "pcie_link_generation": 1}


def card(**changes):
    """A name is a reading's, else an expectation's, else the evidence's own."""
    values = {name: changes.pop(name) for name in changes.keys() & FIELDS.keys()}
    expected = {n[7:]: changes.pop(n) for n in list(changes) if n.startswith("expect_")}
    known = {name: value for name, value in (SOUND | values).items() if value is not None}
    growth = QUIET | changes.pop("growth", {})
    sound = Evidence(
        "ok", known, growth, vbios="96.00.A5", booted=True, cuda_failure="", incidents=()
    )
    return replace(sound, expected=Expectations(**expected), **changes)


def slowed(bits, lasting):
    return card(clock_event_reasons=bits, lasting_slowdowns=lasting)


# For each rule: its action, the cards on which it fires, and those on which nothing does.
# fmt: off
CASES = {
    "lost": ("reboot", [card(state="lost")], [card(state="hidden")]),
    "unresponsive": ("reboot", [card(state="unresponsive")], [card(state="hidden")]),
    "sensor_errors": ("reboot", [card(silent=frozenset({"power_watts", "sm_clock_hertz"}))],
                      [card(silent=frozenset({"power_watts", "fan_speed_ratio"}))]),
    "reset_required": ("reset", [card(recovery_action=n) for n in (1, 4, 6)],
                       [card(recovery_action=None)]),
    "reboot_required": ("reboot", [card(recovery_action=n) for n in (2, 7)], [card()]),
    "recovery_required": ("inspect", [card(recovery_action=n) for n in (3, 5, 99)], [card()]),
    "power_unreadable": ("inspect", [card(silent=POWER, failing=POWER, power_watts=None)],
                         [card(silent=POWER, power_watts=None), card(power_watts=None)]),
    "uncorrectable_ecc": ("reset", [card(uncorrectable_ecc_errors=1)],
                          [card(uncorrectable_lifetime_ecc_errors=37)]),
    "row_remap_failed": ("replace", [card(row_remap_failed=1)],
                         [card(correctable_remapped_rows=9)]),
    "sram_threshold": ("replace", [card(sram_threshold_exceeded=1)],
                       [card(sram_threshold_exceeded=None)]),
    "unrepairable_memory": ("replace", [card(unrepairable_memory=1)],
                            [card(uncorrectable_remapped_rows=3)]),
    "retired_pages_limit": ("replace",
                            [card(correctable_retired_pages=60, uncorrectable_retired_pages=3)],
                            [card(correctable_retired_pages=60, uncorrectable_retired_pages=2)]),
    "retired_pages_many": ("inspect", [card(uncorrectable_retired_pages=16)],
                           [card(uncorrectable_retired_pages=15, correctable_retired_pages=40)]),
    "remapped_rows_limit": ("replace", [card(uncorrectable_remapped_rows=512)],
                            [card(uncorrectable_remapped_rows=511)]),
    "row_remap_pending": ("reset", [card(row_remap_pending=1)],
                          [card(correctable_remapped_rows=1)]),
    "retired_pages_pending": ("reset", [card(retired_pages_pending=1)],
                              [card(uncorrectable_retired_pages=1)]),
    "channel_repair_pending": ("reset", [card(channel_repair_pending=1)],
                               [card(channel_repair_pending=None)]),
    "tpc_repair_pending": ("reset", [card(tpc_repair_pending=1)], [card(tpc_repair_pending=None)]),
    "ecc_storm": ("inspect", [card(growth={"correctable_ecc_errors": 1_000})],
                  [card(growth={"correctable_ecc_errors": 999}, correctable_ecc_errors=10**6)]),
    "inforom_corrupt": ("inspect", [card(inforom_corrupt=1)], [card(inforom_corrupt=None)]),
    "cuda_cannot_start": ("inspect", [card(cuda_failure="error 802")],
                          [card(cuda_failure="error 802", booted=False), card(cuda_failure=None)]),
    "fabric_not_ready": ("inspect",
                         [card(fabric_state=1), card(fabric_state=2), card(fabric_status=999)],
                         [card(fabric_state=2, booted=False),
                          card(fabric_state=0, fabric_status=3)]),
    "fabric_degraded": ("inspect",
                        [card(fabric_health_mask=m) for m in (0x1A9, 0x1A6, 0x19A, 0x16A, 0x4AA)],
                        [card(fabric_health_mask=0), card(fabric_health_mask=0x1AA)]),
    "nvlinks_lost": ("inspect", [card(nvlink_links_up=17, most_nvlinks=18, usual_nvlinks=18)],
                     [card(most_nvlinks=18), card(nvlink_links_up=0, most_nvlinks=18, mig=True)]),
    "nvlinks_few": ("inspect",
                    [card(nvlink_links_up=0, usual_nvlinks=18),
                     card(nvlink_links_up=17, nvlink_links=18)],
                    [card(nvlink_links_up=12, usual_nvlinks=12),
                     card(nvlink_links_up=12, nvlink_links=18),
                     card(nvlink_links_up=5, nvlink_links=6),
                     card(nvlink_links_up=17, nvlink_links=18, best_nvlinks=17),
                     card(nvlink_links_up=0, usual_nvlinks=18, expect_nvlinks=0)]),
    "nvlink_errors": ("inspect",
                      [card(growth={f"{kind}_nvlink_errors": count}) for kind, count in
                       (("recovery", 1), ("failed_recovery", 1), ("symbol", 1), ("crc_data", 100))],
                      [card(growth={"crc_flit_nvlink_errors": 99, "symbol_nvlink_errors": 0}),
                       card(growth={"effective_nvlink_errors": 99})]),
    "nvlink_bit_errors": ("inspect", [card(effective_nvlink_bit_error_ratio=2e-12),
                                      card(symbol_nvlink_bit_error_ratio=1e-17)],
                          [card(effective_nvlink_bit_error_ratio=1e-12),
                           card(symbol_nvlink_bit_error_ratio=15e-238)]),
    "pcie_narrow": ("inspect", [card(pcie_link_width=4), card(pcie_link_width=8, most_lanes=16)],
                    [card(pcie_link_width=8), card(pcie_link_width=1, most_lanes=16, **IDLE),
                     card(pcie_link_width=4, expect_pcie_width=4),
                     card(pcie_link_width=1, memory_total_bytes=None)]),
    "pcie_replays": ("inspect", [card(growth={"pcie_replays": 31})],
                     [card(growth={"pcie_replays": 30})]),
    "hardware_slowdown": ("inspect", [slowed(bit, bit) for bit in (0x8, 0x40, 0x80)],
                          [slowed(0x8, 0), slowed(0x4, 0x4)]),
    "thermal_slowdown": ("inspect",
                         [slowed(0x20, 0x20), card(growth={"slowed_thermal_seconds": 0.5})],
                         [slowed(0x20, 0), card(slowed_thermal_seconds=0.5)]),
    "dcgm_incident": ("inspect", [card(incidents=(Incident("memory", False, 999, "New."),))],
                      [card(incidents=None)]),
    "memory_too_hot": ("inspect", [card(memory_temperature_celsius=96)],
                       [card(memory_temperature_celsius=95)]),
    "expect_nvlinks": ("inspect", [card(nvlink_links_up=17, expect_nvlinks=18)],
                       [card(expect_nvlinks=18)]),
    "expect_pcie_width": ("inspect",
                          [card(pcie_link_width=8, expect_pcie_width=16, utilization_ratio=0)],
                          [card(pcie_link_width=8, expect_pcie_width=16, **IDLE)]),
    "expect_pcie_generation": ("inspect",
                               [card(pcie_link_generation=3, expect_pcie_generation=5),
                                card(pcie_link_max_generation=4, expect_pcie_generation=5, **IDLE)],
                               [card(expect_pcie_generation=5, **IDLE)]),
    "expect_power_limit": ("inspect", [card(power_limit_watts=500, expect_power_limit=700)],
                           [card(power_limit_watts=500), card(expect_power_limit=700)]),
    "expect_vbios": ("inspect", [card(expect_vbios="96.00.99")],
                     [card(expect_vbios="96.00.a5"), card(expect_vbios="96.00.99", vbios=None)]),
}
# fmt: on


@pytest.mark.parametrize("code", [rule.code for rule in RULES])
def test_a_rule_fires_for_its_fault_alone_and_not_for_a_sound_card_that_comes_close(code):
    action, broken, close = CASES[code]
    for evidence in broken:
        assert [(p.code, p.action) for p in judge(evidence)[0]] == [(code, action)]
    for evidence in close:
        assert judge(evidence)[0] == []


def test_every_rule_can_tell_on_a_card_that_gives_every_reading():
    """A misspelt reading would make its rule silent for good."""
    expected = {f"expect_{name}": 1 for name in ("nvlinks", "pcie_width", "pcie_generation")}
    assert judge(card(**expected, expect_power_limit=1, expect_vbios="96.00.A5")) == ([], set())
    assert SOUND.keys() <= FIELDS.keys()


def test_a_card_with_no_readings_has_no_problem():
    assert judge(Evidence("ok"))[0] == []


def test_the_manual_gives_each_rules_severity_and_action():
    rows = [line.split(" | ") for line in (ROOT / "docs/health.md").read_text().splitlines()]
    for rule in RULES:
        [row] = [row for row in rows if len(row) == 4 and f"`{rule.code}`" in row[0]]
        assert row[1:3] == [rule.severity, rule.action], rule.code

"""The readings that `top` takes: those that it shows, and those that the health rules judge."""

from dataclasses import replace

from gisagent.model.field import Fields
from gisagent.sources.fields import FIELDS, SLOW

_SHOWN = (
    "utilization_ratio",
    "memory_used_bytes",
    "memory_total_bytes",
    "power_watts",
    "power_limit_watts",
    "temperature_celsius",
)
_ACTIVITY = ("graphics_activity_ratio", "sm_activity_ratio", "tensor_activity_ratio")
# A GPM sample costs as much as a hundred plain readings, and each slice needs its own.
_ACTIVITY_SECONDS = 2
# Whole families are named by their family's name. A test compares this with the rules.
_JUDGED = {
    "sm_clock_hertz",
    "clock_event_reasons",
    "slowed_thermal_seconds",
    "memory_temperature_limit_celsius",
    "recovery_action",
    "ecc_errors",
    "retired_pages",
    "retired_pages_pending",
    "uncorrectable_remapped_rows",
    "row_remap_pending",
    "row_remap_failed",
    "sram_threshold_exceeded",
    "unrepairable_memory",
    "channel_repair_pending",
    "tpc_repair_pending",
    "inforom_corrupt",
    "pcie_replays",
    "pcie_link_generation",
    "pcie_link_max_generation",
    "pcie_link_width",
    "pcie_link_max_width",
    "nvlink_links",
    "nvlink_links_up",
    "nvlink_errors",
    "nvlink_bit_error_ratio",
    "fabric_state",
    "fabric_status",
    "fabric_health_mask",
}

TOP_FIELDS: Fields = {
    **{name: FIELDS[name] for name in _SHOWN},
    **{name: replace(FIELDS[name], cadence=_ACTIVITY_SECONDS) for name in _ACTIVITY},
    "memory_temperature_celsius": replace(FIELDS["memory_temperature_celsius"], cadence=SLOW),
    **{
        name: row
        for name, row in FIELDS.items()
        if name in _JUDGED or (row.family and row.family[0] in _JUDGED)
    },
}

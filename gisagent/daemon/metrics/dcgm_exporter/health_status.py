"""A card's health as dcgm-exporter's DCGM_EXP_GPU_HEALTH_STATUS: a series for each watch."""

from collections.abc import Iterator

from gisagent.model.health import Health, Problem

_WATCHES = (
    *("PCIE", "NVLINK", "PMU", "MCU", "MEM", "SM", "INFOROM", "THERMAL", "POWER", "DRIVER"),
    "ALL",
)
_RESULTS = {"warning": 10, "failure": 20}
_FALLEN_OFF_BUS = 79
# By problem: DCGM's watch, and its error code without "DCGM_FR_", as dcgm-exporter spells it.
COUNTERPARTS = {
    "lost": ("ALL", "FALLEN_OFF_BUS"),
    "gone": ("ALL", "FALLEN_OFF_BUS"),
    "xid": ("ALL", "XID_ERROR"),
    "sxid": ("NVLINK", "SXID_ERROR"),
    "unresponsive": ("DRIVER", "NVML_API"),
    "sensor_errors": ("DRIVER", "NVML_API"),
    "reset_required": ("DRIVER", "GPU_RECOVERY_RESET"),
    "reboot_required": ("DRIVER", "GPU_RECOVERY_REBOOT"),
    "recovery_required": ("DRIVER", "GPU_RECOVERY_DRAIN_P2P"),
    "cuda_cannot_start": ("DRIVER", "CUDA_API"),
    "power_unreadable": ("POWER", "POWER_UNREADABLE"),
    "expect_power_limit": ("POWER", "ENFORCED_POWER_LIMIT"),
    "uncorrectable_ecc": ("MEM", "VOLATILE_DBE_DETECTED"),
    "ecc_storm": ("MEM", "VOLATILE_SBE_DETECTED"),
    "row_remap_failed": ("MEM", "ROW_REMAP_FAILURE"),
    "row_remap_pending": ("MEM", "PENDING_ROW_REMAP"),
    "remapped_rows_limit": ("MEM", "UNCORRECTABLE_ROW_REMAP"),
    "sram_threshold": ("MEM", "SRAM_THRESHOLD"),
    "unrepairable_memory": ("MEM", "FAULTY_MEMORY"),
    "channel_repair_pending": ("MEM", "UNKNOWN"),
    "retired_pages_limit": ("MEM", "RETIRED_PAGES_LIMIT"),
    "retired_pages_many": ("MEM", "RETIRED_PAGES_DBE_LIMIT"),
    "retired_pages_pending": ("MEM", "PENDING_PAGE_RETIREMENTS"),
    "tpc_repair_pending": ("SM", "UNKNOWN"),
    "inforom_corrupt": ("INFOROM", "CORRUPT_INFOROM"),
    "fabric_not_ready": ("NVLINK", "FABRIC_PROBE_STATE"),
    "fabric_degraded": ("NVLINK", "FIELD_VIOLATION"),
    "nvlinks_lost": ("NVLINK", "NVLINK_DOWN"),
    "nvlinks_few": ("NVLINK", "NVLINK_DOWN"),
    "expect_nvlinks": ("NVLINK", "GPU_EXPECTED_NVLINKS_UP"),
    "nvlink_errors": ("NVLINK", "NVLINK_ERROR_THRESHOLD"),
    "nvlink_bit_errors": ("NVLINK", "NVLINK_EFFECTIVE_BER_THRESHOLD"),
    "pcie_replays": ("PCIE", "PCI_REPLAY_RATE"),
    "pcie_narrow": ("PCIE", "PCIE_WIDTH"),
    "expect_pcie_width": ("PCIE", "PCIE_WIDTH"),
    "expect_pcie_generation": ("PCIE", "PCIE_GENERATION"),
    "hardware_slowdown": ("THERMAL", "THROTTLING_VIOLATION"),
    "thermal_slowdown": ("THERMAL", "CLOCK_THROTTLE_THERMAL"),
    "memory_too_hot": ("THERMAL", "TEMP_VIOLATION"),
}


def health_series(health: Health, answers: bool) -> Iterator[tuple[dict[str, str], int]]:
    """0 is a pass, 10 a warning and 20 a failure. A card that does not answer passes nothing."""
    passes = answers and health.state != "unknown"
    results = dict.fromkeys(_WATCHES if passes else (), (0, "OK"))
    for problem in health.problems:
        watch, code = _counterpart(problem)
        if _RESULTS[problem.severity] > results.get(watch, (0,))[0]:
            results[watch] = _RESULTS[problem.severity], code
    for watch, (value, code) in results.items():
        yield {"health_watch": watch, "health_error_code": f"DCGM_FR_{code}"}, value


def _counterpart(problem: Problem) -> tuple[str, str]:
    code = "lost" if problem.xid == _FALLEN_OFF_BUS else problem.code
    return COUNTERPARTS.get(code, ("ALL", "UNKNOWN"))

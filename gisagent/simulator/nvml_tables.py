"""NVML's IDs and units for each reading, from NVML's header.

This repeats the table of fields on purpose, so that a wrong row there fails a test.
"""

# Function -> (reading, NVML units per our unit). If the function takes a selector argument, the
# reading is a dict keyed by it.
SCALARS: dict[str, tuple[str | dict[int, str], float]] = {
    "PowerUsage": ("power_watts", 1e3),
    "EnforcedPowerLimit": ("power_limit_watts", 1e3),
    "PowerManagementLimit": ("configured_power_limit_watts", 1e3),
    "PowerManagementDefaultLimit": ("default_power_limit_watts", 1e3),
    "TotalEnergyConsumption": ("energy_joules", 1e3),
    "Temperature": ({0: "temperature_celsius"}, 1),
    "TemperatureThreshold": (
        {
            0: "shutdown_temperature_celsius",
            1: "slowdown_temperature_celsius",
            2: "memory_temperature_limit_celsius",
            3: "max_operating_temperature_celsius",
        },
        1,
    ),
    "FanSpeed": ("fan_speed_ratio", 100),
    "ClockInfo": ({1: "sm_clock_hertz", 2: "memory_clock_hertz", 3: "video_clock_hertz"}, 1e-6),
    "MaxClockInfo": (
        {1: "max_sm_clock_hertz", 2: "max_memory_clock_hertz", 3: "max_video_clock_hertz"},
        1e-6,
    ),
    "MemoryBusWidth": ("memory_bus_width_bytes", 8),
    "NumGpuCores": ("cuda_cores", 1),
    "PersistenceMode": ("persistence_mode", 1),
    "VirtualizationMode": ("virtualization_mode", 1),
    "CurrentClocksThrottleReasons": ("clock_event_reasons", 1),
    "PerformanceState": ("performance_state", 1),
    "EncoderUtilization": ("encoder_utilization_ratio", 100),
    "DecoderUtilization": ("decoder_utilization_ratio", 100),
    "PcieReplayCounter": ("pcie_replays", 1),
    "CurrPcieLinkGeneration": ("pcie_link_generation", 1),
    "MaxPcieLinkGeneration": ("pcie_link_max_generation", 1),
    "CurrPcieLinkWidth": ("pcie_link_width", 1),
    "MaxPcieLinkWidth": ("pcie_link_max_width", 1),
    "PcieThroughput": ({0: "pcie_tx_bytes_per_second", 1: "pcie_rx_bytes_per_second"}, 2**-10),
}

# Function -> the attribute of the card that it gives.
IDENTITY = {
    "Serial": "serial",
    "BoardPartNumber": "part_number",
    "VbiosVersion": "vbios",
    "ModuleId": "module_id",
    "Brand": "brand",
}

FIELD_VALUES: dict[int, tuple[str, float]] = {
    3: ("correctable_ecc_errors", 1),
    4: ("uncorrectable_ecc_errors", 1),
    5: ("correctable_lifetime_ecc_errors", 1),
    6: ("uncorrectable_lifetime_ecc_errors", 1),
    29: ("correctable_retired_pages", 1),
    30: ("uncorrectable_retired_pages", 1),
    31: ("retired_pages_pending", 1),
    74: ("slowed_power_seconds", 1e9),
    75: ("slowed_thermal_seconds", 1e9),
    76: ("slowed_sync_boost_seconds", 1e9),
    77: ("slowed_board_limit_seconds", 1e9),
    78: ("slowed_low_utilization_seconds", 1e9),
    79: ("slowed_reliability_seconds", 1e9),
    82: ("memory_temperature_celsius", 1),
    90: ("nvlink_speed_bytes_per_second", 1e-6),
    138: ("nvlink_tx_bytes", 2**-10),
    139: ("nvlink_rx_bytes", 2**-10),
    142: ("correctable_remapped_rows", 1),
    143: ("uncorrectable_remapped_rows", 1),
    144: ("row_remap_pending", 1),
    145: ("row_remap_failed", 1),
    186: ("instant_power_watts", 1e3),
    230: ("recovery_action", 1),
}
NARROW_FIELD_VALUES = (29, 30, 31, 82, 90, 186, 230)
# Field values whose scope is one link.
LINK_ERROR_FIELDS = {
    206: "malformed_packet_nvlink_errors",
    207: "buffer_overrun_nvlink_errors",
    208: "receive_nvlink_errors",
    209: "remote_nvlink_errors",
    210: "general_nvlink_errors",
    211: "link_integrity_nvlink_errors",
    212: "transmit_discard_nvlink_errors",
    213: "successful_recovery_nvlink_errors",
    214: "failed_recovery_nvlink_errors",
    219: "effective_nvlink_errors",
    221: "symbol_nvlink_errors",
}
LINK_RATE_FIELDS = {220: "effective_nvlink_bit_error_ratio", 222: "symbol_nvlink_bit_error_ratio"}
# Function -> the version that its struct must carry, and each reading's offset and format in it.
STRUCTS: dict[str, tuple[int | None, dict[str, tuple[int, str]]]] = {
    "MarginTemperature": (0x1000008, {"thermal_margin_celsius": (4, "i")}),
    "RepairStatus": (
        0x100000C,
        {"channel_repair_pending": (4, "I"), "tpc_repair_pending": (8, "I")},
    ),
    "SramEccErrorStatus": (0x1000068, {"sram_threshold_exceeded": (96, "I")}),
    "UnrepairableMemoryFlag_v1": (0x1000008, {"unrepairable_memory": (4, "I")}),
    "GpuFabricInfo": (None, {"fabric_status": (16, "I"), "fabric_state": (24, "B")}),
    "GpuFabricInfoV": (
        0x2000024,
        {"fabric_status": (20, "I"), "fabric_state": (28, "B"), "fabric_health_mask": (32, "I")},
    ),
    "BAR1MemoryInfo": (
        None,
        {"bar1_total_bytes": (0, "Q"), "bar1_free_bytes": (8, "Q"), "bar1_used_bytes": (16, "Q")},
    ),
    "RowRemapperHistogram": (
        None,
        {
            f"{spare}_spare_remap_banks": (4 * position, "I")
            for position, spare in enumerate(("max", "high", "partial", "low", "none"))
        },
    ),
}
# By nvmlNvLinkErrorCounter_t.
NVLINK_ERRORS = ("replay", "recovery", "crc_flit", "crc_data")

GPM_METRICS: dict[int, tuple[str, float]] = {
    1: ("graphics_activity_ratio", 100),
    2: ("sm_activity_ratio", 100),
    3: ("sm_occupancy_ratio", 100),
    4: ("integer_activity_ratio", 100),
    5: ("tensor_activity_ratio", 100),
    6: ("tensor_fp64_activity_ratio", 100),
    7: ("tensor_hmma_activity_ratio", 100),
    9: ("tensor_imma_activity_ratio", 100),
    10: ("dram_activity_ratio", 100),
    11: ("fp64_activity_ratio", 100),
    12: ("fp32_activity_ratio", 100),
    13: ("fp16_activity_ratio", 100),
    20: ("pcie_tx_bytes_per_second", 2**-20),
    21: ("pcie_rx_bytes_per_second", 2**-20),
    60: ("nvlink_rx_bytes_per_second", 2**-20),
    61: ("nvlink_tx_bytes_per_second", 2**-20),
}

_FIRST_DRIVER = {
    "RunningProcesses_v3": 510,
    "RunningProcesses_v2": 455,
    "MPSCompute": 470,
    "MemoryInfo_v2": 510,
    "MemoryBusWidth": 510,
    "NumGpuCores": 510,
    "Gpm": 520,
    "ModuleId": 525,
    "ConfCompute": 535,
    "GpuFabricInfo": 525,
    "GpuFabricInfoV": 550,
    "SramEccErrorStatus": 550,
    "MarginTemperature": 570,
    "RepairStatus": 580,
    "UnrepairableMemoryFlag": 580,
    "Mig": 450,
    "EventSetWait_v2": 450,
}


def first_driver(function: str) -> int:
    """The first driver that exports the function."""
    return max((major for part, major in _FIRST_DRIVER.items() if part in function), default=0)


def process_layout(function: str, driver: str) -> int:
    """Bytes in one record of a process list."""
    if function.endswith("_v3") and (535, 0) <= tuple(map(int, driver.split(".")[:2])) < (535, 104):
        return 32
    return 24 if "_v" in function else 16

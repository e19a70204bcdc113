"""The built-in readings, one row each. Metrics, job totals and the docs come from these rows."""

from dataclasses import replace
from functools import partial

from gisagent.model.field import COUNTER, GAUGE, Dcgm, Field, Fields, NvmlCall, NvmlGpm, NvmlValue

PERCENT, MILLI, NANO, MEGA = 1e-2, 1e-3, 1e-9, 1e6
KIB, MIB = 2**10, 2**20
RATIO, CELSIUS, WATTS, HERTZ = (0, 1), (-40, 150), (0, 5_000), (0, 2e10)
BYTES, FLAG = (0, 2**45), (0, 1)
# Costly readings: the energy counter takes 3 ms, a slowdown counter about 1 ms.
SLOW, RARE, HOURLY = 10, 60, 3600
ALL_LINKS = 0xFFFFFFFF


def dev(number: int, name: str, scale: float = 1) -> Dcgm:
    return Dcgm(number, f"DCGM_FI_DEV_{name}", scale)


def prof(number: int, name: str) -> Dcgm:
    return Dcgm(number, f"DCGM_FI_PROF_{name}", profiling=True)


def _slowed(reason: str, dcgm: Dcgm | None, nvml: int) -> Field:
    return Field(
        f"slowed_{reason}_seconds",
        COUNTER,
        "Time for which the clocks were held down, by reason.",
        dcgm,
        NvmlValue(nvml, NANO),
        cadence=SLOW,
        family=("slowed_seconds", "reason", reason),
        max_rate=1,
    )


def _errors(
    family: str, text: str, kind: str, dcgm: Dcgm | None, nvml: NvmlValue | NvmlCall
) -> Field:
    name = f"{kind}_{family}"
    return Field(name, COUNTER, text, dcgm, nvml, cadence=SLOW, family=(family, "type", kind))


def _nvlink(kind: str, dcgm: Dcgm | None, nvml: NvmlCall) -> Field:
    row = _errors("nvlink_errors", "NVLink errors, over all links.", kind, dcgm, nvml)
    # It takes a call for each link. Only that way does a link that dies keep its count.
    return replace(row, cadence=RARE, prefers_nvml=True)


def _bit_errors(kind: str, nvml: int) -> Field:
    return Field(
        f"{kind}_nvlink_bit_error_ratio",
        GAUGE,
        "Bit error rate of the worst NVLink (Blackwell and later).",
        None,
        NvmlCall("NvLinkBitErrorRate", (nvml,)),
        RATIO,
        RARE,
        family=("nvlink_bit_error_ratio", "type", kind),
        total="highest",
    )


def _banks(spare: str, dcgm: int) -> Field:
    return Field(
        f"{spare}_spare_remap_banks",
        GAUGE,
        "Memory banks, by how many spare rows they have left for remapping.",
        dev(dcgm, f"BANKS_REMAP_ROWS_AVAIL_{spare.upper()}"),
        NvmlCall("RowRemapperHistogram", pick=spare),
        (0, 2**20),
        RARE,
        family=("remap_banks", "spare", spare),
        total="highest",
    )


_ecc = partial(_errors, "ecc_errors", "ECC errors since the driver was loaded.")
_lifetime_ecc = partial(_errors, "lifetime_ecc_errors", "ECC errors in the card's lifetime.")
_retired = partial(_errors, "retired_pages", "Memory pages retired after ECC errors.")
_remapped = partial(_errors, "remapped_rows", "Memory rows remapped after ECC errors.")
_link_errors = partial(NvmlCall, "NvLinkErrorCounter")
_link_field = partial(NvmlCall, "NvLinkErrorField")
_activity = partial(Field, valid=RATIO, cadence=5, per_slice=True)
_memory = partial(Field, valid=BYTES, per_slice=True)
# Limits and flags, whose mean would say nothing.
_level = partial(Field, total="highest")

# fmt: off
_TABLE = (
    Field("power_watts", GAUGE, "Board power draw.",
          dev(155, "POWER_USAGE"), NvmlCall("PowerUsage", scale=MILLI), WATTS, peaks=True,
          plotted=True, limited_by="power_limit_watts"),
    _level("power_limit_watts", GAUGE, "Power limit in force.",
           dev(164, "ENFORCED_POWER_LIMIT"), NvmlCall("EnforcedPowerLimit", scale=MILLI),
           WATTS, SLOW),
    _level("configured_power_limit_watts", GAUGE, "Power limit that software has set.",
           dev(160, "POWER_MGMT_LIMIT"), NvmlCall("PowerManagementLimit", scale=MILLI),
           WATTS, RARE),
    _level("default_power_limit_watts", GAUGE, "Power limit that the card starts with.",
           dev(163, "POWER_MGMT_LIMIT_DEF"), NvmlCall("PowerManagementDefaultLimit", scale=MILLI),
           WATTS, HOURLY),
    Field("energy_joules", COUNTER, "Energy used since the driver was loaded.",
          dev(156, "TOTAL_ENERGY_CONSUMPTION", MILLI),
          NvmlCall("TotalEnergyConsumption", scale=MILLI), (0, 1e13), SLOW, max_rate=WATTS[1]),

    Field("temperature_celsius", GAUGE, "GPU temperature.",
          dev(150, "GPU_TEMP"), NvmlCall("Temperature", (0,)), CELSIUS, peaks=True, plotted=True),
    # Cards without the sensor may answer 0.
    Field("memory_temperature_celsius", GAUGE, "Memory temperature.",
          dev(140, "MEMORY_TEMP"), NvmlValue(82), (1, 150)),
    _level("max_operating_temperature_celsius", GAUGE, "Temperature of software slowdown.",
           dev(152, "GPU_MAX_OP_TEMP"), NvmlCall("TemperatureThreshold", (3,)), CELSIUS, RARE),
    _level("slowdown_temperature_celsius", GAUGE, "Temperature of hardware slowdown.",
           dev(158, "SLOWDOWN_TEMP"), NvmlCall("TemperatureThreshold", (1,)), CELSIUS, RARE),
    _level("shutdown_temperature_celsius", GAUGE, "Temperature at which the card shuts down.",
           dev(159, "SHUTDOWN_TEMP"), NvmlCall("TemperatureThreshold", (0,)), CELSIUS, RARE),
    _level("memory_temperature_limit_celsius", GAUGE, "Memory temperature of software slowdown.",
           dev(151, "MEM_MAX_OP_TEMP"), NvmlCall("TemperatureThreshold", (2,)), (1, 150), RARE),
    Field("thermal_margin_celsius", GAUGE, "Degrees left until the nearest slowdown threshold.",
          dev(153, "GPU_TEMP_LIMIT"), NvmlCall("MarginTemperature", pick="margin"), (-100, 150),
          RARE),
    # NVML's header allows a fan to pass 100% of its rated speed.
    Field("fan_speed_ratio", GAUGE, "Intended fan speed, as a share of its rated maximum.",
          dev(191, "FAN_SPEED", PERCENT), NvmlCall("FanSpeed", scale=PERCENT), (0, 2), SLOW),

    Field("sm_clock_hertz", GAUGE, "SM clock.",
          dev(100, "SM_CLOCK", MEGA), NvmlCall("ClockInfo", (1,), scale=MEGA), HERTZ,
          plotted=True),
    Field("memory_clock_hertz", GAUGE, "Memory clock.",
          dev(101, "MEM_CLOCK", MEGA), NvmlCall("ClockInfo", (2,), scale=MEGA), HERTZ),
    _level("max_sm_clock_hertz", GAUGE, "Highest SM clock.",
           dev(113, "MAX_SM_CLOCK", MEGA), NvmlCall("MaxClockInfo", (1,), scale=MEGA), HERTZ,
           HOURLY),
    _level("max_memory_clock_hertz", GAUGE, "Highest memory clock.",
           dev(114, "MAX_MEM_CLOCK", MEGA), NvmlCall("MaxClockInfo", (2,), scale=MEGA), HERTZ,
           HOURLY),
    _level("persistence_mode", GAUGE, "1 if the driver stays loaded while nothing uses the GPU.",
           dev(66, "PERSISTENCE_MODE"), NvmlCall("PersistenceMode"), FLAG, RARE),
    Field("clock_event_reasons", GAUGE, "NVML's bit mask of why the clocks are held down now.",
          dev(112, "CLOCKS_EVENT_REASONS"), NvmlCall("CurrentClocksThrottleReasons"), (0, 2**31),
          total="bits"),
    Field("performance_state", GAUGE, "P-state, from 0 (fastest) to 15.",
          dev(190, "PSTATE"), NvmlCall("PerformanceState"), (0, 15), SLOW),
    _slowed("power", dev(240, "POWER_VIOLATION", NANO), 74),
    _slowed("thermal", dev(241, "THERMAL_VIOLATION", NANO), 75),
    _slowed("sync_boost", dev(242, "SYNC_BOOST_VIOLATION", NANO), 76),
    _slowed("board_limit", dev(243, "BOARD_LIMIT_VIOLATION", NANO), 77),
    _slowed("low_utilization", dev(244, "LOW_UTIL_VIOLATION", NANO), 78),
    _slowed("reliability", dev(245, "RELIABILITY_VIOLATION", NANO), 79),

    # NVML's manual gives its sample period as between 1/6 s and 1 s, by product.
    Field("utilization_ratio", GAUGE, "Share of time in which any kernel ran; not SM activity.",
          dev(203, "GPU_UTIL", PERCENT), NvmlCall("UtilizationRates", (), "gpu", PERCENT),
          RATIO, peaks=True, plotted=True, renewed_seconds=1 / 6),
    Field("memory_utilization_ratio", GAUGE, "Share of time in which memory was read or written.",
          dev(204, "MEM_COPY_UTIL", PERCENT), NvmlCall("UtilizationRates", (), "memory", PERCENT),
          RATIO),
    Field("encoder_utilization_ratio", GAUGE, "Video encoder use.",
          dev(206, "ENC_UTIL", PERCENT), NvmlCall("EncoderUtilization", (), 0, PERCENT), RATIO),
    Field("decoder_utilization_ratio", GAUGE, "Video decoder use.",
          dev(207, "DEC_UTIL", PERCENT), NvmlCall("DecoderUtilization", (), 0, PERCENT), RATIO),
    _activity("graphics_activity_ratio", GAUGE, "Share of time in which the engine was active.",
              prof(1001, "GR_ENGINE_ACTIVE"), NvmlGpm(1, PERCENT)),
    _activity("sm_activity_ratio", GAUGE, "Share of the SMs that were busy.",
              prof(1002, "SM_ACTIVE"), NvmlGpm(2, PERCENT), plotted=True),
    _activity("sm_occupancy_ratio", GAUGE, "Resident warps, as a share of the most possible.",
              prof(1003, "SM_OCCUPANCY"), NvmlGpm(3, PERCENT)),
    _activity("tensor_activity_ratio", GAUGE, "Share of time in which the tensor cores worked.",
              prof(1004, "PIPE_TENSOR_ACTIVE"), NvmlGpm(5, PERCENT)),
    _activity("tensor_fp64_activity_ratio", GAUGE, "Share of time in FP64 tensor arithmetic.",
              None, NvmlGpm(6, PERCENT)),
    _activity("dram_activity_ratio", GAUGE, "Share of the memory bandwidth in use.",
              prof(1005, "DRAM_ACTIVE"), NvmlGpm(10, PERCENT)),
    _activity("fp64_activity_ratio", GAUGE, "Share of time in non-tensor FP64 arithmetic.",
              prof(1006, "PIPE_FP64_ACTIVE"), NvmlGpm(11, PERCENT)),
    _activity("fp32_activity_ratio", GAUGE, "Share of time in non-tensor FP32 arithmetic.",
              prof(1007, "PIPE_FP32_ACTIVE"), NvmlGpm(12, PERCENT)),
    _activity("fp16_activity_ratio", GAUGE, "Share of time in non-tensor FP16 arithmetic.",
              prof(1008, "PIPE_FP16_ACTIVE"), NvmlGpm(13, PERCENT)),
    _level("cuda_cores", GAUGE, "FP32 lanes, over all SMs.",
           None, NvmlCall("NumGpuCores"), (1, 2**20), HOURLY),
    _level("compute_capability", GAUGE, "CUDA compute capability, such as 8.9.",
           None, NvmlCall("CudaComputeCapability", scale=0.1), (1, 100), HOURLY),

    _memory("memory_total_bytes", GAUGE, "Installed memory.",
            dev(250, "FB_TOTAL", MIB), NvmlCall("MemoryInfo", pick="total"), total="highest"),
    _memory("memory_free_bytes", GAUGE, "Free memory.",
            dev(251, "FB_FREE", MIB), NvmlCall("MemoryInfo", pick="free")),
    _memory("memory_used_bytes", GAUGE, "Allocated memory; before driver 510, with the reserve.",
            dev(252, "FB_USED", MIB), NvmlCall("MemoryInfo", pick="used"), peaks=True,
            plotted=True),
    _memory("memory_reserved_bytes", GAUGE, "Memory reserved by the driver and firmware.",
            dev(253, "FB_RESERVED", MIB), NvmlCall("MemoryInfo", pick="reserved")),
    _level("memory_bus_width_bytes", GAUGE, "Width of the memory bus.",
           None, NvmlCall("MemoryBusWidth", scale=1 / 8), (1, 2**13), HOURLY),

    _ecc("correctable", dev(310, "ECC_SBE_VOL_TOTAL"), NvmlValue(3)),
    _ecc("uncorrectable", dev(311, "ECC_DBE_VOL_TOTAL"), NvmlValue(4)),
    _lifetime_ecc("correctable", dev(312, "ECC_SBE_AGG_TOTAL"), NvmlValue(5)),
    _lifetime_ecc("uncorrectable", dev(313, "ECC_DBE_AGG_TOTAL"), NvmlValue(6)),
    _retired("correctable", dev(390, "RETIRED_SBE"), NvmlValue(29)),
    _retired("uncorrectable", dev(391, "RETIRED_DBE"), NvmlValue(30)),
    _level("retired_pages_pending", GAUGE, "1 if a page waits for a reboot to be retired.",
           dev(392, "RETIRED_PENDING"), NvmlValue(31), FLAG, SLOW),
    _remapped("correctable", dev(394, "CORRECTABLE_REMAPPED_ROWS"), NvmlValue(142)),
    _remapped("uncorrectable", dev(393, "UNCORRECTABLE_REMAPPED_ROWS"), NvmlValue(143)),
    _level("row_remap_pending", GAUGE, "1 if a row waits for a GPU reset to be remapped.",
           dev(396, "ROW_REMAP_PENDING"), NvmlValue(144), FLAG, SLOW),
    _level("row_remap_failed", GAUGE, "1 if a row could not be remapped.",
           dev(395, "ROW_REMAP_FAILURE"), NvmlValue(145), FLAG, SLOW),
    _banks("max", 385),
    _banks("high", 386),
    _banks("partial", 387),
    _banks("low", 388),
    _banks("none", 389),
    _level("sram_threshold_exceeded", GAUGE, "1 if SRAM errors have passed NVIDIA's limit.",
           dev(346, "THRESHOLD_SRM"), NvmlCall("SramEccErrorStatus", pick="exceeded"), FLAG, RARE),
    _level("unrepairable_memory", GAUGE, "1 if the memory has a fault that cannot be repaired.",
           dev(1507, "MEMORY_UNREPAIRABLE_FLAG"),
           NvmlCall("UnrepairableMemoryFlag_v1", pick="unrepairable"), FLAG, RARE),
    _level("channel_repair_pending", GAUGE, "1 if a memory channel waits for a reset to be fixed.",
           None, NvmlCall("RepairStatus", pick="channel"), FLAG, RARE),
    _level("tpc_repair_pending", GAUGE, "1 if a TPC (a pair of SMs) waits for a reset to be fixed.",
           None, NvmlCall("RepairStatus", pick="tpc"), FLAG, RARE),
    # It takes 70 ms. DCGM's field 84 says the opposite, "valid".
    _level("inforom_corrupt", GAUGE, "1 if the InfoROM fails its checksum.",
           None, NvmlCall("ValidateInforom"), FLAG, HOURLY, costly=True),
    _level("recovery_action", GAUGE,
           "What the driver asks for: 0 nothing, 1 a reset, 2 a reboot, 3 to drain peer traffic, "
           "4 to drain and reset. Later drivers have more values.",
           dev(1523, "GET_GPU_RECOVERY_ACTION"), NvmlValue(230), (0, 255), SLOW),

    Field("pcie_replays", COUNTER, "PCIe packets sent again.",
          dev(202, "PCIE_REPLAY_COUNTER"), NvmlCall("PcieReplayCounter"), cadence=SLOW),
    Field("pcie_link_generation", GAUGE, "PCIe generation now; an idle card lowers it.",
          dev(237, "PCIE_LINK_GEN"), NvmlCall("CurrPcieLinkGeneration"), (1, 10), SLOW),
    _level("pcie_link_max_generation", GAUGE, "Best PCIe generation of this card in this slot.",
           dev(235, "PCIE_MAX_LINK_GEN"), NvmlCall("MaxPcieLinkGeneration"), (1, 10), RARE),
    Field("pcie_link_width", GAUGE, "PCIe lanes now.",
          dev(238, "PCIE_LINK_WIDTH"), NvmlCall("CurrPcieLinkWidth"), (1, 32), SLOW),
    _level("pcie_link_max_width", GAUGE, "Most PCIe lanes that the card can use.",
           dev(236, "PCIE_MAX_LINK_WIDTH"), NvmlCall("MaxPcieLinkWidth"), (1, 32), RARE),
    # Rates, because NVML's PCIe byte counters are 32 bits wide and wrap many times a second.
    Field("pcie_tx_bytes_per_second", GAUGE, "PCIe traffic from the GPU.",
          prof(1009, "PCIE_TX_BYTES"),
          NvmlGpm(20, MIB, NvmlCall("PcieThroughput", (0,), scale=KIB)), (0, 1e12), 5),
    Field("pcie_rx_bytes_per_second", GAUGE, "PCIe traffic to the GPU.",
          prof(1010, "PCIE_RX_BYTES"),
          NvmlGpm(21, MIB, NvmlCall("PcieThroughput", (1,), scale=KIB)), (0, 1e12), 5),

    _level("nvlink_links", GAUGE, "NVLinks that report a state.",
           None, NvmlCall("NvLinkState", pick="known"), (0, 72), SLOW),
    Field("nvlink_links_up", GAUGE, "NVLinks that are active.",
          None, NvmlCall("NvLinkState", pick="up"), (0, 72), SLOW),
    _level("nvlink_speed_bytes_per_second", GAUGE, "Raw rate of one NVLink, each way.",
           None, NvmlCall("NvLinkSpeed", scale=MEGA), (1, 1e12), HOURLY),
    Field("nvlink_tx_bytes", COUNTER, "NVLink payload sent, over all links.",
          None, NvmlValue(138, KIB, ALL_LINKS), cadence=SLOW),
    Field("nvlink_rx_bytes", COUNTER, "NVLink payload received, over all links.",
          None, NvmlValue(139, KIB, ALL_LINKS), cadence=SLOW),
    _nvlink("crc_flit", dev(409, "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL"), _link_errors((2,))),
    _nvlink("crc_data", dev(419, "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL"), _link_errors((3,))),
    _nvlink("replay", dev(429, "NVLINK_REPLAY_ERROR_COUNT_TOTAL"), _link_errors((0,))),
    _nvlink("recovery", dev(439, "NVLINK_RECOVERY_ERROR_COUNT_TOTAL"), _link_errors((1,))),
    # Blackwell has these instead. Field 215 is the sum of 213 and 214; 216 to 218 are deprecated.
    _nvlink("malformed_packet", None, _link_field((206,))),
    _nvlink("buffer_overrun", None, _link_field((207,))),
    _nvlink("receive", None, _link_field((208,))),
    _nvlink("remote", None, _link_field((209,))),
    _nvlink("general", None, _link_field((210,))),
    _nvlink("link_integrity", None, _link_field((211,))),
    _nvlink("transmit_discard", None, _link_field((212,))),
    _nvlink("successful_recovery", None, _link_field((213,))),
    _nvlink("failed_recovery", None, _link_field((214,))),
    _nvlink("effective", None, _link_field((219,))),
    _nvlink("symbol", None, _link_field((221,))),
    _bit_errors("effective", 220),
    _bit_errors("symbol", 222),
    # DCGM's fields 170 and 171 number the states differently.
    _level("fabric_state", GAUGE,
           "Registration with the NVLink fabric: 0 not supported, 1 not started, 2 in progress, "
           "3 completed.",
           None, NvmlCall("GpuFabricInfo", pick="state"), (0, 255), SLOW),
    _level("fabric_status", GAUGE, "NVML's code for a completed registration; 0 is success.",
           None, NvmlCall("GpuFabricInfo", pick="status"), (0, 2**32), SLOW),
    Field("fabric_health_mask", GAUGE, "NVML's bit mask of the fabric's health.",
          dev(174, "FABRIC_HEALTH_MASK"), NvmlCall("GpuFabricInfo", pick="health_mask"),
          (0, 2**32), SLOW, total="highest"),

    Field("vgpu_licensed", GAUGE, "1 if a vGPU licence is held.",
          dev(526, "VGPU_LICENSE_STATUS"), NvmlCall("GridLicensableFeatures", pick="licensed"),
          FLAG, RARE),
)
# fmt: on

FIELDS: Fields = {field.name: field for field in _TABLE}

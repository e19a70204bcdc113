"""The readings that are taken only for a counters file that names them, one row each.

With these rows, NVML can stand in for DCGM. A field that has no row needs DCGM.
"""

from dataclasses import replace
from functools import partial

from gisagent.model.field import GAUGE, Dcgm, Field, Fields, NvmlCall, NvmlGpm, NvmlText, NvmlValue
from gisagent.sources.fields import (
    BYTES,
    FIELDS,
    FLAG,
    HERTZ,
    HOURLY,
    MEGA,
    MIB,
    MILLI,
    PERCENT,
    RARE,
    RATIO,
    SLOW,
    WATTS,
    dev,
    prof,
)

_activity = partial(Field, valid=RATIO, cadence=5, per_slice=True)
_bar1 = partial(Field, valid=BYTES, cadence=SLOW, per_slice=True)
_mode = partial(Field, valid=(0, 255), cadence=RARE)


def _text(name: str, text: str, dcgm: Dcgm, nvml: NvmlText) -> Field:
    return Field(name, GAUGE, text, dcgm, nvml, cadence=RARE)


# fmt: off
_TABLE = (
    Field("instant_power_watts", GAUGE, "Board power draw at one moment, not a mean over a second.",
          dev(157, "POWER_USAGE_INSTANT"), NvmlValue(186, MILLI), WATTS),
    Field("min_power_limit_watts", GAUGE, "Lowest power limit that can be set.",
          dev(161, "POWER_MGMT_LIMIT_MIN"),
          NvmlCall("PowerManagementLimitConstraints", (), 0, MILLI), WATTS, HOURLY),
    Field("max_power_limit_watts", GAUGE, "Highest power limit that can be set.",
          dev(162, "POWER_MGMT_LIMIT_MAX"),
          NvmlCall("PowerManagementLimitConstraints", (), 1, MILLI), WATTS, HOURLY),
    Field("video_clock_hertz", GAUGE, "Clock of the video encoder and decoder.",
          dev(102, "VIDEO_CLOCK", MEGA), NvmlCall("ClockInfo", (3,), scale=MEGA), HERTZ, SLOW),
    Field("max_video_clock_hertz", GAUGE, "Highest video clock.",
          dev(115, "MAX_VIDEO_CLOCK", MEGA), NvmlCall("MaxClockInfo", (3,), scale=MEGA), HERTZ,
          HOURLY),

    _bar1("bar1_total_bytes", GAUGE, "Size of BAR1, through which other devices reach the memory.",
          dev(90, "BAR1_TOTAL", MIB), NvmlCall("BAR1MemoryInfo", pick="bar1Total")),
    _bar1("bar1_used_bytes", GAUGE, "Used part of BAR1.",
          dev(92, "BAR1_USED", MIB), NvmlCall("BAR1MemoryInfo", pick="bar1Used")),
    _bar1("bar1_free_bytes", GAUGE, "Free part of BAR1.",
          dev(93, "BAR1_FREE", MIB), NvmlCall("BAR1MemoryInfo", pick="bar1Free")),

    Field("nvlink_tx_bytes_per_second", GAUGE, "NVLink traffic from the GPU, over all links.",
          prof(1011, "NVLINK_TX_BYTES"), NvmlGpm(61, MIB), (0, 1e13), 5),
    Field("nvlink_rx_bytes_per_second", GAUGE, "NVLink traffic to the GPU, over all links.",
          prof(1012, "NVLINK_RX_BYTES"), NvmlGpm(60, MIB), (0, 1e13), 5),
    _activity("tensor_imma_activity_ratio", GAUGE, "Share of time in integer tensor arithmetic.",
              prof(1013, "PIPE_TENSOR_IMMA_ACTIVE"), NvmlGpm(9, PERCENT)),
    _activity("tensor_hmma_activity_ratio", GAUGE, "Share of time in 16-bit tensor arithmetic.",
              prof(1014, "PIPE_TENSOR_HMMA_ACTIVE"), NvmlGpm(7, PERCENT)),
    _activity("tensor_dfma_activity_ratio", GAUGE, "Share of time in FP64 tensor arithmetic.",
              prof(1015, "PIPE_TENSOR_DFMA_ACTIVE"), NvmlGpm(6, PERCENT)),
    _activity("integer_activity_ratio", GAUGE, "Share of time in integer arithmetic.",
              prof(1016, "PIPE_INT_ACTIVE"), NvmlGpm(4, PERCENT)),

    _mode("card_count", GAUGE, "Cards that the driver counts.",
          dev(4, "COUNT"), NvmlCall("Count")),
    _mode("compute_mode", GAUGE, "Who may compute: 0 anyone, 1 nobody, 2 one process.",
          dev(65, "COMPUTE_MODE"), NvmlCall("ComputeMode")),
    _mode("mig_mode", GAUGE, "1 if MIG is on.",
          dev(67, "MIG_MODE"), NvmlCall("MigMode", pick=0), valid=FLAG),
    _mode("confidential_computing_mode", GAUGE, "1 if confidential computing is on.",
          dev(74, "CC_MODE"), NvmlCall("ConfComputeState", pick="ccFeature")),
    _mode("ecc_mode", GAUGE, "1 if ECC is on.",
          dev(300, "ECC_CURRENT"), NvmlCall("EccMode", pick=0), valid=FLAG),
    _mode("pending_ecc_mode", GAUGE, "1 if ECC will be on after the next reboot.",
          dev(301, "ECC_PENDING"), NvmlCall("EccMode", pick=1), valid=FLAG),
    _mode("virtualization_mode", GAUGE,
          "0 bare metal, 1 passed through, 2 a vGPU, 3 a vGPU host, 4 a vSGA host.",
          dev(500, "VIRTUAL_MODE"), NvmlCall("VirtualizationMode")),
    Field("cuda_driver_version", GAUGE, "Newest CUDA that the driver runs: 12040 is 12.4.",
          Dcgm(5, "DCGM_FI_CUDA_DRIVER_VERSION"), NvmlCall("CudaDriverVersion"), (1, 1e6), RARE),

    _text("nvml_version", "NVML's version.",
          Dcgm(2, "DCGM_FI_NVML_VERSION"), NvmlText("SystemGetNVMLVersion")),
    _text("brand", "Brand.", dev(51, "BRAND"), NvmlText("DeviceGetBrand")),
    _text("inforom_oem_version", "Version of the InfoROM's OEM object.",
          dev(56, "OEM_INFOROM_VER"), NvmlText("DeviceGetInforomVersion", (0,))),
    _text("inforom_ecc_version", "Version of the InfoROM's ECC object.",
          dev(80, "ECC_INFOROM_VER"), NvmlText("DeviceGetInforomVersion", (1,))),
    _text("inforom_power_version", "Version of the InfoROM's power object.",
          dev(81, "POWER_INFOROM_VER"), NvmlText("DeviceGetInforomVersion", (2,))),
    _text("inforom_image_version", "Version of the InfoROM's image.",
          dev(82, "INFOROM_IMAGE_VER"), NvmlText("DeviceGetInforomImageVersion")),
)
# fmt: on

OPTIONAL_FIELDS: Fields = {field.name: replace(field, optional=True) for field in _TABLE}
ALL_FIELDS: Fields = {**FIELDS, **OPTIONAL_FIELDS}

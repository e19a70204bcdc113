"""The fields that dcgm-exporter's users ask for, and its CSV that lists them."""

import csv
import dataclasses
import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gisagent.model.field import COUNTER, GAUGE, NvmlText
from gisagent.sources.fields import FIELDS
from gisagent.sources.optional_fields import OPTIONAL_FIELDS
from gisagent.util.errors import UsageError
from gisagent.util.text import printable, quoted, read_text

MAX_BYTES = 256 * 1024
MAX_NAMED_PROBLEMS = 50
# DCGM has about a thousand names for its fields.
MAX_COUNTERS = 2_000
LABEL = "label"

LAST_XID = "DCGM_FI_DEV_XID_ERRORS"
XID_COUNT = "DCGM_EXP_XID_ERRORS_COUNT"
NVLINK_RATE = "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL"
MEMORY_SHARE = "DCGM_FI_DEV_FB_USED_PERCENT"
CAPABILITY = "DCGM_FI_DEV_CUDA_COMPUTE_CAPABILITY"
HEALTH = "DCGM_EXP_GPU_HEALTH_STATUS"
CLOCK_EVENTS = "DCGM_EXP_CLOCK_EVENTS_COUNT"
# Where neither GPM nor DCGM gives these, the growth of a counter does.
NVLINK_TRAFFIC = {
    "DCGM_FI_PROF_NVLINK_TX_BYTES": "nvlink_tx_bytes",
    "DCGM_FI_PROF_NVLINK_RX_BYTES": "nvlink_rx_bytes",
}
# As labels, these are also on the series of switches, links and CPUs.
OF_THE_NODE = tuple(
    f"DCGM_FI_{name}"
    for name in ("DRIVER_VERSION", "NVML_VERSION", "CUDA_DRIVER_VERSION", "DEV_COUNT")
)


@dataclass(frozen=True)
class Counter:
    """``name`` is served; ``field`` is the usual name of the same DCGM field.

    A field that is not in `KNOWN` is looked up in DCGM, and its ``kind`` may be empty.
    """

    name: str
    field: str
    kind: str
    help: str
    line: int = dataclasses.field(default=0, compare=False)


READINGS = {row.dcgm.name: row for row in (*FIELDS.values(), *OPTIONAL_FIELDS.values()) if row.dcgm}
_OTHERS = {
    LAST_XID: (GAUGE, "Code of the last XID error."),
    XID_COUNT: (GAUGE, "XID errors in the last five minutes."),
    NVLINK_RATE: (COUNTER, "NVLink traffic in both directions, in MB per second."),
    MEMORY_SHARE: (GAUGE, "Share of the usable memory that is allocated, from 0 to 1."),
    CAPABILITY: (GAUGE, "CUDA compute capability: 65536 times the major number, plus the minor."),
    HEALTH: (GAUGE, "Health, by watch: 0 a pass, 10 a warning, 20 a failure."),
    CLOCK_EVENTS: (GAUGE, "Samples of the last five minutes that show each clock event."),
    "DCGM_FI_DRIVER_VERSION": (LABEL, "Driver version."),
    "DCGM_FI_DEV_NAME": (LABEL, "Model."),
    "DCGM_FI_DEV_UUID": (LABEL, "UUID."),
    "DCGM_FI_DEV_MINOR_NUMBER": (LABEL, "Device minor."),
    "DCGM_FI_DEV_PCI_BUSID": (LABEL, "PCI address."),
    "DCGM_FI_DEV_NVML_INDEX": (LABEL, "NVML's index."),
    "DCGM_FI_DEV_SERIAL": (LABEL, "Serial number."),
    "DCGM_FI_DEV_VBIOS_VERSION": (LABEL, "VBIOS version."),
}
# As in dcgm-exporter, a number can also be a label; but not one that has labels of its own.
_NUMERIC_LABELS = ("DCGM_FI_DEV_MINOR_NUMBER", "DCGM_FI_DEV_NVML_INDEX")
_NEVER_LABELS = (LAST_XID, XID_COUNT, HEALTH, CLOCK_EVENTS)
KNOWN = {
    **{
        name: Counter(name, name, LABEL if isinstance(row.nvml, NvmlText) else row.kind, row.help)
        for name, row in READINGS.items()
    },
    **{name: Counter(name, name, *row) for name, row in _OTHERS.items()},
}

# Other names of the same fields, less "DCGM_FI_": DCGM 3's, DCGM 4.6's, and (in lower case and
# whole) those of dcgm-exporter 1.x.
_SYNONYMS = """
    DEV_CLOCKS_EVENT_REASONS DEV_CLOCK_THROTTLE_REASONS
    DEV_SM_CLOCK dcgm_sm_clock
    DEV_MEM_CLOCK dcgm_memory_clock
    DEV_POWER_USAGE DEV_BOARD_POWER_WATTS dcgm_power_usage
    DEV_ENFORCED_POWER_LIMIT DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS
    DEV_TOTAL_ENERGY_CONSUMPTION dcgm_total_energy_consumption
    DEV_GPU_TEMP DEV_GPU_TEMP_CELSIUS dcgm_gpu_temp
    DEV_MEMORY_TEMP DEV_MEMORY_TEMP_CELSIUS dcgm_memory_temp
    DEV_GPU_MAX_OP_TEMP DEV_GPU_MAX_OP_TEMP_CELSIUS
    DEV_SLOWDOWN_TEMP DEV_GPU_TEMP_SLOWDOWN_CELSIUS
    DEV_SHUTDOWN_TEMP DEV_GPU_TEMP_SHUTDOWN_CELSIUS
    DEV_PSTATE DEV_GPU_PSTATE
    DEV_GPU_UTIL DEV_GPU_UTIL_RATIO dcgm_gpu_utilization
    DEV_MEM_COPY_UTIL dcgm_mem_copy_utilization
    DEV_ENC_UTIL dcgm_enc_utilization
    DEV_DEC_UTIL dcgm_dec_utilization
    DEV_FB_FREE dcgm_fb_free
    DEV_FB_USED dcgm_fb_used
    DEV_FB_USED_PERCENT DEV_FB_USED_RATIO
    DEV_XID_ERRORS DEV_XID_ERROR dcgm_xid_errors
    DEV_PCIE_REPLAY_COUNTER DEV_PCIE_REPLAY_TOTAL dcgm_pcie_replay_counter
    DEV_RETIRED_SBE DEV_PAGE_RETIRED_SBE_TOTAL dcgm_retired_pages_sbe
    DEV_RETIRED_DBE DEV_PAGE_RETIRED_DBE_TOTAL dcgm_retired_pages_dbe
    DEV_RETIRED_PENDING DEV_PAGE_RETIRED_PENDING dcgm_retired_pages_pending
    DEV_POWER_VIOLATION dcgm_power_violation
    DEV_THERMAL_VIOLATION dcgm_thermal_violation
    DEV_SYNC_BOOST_VIOLATION dcgm_sync_boost_violation
    DEV_BOARD_LIMIT_VIOLATION dcgm_board_limit_violation
    DEV_LOW_UTIL_VIOLATION dcgm_low_util_violation
    DEV_RELIABILITY_VIOLATION dcgm_reliability_violation
    DEV_ECC_SBE_VOL_TOTAL dcgm_ecc_sbe_volatile_total
    DEV_ECC_DBE_VOL_TOTAL dcgm_ecc_dbe_volatile_total
    DEV_ECC_SBE_AGG_TOTAL dcgm_ecc_sbe_aggregate_total
    DEV_ECC_DBE_AGG_TOTAL dcgm_ecc_dbe_aggregate_total
    DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL dcgm_nvlink_flit_crc_error_count_total
    DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL dcgm_nvlink_data_crc_error_count_total
    DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL dcgm_nvlink_replay_error_count_total
    DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL dcgm_nvlink_recovery_error_count_total
    DEV_CORRECTABLE_REMAPPED_ROWS DEV_ROW_REMAP_CORRECTABLE_TOTAL
    DEV_UNCORRECTABLE_REMAPPED_ROWS DEV_ROW_REMAP_UNCORRECTABLE_TOTAL
    DEV_ROW_REMAP_FAILURE DEV_ROW_REMAP_FAILED
    DEV_NVLINK_BANDWIDTH_TOTAL DEV_NVLINK_THROUGHPUT_TOTAL dcgm_nvlink_bandwidth_total
    DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL DEV_NVLINK_CRC_FLIT_ERROR_TOTAL
    DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL DEV_NVLINK_CRC_DATA_ERROR_TOTAL
    DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL DEV_NVLINK_REPLAY_ERROR_TOTAL
    DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL DEV_NVLINK_RECOVERY_ERROR_TOTAL
    PROF_GR_ENGINE_ACTIVE PROF_GR_ENGINE_UTIL_RATIO dcgm_fi_prof_gr_engine_active
    PROF_SM_ACTIVE PROF_SM_UTIL_RATIO dcgm_fi_prof_sm_active
    PROF_SM_OCCUPANCY PROF_SM_OCCUPANCY_RATIO dcgm_fi_prof_sm_occupancy
    PROF_PIPE_TENSOR_ACTIVE PROF_TENSOR_UTIL_RATIO dcgm_fi_prof_pipe_tensor_active
    PROF_DRAM_ACTIVE PROF_DRAM_UTIL_RATIO dcgm_fi_prof_dram_active
    PROF_PIPE_FP64_ACTIVE PROF_FP64_UTIL_RATIO
    PROF_PIPE_FP32_ACTIVE PROF_FP32_UTIL_RATIO
    PROF_PIPE_FP16_ACTIVE PROF_FP16_UTIL_RATIO
    PROF_PCIE_TX_BYTES dcgm_fi_prof_pcie_tx_bytes
    PROF_PCIE_RX_BYTES dcgm_fi_prof_pcie_rx_bytes
    DEV_POWER_MGMT_LIMIT DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS
    DEV_POWER_MGMT_LIMIT_DEF DEV_BOARD_POWER_LIMIT_DEFAULT_WATTS
    DEV_POWER_MGMT_LIMIT_MIN DEV_BOARD_POWER_LIMIT_MIN_WATTS
    DEV_POWER_MGMT_LIMIT_MAX DEV_BOARD_POWER_LIMIT_MAX_WATTS
    DEV_POWER_USAGE_INSTANT DEV_BOARD_POWER_RAW_WATTS
    DEV_MEM_MAX_OP_TEMP DEV_MEMORY_MAX_OP_TEMP_CELSIUS
    DEV_GPU_TEMP_LIMIT DEV_GPU_TEMP_MARGIN_CELSIUS DEV_GPU_TEMP_TLIMIT
    DEV_PERSISTENCE_MODE DEV_GPU_PERSISTENCE_MODE
    DEV_COMPUTE_MODE DEV_GPU_COMPUTE_MODE
    DEV_ECC_CURRENT DEV_ECC_MODE
    DEV_VIRTUAL_MODE DEV_GPU_VIRTUAL_MODE
    DEV_BANKS_REMAP_ROWS_AVAIL_MAX DEV_BANK_REMAP_AVAIL_MAX
    DEV_BANKS_REMAP_ROWS_AVAIL_HIGH DEV_BANK_REMAP_AVAIL_HIGH
    DEV_BANKS_REMAP_ROWS_AVAIL_PARTIAL DEV_BANK_REMAP_AVAIL_PARTIAL
    DEV_BANKS_REMAP_ROWS_AVAIL_LOW DEV_BANK_REMAP_AVAIL_LOW
    DEV_BANKS_REMAP_ROWS_AVAIL_NONE DEV_BANK_REMAP_AVAIL_NONE
    DEV_THRESHOLD_SRM DEV_SRAM_EXCEEDED
    DEV_MEMORY_UNREPAIRABLE_FLAG DEV_MEMORY_UNREPAIRABLE
    DEV_GET_GPU_RECOVERY_ACTION DEV_GPU_RECOVERY_ACTION
    PROF_PIPE_INT_ACTIVE PROF_INT_UTIL_RATIO
    PROF_PIPE_TENSOR_IMMA_ACTIVE PROF_IMMA_UTIL_RATIO
    PROF_PIPE_TENSOR_HMMA_ACTIVE PROF_HMMA_UTIL_RATIO
    PROF_PIPE_TENSOR_DFMA_ACTIVE PROF_DFMA_UTIL_RATIO
    DEV_CUDA_COMPUTE_CAPABILITY CUDA_GPU_COMPUTE_CAPABILITY
    DEV_COUNT SYSTEM_GPU_QUANTITY
    DEV_BRAND DEV_GPU_BRAND
    DEV_SERIAL DEV_BOARD_SERIAL
    DEV_OEM_INFOROM_VER DEV_INFOROM_OEM_VERSION
    DEV_ECC_INFOROM_VER DEV_INFOROM_ECC_VERSION
    DEV_POWER_INFOROM_VER DEV_INFOROM_POWER_VERSION
    DEV_INFOROM_IMAGE_VER DEV_INFOROM_IMAGE_VERSION
    NVML_VERSION SYSTEM_NVML_VERSION
    DRIVER_VERSION SYSTEM_DRIVER_VERSION
    DEV_NAME DEV_GPU_NAME
    DEV_UUID DEV_GPU_UUID
    DEV_MINOR_NUMBER DEV_GPU_MINOR_NUMBER
    DEV_PCI_BUSID DEV_PCI_BUS_ID
"""
ALIASES = {
    alias if alias.islower() else f"DCGM_FI_{alias}": f"DCGM_FI_{usual}"
    for usual, *aliases in map(str.split, _SYNONYMS.strip().split("\n"))
    for alias in aliases
}

_DEFAULT_NAMES = """
    DEV_SM_CLOCK DEV_MEM_CLOCK DEV_MEMORY_TEMP DEV_GPU_TEMP DEV_POWER_USAGE
    DEV_TOTAL_ENERGY_CONSUMPTION DEV_PCIE_REPLAY_COUNTER DEV_GPU_UTIL DEV_MEM_COPY_UTIL
    DEV_ENC_UTIL DEV_DEC_UTIL DEV_XID_ERRORS DEV_FB_FREE DEV_FB_USED DEV_FB_RESERVED
    DEV_NVLINK_BANDWIDTH_TOTAL DEV_VGPU_LICENSE_STATUS DEV_UNCORRECTABLE_REMAPPED_ROWS
    DEV_CORRECTABLE_REMAPPED_ROWS DEV_ROW_REMAP_FAILURE DRIVER_VERSION PROF_GR_ENGINE_ACTIVE
    PROF_PIPE_TENSOR_ACTIVE PROF_DRAM_ACTIVE PROF_PCIE_TX_BYTES PROF_PCIE_RX_BYTES
"""
DEFAULTS = tuple(KNOWN[f"DCGM_FI_{name}"] for name in _DEFAULT_NAMES.split())

_DCGM_NAME = re.compile(r"DCGM_FI_[A-Z0-9]{1,20}_[A-Z0-9_]{1,80}")
_SEPARATORS = ",;\t|"
_LEADING = re.compile(rf'[\s"\'{_SEPARATORS}\ufeff\u200b]*')
_SIGN_OF_A_FIELD = re.compile(r"_|\b(?:gauge|counter|label)\b", re.IGNORECASE)
_FIRST_CELL = re.compile(rf"(\w*) *[\"']?[^\S\t]*([{_SEPARATORS}]?)")


def read_counters(path: Path, warn: Callable[[str], None]) -> tuple[Counter, ...]:
    shown = printable(str(path))
    counters, problems = parse_counters(read_text(path, "counters file", MAX_BYTES))
    for problem in problems:
        warn(f"{shown}, {problem}")
    if all(counter.kind == LABEL for counter in counters):
        raise UsageError(
            f"{shown} names no field that gisagent serves. "
            "Write lines such as: DCGM_FI_DEV_GPU_TEMP, gauge, GPU temperature."
        )
    return counters


def parse_counters(text: str) -> tuple[tuple[Counter, ...], list[str]]:
    """The counters, and a message for each line that is skipped or corrected."""
    counters: dict[str, Counter] = {}
    problems: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        name, kind, help_text = _cells(line)
        heading = not counters and not _SIGN_OF_A_FIELD.search(line)
        if not name or name.startswith("#") or heading:
            continue
        spellings = (name, name.upper(), name.lower())
        served = next((word for word in spellings if word in KNOWN or word in ALIASES), None)
        if served is not None:
            usual = KNOWN[ALIASES.get(served, served)]
        elif _DCGM_NAME.fullmatch(served := name.upper()) and len(counters) < MAX_COUNTERS:
            usual = Counter(served, served, "", "A field of DCGM.")
        else:
            if len(problems) < MAX_NAMED_PROBLEMS:
                problems.append(f"line {number}: {_unknown(name)}")
            continue
        if kind not in _kinds(usual):
            if kind and len(problems) < MAX_NAMED_PROBLEMS:
                instead = usual.kind or GAUGE
                message = f"{served} cannot be a {quoted(kind)}, and is served as a {instead}."
                problems.append(f"line {number}: {message}")
            kind = usual.kind
        counter = Counter(served, usual.field, kind, help_text or usual.help, number)
        counters.setdefault(served, counter)
    return tuple(counters.values()), problems


def typing_hint(name: str) -> str:
    """For one letter too many or too few. Real fields are as alike as ECC_DATA and CRC_DATA."""
    close = difflib.get_close_matches(name[:100].upper(), KNOWN, n=1, cutoff=0.97)
    return f" Did you mean '{close[0]}'?" if close and abs(len(close[0]) - len(name)) == 1 else ""


def _kinds(usual: Counter) -> tuple[str, ...]:
    if usual.kind == LABEL and usual.field not in _NUMERIC_LABELS:
        return (LABEL,)
    return (GAUGE, COUNTER) if usual.field in _NEVER_LABELS else (GAUGE, COUNTER, LABEL)


def _cells(line: str) -> tuple[str, str, str]:
    """Name, type and help. Each line finds its own separator, and the help may hold more."""
    line = _LEADING.sub("", line[:2_000].replace("\xa0", " "), count=1).rstrip()
    first = _FIRST_CELL.match(line)
    if first is None or not first[1]:
        return line, "", ""
    separator, rest = first[2], line[first.end() :].replace("\0", "")
    if not separator:
        kind, text = ([*rest.split(maxsplit=1), "", ""])[:2]
        if kind.lower() in (GAUGE, COUNTER, LABEL):
            return first[1], kind.lower(), text
        return first[1] if not rest or rest.startswith("#") else line, "", ""
    kind, _, text = rest.lstrip(separator if separator == "\t" else "").partition(separator)
    text = text.strip().strip(separator).strip()
    if text.startswith('"'):
        text = next(csv.reader([text], delimiter=separator))[0].strip()
    return first[1], kind.partition("#")[0].strip().strip("\"'").strip().lower(), text


def _unknown(name: str) -> str:
    return f"{quoted(name)} is not a field that gisagent serves, and is skipped.{typing_hint(name)}"

"""Simulates the module ``dcgm_fields``: our own rows, and a few of each other kind of field."""

from types import SimpleNamespace

from gisagent.sources.dcgm.catalogue import FieldMeta
from gisagent.sources.optional_fields import ALL_FIELDS

NONE, GPU, SWITCH, GPU_INSTANCE, COMPUTE_INSTANCE, LINK, CPU, CPU_CORE = 0, 1, 3, 4, 5, 6, 7, 8
# By ID: the name without "DCGM_FI_", the type, and the kind of entity.
_OTHERS = {
    50: ("DEV_NAME", "s", COMPUTE_INSTANCE),
    54: ("DEV_UUID", "s", COMPUTE_INSTANCE),
    57: ("DEV_PCI_BUSID", "s", GPU),
    68: ("DEV_CUDA_VISIBLE_DEVICES_STR", "s", COMPUTE_INSTANCE),
    69: ("DEV_MIG_MAX_SLICES", "i", GPU),
    110: ("DEV_APP_SM_CLOCK", "i", GPU),
    172: ("DEV_FABRIC_CLUSTER_UUID", "s", GPU),
    205: ("DEV_ACCOUNTING_DATA", "b", GPU),
    780: ("DEV_NVSWITCH_LINK_THROUGHPUT_TX", "i", LINK),
    858: ("DEV_NVSWITCH_TEMPERATURE_CURRENT", "i", SWITCH),
    870: ("DEV_NVSWITCH_LINK_STATUS", "i", LINK),
    878: ("DEV_NVSWITCH_DEVICE_UUID", "s", LINK),
    1017: ("PROF_NVDEC0_ACTIVE", "d", GPU),
    1100: ("DEV_CPU_UTIL_TOTAL", "d", CPU_CORE),
    1130: ("DEV_CPU_POWER_UTIL_CURRENT", "d", CPU),
    1503: ("IMEX_DAEMON_STATUS", "i", NONE),
    1527: ("DEV_NVLINK_REPLAY_ERROR_PER_LINK_TOTAL", "i", LINK),
}
_FLOATS = {155, 157, *range(160, 165), *range(1001, 1009), *range(1013, 1017)}
_ROWS = {row.dcgm.name: row.dcgm.id for row in ALL_FIELDS.values() if row.dcgm}


def type_of(number: int) -> str:
    return _OTHERS[number][1] if number in _OTHERS else "d" if number in _FLOATS else "i"


def _meta(number: int) -> FieldMeta:
    level = _OTHERS[number][2] if number in _OTHERS else GPU
    return FieldMeta(id=number, type=type_of(number).encode(), scope=level != NONE, level=level)


def fields_module() -> SimpleNamespace:
    others = {f"DCGM_FI_{name}": number for number, (name, _, _) in _OTHERS.items()}
    return SimpleNamespace(**_ROWS, **others, DcgmFieldGetById=_meta)

"""The structs that the host and the kernels share. kernels/*.cu explain their fields."""

from ctypes import Structure, c_uint32, c_uint64, sizeof

THREADS, GROUPS, LANES = 512, 4, 32
GROUP_THREADS = THREADS // GROUPS
ROW_BYTES, L2_ROWS = 16 * THREADS, 8
COMMON_WORDS = 56
EVERY_SM = 0xFFFFFFFF

MEMORY_THREADS, PAIRS = 256, 1
CHUNK_BYTES = MEMORY_THREADS * PAIRS * 16
KEPT_FAULTS = 16


class Operand(Structure):
    _fields_ = (("drawn", c_uint32 * 2), ("fixed", c_uint32 * 2))


class Group(Structure):
    _fields_ = (
        ("unit", c_uint32),
        ("steps", c_uint32),
        *((name, Operand) for name in "abc"),
    )


class Injection(Structure):
    _fields_ = tuple((name, c_uint32) for name in ("sm", "thread", "set", "flip"))


class Launch(Structure):
    _fields_ = (
        ("seed", c_uint32),
        ("shared_rows", c_uint32),
        ("injection", Injection),
        ("groups", Group * GROUPS),
        ("common", c_uint64 * (COMMON_WORDS // 2) * 2),
    )


class GroupReport(Structure):
    _fields_ = tuple(
        (name, c_uint32)
        for name in "seed first_sm last_sm cycles terms result_words flops_per_step".split()  # noqa: SIM905
    )


class Checksums(Structure):
    _fields_ = (("bits", c_uint32 * 4), ("chain", c_uint32))


class Record(Structure):
    _fields_ = (("groups", GroupReport * GROUPS), ("threads", Checksums * THREADS))


RECORD_BYTES = sizeof(Record)


class Pattern(Structure):
    _fields_ = (("multiplier", c_uint64), ("key", c_uint64))


class Pass(Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("offset", "stride", "start")),
        ("checked", Pattern),
        ("written", Pattern),
        ("checks", c_uint32),
        ("writes", c_uint32),
    )


class MemoryFault(Structure):
    _fields_ = tuple((name, c_uint64) for name in ("offset", "expected", "got"))


class MemoryFaults(Structure):
    _fields_ = (("count", c_uint64), ("first", MemoryFault * KEPT_FAULTS))

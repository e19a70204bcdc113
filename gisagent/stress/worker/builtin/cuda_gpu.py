"""A real card, driven through libcuda. It shares the primary context with torch."""

from __future__ import annotations

import ctypes
from collections import deque
from ctypes import addressof, byref, c_float, c_int, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any, NamedTuple, Sequence

from ..errors import UnsupportedError
from ..sampling import Work
from . import layout, modules
from .driver import PEER_ACCESS_ALREADY_ENABLED, CudaError, Driver
from .gpu import QUEUE_DEPTH
from .layout import RECORD_BYTES, ROW_BYTES, Launch, MemoryFaults, Pass
from .units import BOTH_PIPES, NUMBERS

# From cuda.h.
SHARED_BYTES, SMS, INTEGRATED, MAJOR, MINOR, SHARED_BYTES_OPT_IN = 8, 16, 18, 75, 76, 97
STATIC_SHARED_BYTES, MAX_DYNAMIC_SHARED_BYTES = 1, 8
JIT_ERROR_LOG, JIT_ERROR_LOG_BYTES = 5, 6
NON_BLOCKING_STREAM = 1
# A blocking event sleeps; the default spins on a core for each GPU.
BLOCKING_EVENT = 1


class _Slot(NamedTuple):
    """Where one launch's records arrive."""

    address: int
    began: int
    ended: int
    arrived: int


class CudaGpu:
    def __init__(self, driver: Driver, index: int) -> None:
        self._driver = driver
        self._device = driver.get(c_int, "cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self._device)
        self.name = name.value.decode(errors="replace")
        self.capability = self._attribute(MAJOR), self._attribute(MINOR)
        self.cuda_version: int = driver.get(c_int, "cuDriverGetVersion")
        self.sms = self._attribute(SMS)
        self.shares_host_memory = bool(self._attribute(INTEGRATED))

        self._context = driver.get(c_void_p, "cuDevicePrimaryCtxRetain", self._device)
        module = self._load_module()
        self._test_units = self._get(c_void_p, "cuModuleGetFunction", module, b"test_units")
        self._test_fp16 = self._get(c_void_p, "cuModuleGetFunction", module, b"test_fp16")
        self._test_memory = self._get(c_void_p, "cuModuleGetFunction", module, b"test_memory")
        self._shared_rows = self._claim_shared_memory()
        self._stream = self._get(c_void_p, "cuStreamCreate", NON_BLOCKING_STREAM)
        self._marks: list[int] = []
        self._waited = self._event(BLOCKING_EVENT)

        # A card with one SM runs the work twice, and is compared with itself.
        self._blocks = max(self.sms, 2)
        self._record_bytes = self._blocks * RECORD_BYTES
        self._records = self.allocate(self._record_bytes)
        self._l2_scratch = self.allocate(self._blocks * layout.L2_ROWS * ROW_BYTES)
        self._faults = self.allocate(sizeof(MemoryFaults))
        self._call("cuMemsetD8Async", self._faults, 0, sizeof(MemoryFaults), self._stream)
        pinned = self.allocate_on_host(QUEUE_DEPTH * self._record_bytes + sizeof(MemoryFaults))
        self._mailbox = pinned + QUEUE_DEPTH * self._record_bytes
        self._idle = deque(
            _Slot(address, self._event(), self._event(), self._event(BLOCKING_EVENT))
            for address in range(pinned, self._mailbox, self._record_bytes)
        )
        self._busy: deque[_Slot] = deque()

    def launch(self, launch: Launch) -> None:
        slot, launch.shared_rows = self._idle.popleft(), self._shared_rows
        arguments = launch, c_uint64(self._records), c_uint64(self._l2_scratch)
        self._record(slot.began)
        shared = self._shared_rows * ROW_BYTES
        alone = launch.groups[0].unit == NUMBERS[BOTH_PIPES]
        kernel = self._test_fp16 if alone else self._test_units
        self._run(kernel, self._blocks, layout.THREADS, shared, arguments)
        self._record(slot.ended)
        self.copy(slot.address, self._records, self._record_bytes)
        self._record(slot.arrived)
        self._busy.append(slot)

    def collect(self) -> tuple[bytes, float]:
        slot = self._busy.popleft()
        self._idle.append(slot)
        self._call("cuEventSynchronize", slot.arrived)
        records = ctypes.string_at(slot.address, self._record_bytes)
        return records, self._between(slot.began, slot.ended)

    def free_bytes(self) -> int:
        return int(self._get(c_size_t, "cuMemGetInfo_v2", byref(c_size_t())))

    def allocate(self, size: int) -> int:
        return int(self._get(c_uint64, "cuMemAlloc_v2", size))

    def allocate_on_host(self, size: int) -> int:
        return int(self._get(c_void_p, "cuMemAllocHost_v2", size))

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", address)

    def test_memory(self, address: int, size: int, how: Pass) -> None:
        chunks, arguments = (
            size // layout.CHUNK_BYTES,
            (how, c_uint64(address), c_uint64(self._faults)),
        )
        self._run(self._test_memory, chunks, layout.MEMORY_THREADS, 0, arguments)

    def take_memory_faults(self) -> MemoryFaults:
        self.copy(self._mailbox, self._faults, sizeof(MemoryFaults))
        self._call("cuMemsetD8Async", self._faults, 0, sizeof(MemoryFaults), self._stream)
        self._wait()
        return MemoryFaults.from_buffer_copy(ctypes.string_at(self._mailbox, sizeof(MemoryFaults)))

    def flip_bit(self, address: int, bit: int) -> None:
        self.copy(self._mailbox, address, 8)
        self._wait()
        c_uint64.from_address(self._mailbox).value ^= 1 << bit
        self.copy(address, self._mailbox, 8)
        self._wait()

    def copy(self, target: int, source: int, size: int) -> None:
        self._call("cuMemcpyAsync", target, source, size, self._stream)

    def reach(self, other_index: int) -> None:
        other = self._get(c_int, "cuDeviceGet", other_index)
        if self._get(c_int, "cuDeviceCanAccessPeer", self._device, other):
            context = self._get(c_void_p, "cuDevicePrimaryCtxRetain", other)
            try:
                self._call("cuCtxEnablePeerAccess", context, 0)
            except CudaError as error:
                if error.status != PEER_ACCESS_ALREADY_ENABLED:
                    raise

    def timed(self, work: Work) -> float:
        return self.timed_each([work])[0]

    def timed_each(self, works: Sequence[Work]) -> list[float]:
        self._marks += [self._event() for _ in range(len(works) + 1 - len(self._marks))]
        self._record(self._marks[0])
        for work, mark in zip(works, self._marks[1:]):
            work()
            self._record(mark)
        self._wait()
        return [self._between(*pair) for pair in zip(self._marks[: len(works)], self._marks[1:])]

    def _load_module(self) -> int:
        module = modules.choose(self.capability, self.cuda_version)
        if module is None:
            raise UnsupportedError(
                "the builtin engine needs compute capability 5.0, and this card has {}.{}".format(
                    *self.capability
                )
            )
        with open(module.path, "rb") as file:
            ptx = file.read()
        log = ctypes.create_string_buffer(1024)
        options = (c_int * 2)(JIT_ERROR_LOG, JIT_ERROR_LOG_BYTES)
        values = (c_void_p * 2)(addressof(log), len(log))
        try:
            return int(self._get(c_void_p, "cuModuleLoadDataEx", ptx, 2, options, values))
        except CudaError as error:
            said = " ".join(log.value.decode(errors="replace").split())
            raise CudaError(error.status, f"{error} {said}".rstrip()) from None

    def _claim_shared_memory(self) -> int:
        """Take all that a block may have, in rows. Two such blocks do not fit on one SM."""
        usual = self._attribute(SHARED_BYTES)
        most = max(usual, self._attribute(SHARED_BYTES_OPT_IN))
        static: int = self._get(c_int, "cuFuncGetAttribute", STATIC_SHARED_BYTES, self._test_units)
        rows = (most - static) // ROW_BYTES
        for kernel in (self._test_units, self._test_fp16) if most > usual else ():
            self._call("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED_BYTES, rows * ROW_BYTES)
        return rows

    def _run(
        self, kernel: int, blocks: int, threads: int, shared_bytes: int, arguments: Sequence[Any]
    ) -> None:
        pointers = (c_void_p * len(arguments))(*map(addressof, arguments))
        shape = (blocks, 1, 1, threads, 1, 1, shared_bytes)
        self._call("cuLaunchKernel", kernel, *shape, self._stream, pointers, None)

    def _event(self, flags: int = 0) -> int:
        return int(self._get(c_void_p, "cuEventCreate", flags))

    def _record(self, event: int) -> None:
        self._call("cuEventRecord", event, self._stream)

    def _wait(self) -> None:
        self._record(self._waited)
        self._call("cuEventSynchronize", self._waited)

    def _between(self, began: int, ended: int) -> float:
        return float(self._get(c_float, "cuEventElapsedTime", began, ended)) / 1000

    def _attribute(self, number: int) -> int:
        return int(self._driver.get(c_int, "cuDeviceGetAttribute", number, self._device))

    def _call(self, name: str, *arguments: Any) -> None:
        self._driver.use(self._context)
        self._driver.call(name, *arguments)

    def _get(self, kind: Any, name: str, *arguments: Any) -> Any:
        self._driver.use(self._context)
        return self._driver.get(kind, name, *arguments)

"""Lists the processes on a GPU. NVML's struct differs between drivers, so we unpack it here."""

import ctypes
import math
import struct
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gisagent.model.snapshot import GpuProcess
from gisagent.sources.nvml.binding import NOT_FOUND, TOO_SMALL, read_string
from gisagent.sources.nvml.readings import Reader

# An H200 counts 9 to 11 MiB more than its only process holds. No CUDA context fits in this.
_UNLISTED_BYTES = 32 * 2**20
_OF_A_LONE_PROCESS = ("utilization_ratio", "memory_utilization_ratio", "memory_used_bytes")
_MEMORY_UNKNOWN = 2**64 - 1
# Every version of the record starts with the PID and the bytes in use.
_RECORD_START = struct.Struct("I4xQ")

# The processes by UUID, for a card and then its slices.
Listed = dict[str, dict[int, GpuProcess] | None]


class ProcessLists:
    def __init__(self, nvml: Any) -> None:
        version = read_string(nvml, "nvmlSystemGetDriverVersion").split(".")
        # Early 535 drivers enlarged the struct without renaming the function; 535.104 undid that.
        grown = version[0] == "535" and int(version[1]) < 104
        layouts = (("_v3", 32 if grown else 24), ("_v2", 24), ("", 16))
        self._calls: list[tuple[str, Any, int]] = []
        for kind in ("Graphics", "MPSCompute", "Compute"):
            for suffix, size in layouts:
                try:
                    name = f"nvmlDeviceGet{kind}RunningProcesses{suffix}"
                    self._calls.append((kind, nvml._nvmlGetFunctionPointer(name), size))
                    break
                except nvml.NVMLError:
                    continue

    def running(self, handle: Any) -> dict[int, GpuProcess] | None:
        """The processes by PID. None if the list of compute processes cannot be read."""
        processes, known = {}, False
        for kind, call, size in self._calls:
            records = _records(call, handle, size)
            known = known or (kind == "Compute" and records is not None)
            for pid, memory in records or ():
                figure = None if memory == _MEMORY_UNKNOWN else memory
                processes[pid] = GpuProcess(pid, kind != "Graphics", figure)
        return processes if known else None


def running_on(lists: ProcessLists, readers: Mapping[str, Reader]) -> Listed:
    running = {uuid: lists.running(reader.handle) for uuid, reader in readers.items()}
    card, *slices = running
    # Under MIG, the card's own list needs privileges; its slices' lists do not.
    for uuid in slices:
        if (on_slice := running[uuid]) is not None:
            running[card] = {**on_slice, **(running[card] or {})}
    return running


def _records(call: Any, handle: Any, size: int) -> list[tuple[int, int]] | None:
    capacity = 16
    for _ in range(3):
        # Allocate extra space, in case the driver's struct is larger than we expect.
        count, buffer = ctypes.c_uint(capacity), ctypes.create_string_buffer(capacity * 64)
        status = call(handle, ctypes.byref(count), buffer)
        if status == 0:
            return [_RECORD_START.unpack_from(buffer, n * size) for n in range(count.value)]
        if status != TOO_SMALL:
            break
        capacity = 2 * max(capacity, count.value)
    return None


class ProcessUse:
    """Each process's mean utilization since the last call.

    Asking for it costs 2 ms, and a process that has the card to itself can be given the card's.
    A container may not be shown the other processes, so it must also hold all the memory in use.
    """

    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        self._since = time.time_ns() // 1_000 - 1_000_000

    def added_to(self, processes: list[GpuProcess], card: Mapping[str, float]) -> list[GpuProcess]:
        """``card``: the card's readings of this moment."""
        since, self._since = self._since, time.time_ns() // 1_000
        busy, memory, used = (card.get(name, math.nan) for name in _OF_A_LONE_PROCESS)
        first, *others = processes
        alone = not others and abs(used - (first.memory_bytes or math.nan)) <= _UNLISTED_BYTES
        if alone and busy <= 1 and memory <= 1:
            return [replace(first, sm_utilization_ratio=busy, memory_utilization_ratio=memory)]
        return self._from_the_driver(processes, since)

    def _from_the_driver(self, processes: list[GpuProcess], since: int) -> list[GpuProcess]:
        try:
            samples = self._nvml.nvmlDeviceGetProcessUtilization(self._handle, since)
        except self._nvml.NVMLError as error:
            if error.value != NOT_FOUND:
                return processes
            samples = []
        by_pid: dict[int, list[Any]] = {}
        for sample in samples:
            by_pid.setdefault(sample.pid, []).append(sample)
        return [_with_use(process, by_pid.get(process.pid, [])) for process in processes]


def _with_use(process: GpuProcess, samples: list[Any]) -> GpuProcess:
    # NVML gives samples only for processes that did some work, so none means idle.
    valid = [(s.smUtil, s.memUtil) for s in samples if s.smUtil <= 100 and s.memUtil <= 100]
    if samples and not valid:
        return process
    sm, memory = (
        sum(column) / len(column) / 100 for column in zip(*valid or [(0, 0)], strict=True)
    )
    return replace(process, sm_utilization_ratio=sm, memory_utilization_ratio=memory)

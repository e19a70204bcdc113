"""Lists the processes on a GPU. NVML's struct differs between drivers, so we unpack it here."""

import ctypes
import struct
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gisagent.model.snapshot import GpuProcess
from gisagent.sources.nvml.binding import NOT_FOUND, TOO_SMALL, read_string
from gisagent.sources.nvml.readings import Reader

# For so long, a lone process that was as busy as its card is taken to stay so.
ALONE_SECONDS, SAME_USE = 10, 0.03
_MEMORY_UNKNOWN = 2**64 - 1
# Every version of the record starts with the PID and the bytes in use.
_RECORD_START = struct.Struct("I4xQ")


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


def running_on(
    lists: ProcessLists, readers: Mapping[str, Reader]
) -> dict[str, dict[int, GpuProcess] | None]:
    """By UUID, for a card and then its slices."""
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
    A container may not be shown the other processes, so the driver must confirm that it is alone.
    """

    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        self._since = time.time_ns() // 1_000 - 1_000_000
        # The PID that was alone, and until when that is believed.
        self._alone: tuple[int, float] | None = None

    def added_to(self, processes: list[GpuProcess], card: Mapping[str, float]) -> list[GpuProcess]:
        """``card``: the card's readings of this moment."""
        since, self._since, now = self._since, time.time_ns() // 1_000, time.monotonic()
        busy, memory = card.get("utilization_ratio"), card.get("memory_utilization_ratio")
        alone, self._alone = self._alone, None
        if len(processes) > 1 or busy is None or memory is None or max(busy, memory) > 1:
            return self._from_the_driver(processes, since)
        if alone and alone[0] == processes[0].pid and now < alone[1]:
            self._alone = alone
            (lone,) = processes
            return [replace(lone, sm_utilization_ratio=busy, memory_utilization_ratio=memory)]
        (process,) = self._from_the_driver(processes, since)
        # An idle card shows nothing of who else is on it.
        if process.sm_utilization_ratio and abs(process.sm_utilization_ratio - busy) <= SAME_USE:
            self._alone = process.pid, now + ALONE_SECONDS
        return [process]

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

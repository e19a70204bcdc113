"""One torch device: a GPU, or the CPU that stands in for it under the simulator."""

from __future__ import annotations

import ctypes
import time
from typing import Callable, Sequence

import torch

from ..sampling import MARGIN_BYTES, MIB

SIMULATED_FREE_BYTES = 8 * MIB


class Device:
    def __init__(self, simulated: bool, index: int = 0, sharers: int = 1) -> None:
        """`sharers` workers, this one among them, divide the device's free memory."""
        self.simulated, self.sharers = simulated, sharers
        self.name = "CPU"
        self.capability = (9, 0)
        self.processors = 2
        self.shares_host_memory = False
        if simulated:
            # One thread keeps sums in one order, and several workers off each other's cores.
            torch.set_num_threads(1)
            self.where = torch.device("cpu")
            return
        self.where = torch.device("cuda", index)
        card = torch.cuda.get_device_properties(index)
        self.name = card.name
        self.capability = (card.major, card.minor)
        self.processors = card.multi_processor_count
        self.shares_host_memory = bool(card.is_integrated)
        # Starts the context, and fails here if this torch has no kernels for the card.
        torch.ones(1, device=self.where).add_(1).item()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(index)

    def free_bytes(self) -> int:
        if self.simulated:
            return SIMULATED_FREE_BYTES
        torch.cuda.empty_cache()
        # torch.cuda.mem_get_info came after torch 1.8.
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        driver = ctypes.CDLL("libcuda.so.1")
        status = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        if status:
            raise RuntimeError(f"cuMemGetInfo failed with CUDA error {status}")
        return free.value

    def needed_bytes(self) -> int:
        """This process's peak temporary use, and a margin."""
        if self.simulated:
            return 0
        torch.cuda.empty_cache()
        return int(torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved() + MARGIN_BYTES)

    def timed(self, work: Callable[[], object]) -> float:
        """Seconds that the device spends on `work`, which has finished on return."""
        if self.simulated:
            began = time.perf_counter()
            work()
            return time.perf_counter() - began
        with torch.cuda.device(self.where):
            start = torch.cuda.Event(enable_timing=True)
            # A blocking event sleeps; the default spins on a core for each GPU.
            end = torch.cuda.Event(enable_timing=True, blocking=True)
            start.record()
            work()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

    def timed_each(self, works: Sequence[Callable[[], object]]) -> list[float]:
        """Like `timed` for each item, but all are queued at once, so the device never idles."""
        if self.simulated:
            return [self.timed(work) for work in works]
        with torch.cuda.device(self.where):
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(works) + 1)]
            marks[0].record()
            for work, mark in zip(works, marks[1:]):
                work()
                mark.record()
            marks[-1].synchronize()
            return [start.elapsed_time(end) / 1000 for start, end in zip(marks, marks[1:])]


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as flat integers, as wide as possible: NaN and -0 compare as bits."""
    flat = tensor.view(-1)
    try:
        return flat.view(torch.int64)
    except RuntimeError:  # Old torch cannot change the element size, nor can an odd length.
        return as_bits(flat)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers of the elements' own width."""
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])

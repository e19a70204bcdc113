"""Measures copies within a card, between cards and over the host link, and checks their data."""

from __future__ import annotations

import torch

from ..errors import WrongResultError
from ..protocol import Measured
from ..sampling import peak_rates, sample_rates
from .device import Device


def _random_data(device: Device, size: int) -> torch.Tensor:
    return torch.randint(1 << 62, (size // 8,), device=device.where)


def _check(copy: torch.Tensor, original: torch.Tensor) -> None:
    if not torch.equal(copy.to(original.device), original):
        raise WrongResultError("a copy differs from its source")


def between_cards(device: Device, other: Device, size: int, seconds: float) -> Measured:
    source = _random_data(device, size)
    target = torch.zeros_like(source, device=other.where)
    # Within a card, each byte is read and written.
    moved = 2 * size if other is device else size
    rates = sample_rates(device, lambda: target.copy_(source, non_blocking=True), moved, seconds)
    _check(target, source)
    return rates


def over_host_link(device: Device, size: int, to_device: bool, seconds: float) -> Measured:
    original = _random_data(device, size)
    host = torch.zeros(size // 8, dtype=torch.int64, pin_memory=not device.simulated)
    if to_device:
        source, target = host.copy_(original), torch.zeros_like(original)
    else:
        source, target = original.clone(), host  # Copies come back to the clone.
    # Slicing in each copy would let the queue run dry.
    views: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def copy(count: int, back: bool) -> torch.Tensor:
        if count not in views:
            views[count] = source[: count // 8], target[: count // 8]
        of, to = reversed(views[count]) if back else views[count]
        return to.copy_(of, non_blocking=True)

    rates = peak_rates(device, copy, size, seconds)
    _check(target, original)
    return rates

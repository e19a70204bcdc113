"""The benchmark task: one measurement for each order, so the parent decides what runs together.

Order: `{"measure": NAME, "seconds": S}`, with `source` and `target` for `peer`.
`{"keep_copying": true}` loads the host link until the next order, and is answered by `copying`.
Replies: `ready`, then for each order `measured`, `wrong`, `unsupported` or `unmeasured`.
"""

from __future__ import annotations

import time
from functools import partial
from typing import Any, Callable

import torch

from . import formats
from .channel import Channel
from .device import MIB, Device
from .faults import Fault
from .products import Products

SAMPLES = 8
WARM_UP_SHARE = 0.4  # Of a measurement's time: clocks take that long to settle at the power cap.
COPY_BYTES = 2048 * MIB  # Far beyond any cache.
LINK_BYTES = 256 * MIB
PIECE_BYTES, TRIPS = 4 * MIB, 32


class WrongResultError(Exception):
    pass


def _rates(
    device: Device, once: Callable[[], object], amount: int, seconds: float
) -> dict[str, Any]:
    """Sample the rate of `once` after a warm-up. Each call does `amount` of work."""

    def sample(count: int) -> float:
        def repeat() -> None:
            for _ in range(count):
                once()

        return max(device.timed(repeat) / count, 1e-9)

    sample(1)
    began, each = time.monotonic(), sample(1)
    span = seconds * (1 - WARM_UP_SHARE) / SAMPLES
    while time.monotonic() - began < seconds * WARM_UP_SHARE:
        each = sample(max(1, round(span / 2 / each)))
    # A slow format (fp64 on a gaming card) gets fewer samples rather than more time.
    samples = max(3, min(SAMPLES, int(span * SAMPLES / each)))
    rates = [amount / sample(max(1, round(span / each))) for _ in range(samples)]
    return {"rates": rates, "began": began, "ended": time.monotonic()}


def _peak_rates(
    device: Device, source: torch.Tensor, target: torch.Tensor, seconds: float
) -> dict[str, Any]:
    """Host link rates: the fastest small copy of each batch, then one copy of the whole buffer.

    Other processes' memory traffic slows a long copy by up to 40%. A small piece copied back and
    forth can stay in the CPU's cache, and is hardly slowed. On a very fast link the whole buffer is
    faster.
    """
    here, there = source[: PIECE_BYTES // 8], target[: PIECE_BYTES // 8]
    trip = [partial(to.copy_, of, non_blocking=True) for of, to in ((here, there), (there, here))]
    began, rates = time.monotonic(), []
    while time.monotonic() - began < seconds:
        rates.append(8 * len(here) / max(min(device.timed_each(trip * TRIPS)[::2]), 1e-9))
    whole = device.timed(lambda: target.copy_(source, non_blocking=True))
    rates.append(8 * len(source) / max(whole, 1e-9))
    return {"rates": rates, "began": began, "ended": time.monotonic()}


def _compute(device: Device, name: str, seconds: float, fault: Fault) -> dict[str, Any]:
    row = formats.supported(name, device)
    shape = formats.choose_shape(row, device, None)
    products = Products(device, row, shape, fault)
    problem = products.prove()
    fault.strike()
    result = _rates(device, lambda: products.run(1), shape.flops, seconds)
    if problem or products.wrong():
        raise WrongResultError(
            problem or f"{products.wrong()} products differed from the reference"
        )
    return result


def _copy(device: Device, name: str, other: Device, seconds: float) -> dict[str, Any]:
    size = min(COPY_BYTES if name == "memory" else LINK_BYTES, device.free_bytes() // 64 * 8)
    original = torch.randint(1 << 62, (size // 8,), device=device.where)
    with_host = name in ("host_to_device", "device_to_host")
    if with_host:
        copy = torch.zeros(size // 8, dtype=torch.int64, pin_memory=not device.simulated)
    else:
        copy = torch.zeros_like(original, device=other.where)
    source, target = original, copy
    if name == "host_to_device":
        source, target = copy.copy_(original), torch.zeros_like(original)
    elif with_host:
        source = original.clone()  # Copies come back to it.
    moved = 2 * size if name == "memory" else size  # Within a card, each byte is read and written.
    if with_host:
        result = _peak_rates(device, source, target, seconds)
    else:
        result = _rates(device, lambda: target.copy_(source, non_blocking=True), moved, seconds)
    if not torch.equal(target.to(device.where), original):
        raise WrongResultError("a copy differs from its source")
    return result


def _keep_copying(device: Device, channel: Channel) -> None:
    source = torch.ones(4 * MIB, dtype=torch.uint8)
    target = source.to(device.where, copy=True)
    channel.send("copying")
    while channel.orders.empty():
        target.copy_(source)


def run(plan: dict[str, Any], channel: Channel) -> None:
    fault = Fault(plan.get("fault"), plan["seed"])
    devices = [Device(plan["simulated"], index) for index in range(plan.get("devices", 1))]
    torch.manual_seed(plan["seed"])
    channel.send("ready", torch=str(torch.__version__))
    while True:
        order = channel.receive()
        if order is None or order.get("stop"):
            break
        if "fault" in order:
            fault.arm(order["fault"])
            continue
        if "keep_copying" in order:
            _keep_copying(devices[0], channel)
            continue
        name, seconds = order["measure"], order["seconds"]
        device, other = devices[order.get("source", 0)], devices[order.get("target", 0)]
        try:
            if name in formats.FORMATS:
                result = _compute(device, name, seconds, fault)
            else:
                result = _copy(device, name, other, seconds)
        except WrongResultError as error:
            channel.send("wrong", text=str(error))
        except formats.UnsupportedError:
            channel.send("unsupported")
        except (RuntimeError, TypeError, ValueError) as error:
            channel.send("unmeasured", text=f"{type(error).__name__}: {error}")
        else:
            channel.send("measured", **result)
    channel.send("done")

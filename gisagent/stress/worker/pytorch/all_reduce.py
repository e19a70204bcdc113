"""The all-reduce task: this process is one rank, and checks every element of every sum."""

from __future__ import annotations

import os
import time
from functools import partial

import torch
import torch.distributed as distributed

from ..channel import Channel
from ..errors import starting
from ..faults import Fault
from ..protocol import Inject, Measure, Measured, Ready, Reply, WorkerPlan, Wrong
from ..sampling import MIB
from .device import Device

LARGEST_BYTES, CPU_BYTES = 256 * MIB, MIB
ROUNDS, WARM_UP_ROUNDS = 20, 4
# Sums of such integers are exact in fp32, in any order. A prime shows data that is out of place.
VALUES = 8191


def _join(plan: WorkerPlan) -> Device:
    # All ranks are on this node.
    for library in ("NCCL", "GLOO"):
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo"
    device = Device(bool(plan.simulated))
    distributed.init_process_group(
        "gloo" if device.simulated else "nccl",
        init_method=f"file://{plan.meeting_file}",
        rank=plan.rank,
        world_size=plan.ranks,
    )
    # NCCL connects the ranks in its first collective.
    device.timed(partial(distributed.all_reduce, torch.ones(1, device=device.where)))
    return device


def _measure(plan: WorkerPlan, device: Device, fault: Fault) -> Reply:
    size, ranks = CPU_BYTES if device.simulated else LARGEST_BYTES, plan.ranks
    base = (
        torch.arange(size // 4, dtype=torch.int32, device=device.where).remainder_(VALUES).float()
    )
    began, rates, wrong = time.monotonic(), [], 0
    fault.strike()
    while fault.kind == "rank-hang":
        time.sleep(60)
    for number in range(ROUNDS):
        data = (base + number) * (plan.rank + 1)
        if fault.take("wrong-sum"):
            data[fault.draw().randrange(len(data))] += 1
        # The ranks start together, or one would time its wait for another.
        distributed.all_reduce(torch.ones(1, device=device.where))
        seconds = device.timed(partial(distributed.all_reduce, data))
        # Bus bandwidth, as nccl-tests defines it.
        rates.append(size / max(seconds, 1e-9) * 2 * (ranks - 1) / ranks)
        wrong += int((data != (base + number) * (ranks * (ranks + 1) // 2)).sum())
    if wrong:
        return Wrong(f"the all-reduce gave a wrong sum in {wrong:,} of its elements")
    return Measured(tuple(rates[WARM_UP_ROUNDS:]), began, time.monotonic(), "torch")


def run(plan: WorkerPlan, channel: Channel) -> None:
    with starting("start"):
        fault, device = Fault(plan.fault, plan.seed), _join(plan)
    channel.send(Ready())
    while True:
        order = channel.receive()
        if isinstance(order, Inject):
            fault.arm(order.fault)
        elif isinstance(order, Measure):
            channel.send(_measure(plan, device, fault))
        else:
            return

"""The benchmark task: one measurement for each order, so the parent decides what runs together."""

from __future__ import annotations

from dataclasses import replace

from .channel import Channel
from .engines import Engines
from .errors import UnsupportedError, WrongResultError, describe
from .protocol import (
    Accepted,
    Inject,
    KeepCopying,
    Measure,
    Ready,
    Refused,
    Reply,
    Unsupported,
    WorkerPlan,
    Wrong,
)


def _measure(engines: Engines, order: Measure) -> Reply:
    torch = engines.torch
    engine = torch if torch and order.name in torch.dtypes else engines.main
    try:
        return replace(engine.measure(order), engine=engine.name)
    except WrongResultError as error:
        return Wrong(str(error))
    except UnsupportedError:
        return Unsupported()
    except (RuntimeError, TypeError, ValueError) as error:
        return Refused(describe(error))


def _keep_copying(engines: Engines, channel: Channel) -> None:
    try:
        copy = engines.main.host_copy()
    except RuntimeError as error:  # The measurement that follows will say so again.
        channel.send(Refused(describe(error)))
        return
    channel.send(Accepted())
    while channel.orders.empty():
        copy()


def run(plan: WorkerPlan, channel: Channel) -> None:
    engines = Engines(plan)
    engines.start_torch()
    capability = "{}.{}".format(*engines.builtin.gpu.capability) if engines.builtin else None
    channel.send(Ready((engines.torch or engines.main).dtypes, engines.torch_failure, capability))
    while True:
        order = channel.receive()
        if isinstance(order, Inject):
            engines.fault.arm(order.fault)
        elif isinstance(order, Measure):
            channel.send(_measure(engines, order))
        elif isinstance(order, KeepCopying):
            _keep_copying(engines, channel)
        else:
            return

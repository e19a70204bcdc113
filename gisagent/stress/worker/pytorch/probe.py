"""The task behind `list --verify`: torch's own list of devices, and allocations on demand.

It launches no kernel, so it works even where this torch has none for the card.
"""

from __future__ import annotations

import torch

from ..channel import Channel
from ..errors import starting
from ..protocol import Accepted, Hold, Ready, Refused, WorkerPlan


def _uuids() -> tuple[str | None, ...]:
    torch.cuda.init()  # Before this, torch's count can differ from the driver's.
    cards = map(torch.cuda.get_device_properties, range(torch._C._cuda_getDeviceCount()))
    return tuple(str(card.uuid) if hasattr(card, "uuid") else None for card in cards)


def run(plan: WorkerPlan, channel: Channel) -> None:
    with starting("start"):
        channel.send(Ready(uuids=plan.simulated_uuids if plan.simulated else _uuids()))

    held: list[torch.Tensor] = []
    while isinstance(order := channel.receive(), Hold):
        where = torch.device("cpu") if plan.simulated else torch.device("cuda", order.device)
        try:
            held.clear()
            torch.cuda.empty_cache()
            held.append(torch.empty(order.size, dtype=torch.uint8, device=where))
        except RuntimeError as error:
            channel.send(Refused(str(error)))
        else:
            channel.send(Accepted())

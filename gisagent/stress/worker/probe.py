"""The task behind `list --verify`: torch's own list of devices, and allocations on demand.

It launches no kernel, so it works even where this torch has none for the card.
Order: `{"device": N, "bytes": B}` holds B bytes there, and nothing else.
Replies: `ready`, then `held` or `refused` for each order.
"""

from __future__ import annotations

from typing import Any

import torch

from .channel import Channel


def run(plan: dict[str, Any], channel: Channel) -> None:
    if plan["simulated"]:
        uuids = plan["uuids"]
    else:
        torch.cuda.init()  # Before this, torch's count can differ from the driver's.
        cards = map(torch.cuda.get_device_properties, range(torch._C._cuda_getDeviceCount()))
        uuids = [str(card.uuid) if hasattr(card, "uuid") else None for card in cards]
    channel.send("ready", torch=str(torch.__version__), uuids=uuids)

    held: list[torch.Tensor] = []
    while (order := channel.receive()) and not order.get("stop"):
        where = torch.device("cpu") if plan["simulated"] else torch.device("cuda", order["device"])
        try:
            held.clear()
            torch.cuda.empty_cache()
            held.append(torch.empty(order["bytes"], dtype=torch.uint8, device=where))
        except RuntimeError as error:
            channel.send("refused", text=str(error))
        else:
            channel.send("held")

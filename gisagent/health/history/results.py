"""Keeps the result of a stress run or a benchmark, for the daemon and for a run without one."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from gisagent.health.history.card import CardHistory
from gisagent.health.history.events import Identity, result_event
from gisagent.health.history.store import HistoryStore
from gisagent.model.gpu_map import GpuMap


def keep_results(
    store: HistoryStore, gpu_map: GpuMap, op: str, entries: Mapping[str, Mapping[str, Any]]
) -> None:
    """``entries`` are as published, by UUID, each with its "time". A slice's goes to its card."""
    for uuid, entry in entries.items():
        if (gpu := gpu_map.find(uuid)) and (card := gpu_map.card_of(gpu)).uuid:
            store.change(
                card.uuid,
                partial(CardHistory.see, time=entry["time"], identity=Identity.of(card, gpu_map)),
                partial(CardHistory.add, event=result_event(op, entry, gpu_map.host, gpu)),
            )

"""Slurm's GPU index: a position in Slurm's own list, in PCI order or device minor order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.util.errors import UsageError

Order = dict[int, Gpu]


def with_slurm_indices(
    gpu_map: GpuMap, numbering: str | None, job: Sequence[int] | None = None
) -> GpuMap:
    """Fill ``index.slurm`` where every order that is still possible gives the same number."""
    orders = _orders(gpu_map, numbering)
    accessible = [gpu for gpu in gpu_map if gpu.state != "hidden"]
    if job and len(job) == len(accessible) and not any(gpu.mig_enabled for gpu in gpu_map):
        # The process can open only the job's cards. Drop any order that selects other cards.
        orders = [order for order in orders if _same_cards(order, job, accessible)]
        by_minor = sorted(accessible, key=lambda gpu: gpu.index.minor or 0)
        if not orders and (
            len(accessible) == 1 or (accessible == by_minor and _minors_known(accessible))
        ):
            orders = [dict(zip(job, accessible, strict=True))]
    certain: dict[str | None, int] = {
        gpu.bus_id: index
        for index, gpu in (orders[0] if orders else {}).items()
        if gpu.bus_id and all(order.get(index) == gpu for order in orders)
    }
    gpus = [replace(g, index=replace(g.index, slurm=certain.get(g.bus_id))) for g in gpu_map]
    return replace(gpu_map, gpus=tuple(gpus))


def slurm_cards(gpu_map: GpuMap, indices: Iterable[int], numbering: str | None) -> tuple[Gpu, ...]:
    """The cards with these Slurm indices. Raises UsageError if an index is unknown or ambiguous."""
    return tuple(_card(gpu_map, index, numbering) for index in indices)


def cards_beside_slices(
    gpu_map: GpuMap, indices: Sequence[int], slices: Mapping[Gpu, int | None]
) -> tuple[Gpu, ...]:
    """The whole cards with these Slurm indices, in a job that also has these MIG slices.

    Each slice comes with its own index, if known. Raises UsageError if the cards are in doubt.
    """
    accessible = [card for card in gpu_map if card.state != "hidden"]
    whole = [card for card in accessible if not card.mig_enabled]
    sees_only_the_job = {part.uuid for card in accessible for part in card.mig} == {
        part.uuid for part in slices
    }
    if len(whole) == len(indices) and (len(accessible) == len(gpu_map) or sees_only_the_job):
        return tuple(whole)
    candidates = {
        tuple(order[index] for index in indices)
        for order in _orders_with_slices(gpu_map)
        if all(order.get(index) in whole for index in indices)
        and all(
            index is None or (index in order and order[index].parent_uuid == part.parent_uuid)
            for part, index in slices.items()
        )
    }
    if len(candidates) != 1:
        raise UsageError(
            f"Slurm index {','.join(map(str, indices))} is ambiguous: under MIG, Slurm counts "
            "slices. Use --uuid."
        )
    return candidates.pop()


def _orders_with_slices(gpu_map: GpuMap) -> list[Order]:
    """The lists that ``AutoDetect=nvml`` can make, without which Slurm knows no slice's UUID."""
    if any(card.state != "ok" for card in gpu_map) or not _minors_known(list(gpu_map)):
        return []
    # Up to Slurm 22.05, slices stand in their card's place in PCI order.
    in_place = [gpu for card in gpu_map for gpu in (card.mig if card.mig_enabled else (card,))]
    # From 23.02, they follow the whole cards, in the order of their device files.
    by_minor = sorted(gpu_map, key=lambda card: card.index.minor or 0)
    slices_last = [card for card in gpu_map if not card.mig_enabled]
    slices_last += [part for card in by_minor for part in card.mig]
    return [dict(enumerate(in_place)), dict(enumerate(slices_last))]


def _card(gpu_map: GpuMap, index: int, numbering: str | None) -> Gpu:
    if known := next((gpu for gpu in gpu_map if gpu.index.slurm == index), None):
        return known
    if any(gpu.mig_enabled for gpu in gpu_map):
        raise UsageError(
            f"Slurm index {index} is ambiguous: under MIG, Slurm counts slices. Use --uuid."
        )
    cards = [order.get(index) for order in _orders(gpu_map, numbering)]
    if cards[0] and all(card == cards[0] for card in cards):
        return cards[0]
    if not any(cards):
        raise UsageError(f"no GPU has Slurm index {index}. `gisagent list` shows this node's GPUs.")
    by_bus, by_minor = (card.bus_id if card else "a card that we cannot see" for card in cards)
    raise UsageError(
        f"Slurm index {index} is ambiguous: {by_bus} if Slurm follows NVML's order, {by_minor} if "
        "it follows the device files.\n"
        "Set --slurm-numbering to nvml where gres.conf has AutoDetect=nvml, else to minor."
    )


def _orders(gpu_map: GpuMap, numbering: str | None) -> list[Order]:
    if any(gpu.mig_enabled for gpu in gpu_map):
        return []
    minors = {gpu.index.minor: gpu for gpu in gpu_map if gpu.index.minor is not None}
    # A card's place in PCI order is known only if we know all of the node's cards.
    whole = all(gpu.bus_id for gpu in gpu_map) and all(minor < len(gpu_map) for minor in minors)
    orders = {"nvml": dict(enumerate(gpu_map)) if whole else {}, "minor": minors}
    return [orders[numbering]] if numbering else list(orders.values())


def _same_cards(order: Order, job: Sequence[int], accessible: list[Gpu]) -> bool:
    return all(order.get(index) in accessible for index in job)


def _minors_known(cards: list[Gpu]) -> bool:
    return all(card.index.minor is not None for card in cards)

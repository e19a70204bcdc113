"""Tells a bad card from a bad pair, by the copies between cards that went wrong."""

from collections.abc import Collection

# The sending card's UUID, and the receiving card's.
Pair = tuple[str, str]
BAD_PAIR_STEP = (
    "Turn off PCIe ACS, or set the IOMMU to pass-through; check any NVLink between them."
)


def bad_cards(bad: Collection[Pair], tried: Collection[Pair]) -> set[str]:
    """The cards whose copies are bad with all others, while those others have good ones.

    A card that is bad in one direction only, sending or receiving, is a bad card too.
    """
    good = {card for pair in tried if pair not in bad for card in pair}

    def always_bad(card: str, end: int) -> bool:
        pairs = [pair for pair in tried if pair[end] == card]
        return len(pairs) > 1 and all(pair in bad and pair[1 - end] in good for pair in pairs)

    return {card for pair in bad for card in pair if always_bad(card, 0) or always_bad(card, 1)}


def blamed(pair: Pair, culprits: Collection[str]) -> list[str]:
    """Of a bad pair, the cards that it counts against."""
    return [card for card in pair if card in culprits] or list(pair)

"""Judges a card's links: to the host, to each other card, and in an all-reduce."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from gisagent.diagnose import expectations
from gisagent.diagnose.expectations import Expectation
from gisagent.diagnose.facts import Facts, Missed, Skip, had_neighbour
from gisagent.diagnose.speed_checks import against, of_a_whole_card
from gisagent.health.rules import GIGATRANSFERS, SLOT
from gisagent.model.connection import Connection
from gisagent.model.report import GpuReport
from gisagent.model.report_results import BenchResult, CheckResult
from gisagent.stress.peers import BAD_PAIR_STEP, Pair, bad_cards, blamed

_WORST_FIRST = ("fail", "warning", "pass")
_BAD_CARD = "Check its links with nvidia-smi nvlink -s and -e, and its seating."
# Both directions of a pair can be slow, so it takes this many for a median that is not theirs.
_LIKE_PAIRS = 6


def has_wider_fellows(card: Facts) -> bool:
    def lanes(gpu: GpuReport) -> float:
        return gpu.readings.get("pcie_link_width", {}).get("max", 0)

    return any(lanes(fellow) > lanes(card.gpu) for fellow in card.fellows)


def _pcie(card: Facts) -> tuple[int, int, float]:
    """The link's generation and lanes under load, and the slower way's speed."""
    bench = card.bench
    ways = bench.host_to_device_bytes_per_second, bench.device_to_host_bytes_per_second
    generation, lanes = bench.pcie_link_generation, bench.pcie_link_width
    if not generation or not lanes or generation not in GIGATRANSFERS:
        raise Skip("its PCIe link is unknown")
    if not ways[0] or not ways[1]:
        raise Missed("it was not measured")
    speed = min(ways[0].value, ways[1].value)
    # A Grace Hopper or a Jetson names a PCIe link, and copies over something else.
    if speed > 1.5 * expectations.pcie_wire_rate(generation, lanes):
        raise Skip("its copies do not go over PCIe")
    return generation, lanes, speed


def host_link(card: Facts) -> CheckResult:
    generation, lanes, _ = _pcie(card)
    declared = card.expected.pcie_generation
    if not (wanted := declared or card.bench.pcie_link_max_generation):
        raise Skip("its best PCIe generation is unknown")
    basis = "expect_pcie_generation" if declared else f"the best of card and slot; it has x{lanes}"
    found = CheckResult("", "pass", generation, wanted, "generation", basis)
    if generation < wanted:
        message = f"under load its PCIe link runs at Gen{generation}, and should run at Gen{wanted}"
        step = f"{SLOT} If the slot is that slow, set expect_pcie_generation."
        return replace(found, result="fail", message=message, next_step=step)
    # Many boards give a healthy card half its lanes, so only wider fellows make that suspect.
    judged = card.expected.pcie_width or any(p.code == "pcie_narrow" for p in card.problems or ())
    if not judged and lanes < (card.bench.pcie_link_max_width or 0) and has_wider_fellows(card):
        message = f"under load its PCIe link has {lanes} lanes, and a card of its model has more"
        step = f"{SLOT} If the slot is that narrow, set expect_pcie_width."
        return replace(found, result="warning", message=message, next_step=step)
    return found


def host_speed(card: Facts) -> CheckResult:
    card.require_other_slices_idle()
    generation, lanes, speed = _pcie(card)
    expected = expectations.host_link(generation, lanes, card.bench.compute_capability)
    expected = of_a_whole_card(card, expected)
    step = "Test it again on an idle host, from the CPU nearest the card (numactl). " + SLOT
    return against("the speed of its copies to or from the host", speed, "B/s", expected, step)


def _pairs(cards: Sequence[GpuReport]) -> dict[Pair, tuple[float, Connection | None]]:
    """A copy to or from a card that another process uses says nothing of the link."""
    busy = {card.uuid for card in cards if had_neighbour(card)}
    return {
        (card.uuid, other): (rate.value, card.bench.connections.get(other))
        for card in cards
        if card.uuid and card.bench
        for other, rate in card.bench.peer_bytes_per_second.items()
        if busy.isdisjoint((card.uuid, other))
    }


def _expected_of_pairs(card: Facts) -> dict[Pair, Expectation]:
    """From a pair's NVLinks, or from the pairs that are like it, whichever asks for more."""
    pairs = _pairs(card.cards)
    # Over PCIe, a copy is as slow as the slower of the two cards' links.
    links = {
        each.uuid: (each.bench.pcie_link_generation, each.bench.pcie_link_width)
        for each in card.cards
        if each.bench and each.bench.pcie_link_generation and each.bench.pcie_link_width
    }

    def kind(pair: Pair) -> object:
        way = pairs[pair][1]
        if way and way.nvlinks:
            return way
        # A pair with an unknown link is like no other.
        return (way, frozenset(links[end] for end in pair)) if links.keys() >= {*pair} else pair

    found = {}
    for pair, (_, way) in pairs.items():
        options = []
        if len(like := [pairs[p][0] for p in pairs if kind(p) == kind(pair)]) >= _LIKE_PAIRS:
            basis = f"the median of {len(like)} similar pairs"
            # Copies over PCIe vary with the host's load, so there a shortfall only warns.
            options.append(Expectation(median(like), basis, bool(way and way.nvlinks)))
        if way and way.nvlinks and card.readings.get("nvlink_speed_bytes_per_second"):
            options.append(expectations.nvlink(card.readings, way))
        if options:
            found[pair] = min(
                options, key=lambda each: _WORST_FIRST.index(each.judge(pairs[pair][0]))
            )
    return found


def peers(card: Facts) -> CheckResult:
    card.require_whole_card()
    pairs, own = _pairs(card.cards), card.gpu.uuid
    others = [
        each
        for each in card.cards
        if each.uuid != own and each.bench and not each.parent_uuid and not had_neighbour(each)
    ]
    card.require_alone()
    if card.bench and not others:
        raise Skip("it needs a second whole, idle card")
    mine = [pair for pair in pairs if own in pair]
    if len(mine) < 2 * len(others) and card.reasons("interrupted"):
        raise Missed("it was interrupted")
    if not mine:
        raise Skip("no copy could be made")
    expected = _expected_of_pairs(card)
    slow = [pair for pair, each in expected.items() if each.judge(pairs[pair][0]) != "pass"]
    culprits = bad_cards(slow, pairs)
    counted = [pair for pair in mine if pair not in slow or own in blamed(pair, culprits)]
    if not (judged := [pair for pair in counted if pair in expected]):
        slowest = min(pairs[pair][0] for pair in mine)
        return CheckResult(
            "", "pass", slowest, None, "B/s", "its copies are right; no speed is expected"
        )
    worst = min(judged, key=lambda pair: pairs[pair][0] / expected[pair].value)
    what = "the speed from {} to {}".format(*(card.labels.get(end, end) for end in worst))
    if own in culprits:
        what = f"its copies are slow with every other card: {what}"
    step = _BAD_CARD if own in culprits else BAD_PAIR_STEP
    return against(what, pairs[worst][0], "B/s", expected[worst], step)


def all_reduce(card: Facts) -> CheckResult:
    bench = card.gpu.bench or BenchResult()
    if not (rate := bench.all_reduce_bytes_per_second):
        raise Skip(card.without_all_reduce or "it did not finish")
    if any(map(had_neighbour, card.cards)):
        basis = "its sums are right; another process used a card"
        return CheckResult("", "pass", rate.value, None, "B/s", basis)
    ways = [way for _, way in _pairs(card.cards).values()]
    if not ways or not all(way and way.nvlinks for way in ways):
        return CheckResult(
            "", "pass", rate.value, None, "B/s", "its sums are right; no speed is expected"
        )
    narrowest = min(filter(None, ways), key=lambda way: way.nvlinks)
    expected = expectations.nvlink(card.readings, narrowest, expectations.ALL_REDUCE_SHARE)
    step = "Look at the peers check, and at NCCL's variables in the environment."
    found = against("the all-reduce's bus bandwidth", rate.value, "B/s", expected, step)
    return replace(found, result="warning") if found.result == "fail" else found

"""Each check of `diag` on a card that falls short, and on a sound one that comes close."""

import itertools
from dataclasses import replace

import pytest

from gisagent.diagnose.checks import CHECKS, run_checks
from gisagent.diagnose.facts import Facts
from gisagent.diagnose.levels import parse_level
from gisagent.health.evidence import Expectations
from gisagent.health.history.events import Event
from gisagent.health.rules import BY_CODE
from gisagent.model.connection import Connection
from gisagent.model.report import GpuReport
from gisagent.model.report_results import BenchResult, Rate, Reason, StressResult, Verdict
from gisagent.stress.causes import interrupted
from gisagent.stress.peers import bad_cards
from gisagent.util.errors import UsageError

# As recorded on a real H200.
H200 = {
    "memory_bus_width_bytes": 6016 / 8,
    "max_memory_clock_hertz": 3201e6,
    "max_sm_clock_hertz": 1980e6,
    "power_limit_watts": 700,
    "default_power_limit_watts": 700,
    "nvlink_speed_bytes_per_second": 26.562e9,
}
T4 = {"max_sm_clock_hertz": 1590e6, "power_limit_watts": 70, "default_power_limit_watts": 70}
NVLINKS, PCIE = Connection("nvlink", 18), Connection("host_bridge")
MARCH = 1_773_500_000
SHARED = Verdict("pass", (), (Reason("shared", "", ""),))


def speeds(memory=4.22e12, host=53e9, per_clock=134, generation=5, lanes=16, **more):
    compute = {"builtin_fp32": Rate(40e12, per_sm_clock=per_clock)}
    links = Rate(host), Rate(host * 1.02), {}, generation, 5, lanes, 16
    return replace(BenchResult(compute, Rate(memory), *links, compute_capability="9.0"), **more)


def card(bench=None, readings=H200, hertz=1.6e9, watts=690, uuid="0", verdict=None, **more):
    stress = StressResult(load_seconds=5, load_sm_clock_hertz=hertz, load_power_watts=watts)
    bench, limit = bench or speeds(), readings.get("power_limit_watts")
    gpu = GpuReport("n", uuid, name="H200", stress=stress, bench=bench, power_limit_watts=limit)
    gpu = replace(gpu, level=2, verdict=verdict)
    return replace(Facts(gpu, readings, cold=bench, hot=bench, cards=[gpu]), **more)


def check(facts, name):
    return next(result for result in run_checks(facts, 4) if result.name == name)


@pytest.mark.parametrize(
    ("name", "bench", "result"),
    [
        ("memory_speed", {}, "pass"),
        ("memory_speed", {"memory": 0.9 * 4.22e12}, "pass"),
        ("memory_speed", {"memory": 0.7 * 4.22e12}, "fail"),
        ("memory_speed", {"memory": 0.7 * 4.22e12, "compute_capability": "8.0"}, "warning"),
        ("memory_speed", {"memory": 0.4 * 4.22e12, "compute_capability": "8.0"}, "fail"),
        ("compute_speed", {"per_clock": 123}, "pass"),
        ("compute_speed", {"per_clock": 103}, "warning"),
        ("compute_speed", {"per_clock": 62}, "fail"),
        ("compute_speed", {"per_clock": 62, "compute_capability": "8.0"}, "pass"),
        ("host_link", {"lanes": 8, "host": 26e9}, "pass"),
        ("host_link", {"generation": 3, "host": 13e9}, "fail"),
        # A Grace Hopper.
        ("host_link", {"generation": 4, "lanes": 1, "host": 350e9}, "skipped"),
        ("host_speed", {"host": 45e9}, "pass"),
        ("host_speed", {"generation": 3, "host": 13e9}, "pass"),
        ("host_speed", {"host": 27e9}, "fail"),
        ("host_speed", {"generation": None}, "skipped"),
    ],
)
def test_a_lone_card_is_judged_against_what_its_driver_reports(name, bench, result):
    found = check(card(speeds(**bench)), name)
    assert found.result == result
    assert found.basis
    assert result == "skipped" or None not in (found.value, found.expected, found.unit)
    assert bool(found.message and found.next_step) == (result in ("warning", "fail"))


def test_a_card_that_is_slow_only_when_hot_fails_the_second_measurement():
    facts = card(hot=speeds(memory=3e12))
    assert [check(facts, n).result for n in ("memory_speed", "memory_speed_hot")] == [
        "pass",
        "fail",
    ]


def test_a_site_can_declare_a_slow_slot():
    facts = card(speeds(generation=4, host=26e9), expected=Expectations(pcie_generation=4))
    assert check(facts, "host_link").result == "pass"


@pytest.mark.parametrize(
    ("readings", "capability", "megahertz", "watts", "result"),
    [
        (H200, "9.0", 1300, 699, "pass"),
        (H200, "9.0", 1100, 699, "fail"),
        ({**H200, "power_limit_watts": 300}, "9.0", 750, 299, "pass"),
        ({**H200, "power_limit_watts": 300}, "9.0", 600, 299, "warning"),
        (T4, "7.5", 585, 69, "pass"),
        (T4, "7.5", 300, 69, "fail"),
        # Below its limit, nothing but a lock or heat holds the clock down.
        (T4, "7.5", 585, 45, "warning"),
        ({}, "7.5", 585, 69, "skipped"),
    ],
)
def test_the_clock_is_judged_at_the_cards_own_limit(readings, capability, megahertz, watts, result):
    facts = card(speeds(compute_capability=capability), readings, megahertz * 1e6, watts)
    assert check(facts, "clock").result == result


@pytest.mark.parametrize(
    ("code", "result", "action"),
    [
        ("row_remap_pending", "fail", "reset"),
        ("ecc_storm", "fail", "inspect"),
        ("row_remap_failed", "fail", "replace"),
        ("thermal_slowdown", "warning", "none"),
        ("pcie_narrow", "warning", "none"),
    ],
)
def test_a_warning_that_asks_for_work_on_the_card_fails_it(code, result, action):
    found = check(card(problems=[BY_CODE[code].problem("so it is")]), "health")
    assert (found.result, found.action) == (result, action)


@pytest.mark.parametrize("row", [row for row in CHECKS if row.codes], ids=lambda row: row.name)
def test_what_a_stress_run_would_fail_for_fails_its_check(row):
    for code in row.codes:
        verdict = Verdict("fail", (Reason(code, "so it is", "do this"),))
        failed = [c for c in run_checks(card(verdict=verdict), 4) if c.result == "fail"]
        assert [(c.name, c.message, c.action) for c in failed] == [
            (row.name, "so it is", row.action)
        ]


def test_a_card_that_did_nothing_passes_no_check_of_its_work():
    results = run_checks(Facts(GpuReport("n", "0"), problems=None, node_problems=None), 4)
    assert {result.result for result in results} == {"skipped"}


def changed(facts, **changes):
    return replace(facts, gpu=replace(facts.gpu, **changes))


def test_no_speed_is_judged_beside_a_neighbour():
    facts = card(speeds(memory=1e12, host=1e9), hertz=1e8, verdict=SHARED)
    assert "fail" not in {result.result for result in run_checks(facts, 4)}


def test_a_desktop_or_dcgms_diagnostic_on_the_card_hides_no_shortfall():
    assert check(changed(card(hertz=6e8), shared=True), "clock").result == "fail"


@pytest.mark.parametrize("value", [None, 0])
def test_a_missing_reading_skips_its_check_by_name_and_asks_for_no_rerun(value):
    readings = {
        name: v for name, v in {**H200, "max_memory_clock_hertz": value}.items() if v is not None
    }
    found = check(card(readings=readings), "memory_speed")
    assert (found.result, found.next_step) == ("skipped", None)
    assert found.basis.endswith("max_memory_clock_hertz")


@pytest.mark.parametrize(("crowded", "result"), [(False, "warning"), (True, "skipped")])
def test_a_slice_is_not_failed_for_what_it_shares_with_other_slices(crowded, result):
    facts = changed(card(speeds(host=27e9), hertz=1.1e9), parent_uuid="card", shared=crowded)
    for found in (check(facts, name) for name in ("clock", "host_speed")):
        assert (found.result, bool(found.next_step)) == (result, not crowded)


@pytest.mark.parametrize(
    ("fellows_lanes", "declared", "result"),
    [(16, None, "warning"), (8, None, "pass"), (16, 8, "pass")],
)
def test_half_the_lanes_warn_only_beside_a_wider_fellow(fellows_lanes, declared, result):
    own, fellow = (
        changed(
            card(speeds(lanes=n, host=26e9), uuid=uuid), readings={"pcie_link_width": {"max": n}}
        )
        for uuid, n in (("0", 8), ("1", fellows_lanes))
    )
    own = replace(own, cards=[own.gpu, fellow.gpu], expected=Expectations(pcie_width=declared))
    assert check(own, "host_link").result == result


def test_fellows_pass_only_among_the_cards_that_the_verdict_compared():
    facts = node_of(3, lambda *_: 396e9)[0]
    beside_a_job = [*facts.cards[:2], replace(facts.cards[2], verdict=SHARED)]
    cases = ({}, {"cards": beside_a_job}, {"cut_short": {"2"}}, {"cut_short": {"0"}})
    found = [check(replace(facts, **case), "same_model").result for case in cases]
    assert found == ["pass", "skipped", "skipped", "skipped"]


def test_slow_copies_with_a_card_in_use_count_against_no_other_card():
    facts = node_of(2, lambda *_: 50e9)[0]
    facts = replace(facts, cards=[facts.gpu, replace(facts.cards[1], verdict=SHARED)])
    assert check(facts, "peers").result == "skipped"


def test_copies_that_were_interrupted_are_no_pass():
    facts = node_of(3, lambda *_: 396e9)[0]
    last = replace(facts.cards[2], bench=speeds())
    facts = changed(replace(facts, cards=[*facts.cards[:2], last]), verdict=interrupted())
    assert check(facts, "peers").result == "skipped"


@pytest.mark.parametrize(
    ("then", "result"),
    [
        ({"memory_bytes_per_second": 4.3e12}, "pass"),
        ({"builtin_fp32_flops_per_second": 43e12, "memory_bytes_per_second": 4.2e12}, "warning"),
        ({"builtin_fp32_flops_per_second": 43e12, "power_limit_watts": 750}, "skipped"),
        ({"builtin_fp32_flops_per_second": -1}, "skipped"),
    ],
)
def test_a_card_is_compared_with_its_own_past(then, result):
    figures = {"level": 2, "power_limit_watts": 700, **then}
    found = check(card(history=[Event(MARCH, "n", "diag", "pass", "", figures=figures)]), "history")
    assert found.result == result
    assert result != "warning" or "7% lower than in March 2026" in found.message


def node_of(count, rate_of, way=NVLINKS, all_reduce=None):
    """The facts of each card, whose copy from `a` to `b` has the speed `rate_of(a, b)`."""
    cards = []
    for own in range(count):
        others = [other for other in range(count) if other != own]
        bench = speeds(
            peer_bytes_per_second={str(other): Rate(rate_of(own, other)) for other in others},
            connections={str(other): way for other in others},
            all_reduce_bytes_per_second=all_reduce and Rate(all_reduce),
        )
        cards.append(card(bench, uuid=str(own)))
    return [replace(each, cards=[each.gpu for each in cards]) for each in cards]


@pytest.mark.parametrize(
    ("count", "way", "rate_of", "results"),
    [
        (4, NVLINKS, lambda a, b: 396e9 - 9e9 * a, "pass pass pass pass"),
        (4, NVLINKS, lambda a, b: 280e9 if {a, b} == {1, 2} else 396e9, "pass fail fail pass"),
        (4, NVLINKS, lambda a, b: 280e9 if a == 3 else 396e9, "pass pass pass fail"),
        # Half of all the copies are this card's, so their median is no measure.
        (4, NVLINKS, lambda a, b: 50e9 if 3 in (a, b) else 396e9, "pass pass pass fail"),
        (4, NVLINKS, lambda a, b: 50e9, "fail fail fail fail"),
        (2, NVLINKS, lambda a, b: 280e9, "warning warning"),
        (2, PCIE, lambda a, b: 9e9, "pass pass"),
        (4, PCIE, lambda a, b: 16e9 if {a, b} == {0, 1} else 20e9, "warning warning pass pass"),
    ],
)
def test_a_bad_card_is_told_from_a_bad_pair(count, way, rate_of, results):
    found = [check(facts, "peers").result for facts in node_of(count, rate_of, way)]
    assert found == results.split()


def test_pairs_whose_pcie_links_are_unknown_are_not_taken_to_be_alike():
    node = node_of(4, lambda *ends: 5e9 if {*ends} == {0, 1} else 40e9, PCIE)
    assert check(node[0], "peers").result == "fail"
    cards = [replace(f.gpu, bench=replace(f.gpu.bench, pcie_link_width=None)) for f in node]
    assert check(replace(node[0], gpu=cards[0], cards=cards), "peers").result == "pass"


@pytest.mark.parametrize(
    ("bad", "culprits"),
    [("01 10", ""), ("01 02", "0"), ("10 20 01 02", "0"), ("01 02 10 12 20 21", "")],
)
def test_a_card_is_bad_if_all_its_copies_one_way_are_and_the_others_are_not(bad, culprits):
    pairs = [tuple(pair) for pair in bad.split()]
    assert bad_cards(pairs, list(itertools.permutations("012", 2))) == set(culprits)


@pytest.mark.parametrize(
    ("way", "rate", "result"),
    [(NVLINKS, 366e9, "pass"), (NVLINKS, 40e9, "warning"), (PCIE, 5e9, "pass")],
)
def test_a_slow_all_reduce_only_warns(way, rate, result):
    assert check(node_of(2, lambda *_: 396e9, way, rate)[0], "all_reduce").result == result


def test_a_level_is_read_as_dcgmi_users_type_it():
    assert [parse_level(text, None, False).number for text in (" 1", "Medium", "XLONG")] == [
        1,
        2,
        4,
    ]
    assert parse_level("4", None, False).load.duration == 1800
    assert parse_level("4", 10, True).pulse.duration == 10
    for words in (("5", None, False), ("1", 9, False), ("2", None, True), ("4", 0, False)):
        with pytest.raises(UsageError):
            parse_level(*words)

"""The builtin engine's host side: its modules, its arithmetic, its schedule and its vote."""

import itertools
import math
import random
import re
import struct
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from gisagent.stress.worker import load as load_module
from gisagent.stress.worker import pulse, stopwatch
from gisagent.stress.worker.builtin import layout, modules, simulated_gpu, unit_test
from gisagent.stress.worker.builtin.arithmetic import BF16, FP8, FP16, FP32, FP64, RANGES, unpack
from gisagent.stress.worker.builtin.engine import BuiltinEngine
from gisagent.stress.worker.builtin.findings import Findings
from gisagent.stress.worker.builtin.memory import MemoryTest
from gisagent.stress.worker.builtin.schedule import Schedule
from gisagent.stress.worker.builtin.simulated_gpu import SimulatedGpu
from gisagent.stress.worker.builtin.unit_test import UnitTest
from gisagent.stress.worker.builtin.units import ROUTINES, ROWS, UNITS, operand_masks, why_not
from gisagent.stress.worker.builtin.vote import count_votes
from gisagent.stress.worker.faults import Fault
from gisagent.stress.worker.load import Load
from gisagent.stress.worker.protocol import Measure, SimulatedCard, WorkerPlan

DRIVER_460, CURRENT = 11_020, 13_000
# From the release history in NVIDIA's PTX manual.
FIRST_CUDA = {"6.0": 9000, "6.4": 10010, "6.5": 10020, "7.0": 11000, "8.0": 12000, "8.4": 12040}


@pytest.mark.parametrize("module", modules.MODULES, ids=lambda module: module.target)
def test_a_module_declares_the_version_and_target_that_it_is_chosen_by(module):
    text = Path(module.path).read_text()
    assert f"\n.version {module.ptx_version}\n.target {module.target}\n" in text
    assert FIRST_CUDA[module.ptx_version] == module.cuda_version


@pytest.mark.parametrize("capability", [(5, 0), (5, 3), (6, 1), (7, 0), (7, 5), (8, 0), (8, 6)])
def test_driver_460_loads_the_same_module_as_a_current_driver(capability):
    assert modules.choose(capability, DRIVER_460) == modules.choose(capability, CURRENT) != None  # noqa: E711


def test_the_units_are_in_the_kernels_order():
    source = Path(modules.FOLDER, "units.cu").read_text()
    assert re.findall(r"\w+", re.search(r"enum Unit {(.*?)}", source, re.S)[1].lower()) == [
        *ROUTINES
    ]


@pytest.mark.parametrize(
    ("name", "capability", "cuda", "missing"),
    [
        ("Tesla M60", (5, 2), DRIVER_460, "fp16 tensor_"),
        ("GeForce GTX 1080 Ti", (6, 1), DRIVER_460, "tensor_"),
        (
            "Tesla V100",
            (7, 0),
            CURRENT,
            "tensor_fp64 tensor_tf32 tensor_bf16 tensor_int8 tensor_fp8",
        ),
        ("GeForce GTX 1660", (7, 5), CURRENT, "tensor_"),
        ("NVIDIA T1000", (7, 5), CURRENT, "tensor_"),
        ("Tesla T4", (7, 5), CURRENT, "tensor_fp64 tensor_tf32 tensor_bf16 tensor_fp8"),
        ("NVIDIA A100", (8, 0), DRIVER_460, "tensor_fp8"),
        ("NVIDIA L40S", (8, 9), 12_020, "tensor_fp8"),
        ("NVIDIA L40S", (8, 9), 12_040, ""),
        ("NVIDIA H100", (9, 0), 12_000, ""),
        ("NVIDIA B200", (10, 0), CURRENT, "tensor_fp8"),
        ("GeForce RTX 5090", (12, 0), CURRENT, ""),
    ],
)
def test_a_unit_that_the_card_or_driver_lacks_is_not_tested(name, capability, cuda, missing):
    untested = {row.name for row in ROWS if why_not(row, name, capability, cuda)}
    assert untested == {unit for unit in UNITS if unit.startswith(tuple(missing.split()))}


def test_an_old_driver_is_named_as_the_reason():
    assert why_not(UNITS["tensor_fp8"], "L4", (8, 9), 12_020) == "it needs a driver for CUDA 12.4"


@pytest.mark.parametrize(("kind", "code"), [(FP16, "e"), (FP32, "f"), (FP64, "d")])
@given(data=st.data())
def test_the_hosts_rounding_is_ieee_754s(kind, code, data):
    limit = {"e": 65_000.0, "f": 3e38, "d": 1e308}[code]
    value = data.draw(st.floats(-limit, limit) | st.floats(-1e-4, 1e-4) | st.floats(-1e-37, 1e-37))
    assume(value)
    bits = int.from_bytes(struct.pack("<" + code, value), "little")
    assert kind.encode(Fraction(value)) == bits
    assert kind.decode(bits) == struct.unpack("<" + code, struct.pack("<" + code, value))[0]


@pytest.mark.parametrize(
    ("a", "b", "c", "result"),
    [
        # Rounding the product first would give 0.
        (1 + 2**-23, 1 - 2**-23, -1.0, -(2**-46)),
        (2**-126, 0.5, 2**-149, 2**-127 + 2**-149),
        (-(2**-149), 2**-10, 0.0, -0.0),
        (2.0, 3.0, -6.0, 0.0),
        (-0.0, 3.0, -0.0, -0.0),
    ],
)
def test_a_fused_multiply_add_rounds_once_and_keeps_the_sign_of_zero(a, b, c, result):
    bits = numpy.array([a, b, c, result], numpy.float32).view(numpy.uint32).tolist()
    assert FP32.fma(*bits[:3]) == bits[3]


@pytest.mark.parametrize(
    "unit",
    [row for row in ROWS if row.operand in (FP64, FP32, FP16, BF16, FP8)],
    ids=lambda row: row.name,
)
def test_operands_sweep_their_ranges_and_no_sum_can_overflow(unit):
    def sizes(values, operand, kind):
        drawn, fixed = operand_masks(unit.name, values)[operand]
        return [abs(kind.decode(unpack(bits, kind.width)[0])) for bits in (fixed, fixed | drawn)]

    kind, addend = unit.operand, unit.addend
    largest = addend.decode(addend.sign - 1 - (1 << addend.mantissa_bits))
    smallest_normal = kind.decode(1 << kind.mantissa_bits)
    assert sizes("subnormal", 0, kind)[1] < smallest_normal < sizes("tiny", 0, kind)[1]
    assert sizes("huge", 0, kind)[0] > sizes("normal", 0, kind)[1]
    assert 1 == sizes("cancelling", 0, kind)[0] < sizes("cancelling", 0, kind)[1] < 1.4
    for values in RANGES:
        a, b, c = (sizes(values, n, each)[1] for n, each in enumerate((kind, kind, addend)))
        assert (32 if unit.is_tensor else 1) * a * b + c <= largest


@given(st.integers(0, 2**32 - 1))
def test_from_any_seed_two_laps_run_each_unit_and_ask_each_for_a_known_answer(seed):
    schedule = Schedule(list(UNITS))
    turns = [schedule.turn(seed + n) for n in range(2 * schedule.lap)]
    assert {turn.subject for turn in turns} == {*UNITS, None}
    assert {task.unit for turn in turns for task in turn.tasks if task.question} == {*UNITS}
    assert turns == [schedule.turn(turn.seed) for turn in turns]


def test_each_unit_meets_every_range_on_every_warp_beside_the_unit_that_draws_the_most():
    schedule, met, heater = Schedule(list(UNITS)), set(), ("tensor_fp16", "normal")
    for turn in map(schedule.turn, range(40 * schedule.lap)):
        if turn.subject:
            hot = [task for task in turn.tasks if (task.unit, task.values) == heater]
            assert len(hot) >= 2 or {task.routine for task in turn.tasks} == {"fp16_in_both_pipes"}
            met |= {(task.routine, task.values, group) for group, task in enumerate(turn.tasks)}
    # The heater's sums can round a wrong bit away, so they do not count as a unit's test.
    tests = {each for each in met if each[0] != "heater"}
    assert len(tests) == (len(UNITS) + 1) * len(RANGES) * layout.GROUPS


def records(sms, seed=7):
    made = (layout.Record * len(sms))()
    for record, sm in zip(made, sms, strict=True):
        record.groups[:] = [layout.GroupReport(seed, sm, sm, 1, 1, 1, 0)] * layout.GROUPS
    return made


def judged(made):
    findings = Findings(len(made), {"fp32": None})
    turn = Schedule(["fp32"]).turn(0)._replace(seed=7)
    findings.add(turn, count_votes(bytes(made), 7))
    return findings


def test_the_sms_that_lose_the_vote_are_named_with_their_lanes_and_bits():
    made = records([10, 11, 12, 14, 15])
    made[0].threads[200].bits[0] = 0x10
    made[3].threads[511].bits[3] = 0x80000000
    made[3].threads[0].chain = 5
    found = judged(made)
    assert [(f.sm, f.warp, f.lane, f.bits) for f in found.faults] == [
        (14, 0, 0, "0x00000005"),
        (10, 6, 8, "0x00000010"),
        (14, 15, 31, "0x8000000000000000"),
    ]
    assert [(c.sms_tested, c.checks, c.wrong) for c in found.counts()] == [(5, 20, 3)]


@pytest.mark.parametrize(("sms", "named"), [([0, 1], None), ([0, 0], 0)])
def test_a_tie_is_a_wrong_result_of_an_sm_that_is_not_guessed(sms, named):
    made = records(sms)
    made[1].threads[3].bits[0] = 1
    assert [fault.sm for fault in judged(made).faults] == [named]


def test_a_block_that_moved_or_left_an_old_record_proves_nothing_of_an_sm():
    made = records([0, 1, 2, 3, 4])
    made[1].groups[2].last_sm = 4
    made[2].groups[0].seed = 6
    made[1].threads[0].bits[0] = 1
    found = judged(made)
    assert ([fault.sm for fault in found.faults], found.counts()[0].sms_tested) == ([None], 3)


def test_records_that_all_agree_because_nothing_ran_are_no_pass():
    with pytest.raises(RuntimeError, match="without writing"):
        judged(records([0, 1, 2], seed=6))
    made = records([0, 1, 2])
    for record in made:
        record.groups[0].terms = 0
    with pytest.raises(RuntimeError, match="no code for fp32"):
        judged(made)


def test_a_flood_of_wrong_results_is_counted_and_leaves_room_for_a_second_sm():
    made, draw = records(range(40)), random.Random(0)
    for sm in (3, 30):
        for thread in made[sm].threads:
            thread.bits[0] = draw.getrandbits(32)
    found = judged(made)
    assert ([fault.sm for fault in found.faults], found.counts()[0].wrong) == (
        [3] * 4 + [30] * 4,
        8,
    )


@pytest.mark.parametrize(
    ("asked", "launches", "each"), [(0, 1, 1), (0.004, 1, 4), (0.02, 5, 4), (0.08, 40, 2)]
)
def test_work_comes_in_launches_that_a_display_can_bear(asked, launches, each):
    gpu, lengths = SimulatedGpu(SimulatedCard(sms=4)), []
    test, collect = UnitTest(gpu, ["fp32"], 0, Fault(None, 0)), gpu.collect
    assert test.work(0.002) <= 0.033
    gpu.collect = lambda: (lengths.append((result := collect())[1]), result)[1]
    test.work(asked)
    assert [round(1000 * seconds) for seconds in lengths] == [each] * launches


def test_launches_grow_while_the_host_is_too_slow_for_them_and_then_shrink(monkeypatch):
    gpu, clock = SimulatedGpu(SimulatedCard(sms=2)), SimpleNamespace(now=0, host=0)
    monkeypatch.setattr(simulated_gpu, "time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr(unit_test, "time", SimpleNamespace(monotonic=lambda: clock.now))
    test, collect, lengths = UnitTest(gpu, ["fp32"], 0, Fault(None, 0)), gpu.collect, []

    def overlapped():
        records, seconds = collect()
        clock.now += max(seconds, clock.host)
        lengths.append(seconds)
        return records, seconds

    def settled(host_seconds):
        clock.host = host_seconds
        for _ in range(12):
            began, lengths[:] = clock.now, []
            spent = test.work(0.2)
        return round(1000 * max(lengths)), spent / (clock.now - began)

    gpu.collect = overlapped
    assert settled(0.0008)[0] == 2
    assert settled(0.007)[1] > 0.8
    assert settled(0.1)[0] == 15
    assert settled(0.0008)[0] == 2


def launches(units, seed, seconds, **card):
    """Each launch after the warm-up, with its turn."""
    gpu, seen = SimulatedGpu(SimulatedCard(sms=2, **card)), []
    test, launch = UnitTest(gpu, units, seed, Fault(None, 0)), gpu.launch
    gpu.launch = lambda each: (seen.append(each), launch(each))
    test.work(seconds)
    return [(Schedule(test._units).turn(each.seed), each) for each in seen]


def test_a_seed_replays_each_kind_of_launch_at_least_as_far_as_it_ran():
    units = ["fp16", "tensor_fp16"]
    kinds = {
        frozenset(t.routine for t in turn.tasks): each
        for turn, each in launches(units, 99, 0.05)
        if turn.subject
    }
    assert len(kinds) == 3
    for first in kinds.values():
        again = launches(units, first.seed, 0)[0][1]
        assert again.seed == first.seed
        assert all(b.steps >= a.steps for a, b in zip(first.groups, again.groups, strict=True))


def test_each_unit_meets_every_range_in_every_group_of_warps_beside_the_heater():
    schedule = Schedule(list(UNITS))
    turns = [turn for turn in map(schedule.turn, range(60 * schedule.lap)) if turn.subject]
    seen = {(t.routine, t.values, n) for turn in turns for n, t in enumerate(turn.tasks)}
    assert seen >= set(itertools.product(UNITS, RANGES, range(layout.GROUPS)))
    heated = [{t.routine for t in turn.tasks} for turn in turns[: len(UNITS)]]
    assert {len(routines) for routines in heated if "heater" in routines} == {3}


@pytest.mark.parametrize("units", [["fp32", "fp64"], [u for u in UNITS if u != "fp16"]])
def test_the_units_beside_the_heater_have_equal_shares_of_a_lap(units):
    schedule = Schedule(units)
    turns = [turn for turn in map(schedule.turn, range(schedule.lap)) if turn.subject]
    groups = [task.unit for turn in turns for task in turn.tasks]
    assert {groups.count(unit) for unit in units if unit != schedule.heater} == {2}


def test_a_new_memory_test_leaves_no_work_queued_for_the_next_tests_time():
    gpu, calls = SimulatedGpu(SimulatedCard(sms=2)), []
    gpu.test_memory = lambda *_: calls.append("write")
    gpu.timed = lambda work: (work(), calls.append("wait"))
    MemoryTest(gpu, 2**20, 0)
    assert calls[-2:] == ["write", "wait"]


def test_known_answers_meet_every_range_whichever_laps_ask_for_them():
    schedule = Schedule(["fp32"])
    turns = map(schedule.turn, range(1, 1_000, len(RANGES) * schedule.lap))
    assert {turn.tasks[0].values for turn in turns} == {*RANGES}


def test_where_fp32_heats_beside_its_own_test_the_right_operands_are_the_tests():
    seen = launches(["fp32"], 0, 0.09)
    cancelling = [
        each
        for turn, each in seen
        if turn.subject and "cancelling" in {t.values for t in turn.tasks}
    ]
    assert len(cancelling) >= layout.GROUPS
    assert all(1 <= FP32.decode(w % 2**32) < 1.001 for each in cancelling for w in each.common[1])


def test_short_launches_still_ask_for_known_answers():
    fault = Fault(None, 0)
    test = UnitTest(SimulatedGpu(SimulatedCard(sms=4)), ["sfu", "fp16"], 0, fault)
    fault.arm("repeat")
    for _ in range(110):
        test.work(0)
    assert "wrong sfu result" in test.totals().unproven


def test_a_block_that_moved_does_not_set_the_next_launchs_length():
    gpu = SimulatedGpu(SimulatedCard(sms=4))
    test, collect = UnitTest(gpu, ["sfu", "fp32"], 0, Fault(None, 0)), gpu.collect

    def moved():
        data, seconds = collect()
        made = (layout.Record * 4).from_buffer_copy(data)
        made[0].groups[3].last_sm, made[0].groups[3].cycles = 1, 2**31
        return bytes(made), seconds

    gpu.collect = moved
    test.work(0.02)
    gpu.collect = collect
    assert test.work(0.04) < 0.05


def test_a_speed_is_measured_even_if_a_block_moves_in_every_launch():
    gpu = SimulatedGpu(SimulatedCard(sms=4))
    engine = BuiltinEngine("builtin", [gpu], WorkerPlan("bench"), Fault(None, 0))
    collect = gpu.collect

    def moved():
        data, seconds = collect()
        made = (layout.Record * 4).from_buffer_copy(data)
        made[0].groups[3].last_sm = 1
        return bytes(made), seconds

    order = Measure("builtin_fp32", 0.05)
    undisturbed = engine.measure(order)
    gpu.collect = moved
    measured = engine.measure(order)
    assert measured.rates == pytest.approx(undisturbed.rates)
    assert (undisturbed.per_sm_clock, measured.per_sm_clock) == (4, None)


@pytest.mark.parametrize(
    ("duty", "pulsed", "gaps"), [(1, False, [1, 2, 3]), (0.999, False, [20]), (1, True, [20])]
)
def test_only_a_steady_full_load_keeps_launches_queued_between_its_bursts(
    monkeypatch, duty, pulsed, gaps
):
    now = [8.0]  # The slow pulses come next.
    passing = SimpleNamespace(
        monotonic=lambda: now[0], sleep=lambda seconds: now.append(now.pop() + max(seconds, 1e-6))
    )
    for module in (load_module, unit_test, simulated_gpu):
        monkeypatch.setattr(module, "time", passing)
    plan = WorkerPlan("load", simulated=SimulatedCard(sms=4), memory_time=0.005, torch="unused")
    load, queued = Load(replace(plan, pulse=pulsed), passing.monotonic), []
    while load.seconds < 2.5:
        load.cycle(duty)
    for _ in range(20):
        load.cycle(duty)
        queued.append(len(load._units._queue))
    assert queued.count(0) in gaps

    load.cycle(duty)
    load.fault.arm("sm:1:fp32")
    load.cycle(duty)
    load.finish()
    totals = load.totals("done").units
    assert ([(f.unit, f.sm) for f in totals.faults], len(load._units._queue)) == ([("fp32", 1)], 0)


def test_a_pulsed_load_works_only_while_the_pulse_is_on(monkeypatch):
    now, worked = [16_000.0], []

    def pass_time(seconds):
        now[0] += max(seconds, 1e-4)
        return seconds

    load = Load(
        WorkerPlan("load", simulated=SimulatedCard(sms=2), pulse=True, memory_size=0),
        lambda: now[0],
    )
    monkeypatch.setattr(
        load_module, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=pass_time)
    )
    load._units.work = lambda time, **_: (worked.append((now[0], time)), pass_time(time))[1]
    while load.seconds < 16:
        load.cycle(1)
    assert all(pulse.phase(began + seconds / 2)[0] for began, seconds in worked)
    assert sum(seconds for _, seconds in worked) == pytest.approx(8, abs=0.3)


def test_the_loads_clock_leaves_out_a_suspension(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stopwatch.Stopwatch, "_tick", lambda _: None)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: now[0]))
    clock = stopwatch.Stopwatch()
    for now[0] in (0.1, 0.2, 28.2, 28.3):
        seconds = clock()
    assert seconds == pytest.approx(0.3 + stopwatch.LONGEST_GAP_SECONDS)


def test_a_pulse_is_on_for_half_of_the_time_at_each_rate():
    now, spells = 1_000 * 16.0, {True: [], False: []}
    while now < 1_001 * 16 - 1e-6:
        on, left = pulse.phase(now + 1e-7)
        spells[on].append(round(left, 4))
        now += round(left, 4)
    assert set(spells[True]) == set(spells[False]) == {period / 2 for period in pulse.PERIODS}
    assert math.fsum(spells[True]) == pytest.approx(8)

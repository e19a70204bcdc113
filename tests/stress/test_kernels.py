"""The builtin engine's real kernel source and driver calls, run on the CPU by cpu_driver/."""

import ctypes
import random
import shutil
import subprocess
import sys

import pytest

from gisagent.stress import causes
from gisagent.stress.process import Worker
from gisagent.stress.totals import check_work
from gisagent.stress.worker.builtin import memory
from gisagent.stress.worker.builtin.arithmetic import RANGES
from gisagent.stress.worker.builtin.cuda_gpu import CudaGpu
from gisagent.stress.worker.builtin.driver import Driver
from gisagent.stress.worker.builtin.engine import BuiltinEngine
from gisagent.stress.worker.builtin.unit_test import UnitTest
from gisagent.stress.worker.builtin.units import UNITS
from gisagent.stress.worker.errors import UnsupportedError, WrongResultError
from gisagent.stress.worker.faults import Fault
from gisagent.stress.worker.protocol import Alive, Duty, Failed, Measure, Totals, WorkerPlan
from tests.stress import cpu_driver
from tests.stress.cpu_driver import SM_IDS

pytestmark = pytest.mark.rig

MIB = 1 << 20
INSTRUCTIONS = {
    "fp64": "fma.f64",
    "fp32": "fma.f32",
    "fp16": "fma.f16",
    "int32": "mul.hi",
    "sfu": "rcp",
    "shared_memory": "ld.shared",
    "shuffle": "shfl",
    "atomics": "atom",
    "l2_cache": "ld.global",
}


@pytest.fixture(scope="module")
def checked_ptx():
    script = cpu_driver.ROOT / "scripts/build-kernels"
    return subprocess.run([script, "--check"], capture_output=True, text=True)


@pytest.fixture(scope="module")
def library(checked_ptx, tmp_path_factory):
    return cpu_driver.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def card(library, tmp_path):
    copy = cpu_driver.Copy(library, tmp_path)
    copy.driver = Driver(copy.path)
    copy.gpu = CudaGpu(copy.driver, 0)
    return copy


def unit_test(card, *units, seed=0, fault=None):
    return UnitTest(card.gpu, units, seed, fault or Fault(None, 0))


def places(test):
    return {(fault.unit, fault.sm, fault.lane) for fault in test.totals().faults}


def test_the_ptx_is_current_and_assembles_from_maxwell_to_blackwell(checked_ptx):
    assert checked_ptx.returncode == 0, checked_ptx.stderr
    wanted = {f"sm_{number}" for number in (50, 61, 70, 75, 80, 86, 89, 90, 100, 120)}
    assert wanted <= set(checked_ptx.stdout.split())


def test_a_sound_card_runs_every_unit_on_every_sm_before_the_load_and_raises_no_alarm(card):
    totals = unit_test(card).totals()
    assert [(c.unit, c.sms_tested, c.wrong) for c in totals.counts] == [(u, 3, 0) for u in UNITS]
    assert (totals.faults, totals.unproven) == ((), None)


@pytest.mark.parametrize("unit", UNITS)
def test_a_unit_gives_the_hosts_answers_in_every_range_of_values(card, unit):
    test = unit_test(card, unit, seed=2**32 - 3)
    for _ in RANGES:
        test.prove()
    assert (test.totals().faults, test.totals().unproven) == ((), None)


@pytest.mark.parametrize("unit", UNITS)
def test_an_injected_fault_is_named_by_its_unit_sm_and_lane(card, unit, monkeypatch):
    injections, launch = [], card.gpu.launch
    monkeypatch.setattr(
        card.gpu, "launch", lambda it: (injections.append(it.injection), launch(it))
    )
    fault = Fault(None, list(UNITS).index(unit))
    test = unit_test(card, unit, fault=fault)
    sm = fault.draw().choice(SM_IDS)
    fault.arm(f"sm:{sm}:{unit}")
    fault.strike()
    test.work(0.01)
    (thread,) = (each.thread for each in injections if each.flip)
    assert places(test) == {(unit, sm, thread % 32)}
    assert test.totals().faults[0].warp == thread // 32


@pytest.mark.parametrize("unit", UNITS)
def test_one_wrong_lowest_bit_among_all_the_results_is_found(card, unit):
    test = unit_test(card, unit)
    card.set_defect(INSTRUCTIONS.get(unit, "mma"), sm=2, lane=9, bits=1, skip=17, count=1)
    test.work(0.01)
    assert places(test) == {(unit, 2, 9)}
    # A reciprocal shows only in the chain, and a wrong atomic spoils its cell.
    if unit not in ("sfu", "atomics"):
        (fault,) = test.totals().faults
        assert int(fault.bits, 16) in (1, 1 << 32)


@pytest.mark.parametrize("count", [2, 2**40])
def test_equal_errors_in_two_steps_or_in_every_result_do_not_cancel(card, count):
    test = unit_test(card, "int32")
    card.set_defect("mul.hi", sm=5, lane=0, bits=1 << 31, skip=6, count=count)
    test.work(0.01)
    assert places(test) == {("int32", 5, 0)}


def test_a_defect_that_only_tiny_values_provoke_is_found_and_its_seed_replays_it(card):
    test = unit_test(card, "fp32", seed=1_000)
    card.set_defect("fma.f32", sm=0, lane=31, bits=4, only_if_zero=0x7F800000)
    for _ in RANGES:
        test.prove()
    assert places(test) == {("fp32", 0, 31)}

    def first_launch_fails(seed):
        card.set_defect("", 0, 0, 0, count=0)
        replay = unit_test(card, "fp32", seed=seed)
        card.set_defect("fma.f32", sm=0, lane=31, bits=4, only_if_zero=0x7F800000)
        replay.work(0.01)
        return [fault.seed for fault in replay.totals().faults] == [seed]

    assert first_launch_fails(test.totals().faults[0].seed)
    assert not first_launch_fails(1_000)


@pytest.mark.parametrize("unit", UNITS)
def test_a_defect_that_every_sm_shares_is_caught_by_the_known_answers(card, unit):
    instruction, bits = ("sin", 1 << 20) if unit == "sfu" else (INSTRUCTIONS.get(unit, "mma"), 1)
    card.set_defect(instruction, sm=-1, lane=3, bits=bits)
    totals = unit_test(card, unit).totals()
    assert totals.faults == ()
    assert f"wrong {unit} result" in totals.unproven


def test_a_defect_is_blamed_on_its_own_unit_and_not_on_the_one_beside_it(card):
    card.set_defect("fma.f64", sm=5, lane=4, bits=1 << 7)
    assert places(unit_test(card, "fp64", "fp32", "int32")) == {("fp64", 5, 4)}


def test_an_sm_that_was_never_visited_is_no_pass(card):
    card.leave_sms_unused(1)
    verdict = check_work(Totals(1, 0.01, "done", unit_test(card, "fp32").totals()))
    assert (verdict.result, verdict.reasons[0].message) == (
        "inconclusive",
        "fp32 ran on only 2 of its 3 SMs",
    )


def test_a_fault_for_an_sm_that_the_card_lacks_is_refused(card):
    fault = Fault("sm:3:fp32", 0)
    test = unit_test(card, "fp32", fault=fault)
    fault.strike()
    with pytest.raises(UnsupportedError, match="SMs 0 to 5"):
        test.work(0.01)


class Memory:
    """A memory test over three blocks, whose words the test can reach."""

    def __init__(self, card, seed=0):
        self.test = memory.MemoryTest(card.gpu, 5 * MIB + 3 * 16384, seed)
        card.gpu.take_memory_faults()
        self.blocks = [
            (ctypes.c_uint64 * (block.size // 8)).from_address(block.address)
            for block in self.test._blocks
        ]

    def one_pass(self):
        for _ in self.blocks:
            self.test.step()

    def words(self):
        return [word for block in self.blocks for word in block]


def test_each_pattern_reaches_every_word_and_is_followed_by_its_inverse(card):
    tested, seen = Memory(card), []
    for _ in memory.PATTERNS:
        seen.append(tested.words())
        tested.one_pass()
    count = tested.test.size // 8
    assert [len(set(words)) for words in seen] == [count, count, 1, 1, 1, count, count]
    assert seen[0] == list(range(0, 8 * count, 8))
    for first in (0, 2, 3, 5):
        assert {a ^ b for a, b in zip(seen[first], seen[first + 1], strict=True)} == {2**64 - 1}
    assert (tested.test.passes, tested.test.totals().wrong_words) == (7, 0)


@pytest.mark.parametrize("stuck_at", [0, 1])
def test_a_stuck_memory_bit_is_named_by_its_offset_and_bit(card, stuck_at):
    tested, draw = Memory(card), random.Random(stuck_at)
    place, mask = draw.randrange(len(tested.blocks[1])), 1 << draw.randrange(64)
    for _ in range(2):
        tested.blocks[1][place] = tested.blocks[1][place] & ~mask | mask * stuck_at
        tested.one_pass()
    (fault,) = tested.test.totals().faults
    assert (fault.offset, int(fault.bits, 16)) == (2 * MIB + 8 * place, mask)


def test_two_addresses_that_reach_one_cell_are_caught_and_every_wrong_word_is_counted(card):
    tested = Memory(card)
    tested.blocks[1][:1000] = tested.blocks[0][:1000]
    tested.test.finish()
    totals = tested.test.totals()
    assert (totals.wrong_words, len(totals.faults), totals.passes) == (1000, 16, 7)


def test_an_injected_memory_fault_is_one_wrong_bit(card):
    tested = Memory(card)
    tested.test.corrupt(random.Random(3))
    tested.one_pass()
    (fault,) = tested.test.totals().faults
    assert int(fault.bits, 16).bit_count() == 1


def test_memory_that_runs_out_is_tested_as_far_as_it_goes(card):
    test = memory.MemoryTest(card.gpu, 320 * MIB, 0)
    assert test.size == 120 * MIB


@pytest.mark.parametrize("name", ["memory", "host_to_device", "device_to_host", "peer"])
def test_a_copy_is_measured_and_one_wrong_bit_in_it_is_caught(card, name):
    gpus = [card.gpu, CudaGpu(card.driver, 1)]
    engine = BuiltinEngine("builtin", gpus, WorkerPlan("bench"), Fault(None, 0))
    order, free = Measure(name, 0.01, 0, int(name == "peer")), card.gpu.free_bytes()
    # The driver copies a byte in a nanosecond, and within a card each is read and written.
    assert max(engine.measure(order).rates) == pytest.approx(1e9 * (1 + (name == "memory")))
    copy = card.gpu.copy

    def spoil_the_last_word(target, source, size):
        copy(target, source, size)
        if size > 8 * MIB and (name != "device_to_host" or target == engine._pinned):
            card.gpu.flip_bit(target + size - 8, 5 + (source > target))

    card.gpu.copy = spoil_the_last_word
    with pytest.raises(WrongResultError):
        engine.measure(order)
    assert card.gpu.free_bytes() == free


def last_reply(python, library, monkeypatch, **plan):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    plan = WorkerPlan("load", duration=0.1, units=("fp32", "sfu"), memory_size=MIB, **plan)
    worker = Worker(python, plan, ["GPU-0"])
    try:
        while isinstance(reply := worker.receive(120), Totals | Alive):
            if getattr(reply, "state", None) == "done":
                break
            worker.order(Duty(1))
        return reply
    finally:
        worker.kill()


def test_the_worker_needs_only_python_3_8_and_the_driver(library, monkeypatch):
    totals = last_reply(shutil.which("python3.8"), library, monkeypatch, torch="optional")
    assert check_work(totals).result == "pass"
    assert (totals.memory.size, totals.memory.passes, totals.products) == (MIB, 7, None)
    assert "No module named 'torch'" in totals.torch_failure.text


@pytest.mark.parametrize(
    ("fails", "result", "code"),
    [
        ("cuInit:999", "inconclusive", "no_cuda"),
        ("cuInit:802", "inconclusive", "fabric_manager"),
        ("cuDevicePrimaryCtxRetain:214", "inconclusive", "no_cuda"),
        ("cuDevicePrimaryCtxRetain:2", "inconclusive", "out_of_memory"),
        ("cuDevicePrimaryCtxRetain:46", "inconclusive", "busy"),
        ("cuModuleLoadDataEx:221", "inconclusive", "no_jit"),
        ("cuModuleLoadDataEx:999", "inconclusive", "no_jit"),
        ("cuModuleLoadDataEx:2", "inconclusive", "out_of_memory"),
        ("cuModuleLoadDataEx:214", "inconclusive", "no_cuda"),
        ("cuEventSynchronize:702", "inconclusive", "watchdog"),
        ("cuEventSynchronize:12345", "inconclusive", "worker_error"),
        *((f"cuEventSynchronize:{n}", "fail", "cuda_error") for n in (214, 226, 717, 719, 999)),
    ],
)
def test_only_an_error_under_load_is_blamed_on_the_card(library, monkeypatch, fails, result, code):
    monkeypatch.setenv("CPU_DRIVER_FAILS", fails)
    failure = last_reply(sys.executable, library, monkeypatch)
    assert isinstance(failure, Failed)
    verdict = causes.explain(failure, started=False)
    assert (verdict.result, verdict.reasons[0].code) == (result, code)
    assert f"error {fails.partition(':')[2]}" in verdict.reasons[0].message
    compiling = "Module" in fails and code != "out_of_memory"
    assert compiling == ("the compiler's log" in verdict.reasons[0].message)

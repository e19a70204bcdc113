"""The torch engine's checks, in this process, so that a thousand faults take seconds."""

import itertools
import random
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gisagent.stress.plan import DTYPES, INJECTABLE
from gisagent.stress.totals import check_work
from gisagent.stress.worker.errors import UnsupportedError, WrongResultError
from gisagent.stress.worker.load import Load
from gisagent.stress.worker.protocol import SimulatedCard, WorkerPlan
from gisagent.stress.worker.pytorch import copies, formats, memory
from gisagent.stress.worker.pytorch.device import Device, as_bits
from gisagent.stress.worker.pytorch.products import Products
from tests.support import ROOT

pytestmark = pytest.mark.torch

CPU = Device(simulated=True)
PLAN = WorkerPlan("load", builtin=False, torch="required", simulated=SimulatedCard())


def verdict_of(seed, dtype, fault=None, size=None, plan=PLAN):
    at_start = fault if fault == "repeat" else None
    load = Load(
        replace(plan, seed=seed, dtype=dtype, size=size, memory_size=3 << 16, fault=at_start)
    )
    load.fault.arm(fault)
    load.cycle(0.5)
    load.finish()
    return check_work(load.totals("done"))


def memory_tested(**options):
    load = Load(replace(PLAN, **options))
    load.finish()
    return load.totals("done").memory.size


def products(dtype, fault=None):
    tamper = fault.tamper if fault else lambda _: None
    return Products(CPU, formats.FORMATS[dtype], formats.Shape(64, 128, 64), tamper)


@pytest.mark.case("S1")
def test_a_thousand_injected_faults_each_fail_the_run():
    expected = {
        "flip": "wrong_result",
        "nan": "wrong_result",
        "repeat": "wrong_reference",
        "memory": "memory_error",
    }
    kinds = itertools.cycle(itertools.product(DTYPES, INJECTABLE))
    for seed, (dtype, kind) in zip(range(1_000), kinds, strict=False):
        verdict = verdict_of(seed, dtype, kind)
        found = verdict.result, [reason.code for reason in verdict.reasons]
        assert found == ("fail", [expected[kind]]), (seed, dtype, kind)


def test_workers_that_share_one_memory_each_test_their_part():
    assert memory_tested(sharers=2) / memory_tested() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sound_arithmetic_raises_no_alarm_at_any_size(dtype):
    sizes = (16, 48, 208) if dtype == "fp8" else (1, 2, 7, 26, 65, 200)
    for seed, size in enumerate(sizes * 3):
        assert verdict_of(seed, dtype, size=size).result == "pass", size


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_repeating_flip_of_any_single_bit_is_caught(dtype):
    class SameBit:
        def tamper(self, result):
            as_bits(result)[5, 9:10] ^= -(1 << bit) if bit == width - 1 else 1 << bit

    width = torch.finfo(getattr(torch, formats.FORMATS[dtype].result)).bits
    for bit in range(width):  # noqa: B007
        assert "known answer" in products(dtype, SameBit()).prove()


@pytest.mark.parametrize("wrong", [float("nan"), float("inf"), 1000.0])
def test_a_repeating_fault_that_only_real_operands_provoke_is_caught(wrong):
    class OnFractions:
        def tamper(self, result):
            if result.frac().any():
                result[3, 4] = wrong

    assert "checksums" in products("bf16", OnFractions()).prove()


def test_a_product_that_is_never_written_does_not_pass_as_the_one_before(monkeypatch):
    work = products("fp32")
    work.prove()
    work.run(4)
    assert work.wrong() == 0
    monkeypatch.setattr(torch, "mm", lambda *_, **__: None)
    work.run(1)
    assert work.wrong() == 1


def test_every_word_of_memory_holds_its_own_value_and_then_the_inverse():
    test = memory.MemoryTest(CPU, 5 << 20, seed=1)
    first = torch.cat([block.words.view(-1) for block in test.blocks])
    assert len(first.unique()) == len(first) == (5 << 20) // 8
    test.sweep()
    assert torch.equal(torch.cat([block.words.view(-1) for block in test.blocks]), ~first)
    assert (test.passes, test.wrong_words) == (1, 0)


def test_two_addresses_that_reach_one_cell_are_caught():
    test = memory.MemoryTest(CPU, 4 << 20, seed=1)
    test.blocks[1].words[0, 0] = test.blocks[0].words[0, 0]
    test.sweep()
    assert test.wrong_words == 1
    assert test.faults[0].offset == 0x200000


@pytest.mark.parametrize("stuck_at", [0, 1])
def test_a_stuck_memory_bit_is_caught_by_a_pattern_or_its_inverse(monkeypatch, stuck_at):
    row_range = memory._row_range
    for seed in range(20):
        draw = random.Random(seed)
        column, mask = draw.randrange(memory.ROW_WORDS), 1 << draw.randrange(63)

        def stick(words, column=column, mask=mask):
            words[0, column] = words[0, column] & ~mask | mask * stuck_at
            return words

        monkeypatch.setattr(memory, "_row_range", lambda words, s=stick: row_range(s(words)))
        test = memory.MemoryTest(CPU, 1 << 16, seed)
        for _ in range(2):
            stick(test.blocks[0].words)
            test.sweep()
        assert test.wrong_words


@pytest.mark.case("T8")
def test_memory_that_may_be_the_hosts_is_taken_with_care():
    free = CPU.free_bytes()
    assert memory_tested() == pytest.approx(0.9 * free, rel=0.02)
    assert memory_tested(memory_unknown=True) == 0.25 * free


@pytest.mark.parametrize(
    ("name", "capability", "dtype"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), "fp64"),
        ("NVIDIA H20", (9, 0), "fp16"),
        ("NVIDIA GeForce RTX 4090", (8, 9), "fp16"),
        ("NVIDIA GeForce GTX 1660", (7, 5), "fp32"),
        ("Tesla P100", (6, 0), "fp32"),
    ],
)
def test_the_default_type_is_one_that_the_card_is_strong_in(name, capability, dtype):
    card = SimpleNamespace(simulated=False, name=name, capability=capability)
    assert formats.hardest(card) == dtype


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_products_leave_a_small_cards_memory_to_the_memory_test(dtype):
    card = SimpleNamespace(simulated=False, processors=28, sharers=1, free_bytes=lambda: 2**31)
    row = formats.FORMATS[dtype]
    assert formats.operand_bytes(row, formats.choose_shape(row, card, None)) <= 2**31 / 12


# A CUDA context lasts as long as its process. In pytest's own, it would make the card look busy to
# every later test.
IN_ITS_OWN_PROCESS = """
import sys
from tests.stress.test_worker import INJECTABLE, PLAN, replace, verdict_of
plan = PLAN if sys.argv[1] == "cpu" else replace(PLAN, simulated=None)
for kind in (None, *INJECTABLE):
    print(kind, verdict_of(1, "fp16", kind, size=int(sys.argv[2]), plan=plan).result)
"""


@pytest.mark.parametrize(
    ("device", "size"), [("cpu", "64"), pytest.param("gpu", "1000", marks=pytest.mark.gpu)]
)
def test_the_checks_tell_sound_from_faulty(device, size):
    command = [sys.executable, "-c", IN_ITS_OWN_PROCESS, device, size]
    said = subprocess.check_output(command, cwd=ROOT, text=True)
    assert said.splitlines() == ["None pass", *(f"{kind} fail" for kind in INJECTABLE)]


def test_the_memory_tests_speed_leaves_out_the_pass_that_loads_its_kernels():
    test = memory.MemoryTest(CPU, 3 << 16, 0)
    test.sweep()
    assert (test.moved_bytes, test.seconds) == (0, 0)
    test.sweep()
    assert test.moved_bytes == memory.TRANSFERS_PER_VISIT * test.size


@pytest.mark.parametrize("to_device", [True, False])
@pytest.mark.parametrize("leg", [0, 1])
def test_one_bad_copy_among_a_host_links_round_trips_is_caught(monkeypatch, to_device, leg):
    assert max(copies.over_host_link(CPU, 1 << 20, to_device, 0.05).rates) > 0
    timed_each, errors = CPU.timed_each, [1]

    def spoil_once(works):
        def spoilt():
            works[leg]()[7] ^= errors.pop() if errors else 0

        return timed_each([*works[:leg], spoilt, *works[leg + 1 :]])

    monkeypatch.setattr(CPU, "timed_each", spoil_once)
    with pytest.raises(WrongResultError):
        copies.over_host_link(CPU, 1 << 20, to_device, 0.05)


@pytest.mark.parametrize("version", ["1.8.0", "2.1.2+cu121", "2.4.1"])
def test_fp8_on_a_torch_before_2_5_says_which_torch_it_needs(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(UnsupportedError, match=r"fp8 needs torch 2\.5 or later"):
        formats.supported("fp8", CPU)
    monkeypatch.setattr(torch, "__version__", "2.10.0a0+git1234")
    assert formats.supported("fp8", CPU).name == "fp8"


@pytest.mark.parametrize(
    ("duration", "import_seconds"), [(60, 3), (60, 90), (16, 90), (28, 90), (5, 3), (0.2, 0)]
)
def test_the_unit_test_keeps_a_third_of_the_time_and_torch_gets_the_rest(duration, import_seconds):
    now, turns = [0.0], []
    load = Load(replace(PLAN, builtin=True, duration=duration), lambda: now[0])

    def instead_of(test, name):
        def work(seconds, **_):
            turns.append((load.seconds, name))
            now[0] += max(seconds, 0.01)
            return max(seconds, 0.01)

        test.work = work

    instead_of(load._units, "units")
    load._engines.import_torch().result()
    load._engines.import_torch().done = lambda: now[0] >= import_seconds
    while not load.over:
        if load.needs_products():
            now[0] = max(now[0], import_seconds)
            load.start_products()
            instead_of(load._products, "products")
        else:
            load.cycle(1)
    totals = load.totals("done")
    assert turns[0] == (0, "units")
    assert totals.seconds == pytest.approx(duration, abs=0.21)
    share = totals.products.seconds / totals.seconds
    assert 0.05 < share < 0.7
    assert import_seconds > duration or share > 0.6
    assert totals.products.seconds > min(5, duration * 2 / 3) - 0.21
    starts = [when for when, name in turns if name == "units"] + [totals.seconds]
    assert max(later - earlier for earlier, later in itertools.pairwise(starts)) < 9

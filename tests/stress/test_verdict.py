"""What a run makes of the readings."""

import json
import os
import signal
import time
from dataclasses import replace

import pytest

from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.model.snapshot import Sample, Snapshot
from gisagent.stress import causes
from gisagent.stress.gpu_run import GpuRun
from gisagent.stress.targets import Target
from gisagent.stress.worker.protocol import Failed
from tests.stress.support import ONE, THREE, TWO, by_uuid, codes, stress, under_load, workers_of
from tests.support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_workers")]


def test_eight_sound_cards_pass_together(simulate):
    status, report, _ = stress(simulate("server"), "--dcgm-group")
    assert (status, len(report["gpus"]), report["verdict"]["warnings"]) == (0, 8, [])


@pytest.mark.case("S5")
def test_a_load_that_draws_little_power_says_so_against_the_limit(simulate):
    node = simulate(ONE)
    node.simulation.inject("reading", name="power_watts", value=175)
    done = node.run("run-stress", "--duration", "4")
    assert done.returncode == 0
    assert "175 W, 25% of the 700 W limit" in " ".join(done.stdout.split())


def test_what_happens_to_the_hardware_during_the_run_decides(simulate):
    node = simulate({"cards": [{"model": "h200"}] * 5})
    ecc, xid, braked, warm, hot = (card.uuid for card in node.cards)
    inject = node.simulation.inject
    inject("count", warm, name="uncorrectable_lifetime_ecc_errors", amount=3)  # Normal.
    with under_load(node) as run:
        inject("count", ecc, name="uncorrectable_ecc_errors", amount=1)
        inject("xid", xid, code=48)
        inject("reading", braked, name="clock_event_reasons", value=0x80)
        inject("reading", warm, name="clock_event_reasons", value=0x20)
        inject("reading", hot, name="temperature_celsius", value=89)
        run.wait_for(": failed")
        assert node.simulation.processes(node.cards[4]) == []
        run.wait_for("0:00:0[3-9]|0:00:[1-5]")
        run.process.send_signal(signal.SIGINT)
        status, report = run.finish()
    found = [{"uncorrectable_ecc"}, {"xid"}, {"hardware_slowdown"}, set(), {"max_temp"}]
    assert (status, [*map(codes, report["gpus"])]) == (1, found)
    assert "thermal_slowdown" in codes(by_uuid(report)[warm], "warnings")


def test_settings_make_heat_fail_a_card(simulate):
    node = simulate(TWO)
    node.simulation.inject("reading", node.cards[0].uuid, name="clock_event_reasons", value=0x20)
    node.simulation.inject("reading", node.cards[1].uuid, name="temperature_celsius", value=70)
    status, report, _ = stress(node, "--fail-on-thermal-slowdown", "--max-temp", "70")
    assert (status, [*map(codes, report["gpus"])]) == (1, [{"thermal_slowdown"}, {"max_temp"}])


def test_dcgms_health_check_joins_the_verdict(node):
    with under_load(node, "--torch", "0", "--dcgm-group") as run:
        node.simulation.inject(
            "dcgm_incident", node.cards[1].uuid, health=20, code=4, message="DBE"
        )
        run.process.send_signal(signal.SIGINT)
        status, report = run.finish()
    assert status == 1
    assert "DBE" in json.dumps(report["verdict"]["reasons"])


def test_dcgm_does_not_fail_a_card_for_an_xid_whose_line_says_it_is_not_fatal(node):
    uuid = node.cards[1].uuid
    with under_load(node, "--torch", "0", "--dcgm-group") as run:
        node.simulation.inject("xid", uuid, code=74, text="NVLink: nonfatal error detected")
        node.simulation.inject("dcgm_incident", uuid, code=101, message="Detected XID 74 for GPU 0")
        run.process.send_signal(signal.SIGINT)
        status, report = run.finish()
    assert [problem["xid"] for problem in report["gpus"][0]["dcgm"]["health"]["problems"]] == [74]
    assert (status, report["verdict"]["reasons"]) == (0, [])


def test_a_card_well_below_its_models_median_fails(simulate):
    node = simulate(THREE)
    node.simulation.inject("reading", node.cards[1].uuid, name="sm_clock_hertz", value=1.5e9)
    # A desktop is no excuse.
    node.simulation.set_load(node.cards[1].uuid, 5_000_001, 0.0, 2**27, name="gnome-remote-de")
    status, report, _ = stress(node)
    assert (status, [*map(codes, report["gpus"])]) == (1, [set(), {"slow"}, set()])
    assert stress(node, "--outlier-percent", "20")[0] == 0


def test_a_card_slowed_by_a_neighbour_who_came_later_is_no_outlier(simulate):
    node = simulate(THREE)
    slowed = node.cards[0].uuid
    node.simulation.inject("reading", slowed, name="sm_clock_hertz", value=1e9)
    with under_load(node) as run:
        node.simulation.set_load(slowed, 5_000_001, 0.5, 2**30)
        run.wait_for("0:00:0[1-9]|0:00:[1-5]")
        run.process.send_signal(signal.SIGINT)
        status, report = run.finish()
    assert (status, codes(by_uuid(report)[slowed], "warnings")) == (0, {"shared"})


@pytest.mark.parametrize(
    ("option", "target", "reading", "wanted"),
    [("--util", "50", "utilization_ratio", 0.5), ("--power", "400", "power_watts", 400)],
)
def test_feedback_holds_the_measured_value_beside_a_neighbour(
    simulate, option, target, reading, wanted
):
    node = simulate(ONE)
    (card,) = node.cards
    node.simulation.set_load(card.uuid, 5_000_001, 0.2)
    with under_load(node, "--uuid", card.uuid, option, target):
        eventually(lambda: abs(node.simulation.readings(card)[reading] / wanted - 1) < 0.01)


def test_a_slice_is_compared_only_with_slices_of_cards_that_are_cut_alike(simulate):
    node = simulate({"cards": [{"model": "h200", "slices": ["1g.18gb"] * n} for n in (1, 1, 2, 2)]})
    for card in node.cards[2:]:  # More slices at work, so a lower clock at the power limit.
        node.simulation.inject("reading", card.uuid, name="sm_clock_hertz", value=1.5e9)
    alone = [card.slices[0].uuid for card in node.cards[:2]]
    both = [part.uuid for part in node.cards[2].slices]
    assert stress(node, "--uuid", ",".join([*alone, *both]))[0] == 0


@pytest.mark.parametrize("whole_job", [False, True])
def test_time_for_which_a_run_was_suspended_does_not_count_as_load(simulate, whole_job):
    node = simulate(ONE)
    with under_load(node, duration="4") as run:
        began, stopped = (
            time.monotonic(),
            workers_of(run.process.pid) + [run.process.pid] * whole_job,
        )
        for pid in stopped:
            os.kill(pid, signal.SIGSTOP)
        node.simulation.inject("reading", name="power_watts", value=80)
        time.sleep(5)
        node.simulation.clear_fault("reading")
        for pid in stopped:
            os.kill(pid, signal.SIGCONT)
        status, report = run.finish()
    result = report["gpus"][0]["stress"]
    assert (status, report["verdict"]["warnings"]) == (0, [])
    assert time.monotonic() - began > 5 + 3
    assert 4 <= result["load_seconds"] < 5
    assert result["load_power_watts"] > 690


def test_a_worker_that_stays_suspended_is_not_taken_for_a_hung_card(simulate):
    with under_load(simulate(ONE)) as run:
        os.kill(*workers_of(run.process.pid), signal.SIGSTOP)
        run.process.send_signal(signal.SIGINT)
        status, report = run.finish()
    assert (status, codes(report)) == (3, {"interrupted"})


def test_a_memory_test_that_found_no_room_is_not_passed_over(simulate):
    node, full = simulate(ONE), {"QUICK_WORKER_NO_MEMORY": "1"}
    assert codes(stress(node, env=full)[1], "warnings") == {"memory_untested"}
    assert codes(stress(node, "--memory", "0", env=full)[1], "warnings") == set()


def loaded():
    """A gpu_run under load, and a way to show it a round: whether it runs on after that."""
    card = Gpu("GPU-0", None, None)
    gpu_run = GpuRun(Target(card))
    gpu_run.running = gpu_run.ready = True

    def running_after(seconds, state, **values):
        gpu_map = GpuMap((replace(card, state=state),))
        samples = {card.uuid: Sample(seconds, values)} if values else {}
        gpu_run.observe(Snapshot(seconds, seconds, gpu_map, samples))
        return gpu_run.running

    return gpu_run, running_after


@pytest.mark.case("S4")
@pytest.mark.parametrize(
    ("state", "result", "code"),
    [("unresponsive", "fail", "unresponsive"), ("hidden", "inconclusive", "unread")],
)
def test_the_load_ends_on_a_card_that_stays_silent_and_not_on_one_that_is_late(state, result, code):
    gpu_run, running_after = loaded()
    assert running_after(0, state)
    assert running_after(20, "ok", temperature_celsius=60)
    assert all(running_after(seconds, state) for seconds in range(25, 56, 2))
    assert not running_after(57, state)
    assert (gpu_run.ending.result, gpu_run.ending.reasons[0].code) == (result, code)


def test_the_time_for_which_a_run_was_suspended_is_not_a_cards_silence():
    gpu_run, running_after = loaded()
    assert running_after(0, "ok")
    assert running_after(600, "ok")
    assert running_after(601, "ok", temperature_celsius=60)
    assert gpu_run.warnings == []


@pytest.mark.parametrize(("now", "between"), [(99, (60, 61)), (60, (60, 99))])
def test_heat_counts_in_a_round_and_between_rounds(now, between):
    gpu_run, _ = loaded()
    name, gpu_run.max_temp = "temperature_celsius", 90
    sample = Sample(1, {name: now}, extremes={name: between})
    assert gpu_run.closed_by(Snapshot(1, 1, GpuMap((gpu_run.gpu,)), {gpu_run.uuid: sample}), False)
    assert [reason.code for reason in gpu_run.ending.reasons] == ["max_temp"]


def test_a_long_spell_with_no_temperature_is_warned_of_once():
    gpu_run, running_after = loaded()
    for seconds in (0, 3, 6, 9):
        assert running_after(seconds, "ok", power_watts=700)
    assert gpu_run.warnings == []
    for seconds in (11, 60):
        assert running_after(seconds, "ok", power_watts=700)
    assert [warning.code for warning in gpu_run.warnings] == ["unguarded"]


@pytest.mark.parametrize(
    ("fault", "status", "code"), [("hang", 1, "unresponsive"), ("no_access", 3, "unread")]
)
def test_a_card_that_falls_silent_as_the_run_ends_does_not_pass(simulate, fault, status, code):
    node = simulate(TWO)
    with under_load(node) as run:
        node.simulation.inject(fault, node.cards[0].uuid)
        run.process.send_signal(signal.SIGINT)
        ended, report = run.finish()
    assert (ended, [*map(codes, report["gpus"])]) == (status, [{code}, set()])


@pytest.mark.parametrize(
    ("fault", "details", "late_seconds", "code"),
    [
        # Longer than one round waits.
        ("count", {"name": "uncorrectable_ecc_errors", "amount": 2}, 3, "uncorrectable_ecc"),
        ("reading", {"name": "temperature_celsius", "value": 99}, 0, "max_temp"),
    ],
    ids=["ecc", "heat"],
)
def test_a_fault_that_only_the_closing_reading_shows_fails_the_card(
    simulate, fault, details, late_seconds, code
):
    node = simulate(ONE)
    with under_load(node) as run:
        node.simulation.inject("hang")
        run.process.send_signal(signal.SIGINT)
        eventually(lambda: not workers_of(run.process.pid))
        node.simulation.inject(fault, **details)
        time.sleep(late_seconds)
        node.simulation.clear_fault("hang")
        status, report = run.finish()
    assert (status, codes(report)) == (1, {code})


@pytest.mark.case("S3")
def test_a_cublas_that_never_worked_is_not_blamed_on_the_card():
    text = "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"
    error = Failed("run", text)
    results = [causes.explain(error, started).result for started in (False, True)]
    assert results == ["inconclusive", "fail"]


@pytest.mark.parametrize(
    "text",
    [
        "TypeError: _scaled_mm(): argument 'out' must be tuple of 2 Tensors, not Tensor",
        "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx`",
    ],
)
def test_a_type_that_this_torch_cannot_multiply_is_not_taken_for_a_broken_cuda(text):
    ending = causes.explain(Failed("run", text), started=False)
    assert (ending.result, ending.reasons[0].code) == ("inconclusive", "unsupported")


@pytest.mark.parametrize(
    ("kernel_log", "status", "found"), [(False, 3, {"xids_unheard"}), (True, 0, set())]
)
def test_a_run_whose_collector_died_passes_only_if_the_kernel_log_showed_its_xids(
    simulate, kernel_log, status, found
):
    node = simulate({**ONE, "faults": [] if kernel_log else [{"kind": "no_kernel_log"}]})
    with under_load(node, duration="4") as run:
        node.simulation.inject("crash")
        ended, report = run.finish()
    assert (ended, codes(report)) == (status, found)
    assert report["total"]["xid_errors"] == (0 if kernel_log else None)
